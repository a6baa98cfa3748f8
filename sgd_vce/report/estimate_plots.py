"""Plots of a run's or a sweep's estimates: against time, along an axis, and over two axes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from ..core.inputs import abridge
from ..engine.results import Run
from ..statistics.intervals import Coverage
from ..statistics.statistic import collect_results, stack_estimate
from ..sweeps.dataset import PAIRED, list_axes, list_estimate_titles, read_burn_in, select_horizon
from ..sweeps.grid import as_text
from .plots import REFERENCE, add_legend, draw_band, draw_curve, prepare_axes
from .table import BOUNDS, as_one_line, choose_symbols

_MOST_TICKS = 12
_MOST_WRITTEN = 8  # A heat map with more cells along a side has a colour bar in place of numbers.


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
    """Plot an estimate against t, ± two standard errors, for a run or each cell of a sweep.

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
    ax = prepare_axes(ax)
    results = _as_dataset(results)
    series = _extract_series(results, name, power, entry, bounds)
    is_logarithmic = name in PAIRED or name == "mse_error"
    if is_logarithmic:
        series = series.assign({x: series[x].where(series[x] > 0) for x in ("value", "exact")})
    for cell_label, cell in _iterate_cells(series, _list_curve_dims(results, name)):
        _draw_cell(ax, cell.t, cell, label, cell_label)
    # Matplotlib cannot make a logarithmic scale with nothing on it.
    ax.set(xscale="log" if series.value.notnull().any() else "linear", xlabel="t")
    if is_logarithmic and (series.value > 0).any():
        ax.set_yscale("log")
    return _finish_axes(ax, results, name, power)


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
    results = _as_dataset(results)
    axes = list_axes(results)
    if axis not in axes:
        raise ValueError(
            f"axis is {abridge(axis)}; give one of {', '.join(axes) or 'a sweep’s axes'}"
        )
    ax = prepare_axes(ax)
    series = select_horizon(_extract_series(results, name, power, entry, bounds))
    x = results[axis].values
    if x.dtype.kind in "OU":  # Labels that are not numbers go at 0, 1, 2 and so on.
        ax.set_xticks(np.arange(len(x)), list(map(_format_label, x)))
        x = np.arange(len(x))
    order = x.argsort()
    x = x[order]
    other_dims = [dim for dim in _list_curve_dims(results, name) if dim != axis]
    series["short"], note = _find_short_horizons(results, series.t)
    for cell_label, cell in _iterate_cells(series.isel({axis: order}), other_dims):
        _draw_cell(ax, x, cell, label, cell_label)
        short = cell.short.values
        heights = cell.value.fillna(cell.exact).values
        for point in zip(x[short], heights[short], strict=True):
            ax.annotate("*", point, (3, 3), textcoords="offset points")
    ax.set_xlabel(choose_symbols(axes)[axis] + note)
    if bounds and (series.value > 0).any():
        ax.set_yscale("log")
    return _finish_axes(ax, results, name, power)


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
    results = _as_dataset(results)
    axes = list_axes(results)
    if len(axes) != 2:
        raise ValueError(f"results has the axes {axes}; select with .sel until two are left")
    final = select_horizon(_extract_series(results, name, power, entry)).value
    dims = _list_curve_dims(results, name)
    if len(dims) > 2:
        raise ValueError(f"{name} also has the dimension {dims[2]}; select one with .sel")
    ax = prepare_axes(ax)
    values = final.transpose(*axes).values
    known = values[np.isfinite(values)]
    norm = LogNorm() if known.size and known.max() > 10 * known.min() > 0 else Normalize()
    image = ax.imshow(values, "viridis", norm, aspect="auto", origin="lower")

    def choose_ink(value: float) -> str:
        """Return a colour of text that shows against this value's."""
        return "white" if np.isfinite(value) and norm(value) < 0.6 else "black"

    upwards, across = choose_symbols(axes).values()
    short, note = _find_short_horizons(results, final.t)
    title = _name_quantity(results, name, power)
    ax.set(title=title, ylabel=upwards, xlabel=across + note, facecolor="0.85")
    for i, j in np.argwhere(short.transpose(*axes).values).tolist():
        ax.text(j + 0.45, i + 0.45, "*", color=choose_ink(values[i, j]), ha="right", va="top")
    for ticks, axis in zip((ax.yaxis, ax.xaxis), axes, strict=True):
        shown = pick_evenly(results.sizes[axis], _MOST_TICKS)
        ticks.set_ticks(shown, list(map(_format_label, results[axis].values[shown])))
    if results[axes[1]].dtype.kind in "OU":  # Words would run into each other.
        for tick in ax.get_xticklabels():
            tick.set(rotation=30, ha="right")

    if max(values.shape) > _MOST_WRITTEN:
        ax.figure.colorbar(image, ax=ax, format="%.3g").minorticks_off()
        return ax
    for (i, j), value in np.ndenumerate(values):
        text = f"{value:.3g}" if np.isfinite(value) else "n/a"
        ax.text(j, i, text, color=choose_ink(value), ha="center", va="center", fontsize="small")
    return ax


