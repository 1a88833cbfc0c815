"""The benchmark as a bar chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from heedful._measure.benchmark import Row

SUFFIXES = (".png", ".svg", ".pdf")


def draw_chart(rows: Sequence[Row], titles: dict[str, str], heading: str, path: Path) -> None:
    """One bar for each contender in `titles` that was right, as a share of the fastest one's speed on that row."""
    figure = Figure(figsize=(9, 1.5 + len(rows) * (0.12 * len(titles) + 0.1)), layout="constrained")
    axes = figure.subplots()
    labelled = set()
    for place, row in enumerate(rows):
        seconds = {name: outcome.seconds for name, outcome in row.outcomes.items() if outcome.correct}
        thickness = 0.8 / len(titles)
        for index, name in enumerate(seconds):
            bars = axes.barh(
                place + (index - (len(seconds) - 1) / 2) * thickness,
                min(seconds.values()) / seconds[name],
                thickness,
                color=f"C{list(titles).index(name)}",
                label=None if name in labelled else titles[name],
            )
            axes.bar_label(bars, [f"{seconds[name] * 1e6:,.1f} µs"], padding=3, fontsize=7)
            labelled.add(name)
    axes.set_yticks(range(len(rows)), [row.workload.name for row in rows])
    axes.set(xlim=(0, 1.12), ylim=(len(rows) - 0.5, -0.5), xlabel="speed relative to the row's fastest", title=heading)
    axes.spines[["top", "right"]].set_visible(False)
    if labelled:
        figure.legend(loc="outside lower center", ncols=len(labelled), frameon=False)
    figure.savefig(path, dpi=150)
