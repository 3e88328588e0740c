"""Charts as inline SVG. Titles and legends are left to the page, where users' names stay text."""

import contextlib
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from surefoot.runs.curves import Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_DASHES = ("solid", "dashed", "dotted")
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "axes.grid": True,
    "axes.titley": 1.0,
    "grid.color": "#ececec",
    "xtick.bottom": False,
    "ytick.left": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_STYLE_LOCK = threading.RLock()
"""matplotlib's settings are global, so only one thread draws at a time."""


def line_style(index: int) -> tuple[str, str]:
    """The colour and dash of the `index`th line, in words that matplotlib and CSS both know."""
    return COLORS[index % len(COLORS)], _DASHES[index // len(COLORS) % len(_DASHES)]


def draw(paint: Callable[["Axes"], None], *, large: bool = False, square: bool = False) -> str:
    width, height = (6.0, 3.4) if large else (4.0, 2.5)
    height = width if square else height
    with _own_style():
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(width, height))
        axes = figure.add_axes((0.7 / width, 0.5 / height, 1 - 0.9 / width, 1 - 0.7 / height))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5 if large else 4, steps=[1, 2, 2.5, 5, 10]))
        # The margins are fixed, and placing the labels by their neighbours takes a quarter longer.
        axes.xaxis.set_label_coords(0.5, -0.26 / (height - 0.7))
        axes.yaxis.set_label_coords(-0.52 / (width - 0.9), 0.5)
        paint(axes)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    text = svg.getvalue()
    return text[text.index("<svg") :]


@contextlib.contextmanager
def _own_style() -> Iterator[None]:
    """Our style over matplotlib's defaults. The user's settings neither apply nor change."""
    with _STYLE_LOCK:
        if "matplotlib" not in sys.modules:
            _import_matplotlib()
        from matplotlib import style

        with style.context(["default", _STYLE]):
            yield


def _import_matplotlib() -> None:
    """The import fails if MPLBACKEND names a missing backend, as in a command run from Jupyter."""
    backend = os.environ.pop("MPLBACKEND", None)
    try:
        import matplotlib
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend
    if backend:
        with contextlib.suppress(ValueError):
            matplotlib.rcParams["backend"] = backend


def paint_lines(curves: Mapping[int, Curve], x: str, axes: "Axes") -> None:
    """Curves against a count, each in the style of its index and with its interval shaded."""
    for index, (steps, values, margins) in curves.items():
        color, dash = line_style(index)
        marker = "o" if len(steps) <= 20 else ""
        axes.plot(steps, values, color=color, linestyle=dash, marker=marker, markersize=3.5)
        if margins is None:
            continue
        if len(steps) == 1:
            axes.errorbar(steps, values, margins, color=color, capsize=4, linewidth=1)
        else:
            axes.fill_between(
                steps, values - margins, values + margins, color=color, alpha=0.15, lw=0
            )
    count_along(axes, x)


def count_along(axes: "Axes", name: str) -> None:
    """Make the horizontal axis a count from 0."""
    from matplotlib.ticker import EngFormatter

    axes.set_xlim(0, max(axes.get_xlim()[1], 1.04 * axes.dataLim.x1))
    axes.set_xlabel(name)
    axes.locator_params("x", integer=True)
    prefixed = EngFormatter(sep="")  # Not below 1, where 20m seconds would read as minutes.
    axes.xaxis.set_major_formatter(lambda x, _: prefixed(x) if x >= 1 else f"{x:g}")
