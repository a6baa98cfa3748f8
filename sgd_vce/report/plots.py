"""Plots of single paths, of their distribution and of a gain's column sums, and the shared style.

The plots of a sweep's estimates are in `estimate_plots`, so that these load no xarray or pandas.
"""

from collections.abc import Sequence
from colorsys import hsv_to_rgb
from math import ceil, erf
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ..core.arrays import NDArray
from ..engine.results import Run
from ..model.errors import ErrorProcess
from ..theory.weights import column_sums

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
# Axes that are drawn on again and again go on to these, whose hues are a golden angle apart.
_MORE_COLOURS = [hsv_to_rgb((0.75 + 0.382 * k) % 1, 0.8, 0.5 + 0.15 * (k % 3)) for k in range(500)]
REFERENCE: Any = {"color": "0.25", "linestyle": ":", "linewidth": 1.2}
_ESTIMATE = "estimate ± 2 s.e."
# What each kind of line looks like, under the words that a legend has for it.
_KINDS: dict[str, Any] = {
    _ESTIMATE: {"marker": "o", "markersize": 3, "linestyle": ""},
    "exact": {"linewidth": 1},
    "linearised": {"linewidth": 1},
    "limit": {"linestyle": ":", "linewidth": 1.2},
    "Theorem 1's bound": {"linestyle": "--", "linewidth": 1},
    "recursive bound": {"linestyle": "-.", "linewidth": 1},
}
_MOST_LEGEND_ROWS = 18


def plot_trajectories(run: Run, *, ax: Axes | None = None) -> Axes:
    """Plot ‖θ_t − θ*‖² against t on the kept paths, with its mean over all the paths.

    Args:
        run: from `simulate` with `trajectories=` above 0.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if the run kept no trajectories.
    """
    if not isinstance(run, Run):
        raise ValueError("run is not from simulate; plot a sweep's `last` with xarray instead")
    if not len(run.trajectories.last):
        raise ValueError("run has no trajectories; call simulate with trajectories=10, say")
    ax = prepare_axes(ax)
    history = run.history
    deviations = np.asarray(run.trajectories.last) - np.asarray(run.state.dynamics.minimizer)
    squares = (deviations**2).sum(2).T
    # A logarithmic scale has no place for 0.
    mean, squares = (np.where(x > 0, x, np.nan) for x in (history.mse_last, squares))
    draw_band(ax, history.t, mean, history.mse_last_se, "mean over all paths")
    lines = ax.plot(history.t, squares, color="0.6", linewidth=0.5, zorder=0)
    lines[0].set_label("single paths")
    ax.set(xscale="log", yscale="log", xlabel="t", ylabel="squared error of the last iterate")
    add_legend(ax)
    return ax


def plot_normality(
    scores: Float[NDArray, " paths"], *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the density of standardised values beside that of the standard normal.

    Args:
        scores: one value for each path, of shape (paths,). The plot spans −4 to 4.
        label: a name for the legend.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if a score is NaN.
    """
    scores = np.ravel(scores)
    if np.isnan(scores).any():
        raise ValueError("scores has NaN, as diverged paths give; plot a run that has none")
    ax = prepare_axes(ax)
    edges = np.linspace(-4, 4, 33)
    centres = (edges[1:] + edges[:-1]) / 2
    width = edges[1] - edges[0]
    if not ax.has_data():  # Several sets of scores share one normal curve.
        normal = np.diff([erf(edge / 2**0.5) / 2 for edge in edges]) / width
        ax.plot(centres, normal, label="standard normal", **REFERENCE)
    shares = np.histogram(scores, edges)[0] / len(scores)
    se = np.sqrt(shares * (1 - shares) / len(scores))
    draw_band(ax, centres, shares / width, se / width, label)
    ax.set(xlabel="standard deviations", ylabel="density")
    add_legend(ax)
    return ax


def plot_kernel(
    error: ErrorProcess, steps: int, *, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the total weight k_{T,s} of each innovation against s / T. The flatter, the better.

    Args:
        error: a gain, or a `Weights`.
        steps: the horizon T.
        label: a name for the legend.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        HypothesisError: if the error's weights are not known.
    """
    ax = prepare_axes(ax)
    times = np.unique(np.linspace(1, steps, 400).round())
    weights = np.reshape(column_sums(error, steps, times), (len(times), -1))
    ax.plot(times / steps, weights, label=label)
    ax.set(xlabel="s / T", ylabel="total weight of the innovation at s")
    add_legend(ax)
    return ax


# What the figures share


def prepare_axes(ax: Axes | None) -> Axes:
    """Return these axes, or those of a new figure, with the palette if they are still empty."""
    if ax is None:
        from matplotlib import pyplot  # It chooses a window system, which a report must not.

        _, ax = pyplot.subplots(layout="constrained")
    if not ax.has_data():
        ax.set_prop_cycle(color=[*PALETTE, *_MORE_COLOURS])
    return ax


def draw_band(
    ax: Axes,
    x: Any,
    y: Any,
    se: Any = 0,
    label: str | None = None,
    line: Any = None,
    kind: str = "exact",
) -> Any:
    """Draw dots ± two standard errors on a `line` of their exact values, and return the colour.

    The dots are joined if the line is None or all NaN. An empty line leaves them bare.
    """
    x, y = np.asarray(x), np.asarray(y)
    joins_dots = line is None or (np.size(line) > 0 and np.isnan(line).all())
    style = "o-" if joins_dots else "o"
    (dots,) = prepare_axes(ax).plot(x, y, style, markersize=3, lw=1, label=label)
    colour = dots.get_color()
    reach = 2 * np.asarray(se)
    ax.fill_between(x, y - reach, y + reach, color=colour, alpha=0.25, linewidth=0)
    vars(dots)["kind"] = _ESTIMATE if np.any(reach) else None  # for the legend
    if not joins_dots:
        draw_curve(ax, x, line, kind, colour)
    return colour


def draw_curve(ax: Axes, x: Any, y: Any, kind: str, colour: Any) -> None:
    """Draw a line of one of the `_KINDS`, unless it has no finite value."""
    if np.isfinite(y).any():
        (line,) = ax.plot(x, y, color=colour, **_KINDS[kind])
        vars(line)["kind"] = kind  # for the legend


def add_legend(ax: Axes, others: Sequence[Axes] = ()) -> None:
    """Add a legend of the labels, and then of what each kind of line means, here or in `others`."""
    drawn = {getattr(line, "kind", None) for panel in (ax, *others) for line in panel.lines}
    handles, _ = ax.get_legend_handles_labels()
    handles += [Line2D([], [], color="0.25", label=x, **_KINDS[x]) for x in _KINDS if x in drawn]
    if not handles:
        return
    ax.legend(
        handles=handles,
        ncols=ceil(len(handles) / _MOST_LEGEND_ROWS),
        fontsize="small",
        frameon=False,
        # It goes beside the axes, where it covers nothing.
        loc="upper left",
        bbox_to_anchor=(1.02, 1),
        borderaxespad=0,
    )
    figure = ax.figure.figure  # the whole figure, even if the axes are in a subfigure
    if figure.get_layout_engine() is None:
        figure.set_layout_engine("tight")  # or the legend would fall off the page
