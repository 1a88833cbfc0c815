"""One row of the benchmark: heedful and its rivals on one workload, each checked and then timed."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import heedful
from heedful._measure import timing
from heedful._measure.case import Case, random_case
from heedful._measure.device import Call, Device
from heedful._measure.peers import Peer
from heedful._measure.reference import Reference, extreme_blocks, output_bound, peer_bound, sampled_blocks
from heedful._measure.workload import Workload

HEEDFUL = "heedful"
UNPLANNED = "unplanned"
"""heedful without the plan that it has on traffic."""
PLAIN = "plain"
"""heedful on the workload's plain counterpart."""
OURS = (HEEDFUL, UNPLANNED, PLAIN)


@dataclass
class Outcome:
    """A contender has a refusal, which is whatever it raised, or all the rest."""

    refusal: str | None = None
    seconds: float = math.nan
    error: float = math.nan
    correct: bool = False


@dataclass
class Row:
    workload: Workload
    behind_addition: bool
    kernel: str | None = None
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def ratio(self, rival: str) -> float | None:
        """How many times as fast as the rival heedful is, if both are right."""
        ours, theirs = self.outcomes[HEEDFUL], self.outcomes.get(rival, Outcome())
        return theirs.seconds / ours.seconds if ours.correct and theirs.correct else None

    @property
    def best_peer(self) -> str | None:
        """The fastest of the peers that are right."""
        right = [name for name, outcome in self.outcomes.items() if outcome.correct and name not in OURS]
        return min(right, key=lambda name: self.outcomes[name].seconds, default=None)

    @property
    def ratio_to_best(self) -> float | None:
        return None if self.best_peer is None else self.ratio(self.best_peer)


class _Data:
    def __init__(self, workload: Workload, device: Device) -> None:
        case = random_case(workload, device)
        if workload.is_traffic or (workload.is_sparse and device.kind == "cuda"):
            from heedful._measure.torch_reference import TorchBlockData

            self.reference = Reference(case, extreme_blocks(workload), TorchBlockData)
        else:
            self.reference = Reference(case, sampled_blocks(workload))
        self.copies = timing.cold_copies(case)


def measure_row(workload: Workload, device: Device, peers: Sequence[Peer], rounds: int, behind_addition: bool) -> Row:
    """A row that measures a feature is compared with its plain counterpart alone."""
    # Back to back, a GPU would overlap one short step with the next, as it never can in a model.
    is_gpu_step = device.kind == "cuda" and (workload.plain or workload).kind != "prefill"
    row = Row(workload, behind_addition or is_gpu_step or workload.is_traffic)
    with _recording_failure(row.outcomes, HEEDFUL):
        try:
            _compete(row, device, peers if workload.kind != "feature" else (), rounds)
        except Exception:  # The contenders that had entered have no times.
            row.outcomes.clear()
            raise
    return row


def _compete(row: Row, device: Device, peers: Sequence[Peer], rounds: int) -> None:
    workload = row.workload
    pace = timing.TRAFFIC_PACE if workload.is_traffic else timing.PACE
    timers: dict[str, timing.Timer] = {}
    calls: dict[str, list[Call]] = {}  # a captured graph does not keep its inputs alive

    def enter(name: str, data: _Data, prepare: Callable[[Sequence[Case]], list[Call]]) -> None:
        with _recording_failure(row.outcomes, name):
            calls[name] = prepare(data.copies)
            if row.behind_addition:
                calls[name] = timing.behind_an_addition(device, calls[name])
            errors = data.reference.errors(calls[name][0]())
            timers[name] = timing.make_timer(device, calls[name], pace)
            bound = (output_bound if name in OURS else peer_bound)(data.copies[0].workload)
            row.outcomes[name] = Outcome(error=errors.overall, correct=errors.within(bound))

    data = _Data(workload, device)
    enter(HEEDFUL, data, _planned_calls if workload.is_traffic else _unplanned_calls)
    if HEEDFUL in timers:
        row.kernel = str(data.copies[0].explain())
        if workload.plain is not None:
            enter(PLAIN, _Data(workload.plain, device), _unplanned_calls)
    if workload.is_traffic:
        enter(UNPLANNED, data, _unplanned_calls)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns about each kernel that it passes over
        for peer in peers:
            if peer.competes_on(workload):
                enter(peer.name, data, peer.calls)
    for name, seconds in timing.median_seconds(timers, rounds).items():
        row.outcomes[name].seconds = seconds
    heedful.check_errors()


def _planned_calls(copies: Sequence[Case]) -> list[Call]:
    plan = copies[0].plan()
    return [copy.call(plan=plan) for copy in copies]


def _unplanned_calls(copies: Sequence[Case]) -> list[Call]:
    return [copy.call() for copy in copies]


@contextmanager
def _recording_failure(outcomes: dict[str, Outcome], name: str) -> Iterator[None]:
    """Libraries raise errors of every type, and none may cost the other results. Lack of host memory ends the run."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        outcomes[name] = Outcome(refusal=str(error).strip().partition("\n")[0] or type(error).__name__)


def measure_host_time(device: Device) -> dict[str, Outcome]:
    """Calls with next to no work in them, so that on the CPU too the time is that of getting to the kernel."""
    outcomes: dict[str, Outcome] = {}
    for name, page_size in (("contiguous", None), ("paged", 16)):
        workload = Workload(name, "decode", [[1, 1, 1]], 1, 1, 64, "float16", True, page_size=page_size)
        with _recording_failure(outcomes, name):
            outcomes[name] = Outcome(seconds=timing.host_seconds(device, random_case(workload, device).call()))
    return outcomes
