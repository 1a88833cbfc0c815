"""One row of the benchmark: heedful and its rivals on one workload, each checked and then timed."""

import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import heedful
from heedful._measure import timing
from heedful._measure.case import Case, random_case
from heedful._measure.device import Call, Device, UnavailableError
from heedful._measure.peers import Peer
from heedful._measure.reference import ROW_ALLOWANCE, Reference, output_bound, sampled_blocks
from heedful._measure.workload import KINDS, Workload

HEEDFUL = "heedful"
PLAIN = "plain"
"""heedful on the workload's plain counterpart."""

REFUSALS = (UnavailableError, ValueError, TypeError)
PEER_REFUSALS = (*REFUSALS, RuntimeError, AssertionError)


@dataclass
class Outcome:
    """A contender has a refusal, or all the rest."""

    refusal: str | None = None
    seconds: float = math.nan
    error: float = math.nan
    correct: bool = False


@dataclass
class Row:
    workload: Workload
    kernel: str | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def ratio(self, rival: str) -> float | None:
        """How many times as fast as the rival heedful is, if both are right."""
        ours, theirs = self.outcomes[HEEDFUL], self.outcomes.get(rival, Outcome())
        return theirs.seconds / ours.seconds if ours.correct and theirs.correct else None


class Summary(NamedTuple):
    kind: str
    peer: str
    rows: int
    geometric_mean: float
    worst_ratio: float
    worst_row: str


class _Data:
    def __init__(self, workload: Workload, device: Device) -> None:
        case = random_case(workload, device)
        self.reference = Reference(case, sampled_blocks(workload))
        self.copies = timing.cold_copies(case)


def measure_row(workload: Workload, device: Device, peers: Sequence[Peer], rounds: int, behind_addition: bool) -> Row:
    """A row that measures a feature is compared with its plain counterpart alone."""
    row = Row(workload)
    timers: dict[str, timing.Timer] = {}
    calls: dict[str, list[Call]] = {}  # a captured graph does not keep its inputs alive

    def enter(name: str, data: _Data, prepare: Callable[[Case], Call]) -> None:
        is_peer = name not in (HEEDFUL, PLAIN)
        refusals = PEER_REFUSALS if is_peer else REFUSALS
        try:
            calls[name] = [prepare(copy) for copy in data.copies]
            if behind_addition:
                calls[name] = [timing.behind_an_addition(device, call) for call in calls[name]]
            errors = data.reference.errors(calls[name][0]())
            timers[name] = timing.make_timer(device, calls[name])
        except refusals as refusal:
            row.outcomes[name] = Outcome(refusal=str(refusal).strip().partition("\n")[0] or type(refusal).__name__)
            return
        # A peer has not promised heedful's accuracy; it only has to compute the same thing.
        bound = output_bound(data.copies[0].workload) * (ROW_ALLOWANCE if is_peer else 1)
        row.outcomes[name] = Outcome(error=errors.overall, correct=errors.within(bound))

    data = _Data(workload, device)
    enter(HEEDFUL, data, Case.call)
    if HEEDFUL in timers:
        row.kernel = str(data.copies[0].explain())
        if workload.plain is not None:
            enter(PLAIN, _Data(workload.plain, device), Case.call)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns about each kernel that it passes over
        for peer in peers if workload.kind != "feature" else ():
            enter(peer.name, data, peer.call)
    for name, seconds in timing.median_seconds(timers, rounds).items():
        row.outcomes[name].seconds = seconds
    heedful.check_errors()
    return row


def measure_host_time(device: Device) -> dict[str, Outcome]:
    """Calls with next to no work in them, so that on the CPU too the time is that of getting to the kernel."""
    outcomes = {}
    for name, page_size in (("contiguous", None), ("paged", 16)):
        case = random_case(
            Workload(name, "decode", [[1, 1, 1]], 1, 1, 64, "float16", True, page_size=page_size), device
        )
        try:
            outcomes[name] = Outcome(seconds=timing.host_seconds(device, case.call()))
        except REFUSALS as refusal:
            outcomes[name] = Outcome(refusal=str(refusal))
    return outcomes


def summarise(rows: Sequence[Row], peers: Sequence[Peer]) -> list[Summary]:
    summaries = []
    for kind in KINDS:
        for peer in peers:
            ratios = {row.workload.name: row.ratio(peer.name) for row in rows if row.workload.kind == kind}
            if known := {name: ratio for name, ratio in ratios.items() if ratio is not None}:
                worst = min(known, key=known.__getitem__)
                mean = statistics.geometric_mean(known.values())
                summaries.append(Summary(kind, peer.name, len(known), mean, known[worst], worst))
    return summaries
