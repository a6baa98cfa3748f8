"""TODO"""

from collections.abc import Iterator
from math import erf
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.lines import Line2D

from ..core.arrays import NDArray
from ..core.inputs import brief
from ..engine.results import Run
from ..model.errors import ErrorProcess
from ..statistics.intervals import Coverage
from ..statistics.statistic import results_of, stacked
from ..sweeps.dataset import PAIRED, at_horizon, axes_of, estimates_of
from ..sweeps.grid import as_text
from ..theory.weights import column_sums
from .table import BOUNDS, symbols_of

# SECTION: What the figures share.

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


# SECTION: Single paths, their distribution, and a gain's column sums.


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


# SECTION: Estimates against time, along an axis, and over two axes.

_MOST_TICKS, _MOST_WRITTEN = 12, 8


def plot_history(
    results: Run | xr.Dataset,
    name: str = "mse_average",
    *,
    power: float = 0,
    entry: int | tuple[int, int] = 0,
    bounds: bool = False,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """An estimate against t, with a band of two standard errors, for a run or each cell of a sweep.

    A sweep adds its exact or linearised values as lines, and its limits as dotted ones. "coverage"
    and "length" have a curve for each interval, and the nominal level is dotted.

    Args:
        results: a `Run`, or a sweep's Dataset.
        name: one of the estimates.
        power: multiply by n to this power, where n is t less the burn-in.
        entry: of a vector or a matrix; one index means the diagonal.
        bounds: also draw Theorem 1's bound and the recursive bound, for a sweep's "mse_last".
        label: a name for the legend.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if `name` is not an estimate, or the results have no such bounds.
    """
    ax, results = prepared(ax), _as_dataset(results)
    series = _series(results, name, power, entry, bounds)
    if name in PAIRED or name == "mse_error":  # on a logarithmic scale
        series = series.assign({x: series[x].where(series[x] > 0) for x in ("value", "exact")})
    for own_label, cell in _cells(series, _curves_of(results, name)):
        _draw(ax, cell.t, cell, label, own_label)
    ax.set(xscale="log" if series.value.notnull().any() else "linear", xlabel="t")
    if (name in PAIRED or name == "mse_error") and (series.value > 0).any():
        ax.set_yscale("log")
    return _finished(ax, results, name, power)


def plot_axis(
    results: xr.Dataset,
    axis: str,
    name: str = "mse_average",
    *,
    power: float = 0,
    entry: int | tuple[int, int] = 0,
    bounds: bool = False,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot an estimate at the horizon against one axis of a sweep.

    There is one curve for each combination of the other axes.

    Args:
        results: a sweep's Dataset.
        axis: the sweep's axis to put along x, such as "error.c".
        name: the estimate to draw, such as "mse_last" or "coverage".
        power: multiply by n to this power, where n is t less the burn-in.
        entry: which entry of a vector or a matrix to draw. For a matrix, one index means the
            diagonal.
        bounds: also draw Theorem 1's bound and the recursive bound, for a sweep's "mse_last".
        label: a name for the legend.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if `axis` or `name` is unknown, or the results have no such bounds.
    """
    axes = axes_of(results := _as_dataset(results))
    if axis not in axes:
        raise ValueError(
            f"axis is {brief(axis)}; give one of {', '.join(axes) or 'a sweep’s axes'}"
        )
    ax, series, x = prepared(ax), _final(results, name, power, entry, bounds), results[axis].values
    if x.dtype.kind in "OU":
        ax.set_xticks(np.arange(len(x)), [plain_text(each) for each in x])
        x = np.arange(len(x))
    order, others = x.argsort(), [a for a in _curves_of(results, name) if a != axis]
    series["short"], note = _short_horizons(results, series.t)
    for own_label, cell in _cells(series.isel({axis: order}), others):
        _draw(ax, x[order], cell, label, own_label)
        short, heights = cell.short.values, cell.value.fillna(cell.exact).values
        for point in zip(x[order][short], heights[short], strict=True):
            ax.annotate("*", point, (3, 3), textcoords="offset points")
    ax.set_xlabel(symbols_of(axes)[axis] + note)
    if bounds and (series.value > 0).any():
        ax.set_yscale("log")
    return _finished(ax, results, name, power)


def plot_heat_map(
    results: xr.Dataset,
    name: str = "mse_average",
    *,
    power: float = 0,
    entry: int | tuple[int, int] = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot an estimate at the horizon over a sweep's two axes. The first is vertical.

    Args:
        results: a sweep's Dataset with exactly two axes. Drop others with `results.sel`.
        name: the estimate to draw, such as "mse_last" or "coverage".
        power: multiply by n to this power, where n is t less the burn-in.
        entry: which entry of a vector or a matrix to draw. For a matrix, one index means the
            diagonal.
        ax: the Matplotlib axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if `name` is unknown, or there are not exactly two axes.
    """
    if len(axes := axes_of(results := _as_dataset(results))) != 2:
        raise ValueError(f"results has the axes {axes}; select with .sel until two are left")
    final = _final(results, name, power, entry).value
    for extra in _curves_of(results, name)[2:]:
        raise ValueError(f"{name} also has the dimension {extra}; select one with .sel")
    ax, values = prepared(ax), final.transpose(*axes).values
    known = values[np.isfinite(values)]
    norm = LogNorm() if known.size and known.max() > 10 * known.min() > 0 else Normalize()
    image = ax.imshow(values, "viridis", norm, aspect="auto", origin="lower")
    upwards, across = symbols_of(axes).values()
    short, note = _short_horizons(results, final.t)
    across += note
    ax.set(title=_quantity(results, name, power), ylabel=upwards, xlabel=across, facecolor="0.85")
    for i, j in np.argwhere(short.transpose(*axes).values).tolist():
        colour = "white" if np.isfinite(values[i, j]) and norm(values[i, j]) < 0.6 else "black"
        ax.text(j + 0.45, i + 0.45, "*", color=colour, ha="right", va="top")
    for ticks, axis in zip((ax.yaxis, ax.xaxis), axes, strict=True):
        shown = evenly(results.sizes[axis], _MOST_TICKS)
        ticks.set_ticks(shown, [plain_text(label) for label in results[axis].values[shown]])
    if results[axes[1]].dtype.kind in "OU":
        for tick in ax.get_xticklabels():
            tick.set(rotation=30, ha="right")
    if max(values.shape) > _MOST_WRITTEN:
        ax.figure.colorbar(image, ax=ax, format="%.3g").minorticks_off()
        return ax
    for (i, j), value in np.ndenumerate(values):
        text = f"{value:.3g}" if np.isfinite(value) else "n/a"
        colour = "white" if np.isfinite(value) and norm(value) < 0.6 else "black"
        ax.text(j, i, text, color=colour, ha="center", va="center", fontsize="small")
    return ax


def _as_dataset(results: Run | xr.Dataset) -> xr.Dataset:
    if isinstance(results, xr.Dataset):
        if "t" in results.dims:
            return results
        timed = [
            name
            for name in results.data_vars
            if str(name).removeprefix("exact_").removesuffix("_se") in estimates_of(results)
            or name in BOUNDS
        ]
        return results.drop_vars([*timed, "t"]).merge(results[timed].expand_dims("t"))
    if not isinstance(results, Run) or results.history.t.ndim != 1:
        raise ValueError("results is neither one run nor a sweep's Dataset; give one of those")
    statistics = results.state.dynamics.statistics
    labels = {name: list(x) for each in statistics for name, x in each.labels.items()}
    variables = {
        name + se: (
            ("t", *dims),
            stacked(getattr(results.history, name + se), dims, labels),
            {"long_name": title},
        )
        for name, (title, dims) in results_of(statistics).items()
        for se in ("", "_se")
    }
    coordinates: dict = {"t": results.history.t, "burn_in": results.state.burn_in} | labels
    for each in (x for x in statistics if isinstance(x, Coverage)):
        coordinates["level"] = float(each.level)
    return xr.Dataset(variables, coordinates).assign(p=results.last.shape[1])


def _series(
    results: xr.Dataset, name: str, power: float, entry: Any, bounds: bool = False
) -> xr.Dataset:
    """The value and standard error of one number, with what the theory says of it."""
    if bounds and not (name == "mse_last" and BOUNDS.keys() <= results.keys()):
        raise ValueError("the bounds are on a sweep's mse_last; give that, or leave bounds out")
    if name not in (names := estimates_of(results)):
        raise ValueError(f"name is {brief(name)}; give one of {', '.join(names)}")
    n, unknown = results.t - results.burn_in, xr.full_like(results.p, np.nan, float)
    factor, limit = n.where(n > 0) ** power, unknown
    if "limit_covariance" in results and name == "scaled_cov":
        limit = results.limit_covariance
    if "limit_covariance" in results and name == "mse_average":
        whole = results.sizes.get("i", 0) == results.sizes.get("j", 0) >= results.p.max()
        limit = (
            results.limit_covariance.sel(j=results.i).sum("i", min_count=1) if whole else unknown
        )
        limit = limit / n.where(n > 0)
    exact = results.get(f"exact_{name}", results[name] * np.nan)
    rows = {"value": results[name], "se": results[f"{name}_se"], "exact": exact}
    rows |= {"limit": limit} | {bound: results[bound] for bound in BOUNDS if bounds}
    series = xr.Dataset({key: row * factor for key, row in rows.items()})
    series["linearised"] = results.get("linearised", False)
    return series.isel(
        dict(zip("ij", np.broadcast_to(entry, 2), strict=True)), missing_dims="ignore"
    )


def _final(
    results: xr.Dataset, name: str, power: float, entry: Any, bounds: bool = False
) -> xr.Dataset:
    return at_horizon(_series(results, name, power, entry, bounds))


def _short_horizons(results: xr.Dataset, t: xr.DataArray) -> tuple[xr.DataArray, str]:
    """The cells that a partly extended folder has left behind, and a line that explains a star."""
    p = results.p.reset_coords(drop=True)
    horizons = xr.zeros_like(p) + t.variable
    longest = int(horizons.where(p > 0, 0).max())
    short = (p > 0) & (horizons < longest) & ("steps" not in results.dims)
    if not (times := np.unique(horizons.values[short.values])).size:
        return short, ""
    span = f"{times[0]:,}" + f" to {times[-1]:,}" * (len(times) > 1)
    return short, f"\n* at T = {span}; the others at T = {longest:,}"


def _draw(ax: Axes, x: Any, cell: xr.Dataset, *labels: str | None) -> None:
    kind, text = "linearised" if cell.linearised.any() else "exact", ", ".join(filter(None, labels))
    colour = band(ax, x, cell.value, cell.se, text or None, cell.exact.values, kind)
    for name, kind in ({"limit": "limit"} | BOUNDS).items():
        if name in cell:
            curve(ax, x, cell[name].values, kind, colour)


def _curves_of(results: xr.Dataset, name: str) -> list[str]:
    """The dimensions that tell curves apart: the axes, and then such as "interval"."""
    axes = axes_of(results)
    return axes + [str(x) for x in results[name].dims if x not in (*axes, "t", "i", "j")]


def _cells(series: xr.Dataset, axes: list[str]) -> Iterator[tuple[str, xr.Dataset]]:
    def label(axis: str, value: Any) -> str:
        """Text speaks for itself."""
        return f"{symbols[axis]} = " * (not isinstance(value, str)) + plain_text(value)

    symbols = symbols_of(axes)
    for index in np.ndindex(*(series.sizes[axis] for axis in axes)):
        cell = series.isel(dict(zip(axes, index, strict=True)))
        yield ", ".join(label(axis, cell[axis].item()) for axis in axes), cell


def _quantity(results: xr.Dataset, name: str, power: float) -> str:
    factor = "" if power == 0 else "n × " if power == 1 else f"$n^{{{power:g}}}$ × "
    return factor + estimates_of(results)[name]


def _finished(ax: Axes, results: xr.Dataset, name: str, power: float) -> Axes:
    ax.set_ylabel(_quantity(results, name, power))
    if (name, power) == ("coverage", 0):
        text = f"nominal level, {float(results.level):g}"
        if text not in ax.get_legend_handles_labels()[1]:
            ax.axhline(float(results.level), label=text, **REFERENCE)
    legend(ax)
    return ax
