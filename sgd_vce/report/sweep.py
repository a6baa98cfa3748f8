"""A sweep's HTML page: its coverage, its curves and heat maps, and its tables.

A sweep may have many axes, so the curves and the heat maps pass through its best cell, which has
the least MSE of the average.
"""

import json
from collections.abc import Callable, Iterator
from itertools import combinations, islice

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..core.inputs import abridge, format_number, format_with_error
from ..sweeps.dataset import (
    INTERVAL_HEADERS,
    NOTES,
    iterate_cells,
    list_axes,
    list_estimate_titles,
    list_interval_rows,
    list_table_entries,
    read_burn_in,
    read_final_entry,
)
from ..sweeps.grid import as_text, format_point
from .estimate_plots import pick_evenly, plot_heat_map, plot_history
from .page import STYLE, Picture, Section, Table, export_figure, render
from .table import BOUNDS

_MOST_COVERAGE_FIGURES = 8
_MOST_CURVES = 7  # in one figure
_MOST_HEAT_MAPS = 10
_MOST_TABLE_ROWS = 2000


def render_sweep_page(results: xr.Dataset) -> str:
    """Return the sweep's page as HTML."""
    best = _find_best_cell(results)
    with matplotlib.rc_context(STYLE):
        curves = list(_draw_curves(results, best))
        maps = list(_draw_heat_maps(results, best))
        sections = [_report_coverage(results)] if "coverage" in results.data_vars else []
    text = "n is the number of iterates averaged."
    if best:
        point = _describe_cell(results, best)
        text = (
            f"The figures pass through the cell with the least MSE of the average: {point}. {text}"
        )
    sections.append(Section("Against time", text, curves))
    if maps:
        sections.append(Section("Over two axes", "At the horizon. Grey has no estimate.", maps))
    sections += (
        _tabulate_cells(results),
        _tabulate_estimates(results.isel(best)),
        _tabulate_run(results),
    )
    return render("sgd_vce sweep", sections)


def _find_best_cell(results: xr.Dataset) -> dict[str, int]:
    """Return the index on each axis of the cell with the least MSE of the average."""
    axes = list_axes(results)
    # A sweep of no paths has only the theory.
    average = results.mse_average if results.attrs["paths"] else results.exact_mse_average
    errors = average.sel(t=results.steps).transpose(*axes).fillna(np.inf)
    index = np.unravel_index(errors.values.argmin(), errors.shape)
    return dict(zip(axes, map(int, index), strict=True))


def _describe_cell(results: xr.Dataset, index: dict[str, int]) -> str:
    return format_point({name: results[name].values[k] for name, k in index.items()})


def _as_suffix(point: str) -> str:
    """Return the end of a caption that says where a figure is, if there is anything to say."""
    return f", at {point}" if point else ""


# Figures


def _report_coverage(results: xr.Dataset) -> Section:
    """Return the section on the intervals' coverage against the nominal level, and their length."""
    text = (
        f"The figures are for the first coordinate of θ, and the dotted line is the nominal level, "
        f"{float(results.level):g}. The table is at each cell's horizon."
    )
    rows = list(islice(list_interval_rows(results), _MOST_TABLE_ROWS))
    table = Table([*list_axes(results), *INTERVAL_HEADERS], rows)
    return Section("Coverage", text, list(_draw_coverage(results)), table)


def _draw_coverage(results: xr.Dataset) -> Iterator[Picture]:
    axes = list_axes(results)
    cells = np.argwhere(results.p.values > 0)  # p is 0 in a gap of a folder's grid.
    for index in cells[pick_evenly(len(cells), _MOST_COVERAGE_FIGURES)]:
        cell = results.isel(dict(zip(axes, index, strict=True)))
        point = format_point({name: cell[name].item() for name in axes})
        caption = f"Coverage and length{_as_suffix(point)}."
        yield _draw_pair(plot_history, cell, caption, ("coverage", "length"), power=0.5)


def _draw_curves(results: xr.Dataset, best: dict[str, int]) -> Iterator[Picture]:
    # A shorter horizon would only draw the start of the same curve.
    axes = [name for name in best if name != "steps"]
    if not axes:
        yield _draw_pair(plot_history, results.isel(best), "The errors against time.")
    for axis in axes:
        line, suffix = _fix_other_axes(results, best, axis)
        shown = np.union1d(pick_evenly(line.sizes[axis], _MOST_CURVES), best[axis])
        some = "Each" if len(shown) == line.sizes[axis] else "Some"
        yield _draw_pair(plot_history, line.isel({axis: shown}), f"{some} of {axis}{suffix}.")


