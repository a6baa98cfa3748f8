"""Plots of a run's or a sweep's estimates: against time, along an axis, and over two axes."""

from textwrap import fill
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from ..core.inputs import abridge
from ..engine.results import Run
from ..sweeps.dataset import PAIRED, list_axes, list_estimate_titles, select_horizon
from .panels import Panel, Place, check_facets, group_curves, make_panels
from .plots import REFERENCE, add_legend, draw_band, draw_curve
from .series import as_dataset, extract_series, find_short_horizons, list_dims
from .summary import pick_evenly
from .words import BOUNDS, as_one_line, choose_symbols, join_symbol, write_label

_MOST_TICKS = 12
_MOST_WRITTEN = 8  # A heat map with more cells along a side has a colour bar in place of numbers.
_MOST_WRITTEN_IN_FACETS = 5
_MOST_LETTERS = 36  # on a line of a panel's title


def plot_history(
    results: Run | xr.Dataset,
    name: str = "mse_average",
    *,
    power: float = 0,
    entry: int | tuple[int, int] = 0,
    bounds: bool = False,
    label: str | None = None,
    col: str | None = None,
    row: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot an estimate against t, ± two standard errors, for a run or each cell of a sweep.

    A sweep adds its exact or linearised values as lines, and its limits as dotted ones. "coverage"
    and "length" have a curve for each interval, and the nominal level is dotted.

    A panel has at most six curves, or eight in an `ax` that you give, and the rest go into further
    panels. An `ax` that already has curves is never divided.

    Args:
        results: a `Run`, or a sweep's Dataset.
        name: one of the estimates.
        power: multiply by n to this power, where n is t less the burn-in.
        entry: of a vector, a matrix or the contrasts; one index means a matrix's diagonal.
        bounds: also draw Theorem 1's bound and the recursive bound, for a sweep's "mse_last".
        label: a name for the legend.
        col: a dimension that gets a column of panels for each value, such as an axis, "interval",
            "i" or "contrast".
        row: one that gets a row of panels for each value.
        ax: the Matplotlib axes to draw on, or to divide into panels. By default, a new figure's.

    Returns:
        The axes of the first panel. The others share its scales, and are in `ax.figure.axes`.

    Raises:
        ValueError: for an unknown `name`, `col` or `row`, no such bounds, or over 100 panels.
    """
    results = as_dataset(results, name)
    facets = check_facets(list_dims(results, name), row, col)
    series = extract_series(results, name, power, entry, facets, bounds)
    is_logarithmic = name in PAIRED or name == "mse_error"
    if is_logarithmic:
        series = series.assign({x: series[x].where(series[x] > 0) for x in ("value", "exact")})
    panels = _make_curve_panels(series, "t", row, col, ax)
    for panel in panels:
        for curve in panel.curves:
            cell = series.isel(panel.place | curve)
            _draw_cell(panel.ax, cell.t, cell, label, _describe_place(series, curve))
    first = panels[0].ax
    # Matplotlib cannot make a logarithmic scale with nothing on it.
    if series.value.notnull().any():
        first.set_xscale("log")
    if is_logarithmic and (series.value > 0).any():
        first.set_yscale("log")
    return _finish_panels(panels, results, name, power, "t")


def plot_axis(
    results: xr.Dataset,
    axis: str,
    name: str = "mse_average",
    *,
    power: float = 0,
    entry: int | tuple[int, int] = 0,
    bounds: bool = False,
    label: str | None = None,
    col: str | None = None,
    row: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot an estimate at the horizon against one axis of a sweep.

    There is one curve for each combination of the other axes, in panels as for `plot_history`.

    Args:
        results: a sweep's Dataset.
        axis: the sweep's axis to put along x, such as "error.c".
        name: the estimate to draw, such as "mse_last" or "coverage".
        power: multiply by n to this power, where n is t less the burn-in.
        entry: which entry of a vector or a matrix to draw. For a matrix, one index means the
            diagonal.
        bounds: also draw Theorem 1's bound and the recursive bound, for a sweep's "mse_last".
        label: a name for the legend.
        col: a dimension that gets a column of panels for each value, such as an axis, "interval",
            "i" or "contrast".
        row: one that gets a row of panels for each value.
        ax: the Matplotlib axes to draw on, or to divide into panels. By default, a new figure's.

    Returns:
        The axes of the first panel. The others share its scales, and are in `ax.figure.axes`.

    Raises:
        ValueError: if `axis` or `name` is unknown, or the results have no such bounds.
    """
    results = as_dataset(results, name)
    axes = list_axes(results)
    if axis not in axes:
        raise ValueError(
            f"axis is {abridge(axis)}; give one of {', '.join(axes) or 'a sweep’s axes'}"
        )
    facets = check_facets([dim for dim in list_dims(results, name) if dim != axis], row, col)
    series = select_horizon(extract_series(results, name, power, entry, facets, bounds))
    series["short"], note = find_short_horizons(results, series.t)
    panels = _make_curve_panels(series, axis, row, col, ax)
    x = results[axis].values
    if x.dtype.kind in "OU":  # Labels that are not numbers go at 0, 1, 2 and so on.
        for panel in panels:
            _label_ticks(panel.ax, "x", results[axis])
        x = np.arange(len(x))
    elif panels[0].ax.get_xscale() == "linear":
        panels[0].ax.locator_params("x", nbins=5)  # More numbers would run into each other.
    order = x.argsort()
    x, series = x[order], series.isel({axis: order})
    for panel in panels:
        for curve in panel.curves:
            cell = series.isel(panel.place | curve)
            _draw_cell(panel.ax, x, cell, label, _describe_place(series, curve))
            short = cell.short.values
            heights = cell.value.fillna(cell.exact).values
            for point in zip(x[short], heights[short], strict=True):
                panel.ax.annotate("*", point, (3, 3), textcoords="offset points")
    if bounds and (series.value > 0).any():
        panels[0].ax.set_yscale("log")
    return _finish_panels(panels, results, name, power, choose_symbols(axes)[axis] + note)


def plot_heat_map(
    results: xr.Dataset,
    name: str = "mse_average",
    *,
    power: float = 0,
    entry: int | tuple[int, int] = 0,
    col: str | None = None,
    row: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot an estimate at the horizon over a sweep's first two axes. The first is vertical.

    Further axes, and the intervals, get a panel for each value, on one scale of colours.

    Args:
        results: a sweep's Dataset with two axes or more, apart from `col` and `row`.
        name: the estimate to draw, such as "mse_last" or "coverage".
        power: multiply by n to this power, where n is t less the burn-in.
        entry: which entry of a vector or a matrix to draw. For a matrix, one index means the
            diagonal.
        col: a dimension that gets a column of panels for each value, such as an axis, "interval",
            "i" or "contrast".
        row: one that gets a row of panels for each value.
        ax: the Matplotlib axes to draw on, or to divide into panels. By default, a new figure's.

    Returns:
        The axes of the first panel. The others share its scales, and are in `ax.figure.axes`.

    Raises:
        ValueError: if `name` is unknown, or there are fewer than two axes.
    """
    results = as_dataset(results, name)
    facets = check_facets(list_dims(results, name), row, col)
    axes = [axis for axis in list_axes(results) if axis not in facets][:2]
    if len(axes) < 2:
        raise ValueError(f"a heat map needs two axes, and only {axes} are left; use plot_axis")
    final = select_horizon(extract_series(results, name, power, entry, facets))
    final["short"], note = find_short_horizons(results, final.t)
    final = final.transpose(..., *axes)
    sizes = {str(dim): size for dim, size in final.value.sizes.items() if dim not in axes}
    panels = make_panels(sizes, [[{}]], row, col, ax)

    known = final.value.values[np.isfinite(final.value.values)]
    is_wide = name != "coverage" and known.size and known.max() > 10 * known.min() > 0
    norm = LogNorm() if is_wide else Normalize()
    norm.autoscale_None(known)
    most = _MOST_WRITTEN if len(panels) == 1 else _MOST_WRITTEN_IN_FACETS
    has_numbers = max(final.sizes[axis] for axis in axes) <= most
    upwards, across = choose_symbols(axes).values()
    quantity = _name_quantity(results, name, power)
    for panel in panels:
        plane = final.isel(panel.place)
        _draw_heat_map(panel.ax, plane.value.values, plane.short.values, norm, has_numbers)
        _label_ticks(panel.ax, "y", results[axes[0]])
        _label_ticks(panel.ax, "x", results[axes[1]])
        panel.ax.set(title=quantity, ylabel=upwards, xlabel=across + note)
        _title_panel(panel, results)
    first = panels[0].ax
    if sizes or not has_numbers:
        every = [panel.ax for panel in panels]
        label = quantity if sizes else ""  # The panels' titles have no room for it.
        bar = first.figure.colorbar(first.images[-1], ax=every, format="%.3g", label=label)
        bar.minorticks_off()
    return first


def _draw_heat_map(
    ax: Axes, values: np.ndarray, short: np.ndarray, norm: Normalize, has_numbers: bool
) -> None:
    ax.imshow(values, "viridis", norm, aspect="auto", origin="lower")
    ax.set_facecolor("0.85")

    def choose_ink(value: float) -> str:
        """Return a colour of text that shows against this value's."""
        return "white" if np.isfinite(value) and norm(value) < 0.6 else "black"

    for i, j in np.argwhere(short).tolist():
        ax.text(j + 0.45, i + 0.45, "*", color=choose_ink(values[i, j]), ha="right", va="top")
    if not has_numbers:
        return
    for (i, j), value in np.ndenumerate(values):
        text = f"{float(f'{value:.3g}'):g}" if np.isfinite(value) else "n/a"  # 1080, not 1.08e+03
        ax.text(j, i, text, color=choose_ink(value), ha="center", va="center", fontsize="small")


def _make_curve_panels(
    series: xr.Dataset, along: str, row: str | None, col: str | None, ax: Axes | None
) -> list[Panel]:
    """Return the panels for the series' curves, which run along this dimension."""
    sizes = {str(dim): size for dim, size in series.value.sizes.items() if dim != along}
    free = {dim: size for dim, size in sizes.items() if dim not in (row, col)}
    groups = group_curves(free, ax if row is None and col is None else None)
    return make_panels(sizes, groups, row, col, ax)


def _draw_cell(ax: Axes, x: Any, cell: xr.Dataset, *labels: str | None) -> None:
    kind = "linearised" if cell.linearised.any() else "exact"
    label = ", ".join(filter(None, labels)) or None
    colour = draw_band(ax, x, cell.value, cell.se, label, cell.exact.values, kind)
    for name, kind in ({"limit": "limit"} | BOUNDS).items():
        if name in cell:
            draw_curve(ax, x, cell[name].values, kind, colour)


def _finish_panels(
    panels: list[Panel], results: xr.Dataset, name: str, power: float, xlabel: str
) -> Axes:
    """Label the panels and give them their legends. Return the first one's axes."""
    for panel in panels:
        panel.ax.set(xlabel=xlabel, ylabel=_name_quantity(results, name, power))
        _title_panel(panel, results)
        if name == "coverage" and power == 0:
            level = float(results.level)
            text = f"nominal level, {level:g}"
            _, labels = panel.ax.get_legend_handles_labels()
            if text not in labels:  # An earlier plot on these axes may have drawn it.
                panel.ax.axhline(level, label=text, **REFERENCE)
    # Panels with the same curves share a legend, at the end of the first row that they are in.
    for group in {panel.group for panel in panels}:
        alike = [panel for panel in panels if panel.group == group]
        top = [panel for panel in alike if panel.row == alike[0].row]
        add_legend(top[-1].ax, [panel.ax for panel in alike])
    return panels[0].ax


def _title_panel(panel: Panel, results: xr.Dataset) -> None:
    if panel.place:
        title = fill(_describe_place(results, panel.place), _MOST_LETTERS, break_on_hyphens=False)
        panel.ax.set_title(title, fontsize="medium")


def _label_ticks(ax: Axes, side: str, axis: xr.DataArray) -> None:
    """Put an axis's labels at 0, 1, 2 and so on, on the side "x" or "y"."""
    shown = pick_evenly(axis.size, _MOST_TICKS)
    labels = [_format_label(str(axis.name), value) for value in axis.values[shown]]
    if side == "y":
        ax.set_yticks(shown, labels)
    elif axis.dtype.kind in "OU":  # Words would run into each other.
        ax.set_xticks(shown, labels, rotation=30, ha="right", rotation_mode="anchor")
    else:
        ax.set_xticks(shown, labels)


def _describe_place(results: xr.Dataset, place: Place) -> str:
    """Return the labels of a curve or a panel, such as "running mean, α = 0.6"."""
    symbols = choose_symbols(map(str, results.dims))
    parts = []
    for dim, k in place.items():
        value = results[dim].values[k]
        text = _format_label(dim, value)
        # A word explains itself, but a number needs its symbol.
        is_word = isinstance(value, str)
        parts.append(text if is_word else join_symbol(dim, symbols[dim], text))
    return ", ".join(parts)


def _name_quantity(results: xr.Dataset, name: str, power: float) -> str:
    factors: dict[float, str] = {0: "", 1: "n × "}
    return factors.get(float(power), f"$n^{{{power:g}}}$ × ") + list_estimate_titles(results)[name]


def _format_label(dim: str, value: Any) -> str:
    """Return a user's label as short text."""
    text = f"{value:.4g}" if isinstance(value, float) else write_label(dim, value)
    text = as_one_line(text if len(text) <= 32 else text[:31] + "…")
    return text.replace("$", r"\$")  # or Matplotlib would read mathematics into it
