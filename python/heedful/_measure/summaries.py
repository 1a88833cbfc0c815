"""The geometric mean and the worst row of each group of the benchmark's rows."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from heedful._measure.benchmark import Row
from heedful._measure.peers import Peer
from heedful._measure.workload import KINDS


class Ratios(NamedTuple):
    rows: int
    geometric_mean: float
    worst_ratio: float
    worst_row: str


def by_kind_and_peer(rows: Sequence[Row], peers: Sequence[Peer]) -> Iterator[tuple[str, str, Ratios]]:
    for kind in KINDS:
        own = [row for row in rows if row.workload.kind == kind]
        for peer in peers:
            if ratios := _summarise({row.workload.name: row.ratio(peer.name) for row in own}):
                yield kind, peer.name, ratios


def by_family(rows: Sequence[Row]) -> Iterator[tuple[str, Ratios]]:
    """Each row of a family is set against its own best peer."""
    for family in dict.fromkeys(row.workload.family for row in rows if row.workload.family):
        own = [row for row in rows if row.workload.family == family]
        if ratios := _summarise({row.workload.name: row.ratio_to_best for row in own}):
            yield family, ratios


def _summarise(ratios: dict[str, float | None]) -> Ratios | None:
    known = {name: ratio for name, ratio in ratios.items() if ratio is not None}
    if not known:
        return None
    worst = min(known, key=known.__getitem__)
    return Ratios(len(known), statistics.geometric_mean(known.values()), known[worst], worst)
