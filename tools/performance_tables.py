"""Prints the Markdown tables of docs/performance.md from the files that `heedful bench --json` wrote.

The rows of all files are pooled, so that several seeds give one mean. A ratio is heedful's speed over a rival's.
"""

import argparse
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Table = list[list[str]]
"""The first line holds the headings."""

KINDS = {"prefill": "Long prompts", "decode": "Decode", "mla": "MLA", "feature": "What a feature costs"}
SPARSE_FAMILIES = {"masks": "Prepared masks", "bare-masks": "Bare dense masks", "top-k": "Top-k"}


def figure(row: Row, contender: str, name: str) -> Any:
    """None if the contender did not run, or was wrong."""
    fields = row["contenders"].get(contender, {})
    return fields[name] if fields.get("correct") else None


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def mean(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    return ratio(statistics.geometric_mean(known)) if known else ""


def time(row: Row, contender: str = "heedful") -> str:
    microseconds = figure(row, contender, "microseconds")
    return "failed" if microseconds is None else f"{microseconds:.{0 if microseconds >= 1000 else 1}f}"


def rate(row: Row) -> str:
    value, unit = figure(row, "heedful", "rate"), figure(row, "heedful", "unit")
    if value is None:
        return ""
    if unit == "TFLOP/s" and value < 10:
        value, unit = value * 1e3, "GFLOP/s"
    return f"{value:.{0 if value >= 100 else 1}f} {unit}"


def families(rows: Sequence[Row]) -> Table:
    table = [["Family", "Rows", "Over the best peer", "Without a plan", "Worst row", "Its ratio"]]
    for family in dict.fromkeys(row["workload"]["family"] for row in rows):
        own = [row for row in rows if row["workload"]["family"] == family]
        if compared := [row for row in own if row["ratio_to_best"] is not None]:
            worst = min(compared, key=lambda row: row["ratio_to_best"])
            count = str(len(own)) if len(compared) == len(own) else f"{len(compared)} of {len(own)}"
            planned = mean(row["ratio_to_best"] for row in compared)
            unplanned = mean(
                row["ratio_to_best"] / gain for row in compared if (gain := figure(row, "unplanned", "ratio"))
            )
            table.append([family, count, planned, unplanned, worst["label"], ratio(worst["ratio_to_best"])])
    return table


def losses(rows: Sequence[Row], titles: dict[str, str], below: float) -> Table:
    table = [["Row", "µs", "Best peer", "Its µs", "Ratio"]]
    lost = [row for row in rows if row["ratio_to_best"] is not None and row["ratio_to_best"] < below]
    for row in sorted(lost, key=lambda row: row["ratio_to_best"]):
        peer = row["best_peer"]
        table.append([row["label"], time(row), titles[peer], time(row, peer), ratio(row["ratio_to_best"])])
    return table


def row_by_row(rows: Sequence[Row], titles: dict[str, str], *, with_means: bool) -> Table:
    rivals = [name for name in titles if any(figure(row, name, "ratio") for row in rows)]
    table = [["Row", "µs", "Rate", *(titles[name] for name in rivals)]]
    for row in rows:
        table.append([row["label"], time(row), rate(row), *(ratio(figure(row, name, "ratio")) for name in rivals)])
    if with_means and rows and rivals:
        table.append(["Geometric mean", "", "", *(mean(figure(row, name, "ratio") for row in rows) for name in rivals)])
    return table


def tables(results: Sequence[dict[str, Any]], below: float) -> Iterator[tuple[str, Table]]:
    titles = {name: title for result in results for name, title in result["peers"].items()}
    has_seeds = len({result["seed"] for result in results}) > 1
    traffic, sparse, others = [], [], []
    for result in results:
        for row in result["rows"]:
            if row["workload"]["family"] in SPARSE_FAMILIES:
                sparse.append(row | {"label": f"`{row['name']}`"})
            elif row["workload"]["family"]:
                traffic.append(row | {"label": f"`{row['name']}`" + f", seed {result['seed']}" * has_seeds})
            else:
                others.append(row | {"label": f"`{row['name']}`"})
    yield "Traffic", families(traffic)
    yield "Losses on traffic", losses(traffic, titles, below)
    for kind, title in KINDS.items():
        own = [row for row in others if row["workload"]["kind"] == kind]
        is_feature = kind == "feature"
        yield title, row_by_row(own, {"plain": "Plain row"} if is_feature else titles, with_means=not is_feature)
    for family, title in SPARSE_FAMILIES.items():
        own = [row for row in sparse if row["workload"]["family"] == family]
        yield title, row_by_row(own, titles | {"plain": "Plain row"}, with_means=True)


def markdown(table: Table) -> str:
    headings, *lines = table
    rules = ["---" if heading in ("Family", "Row", "Worst row", "Best peer") else "---:" for heading in headings]
    return "\n".join(f"| {' | '.join(cells)} |".replace("  ", " ") for cells in (headings, rules, *lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--below", type=float, default=1.0, help="list the traffic under this ratio (default: 1)")
    arguments = parser.parse_args()
    found = tables([json.loads(path.read_text()) for path in arguments.files], arguments.below)
    print("\n\n".join(f"### {title}\n\n{markdown(table)}" for title, table in found if len(table) > 1))


if __name__ == "__main__":
    main()
