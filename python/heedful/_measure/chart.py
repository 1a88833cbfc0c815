"""The benchmark as a chart: a panel for each kind of row, with each rival's speed as a share of heedful's."""

import io
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from heedful._measure.benchmark import HEEDFUL, Row
from heedful._measure.workload import KINDS

SUFFIXES = (".png", ".svg", ".pdf")
MARKERS = "os^Dv"


def draw_chart(rows: Sequence[Row], rivals: dict[str, str], heading: str, suffix: str) -> bytes:
    """`rivals` has each one's title. Only results that were right are drawn."""
    panels = {kind: own for kind in KINDS if (own := [row for row in rows if row.workload.kind == kind])}
    height = 1.5 + 0.2 * max(map(len, panels.values()))
    figure = Figure(figsize=(max(4 * len(panels), 8), height), layout="constrained")
    marks: dict[str, Line2D] = {}
    for axes, (kind, own) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        marks |= _draw_panel(axes, own, rivals)
        axes.set_title(kind, fontsize=10)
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
