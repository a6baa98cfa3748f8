"""A sweep's HTML page: a summary, then its figures, and last its full tables.

A sweep may have many axes, so the curves and the heat maps pass through its best cell, which has
the least MSE of the average.
"""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, islice

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..core.inputs import abridge, format_number, format_with_error
from ..sweeps.dataset import (
    THEORY_NOTES,
    iterate_cells,
    list_axes,
    list_estimate_titles,
    list_table_entries,
    read_burn_in,
    read_final_entry,
    select_horizon,
)
from ..sweeps.grid import as_text, format_point
from . import summary
from .estimate_plots import plot_axis, plot_heat_map, plot_history
from .page import STYLE, Picture, Section, Table, export_figure, render
from .panels import MOST_CURVES, split_evenly
from .words import BOUNDS

_MOST_FAILURES = 10
_MOST_HEAT_MAPS = 10
_MOST_TABLE_ROWS = 2000
_SUBJECTS = {
    "divergence_note": "divergence",
    "exact_note": "exact values",
    "limit_note": "limit",
    "theorem1_note": "Theorem 1",
    "recursive_bound_note": "recursive bound",
}


def render_sweep_page(results: xr.Dataset) -> str:
    """Return the sweep's page as HTML."""
    cells = list(iterate_cells(results))
    ranked = summary.rank_cells(results, cells)
    best_cell = (ranked or cells)[0]
    best = {axis: list(results[axis].values).index(best_cell[axis]) for axis in list_axes(results)}
    has_coverage = "coverage" in results.data_vars and results.attrs["paths"] > 0

    sections = [_report_best(results, ranked)]
    if has_coverage:
        caption, rows = summary.tabulate_worst_coverage(results, cells)
        sections.append(Section("The worst coverage", caption, table=Table(*rows)))
    sections.append(_report_failures(results, cells))
    with matplotlib.rc_context(STYLE):
        if has_coverage:
            sections.append(_report_coverage(results, best))
        curves = list(_draw_curves(results, best))
        maps = list(_draw_heat_maps(results, best))
    text = "The figures pass through the best cell." if best else ""
    sections.append(Section("Against time", text, curves))
    if maps:
        sections.append(Section("Over two axes", "At the horizon. Grey has no estimate.", maps))
    sections.append(_tabulate_cells(results, cells))
    if has_coverage:
        sections.append(_tabulate_intervals(results, cells))
    sections += _tabulate_estimates(results.isel(best)), _tabulate_run(results)
    return render("sgd_vce sweep", sections)


def _describe_cell(results: xr.Dataset, index: dict[str, int]) -> str:
    return format_point({name: results[name].values[k] for name, k in index.items()})


def _as_suffix(point: str) -> str:
    """Return the end of a caption that says where a figure is, if there is anything to say."""
    return f", at {point}" if point else ""


# The summary


def _report_best(results: xr.Dataset, ranked: list[dict]) -> Section:
    text = f"{summary.describe_run(results)}. "
    if not ranked:
        return Section("The best cells", text + "No cell has an MSE of the average.")
    text += (
        "The best have the least MSE of the average at the horizon. n is the number of iterates "
        "averaged, and z is the distance from the theory in standard errors."
    )
    rows = summary.tabulate_errors(results, ranked[: summary.BEST_CELLS])
    return Section("The best cells", text, table=Table(*rows))


def _report_failures(results: xr.Dataset, cells: list[dict]) -> Section:
    """Return the section on the cells whose paths diverged, or that lack estimates otherwise."""
    failed = [cell for cell in cells if cell["divergence_note"]]
    if not failed:
        return Section("What diverged", "No path diverged.")
    text = f"Estimates are missing in {len(failed):,} of {len(cells):,} cells."
    if len(failed) > _MOST_FAILURES:
        text += f" These are {_MOST_FAILURES} of them; the table of the cells has the others."
    labels = summary.list_cell_labels(results)
    shown = (failed[k] for k in summary.pick_evenly(len(failed), _MOST_FAILURES))
    rows = [[as_text(cell[name]) for name in (*labels, "divergence_note")] for cell in shown]
    return Section("What diverged", text, table=Table([*labels.values(), "why"], rows))


# Figures


def _report_coverage(results: xr.Dataset, best: dict[str, int]) -> Section:
    """Return the figures of the intervals' coverage against the nominal level, and their length."""
    least = _find_least_coverage(results)
    worst = {axis: least[axis] for axis in best}
    places = {"Where the coverage is worst": worst, "The best cell": best}
    if worst == best:
        places = {"Against time": best}
    pictures: list[Picture] = []
    for words, index in places.items():
        caption = words + _as_suffix(_describe_cell(results, index))
        pictures += _draw_coverage(plot_history, results.isel(index), caption)
    for axis in _list_varied_axes(results):
        line, suffix = _fix_other_axes(results, best, axis)
        caption = f"At the horizon, along {axis}{suffix}"
        pictures += _draw_coverage(partial(plot_axis, axis=axis), line, caption)
    text = (
        f"Each figure is for the {summary.name_entries(results)} that is covered least often "
        f"there. The dotted line is the nominal level, {float(results.level):g}."
    )
    return Section("Coverage", text, pictures)


