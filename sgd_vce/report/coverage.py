"""A sweep's intervals on its page: their coverage against the nominal level, and their length."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..sweeps.labels import where
from ..sweeps.views import INTERVAL_HEADERS, axes_of, interval_rows
from .page import Picture, Section, Table, saved
from .plots.estimates import plot_history
from .plots.style import evenly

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
