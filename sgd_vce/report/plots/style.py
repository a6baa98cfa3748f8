"""What the figures share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ...sweeps.labels import as_text

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
REFERENCE: Any = {"color": "0.25", "linestyle": ":", "linewidth": 1.2}
# What each kind of line looks like, under the words that a legend has for it.
KINDS: dict[str, Any] = {
    "estimate ± 2 s.e.": {"marker": "o", "markersize": 3, "linestyle": ""},
    "exact": {"linewidth": 1},
    "linearised": {"linewidth": 1},
    "limit": {"linestyle": ":", "linewidth": 1.2},
    "Theorem 1's bound": {"linestyle": "--", "linewidth": 1},
    "recursive bound": {"linestyle": "-.", "linewidth": 1},
}
_ESTIMATE, _MOST_LEGEND_ROWS = next(iter(KINDS)), 18


def prepared(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # It chooses a window system, which a report must not.

        ax = pyplot.subplots(layout="constrained")[1]
    if not ax.has_data():
        ax.set_prop_cycle(color=PALETTE)
    return ax


def band(
    ax: Axes,
    x: Any,
    y: Any,
    se: Any = 0,
    label: str | None = None,
    line: Any = None,
    kind: str = "exact",
) -> Any:
    """Dots with two standard errors each way, on a line of their exact values. Gives the colour."""
    x, y = np.asarray(x), np.asarray(y)
    alone = line is None or (np.size(line) and np.isnan(line).all())
    (dots,) = prepared(ax).plot(x, y, "o-" if alone else "o", markersize=3, lw=1, label=label)
    colour, reach = dots.get_color(), 2 * np.asarray(se)
    ax.fill_between(x, y - reach, y + reach, color=colour, alpha=0.25, linewidth=0)
    vars(dots)["kind"] = _ESTIMATE if np.any(reach) else None
    if not alone and np.size(line):
        curve(ax, x, line, kind, colour)
    return colour


def curve(ax: Axes, x: Any, y: Any, kind: str, colour: Any) -> None:
    """A line of one of the `KINDS`, unless it has no finite value."""
    if np.isfinite(y).any():
        (line,) = ax.plot(x, y, color=colour, **KINDS[kind])
        vars(line)["kind"] = kind


def legend(ax: Axes) -> None:
    """Beside the axes, where it covers nothing. After the labels, it says what the lines mean."""
    drawn = {getattr(line, "kind", None) for line in ax.lines}
    keys = [Line2D([], [], color="0.25", label=x, **KINDS[x]) for x in KINDS if x in drawn]
    if handles := ax.get_legend_handles_labels()[0] + keys:
        beside: Any = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "borderaxespad": 0}
        columns = -(-len(handles) // _MOST_LEGEND_ROWS)
        ax.legend(handles=handles, ncols=columns, fontsize="small", frameon=False, **beside)
        if (figure := ax.figure.figure).get_layout_engine() is None:
            figure.set_layout_engine("tight")  # or the legend would fall off the page


def plain_text(label: Any) -> str:
    """A user's label, short, and with no mathematics read into its dollar signs."""
    text = f"{label:.4g}" if isinstance(label, float) else as_text(label)
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return (text if len(text) <= 32 else text[:31] + "…").replace("$", r"\$")


def evenly(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))
