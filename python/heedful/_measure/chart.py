"""The benchmark as a chart: a panel for each family or kind of row, with each rival's speed over heedful's."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from heedful._measure.benchmark import HEEDFUL, Row

SUFFIXES = (".png", ".svg", ".pdf")
MARKERS = "os^Dv"
MAX_COLUMNS = 4


def draw_chart(rows: Sequence[Row], rivals: dict[str, str], heading: str, suffix: str) -> bytes:
    """`rivals` has each one's title. Only results that were right are drawn."""
    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(row.workload.family or row.workload.kind, []).append(row)
    sizes = [len(own) for own in panels.values()]
    columns = min(len(panels), MAX_COLUMNS)
    heights = [1 + 0.2 * max(sizes[first : first + columns]) for first in range(0, len(panels), columns)]
    figure = Figure(figsize=(max(4 * columns, 8), 0.5 + sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    marks: dict[str, Line2D] = {}
    for place, (title, own) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[place])
        marks |= _draw_panel(axes, own, rivals)
        axes.set_title(title, fontsize=10)
    figure.suptitle(heading, fontsize=9)
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks), frameon=False)
    image = io.BytesIO()
    figure.savefig(image, format=suffix.removeprefix("."), dpi=120)
    return image.getvalue()


def _draw_panel(axes: Axes, rows: Sequence[Row], rivals: dict[str, str]) -> dict[str, Line2D]:
    """Returns what the legend should show."""
    marks = {HEEDFUL: axes.axvline(1, color="black")}
    for index, (name, title) in enumerate(rivals.items()):
        shares = {place: 1 / ratio for place, row in enumerate(rows) if (ratio := row.ratio(name))}
        if shares:
            style = f"C{index}{MARKERS[index % len(MARKERS)]}"
            (marks[title],) = axes.plot(list(shares.values()), list(shares), style, markersize=5)
    axes.set_yticks(range(len(rows)), [row.workload.name for row in rows], fontsize=8)
    axes.set(xlim=(0, max(axes.get_xlim()[1], 1.1)), ylim=(len(rows) - 0.5, -0.5), xlabel="speed over heedful's")
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return marks
