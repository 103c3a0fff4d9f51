"""Colors, layout and SVG export shared by all plots."""

import io
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GRAY = "#0072b2", "#e69f00", "#9aa3ad"


def style_axes(axes: Axes) -> Axes:
    """Hide the top and right spines of `axes`, add horizontal grid lines, and return `axes`."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#eceff1")
    axes.set_axisbelow(True)
    return axes


def create_panels(titles: list[str], max_columns: int = 3, row_height: float = 2.6) -> list[Axes]:
    """Create a figure with a subplot per title. `row_height` is in inches."""
    rows, columns = -(-len(titles) // max_columns), min(len(titles), max_columns)
    figure = Figure((9.6 * columns / max_columns, row_height * rows))
    width, height = figure.get_size_inches()
    # Fixed margins, because automatic layout would dominate the rendering time.
    figure.subplots_adjust(0.7 / width, 0.5 / height, 1 - 0.1 / width, 1 - 0.3 / height, 0.3, 0.45)
    panels = [style_axes(figure.add_subplot(rows, columns, i + 1)) for i in range(len(titles))]
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, size=10, loc="left", y=1)
        axes.tick_params(labelsize=8)
        axes.locator_params(nbins=5)
        axes.ticklabel_format(useOffset=False)  # the offset label would overlap the title
    return panels


def add_legend(axes: Axes) -> None:
    """Add a legend above the top right corner of `axes`, outside the data area."""
    style = {"borderaxespad": 0, "borderpad": 0.2, "columnspacing": 0.6, "handlelength": 1}
    axes.legend(
        loc="lower right", bbox_to_anchor=(1, 1), ncols=2, fontsize=8, frameon=False, **style
    )


def render_svg(artist: Figure | Axes) -> str:
    """Return the figure that contains `artist` as an `<svg>` element without metadata."""
    buffer, metadata = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    cast(Figure, artist.figure).savefig(buffer, format="svg", metadata=metadata)
    return "<svg" + buffer.getvalue().partition("<svg")[2]