def pick_evenly(count: int, most: int) -> np.ndarray:
    """Return at most so many indices below `count`, evenly spread from the first to the last."""
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def _as_dataset(results: Run | xr.Dataset) -> xr.Dataset:
    """Return a run, or any selection from a sweep, as a Dataset with the dimension t."""
    if not isinstance(results, xr.Dataset):
        return _convert_run(results)
    if "t" in results.dims:
        return results
    # The user has selected one time, so the variables that had that dimension get it back.
    timed = [
        name
        for name in results.data_vars
        if str(name).removeprefix("exact_").removesuffix("_se") in list_estimate_titles(results)
        or name in BOUNDS
    ]
    return results.drop_vars([*timed, "t"]).merge(results[timed].expand_dims("t"))


def _convert_run(run: Run) -> xr.Dataset:
    """Return a run's history in the form of a sweep with no axes."""
    if not isinstance(run, Run) or run.history.t.ndim != 1:
        raise ValueError("results is neither one run nor a sweep's Dataset; give one of those")
    statistics = run.state.dynamics.statistics
    labels = {name: list(x) for statistic in statistics for name, x in statistic.labels.items()}
    variables = {}
    for name, (title, dims) in collect_results(statistics).items():
        for key in (name, f"{name}_se"):
            values = stack_estimate(getattr(run.history, key), dims, labels)
            variables[key] = ("t", *dims), values, {"long_name": title}
    coordinates: dict = {"t": run.history.t, "burn_in": run.state.burn_in} | labels
    for statistic in statistics:
        if isinstance(statistic, Coverage):
            coordinates["level"] = float(statistic.level)
    return xr.Dataset(variables, coordinates).assign(p=run.last.shape[1])


def _extract_series(
    results: xr.Dataset, name: str, power: float, entry: Any, bounds: bool = False
) -> xr.Dataset:
    """Return one entry of an estimate, its standard error and its theory, all times n^power."""
    if bounds and not (name == "mse_last" and BOUNDS.keys() <= results.keys()):
        raise ValueError("the bounds are on a sweep's mse_last; give that, or leave bounds out")
    names = list_estimate_titles(results)
    if name not in names:
        raise ValueError(f"name is {abridge(name)}; give one of {', '.join(names)}")
    n = results.t - read_burn_in(results)
    n = n.where(n > 0)
    curves = {
        "value": results[name],
        "se": results[f"{name}_se"],
        "exact": results.get(f"exact_{name}", results[name] * np.nan),
        "limit": _find_limit(results, name, n),
    }
    if bounds:
        curves |= {bound: results[bound] for bound in BOUNDS}
    factor = n**power
    series = xr.Dataset({key: curve * factor for key, curve in curves.items()})
    series["linearised"] = results.get("linearised", False)
    i, j = np.broadcast_to(entry, 2)
    return series.isel(i=i, j=j, missing_dims="ignore")