def _find_least_coverage(results: xr.Dataset) -> dict[str, int]:
    """Return the index, on each dimension, of the least coverage at the horizon."""
    final = select_horizon(results[["coverage"]]).coverage.fillna(np.inf)
    index = np.unravel_index(final.values.argmin(), final.shape)
    return dict(zip(map(str, final.dims), map(int, index), strict=True))


def _draw_coverage(plot: Callable, results: xr.Dataset, caption: str) -> Iterator[Picture]:
    """Yield a figure of coverage and length for each group of intervals that fits a panel."""
    entry = _find_least_coverage(results)[str(results.coverage.dims[-1])]
    caption += f"; {summary.name_entries(results)} {entry}."
    for group in split_evenly(results.sizes["interval"]):
        shown = results.isel(interval=group)
        yield _draw_pair(partial(plot, entry=entry), shown, caption, ("coverage", "length"), 0.5)


def _list_varied_axes(results: xr.Dataset) -> list[str]:
    return [axis for axis in list_axes(results) if results.sizes[axis] > 1]


def _draw_curves(results: xr.Dataset, best: dict[str, int]) -> Iterator[Picture]:
    # A shorter horizon would only draw the start of the same curve.
    axes = [name for name in _list_varied_axes(results) if name != "steps"]
    if not axes:
        yield _draw_pair(plot_history, results.isel(best), "The errors against time.")
    for axis in axes:
        line, suffix = _fix_other_axes(results, best, axis)
        shown = summary.pick_evenly(line.sizes[axis], MOST_CURVES)
        shown[abs(shown - best[axis]).argmin()] = best[axis]  # It takes the place of its nearest.
        some = "Each" if len(shown) == line.sizes[axis] else "Some"
        yield _draw_pair(plot_history, line.isel({axis: shown}), f"{some} of {axis}{suffix}.")


def _draw_heat_maps(results: xr.Dataset, best: dict[str, int]) -> Iterator[Picture]:
    for rows, columns in islice(combinations(_list_varied_axes(results), 2), _MOST_HEAT_MAPS):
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
    plot(results, name=names[0], ax=left)
    plot(results, name=names[1], power=power, ax=right)
    legend = left.get_legend()
    if legend:  # The one on the right serves both.
        legend.remove()
    return Picture(export_figure(figure, "svg"), caption)


# Tables


def _tabulate_cells(results: xr.Dataset, cells: list[dict]) -> Section:
    """Return the table of every cell's errors and theory, at its horizon."""
    labels = summary.list_cell_labels(results)
    is_mixed = len({cell["linearised"] for cell in cells}) > 1
    theory = "linearised" if cells[0]["linearised"] and not is_mixed else "exact"
    errors = summary.LAST, theory, summary.AVERAGE, theory
    headers = *labels.values(), *errors, "limit", "Theorem 1", "recursive bound", "notes"
    # A note that every cell has is said once.
    shared = [name for name in THEORY_NOTES if len({cell[name] for cell in cells}) == 1]
    notes = ["divergence_note", *(name for name in THEORY_NOTES if name not in shared)]
    rows = []
    for cell in cells[:_MOST_TABLE_ROWS]:
        remark = " (linearised)" if is_mixed and cell["linearised"] else ""
        point = [as_text(cell[name]) for name in labels]
        rows.append([*point, *_format_errors(cell, remark), _join_notes(cell, notes)])
    text = (
        "Each at its horizon. Any bounds are on the MSE of the last iterate, "
        "and the notes in the last column say when they hold."
    )
    if len(cells) > len(rows):
        text += f" These are the first {len(rows):,}; summary.csv has all."
    if _join_notes(cells[0], shared):
        text += f" Notes that all the cells share: {_join_notes(cells[0], shared)}."
    table = summary.Rows(headers, rows).drop_blank_columns()
    return Section("The cells", text, table=Table(*table, wraps=False))


def _format_errors(cell: dict, remark: str) -> list[str]:
    entries: list[str] = []
    n = cell["steps"] - read_burn_in(cell)
    for name, factor in ("mse_last", 1), ("mse_average", n):
        exact = format_number(factor * cell[f"exact_{name}"][-1])
        entries += summary.format_estimate(cell, name, -1, factor=factor), exact and exact + remark
    limit = format_number(cell["limit_covariance"].trace())
    return [*entries, limit, *(format_number(cell[name][-1]) for name in BOUNDS)]


def _join_notes(cell: dict, names: list[str]) -> str:
    return "; ".join(f"[{_SUBJECTS[name]}] {cell[name]}" for name in names if cell[name])


def _tabulate_intervals(results: xr.Dataset, cells: list[dict]) -> Section:
    shown = cells[: _MOST_TABLE_ROWS // results.sizes["interval"]]
    text, rows = summary.tabulate_intervals(results, shown)
    if len(cells) > len(shown):
        text += f" These are the first {len(shown):,} cells; summary.csv has all."
    return Section("The intervals", text, table=Table(*rows))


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
    text = "At the horizon of the best cell. Large arrays are left out."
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