def _draw_heat_maps(results: xr.Dataset, best: dict[str, int]) -> Iterator[Picture]:
    for rows, columns in islice(combinations(best, 2), _MOST_HEAT_MAPS):
        plane, suffix = _fix_other_axes(results, best, rows, columns)
        yield _draw_pair(plot_heat_map, plane, f"{rows} against {columns}{suffix}.")


def _fix_other_axes(
    results: xr.Dataset, best: dict[str, int], *free: str
) -> tuple[xr.Dataset, str]:
    """Return the cells through the best one along the free axes, and the end of their caption."""
    fixed = {name: k for name, k in best.items() if name not in free}
    return results.isel(fixed), _as_suffix(_describe_cell(results, fixed))


def _draw_pair(
    plot: Callable,
    results: xr.Dataset,
    caption: str,
    names: tuple[str, str] = ("mse_last", "mse_average"),
    power: float = 1,
) -> Picture:
    """Return two estimates side by side, of which the second is multiplied by n^power."""
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot(results, names[0], ax=left)
    plot(results, names[1], power=power, ax=right)
    legend = left.get_legend()
    if legend:  # The one on the right serves both.
        legend.remove()
    return Picture(export_figure(figure, "svg"), caption)


# Tables


def _tabulate_cells(results: xr.Dataset) -> Section:
    """Return the table of every cell's errors and theory, at its horizon."""
    axes = list_axes(results)
    if "steps" not in axes and results.steps.ndim:  # The folder is only partly extended.
        axes.append("steps")
    theory = "theory" if results.linearised.any() else "exact"
    errors = "mse_last", theory, "n × mse_average", theory
    headers = *axes, *errors, "limit", "Theorem 1", "recursive bound", "notes"
    rows = [_format_cell(cell, axes) for cell in islice(iterate_cells(results), _MOST_TABLE_ROWS)]
    text = "Each at its horizon. The two bounds are on mse_last."
    if results.p.size > len(rows):
        text += f" These are the first {len(rows):,}; summary.csv has all."
    return Section("The cells", text, table=Table(headers, rows))


def _format_cell(cell: dict, axes: list[str]) -> list[str]:
    entries = [as_text(cell[name]) for name in axes]
    remark = " (linearised)" if cell["linearised"] else ""
    n = cell["steps"] - read_burn_in(cell)
    for name, factor in ("mse_last", 1), ("mse_average", n):
        value, se, exact = (factor * cell[x][-1] for x in (name, f"{name}_se", f"exact_{name}"))
        entries += format_with_error(value, se), format_number(exact) + remark
    limit = format_number(cell["limit_covariance"].trace())
    bounds = (format_number(cell[name][-1]) for name in BOUNDS)
    notes = (f"{name.removesuffix('_note')}: {cell[name]}" for name in NOTES if cell[name])
    return [*entries, limit, *bounds, "; ".join(notes)]


def _tabulate_estimates(best: xr.Dataset) -> Section:
    (cell,) = iterate_cells(best)
    titles = list_estimate_titles(best)
    rows = []
    for label, (name, index) in list_table_entries(best).items():
        value, se, exact = (
            read_final_entry(cell, x, index) for x in (name, f"{name}_se", f"exact_{name}")
        )
        rows.append((label, titles[name], format_with_error(value, se), format_number(exact)))
    theory = "linearised" if cell["linearised"] else "exact"
    text = (
        "At the horizon of the cell with the least MSE of the average. Large arrays are left out."
    )
    return Section("Every estimate", text, table=Table(("", "", "estimate", theory), rows))


def _tabulate_run(results: xr.Dataset) -> Section:
    spec = json.loads(results.attrs["spec"])
    run = {"steps": spec["steps"], "burn_in": spec["burn_in"]} | results.attrs
    del run["spec"]
    rows = [(name, format_number(x) if isinstance(x, float) else str(x)) for name, x in run.items()]
    # A name with a space records what a user's code computes, and is not a parameter.
    rows += [
        (name, x if isinstance(x, str) else abridge(x))
        for name, x in spec["problem"].items()
        if " " not in name
    ]
    return Section("The run, and its first cell", table=Table(("", "value"), rows))