def _find_limit(results: xr.Dataset, name: str, n: xr.DataArray) -> xr.DataArray:
    """Return what the limiting covariance says of an estimate, or NaN where it says nothing."""
    unknown = xr.full_like(results.p, np.nan, float)
    if "limit_covariance" not in results or name not in ("scaled_cov", "mse_average"):
        return unknown
    if name == "scaled_cov":
        return results.limit_covariance
    # The trace needs the whole matrix, and the user may have selected a part of it.
    is_whole = results.sizes.get("i", 0) == results.sizes.get("j", 0) >= results.p.max()
    trace = results.limit_covariance.sel(j=results.i).sum("i", min_count=1) if is_whole else unknown
    return trace / n


def _find_short_horizons(results: xr.Dataset, t: xr.DataArray) -> tuple[xr.DataArray, str]:
    """Return the cells that a partly extended folder has left behind, and a note on their star."""
    p = results.p.reset_coords(drop=True)  # It is 0 in a gap of the folder's grid.
    horizons = xr.zeros_like(p) + t.variable
    longest = int(horizons.where(p > 0, 0).max())
    short = (p > 0) & (horizons < longest) & ("steps" not in results.dims)
    times = np.unique(horizons.values[short.values])
    if not times.size:
        return short, ""
    span = f"{times[0]:,} to {times[-1]:,}" if len(times) > 1 else f"{times[0]:,}"
    return short, f"\n* at T = {span}; the others at T = {longest:,}"


def _list_curve_dims(results: xr.Dataset, name: str) -> list[str]:
    """Return the dimensions that tell curves apart: the axes, and then such as "interval"."""
    axes = list_axes(results)
    return axes + [str(x) for x in results[name].dims if x not in (*axes, "t", "i", "j")]


def _iterate_cells(series: xr.Dataset, dims: list[str]) -> Iterator[tuple[str, xr.Dataset]]:
    """Yield a label and a curve for each combination of these dimensions."""
    symbols = choose_symbols(dims)

    def describe(dim: str, value: Any) -> str:
        text = _format_label(value)
        # A word explains itself, but a number needs its symbol.
        return text if isinstance(value, str) else f"{symbols[dim]} = {text}"

    for index in np.ndindex(*(series.sizes[dim] for dim in dims)):
        cell = series.isel(dict(zip(dims, index, strict=True)))
        yield ", ".join(describe(dim, cell[dim].item()) for dim in dims), cell


def _draw_cell(ax: Axes, x: Any, cell: xr.Dataset, *labels: str | None) -> None:
    kind = "linearised" if cell.linearised.any() else "exact"
    label = ", ".join(filter(None, labels)) or None
    colour = draw_band(ax, x, cell.value, cell.se, label, cell.exact.values, kind)
    for name, kind in ({"limit": "limit"} | BOUNDS).items():
        if name in cell:
            draw_curve(ax, x, cell[name].values, kind, colour)


def _finish_axes(ax: Axes, results: xr.Dataset, name: str, power: float) -> Axes:
    ax.set_ylabel(_name_quantity(results, name, power))
    if name == "coverage" and power == 0:
        level = float(results.level)
        text = f"nominal level, {level:g}"
        _, labels = ax.get_legend_handles_labels()
        if text not in labels:  # An earlier plot on these axes may have drawn it.
            ax.axhline(level, label=text, **REFERENCE)
    add_legend(ax)
    return ax


def _name_quantity(results: xr.Dataset, name: str, power: float) -> str:
    factors: dict[float, str] = {0: "", 1: "n × "}
    return factors.get(float(power), f"$n^{{{power:g}}}$ × ") + list_estimate_titles(results)[name]


def _format_label(label: Any) -> str:
    """Return a user's label as short text, with no mathematics read into its dollar signs."""
    text = f"{label:.4g}" if isinstance(label, float) else as_text(label)
    text = as_one_line(text)
    if len(text) > 32:
        text = text[:31] + "…"
    return text.replace("$", r"\$")
