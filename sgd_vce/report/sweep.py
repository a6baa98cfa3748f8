"""TODO"""

import json
from collections.abc import Callable, Iterator
from itertools import combinations, islice

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..core.inputs import brief, number, with_error
from ..sweeps.dataset import (
    INTERVAL_HEADERS,
    NOTES,
    axes_of,
    cells_of,
    entries_of,
    estimates_of,
    final_entry,
    interval_rows,
)
from ..sweeps.grid import as_text, where
from .page import STYLE, Picture, Section, Table, render, saved
from .plots import evenly, plot_heat_map, plot_history

# SECTION: A sweep's intervals on its page: their coverage against the nominal level, and their length.

_MOST_FIGURES, _MOST_ROWS = 8, 2000


def coverage_sections(results: xr.Dataset) -> list[Section]:
    if "coverage" not in results.data_vars:
        return []
    text = (
        f"The figures are for the first coordinate of θ, and the dotted line is the nominal level, "
        f"{float(results.level):g}. The table is at each cell's horizon."
    )
    rows = list(islice(interval_rows(results), _MOST_ROWS))
    table = Table([*axes_of(results), *INTERVAL_HEADERS], rows)
    return [Section("Coverage", text, list(_figures(results)), table)]


def _figures(results: xr.Dataset) -> Iterator[Picture]:
    cells, axes = np.argwhere(results.p.values > 0), axes_of(results)
    for index in cells[evenly(len(cells), _MOST_FIGURES)]:
        cell = results.isel(dict(zip(axes, index, strict=True)))
        figure = Figure((10, 3.8), layout="constrained")
        left, right = figure.subplots(1, 2)
        plot_history(cell, "coverage", ax=left).get_legend().remove()  # type: ignore[union-attr]
        plot_history(cell, "length", power=0.5, ax=right)
        point = where({name: cell[name].item() for name in axes})
        yield Picture(saved(figure, "svg"), f"Coverage and length{point and f', at {point}'}.")


# SECTION: The page of a sweep: its curves and heat maps through its best cell, and its table.

_MOST_CURVES, _MOST_PLANES, _MOST_ROWS_SWEEP = 7, 10, 2000
_CURVES = "n is the number of iterates averaged."


def sweep_page(results: xr.Dataset) -> str:
    axes, best = axes_of(results), _best(results)
    point = where({name: results[name].values[k] for name, k in best.items()})
    through = f"The figures pass through the cell with the least MSE of the average: {point}. "
    with matplotlib.rc_context(STYLE):
        curves, maps = list(_curves(results, best)), list(_heat_maps(results, best))
        coverage = coverage_sections(results)
    sections = [*coverage, Section("Against time", through * bool(axes) + _CURVES, curves)]
    if maps:
        sections.append(Section("Over two axes", "At the horizon. Grey has no estimate.", maps))
    return render(
        "sgd_vce sweep",
        [*sections, _cells(results), _estimates(results.isel(best)), _provenance(results)],
    )


def _best(results: xr.Dataset) -> dict[str, int]:
    average = results.mse_average if results.attrs["paths"] else results.exact_mse_average
    errors = average.sel(t=results.steps).transpose(*axes_of(results)).fillna(np.inf)
    index = np.unravel_index(errors.values.argmin(), errors.shape)
    return dict(zip(axes_of(results), map(int, index), strict=True))


def _held(results: xr.Dataset, best: dict[str, int], *free: str) -> tuple[xr.Dataset, str]:
    fixed = {name: k for name, k in best.items() if name not in free}
    point = where({name: results[name].values[k] for name, k in fixed.items()})
    return results.isel(fixed), point and f", at {point}"


def _curves(results: xr.Dataset, best: dict[str, int]) -> Iterator[Picture]:
    # A shorter horizon would only draw the start of the same curve.
    axes = [name for name in best if name != "steps"]
    if not axes:
        yield _both(plot_history, results.isel(best), "The errors against time.")
    for axis in axes:
        line, held = _held(results, best, axis)
        shown = np.union1d(evenly(line.sizes[axis], _MOST_CURVES), best[axis])
        some = "Each" if len(shown) == line.sizes[axis] else "Some"
        yield _both(plot_history, line.isel({axis: shown}), f"{some} of {axis}{held}.")


def _heat_maps(results: xr.Dataset, best: dict[str, int]) -> Iterator[Picture]:
    for rows, columns in islice(combinations(best, 2), _MOST_PLANES):
        plane, held = _held(results, best, rows, columns)
        yield _both(plot_heat_map, plane, f"{rows} against {columns}{held}.")


def _both(plot: Callable, results: xr.Dataset, caption: str) -> Picture:
    """The last iterate's error beside the average's."""
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    plot(results, "mse_last", ax=left)
    plot(results, "mse_average", power=1, ax=right)
    if legend := left.get_legend():
        legend.remove()
    return Picture(saved(figure, "svg"), caption)


def _cells(results: xr.Dataset) -> Section:
    axes = axes_of(results)
    if "steps" not in axes and results.steps.ndim:  # The folder is only partly extended.
        axes.append("steps")

    def row(cell: dict) -> list[str]:
        entries = [as_text(cell[name]) for name in axes]
        for name, factor in ("mse_last", 1), ("mse_average", cell["steps"] - cell["burn_in"]):
            value, se, exact = (
                factor * cell[x.format(name)][-1] for x in ("{}", "{}_se", "exact_{}")
            )
            entries += (
                with_error(value, se),
                number(exact) + " (linearised)" * int(cell["linearised"]),
            )
        bounds = (number(cell[name][-1]) for name in ("theorem1_bound", "recursive_bound"))
        notes = "; ".join(
            f"{name.removesuffix('_note')}: {cell[name]}" for name in NOTES if cell[name]
        )
        return [*entries, number(cell["limit_covariance"].trace()), *bounds, notes]

    theory = "theory" if results.linearised.any() else "exact"
    headers = (
        "mse_last",
        theory,
        "n × mse_average",
        theory,
        "limit",
        "Theorem 1",
        "recursive bound",
    )
    rows = [row(cell) for cell in islice(cells_of(results), _MOST_ROWS_SWEEP)]
    more = f" These are the first {len(rows):,}; summary.csv has all." * (
        results.p.size > len(rows)
    )
    text = f"Each at its horizon. The two bounds are on mse_last.{more}"
    return Section("The cells", text, table=Table([*axes, *headers, "notes"], rows))


def _estimates(best: xr.Dataset) -> Section:
    (cell,), titles = cells_of(best), estimates_of(best)

    def row(label: str, name: str, index: tuple[int, ...]) -> tuple[str, ...]:
        value, se, exact = (
            final_entry(cell, x, index) for x in (name, f"{name}_se", f"exact_{name}")
        )
        return label, titles[name], with_error(value, se), number(exact)

    rows = [row(label, *entry) for label, entry in entries_of(best).items()]
    exact = "linearised" if cell["linearised"] else "exact"
    text = (
        "At the horizon of the cell with the least MSE of the average. Large arrays are left out."
    )
    return Section("Every estimate", text, table=Table(("", "", "estimate", exact), rows))


def _provenance(results: xr.Dataset) -> Section:
    spec = json.loads(results.attrs["spec"])
    run = {name: spec[name] for name in ("steps", "burn_in")} | results.attrs
    rows = [
        (name, number(x) if isinstance(x, float) else str(x))
        for name, x in run.items()
        if name != "spec"
    ]
    rows += [
        (name, x if isinstance(x, str) else brief(x))
        for name, x in spec["problem"].items()
        if " " not in name
    ]
    return Section("The run, and its first cell", table=Table(("", "value"), rows))
