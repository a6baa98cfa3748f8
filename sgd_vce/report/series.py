"""The numbers that a plot draws: one estimate of a run or a sweep, with its theory."""

from typing import Any

import numpy as np
import xarray as xr

from ..core.inputs import abridge, as_whole_number
from ..engine.results import Run
from ..statistics.intervals import Coverage
from ..statistics.statistic import collect_results, stack_estimate
from ..sweeps.dataset import list_axes, list_estimate_titles, read_burn_in
from .words import BOUNDS, ENTRIES


def as_dataset(results: Run | xr.Dataset, name: str) -> xr.Dataset:
    """Return a run, or any selection from a sweep, as a Dataset with t and the estimate `name`."""
    if not isinstance(results, xr.Dataset):
        results = _convert_run(results)
    names = list_estimate_titles(results)
    if name not in list(names):
        raise ValueError(f"name is {abridge(name)}; give one of {', '.join(names)}")
    if not results[name].size:
        raise ValueError("results is empty; select more with .sel")
    if "t" in results.dims:
        return results
    # The user has selected one time, so the variables that had that dimension get it back.
    timed = [x for x in (name, f"{name}_se", f"exact_{name}", *BOUNDS) if x in results]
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


def extract_series(
    results: xr.Dataset,
    name: str,
    power: float,
    entry: Any,
    facets: list[str],
    bounds: bool = False,
) -> xr.Dataset:
    """Return one entry of an estimate, its standard error and its theory, all times n^power.

    A dimension of the entries stays whole if it is among the `facets`.
    """
    if bounds and not (name == "mse_last" and BOUNDS.keys() <= results.keys()):
        raise ValueError("the bounds are on a sweep's mse_last; give that, or leave bounds out")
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
    dims = [dim for dim in ENTRIES if dim in series.dims and dim not in list_axes(results)]
    return _select_entry(series, dims, entry, facets)


def _select_entry(series: xr.Dataset, dims: list[str], entry: Any, facets: list[str]) -> xr.Dataset:
    if np.shape(entry) not in ((), (1,), (2,)):
        raise ValueError(f"entry is {abridge(entry)}; give an index, or a pair of them")
    first, second = np.broadcast_to(entry, 2).tolist()
    fixed = [dim for dim in dims if dim not in facets]
    if len(dims) == 2 and len(fixed) == 1 and np.ndim(entry) == 0:
        # The panels run along a matrix's diagonal.
        (free,) = (dim for dim in dims if dim in facets)
        return series.sel({fixed[0]: series[free]})
    indices = {}
    for dim in fixed:
        size = series.sizes[dim]
        indices[dim] = as_whole_number("entry", second if dim == "j" else first, -size, size - 1)
    return series.isel(indices)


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


def find_short_horizons(results: xr.Dataset, t: xr.DataArray) -> tuple[xr.DataArray, str]:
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


def list_dims(results: xr.Dataset, name: str) -> list[str]:
    """Return the dimensions of an estimate that can tell panels apart."""
    return [str(dim) for dim in results[name].dims if dim != "t"]
