"""Single paths, their distribution, and a gain's column sums."""

from math import erf

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from ...core.shapes import NDArray
from ...engine.results import Run
from ...model.errors import ErrorProcess
from ...theory.kernels.weights import column_sums
from .style import REFERENCE, band, legend, prepared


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
    if not len(run.trajectories.last):
        raise ValueError("run has no trajectories; call simulate with trajectories=10, say")
    ax, history = prepared(ax), run.history
    deviations = np.asarray(run.trajectories.last) - np.asarray(run.state.dynamics.minimizer)
    mean, each = (np.where(x > 0, x, np.nan) for x in (history.mse_last, (deviations**2).sum(2).T))
    band(ax, history.t, mean, history.mse_last_se, "mean over all paths")
    ax.plot(history.t, each, color="0.6", linewidth=0.5, zorder=0)[0].set_label("single paths")
    ax.set(xscale="log", yscale="log", xlabel="t", ylabel="squared error of the last iterate")
    legend(ax)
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
    if np.isnan(scores := np.ravel(scores)).any():
        raise ValueError("scores has NaN, as diverged paths give; plot a run that has none")
    ax, edges = prepared(ax), np.linspace(-4, 4, 33)
    centres, width = (edges[1:] + edges[:-1]) / 2, edges[1] - edges[0]
    if not ax.has_data():
        normal = np.diff([erf(edge / 2**0.5) / 2 for edge in edges]) / width
        ax.plot(centres, normal, label="standard normal", **REFERENCE)
    shares = np.histogram(scores, edges)[0] / len(scores)
    band(ax, centres, shares / width, np.sqrt(shares * (1 - shares) / len(scores)) / width, label)
    ax.set(xlabel="standard deviations", ylabel="density")
    legend(ax)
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
    ax, times = prepared(ax), np.unique(np.linspace(1, steps, 400).round())
    ax.plot(
        times / steps, np.reshape(column_sums(error, steps, times), (len(times), -1)), label=label
    )
    ax.set(xlabel="s / T", ylabel="total weight of the innovation at s")
    legend(ax)
    return ax
