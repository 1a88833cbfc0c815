"""The benchmark's results as a table, as JSON and as a chart."""

import json
import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import heedful
from heedful._measure.benchmark import HEEDFUL, PLAIN, UNPLANNED, Outcome, Row
from heedful._measure.device import Device
from heedful._measure.peers import Peer
from heedful._measure.summaries import Ratios, by_family, by_kind_and_peer
from heedful._measure.workload import Workload
from heedful.cli.common import describe, format_rate, microseconds

RIVAL_WIDTH = 18
CLEAR_LINE = "\r\x1b[K"


class Report:
    def __init__(self, device: Device, peers: Sequence[Peer], rounds: int, behind_addition: bool, seed: int) -> None:
        self.rows: list[Row] = []
        self.host_times: dict[str, Outcome] = {}
        self._library, self._peers, self._rounds = device.library, peers, rounds
        self._device = device.info  # A GPU may not answer after a fault.
        self._behind_addition, self._seed = behind_addition, seed
        self._rivals = {peer.name: peer.title for peer in peers}
        self._heading = f"heedful {heedful.__version__} on {describe(self._device)}"
        self._name_width = 0

    def print_heading(self, workloads: Sequence[Workload]) -> None:
        has_traffic = any(workload.is_traffic for workload in workloads)
        if has_traffic:
            self._rivals[UNPLANNED] = "without a plan"
        if any(workload.plain for workload in workloads):
            self._rivals[PLAIN] = "plain row"
        self._name_width = max(len(workload.name) for workload in workloads) + 1
        print(f"{self._heading}; {self._library}")
        if has_traffic:
            print(f"Traffic of seed {self._seed}. Its times include a small addition before each call.")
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
        for family, ratios in by_family(self.rows):
            print(f"{family} against the best peer of each row: {_describe_ratios(ratios)}")
        for kind, peer, ratios in by_kind_and_peer(self.rows, self._peers):
            print(f"{kind} rows against {self._rivals[peer]}: {_describe_ratios(ratios)}")
        for name, outcome in self.host_times.items():
            cost = f"refused: {outcome.refusal}" if outcome.refusal else f"{microseconds(outcome.seconds)} us"
            print(f"host time of one Python call, {name}: {cost}")
        for (contender, problem), names in self._problems().items():
            print(f"{self._rivals.get(contender, contender)} {problem}: {', '.join(names)}")

    def as_json(self) -> bytes:
        results = {
            "heedful": heedful.__version__,
            "device": self._device._asdict(),
            "library": self._library,
            "rounds": self._rounds,
            "behind_addition": self._behind_addition,
            "seed": self._seed,
            "peers": {peer.name: peer.title for peer in self._peers},
            "rows": [_row_fields(row) for row in self.rows],
            "families": [{"family": family, **ratios._asdict()} for family, ratios in by_family(self.rows)],
            "summaries": [
                {"kind": kind, "peer": peer, **ratios._asdict()}
                for kind, peer, ratios in by_kind_and_peer(self.rows, self._peers)
            ],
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


def _describe_ratios(ratios: Ratios) -> str:
    return (
        f"geometric mean {ratios.geometric_mean:.3f}x over {ratios.rows} row{'s' * (ratios.rows != 1)}, "
        f"least {ratios.worst_ratio:.2f}x ({ratios.worst_row})"
    )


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
    return {
        "name": workload.name,
        "workload": fields,
        "kernel": row.kernel,
        "behind_addition": row.behind_addition,
        "contenders": contenders,
        "best_peer": row.best_peer,
        "ratio_to_best": row.ratio_to_best,
    }
