"""The benchmark's results as a table, as JSON and as a chart."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import heedful
from heedful._measure.benchmark import HEEDFUL, PLAIN, Outcome, Row, summarise
from heedful._measure.device import Device
from heedful._measure.peers import Peer
from heedful._measure.workload import Workload
from heedful.cli.common import describe, format_rate, microseconds

RIVAL_WIDTH = 18
CLEAR_LINE = "\r\x1b[K"


class Report:
    def __init__(self, device: Device, peers: Sequence[Peer], rounds: int, behind_addition: bool) -> None:
        self.rows: list[Row] = []
        self.host_times: dict[str, Outcome] = {}
        self._device, self._peers, self._rounds = device, peers, rounds
        self._behind_addition = behind_addition
        self._rivals = {peer.name: peer.title for peer in peers}
        self._heading = f"heedful {heedful.__version__} on {describe(device.info)}"
        self._name_width = 0

    def print_heading(self, workloads: Sequence[Workload]) -> None:
        if any(workload.plain for workload in workloads):
            self._rivals[PLAIN] = "plain row"
        self._name_width = max(len(workload.name) for workload in workloads) + 1
        print(f"{self._heading}; {self._device.library}")
        ratios = " A ratio is heedful's speed over that column's." if self._rivals else ""
        timed = "addition and call" if self._behind_addition else "call"
        print(f"Microseconds per {timed}, median of {self._rounds}; relative error against FP64.{ratios}\n")
        rivals = "".join(title.rjust(RIVAL_WIDTH) for title in self._rivals.values())
        print(f"{'row':{self._name_width}}{'heedful':>10}{'rate':>14}{'error':>9}{rivals}", flush=True)

    def print_progress(self, index: int, workloads: Sequence[Workload]) -> None:
        """On a terminal alone; in a log, the rows are the progress."""
        if sys.stdout.isatty():
            print(f"[{index + 1}/{len(workloads)}] {workloads[index].name} ...", end="", flush=True)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        ours = row.outcomes[HEEDFUL]
        figures = f"{'refused':>10}{'':23}"
        if ours.refusal is None:
            rate = format_rate(*row.workload.rate(ours.seconds)) if ours.correct else "WRONG"
            figures = f"{microseconds(ours.seconds):>10}{rate:>14}{ours.error:9.1e}"
        rivals = "".join(_rival_cell(row, name).rjust(RIVAL_WIDTH) for name in self._rivals)
        _clear_progress()
        print(f"{row.workload.name:{self._name_width}}{figures}{rivals}".rstrip(), flush=True)

    def print_summary(self) -> None:
        _clear_progress()
        print()
        for summary in summarise(self.rows, self._peers):
            print(
                f"{summary.kind} against {self._rivals[summary.peer]}: geometric mean {summary.geometric_mean:.3f}x "
                f"over {summary.rows} row{'s' * (summary.rows != 1)}, "
                f"least {summary.worst_ratio:.2f}x ({summary.worst_row})"
            )
        for name, outcome in self.host_times.items():
            cost = f"refused: {outcome.refusal}" if outcome.refusal else f"{microseconds(outcome.seconds)} us"
            print(f"host time of one Python call, {name}: {cost}")
        for (contender, problem), names in self._problems().items():
            print(f"{self._rivals.get(contender, contender)} {problem}: {', '.join(names)}")

    def as_json(self) -> bytes:
        results = {
            "heedful": heedful.__version__,
            "device": self._device.info._asdict(),
            "library": self._device.library,
            "rounds": self._rounds,
            "behind_addition": self._behind_addition,
            "rows": [_row_fields(row) for row in self.rows],
            "summaries": [summary._asdict() for summary in summarise(self.rows, self._peers)],
            "host_microseconds": {name: _finite(outcome.seconds * 1e6) for name, outcome in self.host_times.items()},
        }
        return (json.dumps(results, indent=1) + "\n").encode()

    def as_chart(self, suffix: str) -> bytes:
        from heedful._measure.chart import draw_chart

        return draw_chart(self.rows, self._rivals, self._heading, suffix)

    def _problems(self) -> dict[tuple[str, str], list[str]]:
        """The rows, by contender and by what went wrong."""
        problems = defaultdict(list)
        for row in self.rows:
            for name, outcome in row.outcomes.items():
                if outcome.refusal is not None:
                    problems[name, f"cannot run ({outcome.refusal})"].append(row.workload.name)
                elif not outcome.correct:
                    problems[name, "is WRONG"].append(f"{row.workload.name} (error {outcome.error:.1e})")
        return problems


def _clear_progress() -> None:
    if sys.stdout.isatty():
        print(CLEAR_LINE, end="")


def _rival_cell(row: Row, name: str) -> str:
    outcome, ratio = row.outcomes.get(name), row.ratio(name)
    if outcome is None:
        return ""
    if outcome.refusal is not None:
        return "cannot run"
    verdict = "WRONG" if not outcome.correct else "" if ratio is None else f"{ratio:.2f}x"
    return f"{microseconds(outcome.seconds)} {verdict:>6}"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no NaN


def _row_fields(row: Row) -> dict[str, Any]:
    workload = row.workload
    contenders: dict[str, dict[str, Any]] = {}
    for name, outcome in row.outcomes.items():
        if outcome.refusal is not None:
            contenders[name] = {"refusal": outcome.refusal}
            continue
        rate, unit = (workload.plain if name == PLAIN and workload.plain else workload).rate(outcome.seconds)
        contenders[name] = {"microseconds": outcome.seconds * 1e6, "rate": rate, "unit": unit}
        contenders[name] |= {"error": _finite(outcome.error), "correct": outcome.correct, "ratio": row.ratio(name)}
    fields = asdict(workload) | {"plain": workload.plain and workload.plain.name}
    return {"name": workload.name, "workload": fields, "kernel": row.kernel, "contenders": contenders}
