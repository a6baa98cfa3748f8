"""A sweep's results, one cell at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr


def axes_of(results: xr.Dataset) -> list[str]:
    return [str(name) for name in results.p.dims]


def cells_of(results: xr.Dataset) -> Iterator[dict[str, Any]]:
    """Each cell's variables and coordinates as plain arrays, cut to its own horizon and p."""
    arrays = {str(name): (each.dims, each.values) for name, each in results.variables.items()}
    axes = axes_of(results)

    def at(name: str, chosen: dict) -> Any:
        dims, values = arrays[name]
        return values[tuple(chosen[dim] for dim in dims)]

    for index in np.ndindex(results.p.shape):
        chosen: dict = dict(zip(axes, index, strict=True))
        rows, p = np.searchsorted(arrays["t"][1], at("steps", chosen), "right"), at("p", chosen)
        chosen |= {"t": slice(rows), "i": slice(p), "j": slice(p)}
        yield {name: at(name, chosen) for name in arrays}


def z_score(cell: dict[str, Any], name: str) -> np.ndarray:
    """Of an estimate at the horizon, against its exact value."""
    estimate, se, exact = (cell[each][-1] for each in (name, f"{name}_se", f"exact_{name}"))
    return (estimate - exact) / np.where(se > 0, se, np.nan)
