"""Facets: which curves share a panel, and where the panels go in the figure."""

from collections.abc import Mapping, Sequence
from itertools import combinations, product
from math import ceil, prod
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from ..core.inputs import abridge
from .plots import PALETTE, prepare_axes

MOST_CURVES = 6  # in a panel
_MOST_PANELS = 100
_MOST_COLUMNS = 5
_PANEL_INCHES = np.array([3.0, 2.4])
_MARGIN_INCHES = np.array([2.2, 0.4])  # for a legend, and the axes' labels

Place = dict[str, int]  # an index on each of some dimensions


class Panel(NamedTuple):
    ax: Axes
    row: int
    place: Place
    group: int  # Panels in one group have the same curves.
    curves: list[Place]


def check_facets(dims: Sequence[str], row: str | None, col: str | None) -> list[str]:
    """Return those of `row` and `col` that are given, and raise unless they are among `dims`."""
    for argument, dim in ("row", row), ("col", col):
        if dim is not None and dim not in list(dims):
            choices = f"give one of {', '.join(dims)}" if dims else "there is nothing to divide by"
            raise ValueError(f"{argument} is {abridge(dim)}; {choices}")
    if row is not None and row == col:
        raise ValueError(f"row and col are both {row}; give two different dimensions")
    return [dim for dim in (row, col) if dim is not None]


def split_evenly(count: int) -> list[np.ndarray]:
    """Return the indices below `count` in the fewest groups that each fit a panel."""
    return np.array_split(np.arange(count), ceil(count / MOST_CURVES))


def group_curves(sizes: Mapping[str, int], ax: Axes | None) -> list[list[Place]]:
    """Return the curves of a panel, in several groups if one dimension alone has too many.

    The dimensions that the curves leave out are for the facets.
    """
    count = prod(sizes.values())
    # Axes that the caller has made stay whole as long as the palette lasts.
    most = MOST_CURVES if ax is None else len(PALETTE)
    if count <= most or not _can_divide(ax):
        return [_list_places(sizes)]

    def count_panels(dims: tuple[str, ...]) -> int:
        curves = prod(sizes[dim] for dim in dims)
        panels = count // curves
        if curves <= MOST_CURVES:
            return panels
        # Curves in different groups are harder to compare, so those panels count double.
        return 2 * panels * len(split_evenly(curves))

    varied = [dim for dim in reversed(list(sizes)) if sizes[dim] > 1]
    choices = [(dim,) for dim in varied] + [
        pair for pair in combinations(varied, 2) if sizes[pair[0]] * sizes[pair[1]] <= MOST_CURVES
    ]
    if "interval" in varied:  # A reader compares the intervals with each other.
        choices = [dims for dims in choices if "interval" in dims]
    chosen = min(choices, key=count_panels)
    curves = _list_places({dim: n for dim, n in sizes.items() if dim in chosen or n == 1})
    return [[curves[k] for k in group] for group in split_evenly(len(curves))]


def make_panels(
    sizes: Mapping[str, int],
    groups: list[list[Place]],
    row: str | None,
    col: str | None,
    ax: Axes | None,
) -> list[Panel]:
    """Return a panel for each group of curves, at each place on the other dimensions."""
    facets = [dim for dim in sizes if dim not in groups[0][0]]
    count = len(groups) * prod(sizes[dim] for dim in facets)
    if count > _MOST_PANELS:
        raise ValueError(f"the plot would have {count:,} panels; select fewer cells with .sel")
    if count > 1 and not _can_divide(ax):
        raise ValueError(
            f"ax cannot be divided into {count} panels; give an empty subplot, or none"
        )

    contents, columns = _arrange({dim: sizes[dim] for dim in facets}, len(groups), row, col)
    axes = _divide_axes(prepare_axes(ax), count, columns)
    return [
        Panel(axes[k], k // columns, place, group, groups[group])
        for k, (place, group) in enumerate(contents)
    ]


def _arrange(
    sizes: dict[str, int], groups: int, row: str | None, col: str | None
) -> tuple[list[tuple[Place, int]], int]:
    """Return each panel's place and group, row by row, and the number of columns."""
    others = [dim for dim in sizes if dim not in (row, col)]
    narrow = [dim for dim in others if sizes[dim] <= _MOST_COLUMNS]
    if col is None and narrow:
        col = max(narrow, key=sizes.__getitem__)
        others.remove(col)
    places = _list_places({dim: sizes[dim] for dim in (row, *others, col) if dim is not None})
    # The groups run across if rows are spoken for, or if wrapped rows would mix them.
    if col is None and (row is not None or (others and groups > 1)):
        return [(place, group) for place in places for group in range(groups)], groups
    contents = [(place, group) for group in range(groups) for place in places]
    if col is not None:
        return contents, sizes[col]
    if others:  # No dimension fits one row, so the rows wrap.
        return contents, ceil(sizes[others[-1]] / ceil(sizes[others[-1]] / _MOST_COLUMNS))
    return contents, 1  # Each group has its own legend at its side.


def _list_places(sizes: Mapping[str, int]) -> list[Place]:
    return [dict(zip(sizes, index, strict=True)) for index in product(*map(range, sizes.values()))]


def _can_divide(ax: Axes | None) -> bool:
    return ax is None or (ax.get_subplotspec() is not None and not ax.has_data())


def _divide_axes(ax: Axes, count: int, columns: int) -> list[Axes]:
    """Return so many axes that share their scales, in the place of `ax`, which is the first."""
    whole = ax.get_subplotspec()
    if count == 1 or whole is None:
        return [ax]
    rows = ceil(count / columns)
    grid = whole.subgridspec(rows, columns)
    ax.set_subplotspec(grid[0])
    others = [ax.figure.add_subplot(grid[k], sharex=ax, sharey=ax) for k in range(1, count)]
    axes = [ax, *map(prepare_axes, others)]
    # Only the outer panels label their scales.
    for k, panel in enumerate(axes):
        is_left, is_bottom = k % columns == 0, k + columns >= count
        panel.tick_params(which="both", labelleft=is_left, labelbottom=is_bottom)
        panel.yaxis.label.set_visible(is_left)
        panel.xaxis.label.set_visible(is_bottom)

    # The figure grows until the panels can be read.
    figure = ax.figure.figure  # the whole figure, even if the axes are in a subfigure
    outer_rows, outer_columns = whole.get_gridspec().get_geometry()
    share = len(whole.colspan) / outer_columns, len(whole.rowspan) / outer_rows
    needed = (_PANEL_INCHES * (columns, rows) + _MARGIN_INCHES) / share
    figure.set_size_inches(*np.maximum(figure.get_size_inches(), needed))
    figure.set_layout_engine("constrained")  # The only one that looks inside a nested grid.
    return axes
