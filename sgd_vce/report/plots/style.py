"""What the figures share."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ...sweeps.grid import as_text

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
REFERENCE: Any = {"color": "0.25", "linestyle": ":", "linewidth": 1.2}


def prepared(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # It chooses a window system, which a report must not.

        ax = pyplot.subplots(layout="constrained")[1]
    if not ax.has_data():
        ax.set_prop_cycle(color=PALETTE)
    return ax


def band(ax: Axes, x: Any, y: Any, se: Any = 0, label: str | None = None, line: Any = None) -> Any:
    """Dots with two standard errors each way, on a line of their exact values. Gives the colour."""
    x, y = np.asarray(x), np.asarray(y)
    alone = line is None or (np.size(line) and np.isnan(line).all())
    (dots,) = prepared(ax).plot(x, y, "o-" if alone else "o", markersize=3, lw=1, label=label)
    colour, reach = dots.get_color(), 2 * np.asarray(se)
    ax.fill_between(x, y - reach, y + reach, color=colour, alpha=0.25, linewidth=0)
    if not alone and np.size(line):
        ax.plot(x, line, color=colour, linewidth=1)
    return colour


def plain_text(label: Any) -> str:
    """A user's label, short, and with no mathematics read into its dollar signs."""
    text = f"{label:.4g}" if isinstance(label, float) else as_text(label)
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return (text if len(text) <= 32 else text[:31] + "…").replace("$", r"\$")


def evenly(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))
