"""Results as netCDF and as CSV."""

import csv
from io import BytesIO, StringIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ...statistics.errors import Errors
from ..dataset import ERRORS_NOTE, NOTES, variables_of
from ..views import axes_of, cells_of, entries_of, final_entry
from .checksums import checksum, recorded_in
from .folder import MANIFEST, RESULTS, check_version

_THEORY = ("linearised", "theorem1_bound", "theorem1_n", "recursive_bound", *NOTES)
_ATTRIBUTES = (
    "paths",
    "seed",
    "dtype",
    "device",
    "sgd_vce_version",
    "jax_version",
    "format_version",
)
_REBUILD = "run the same sweep again, which rebuilds it from the blocks"


def open_results(folder: str | PathLike) -> xr.Dataset:
    """The results of a finished sweep, from its folder or its netCDF file."""
    path = Path(folder).expanduser()
    file = path if path.is_file() else path / RESULTS
    try:
        content = file.read_bytes()
    except OSError as error:
        unfinished = (path / MANIFEST).exists()
        remedy = "run the sweep again to finish it" if unfinished else "give a sweep's folder"
        raise ValueError(f"{file} cannot be read: {error.strerror}; {remedy}") from None
    if recorded_in(file.parent).get(file.name) not in (None, checksum(content)):
        raise ValueError(f"{file} is damaged or has been changed; {_REBUILD}")
    return from_netcdf(content, file)


def as_netcdf(results: xr.Dataset) -> bytes:
    # In memory, as HDF5 does not recover from a full disk.
    return bytes(results.to_netcdf(engine="h5netcdf"))


def from_netcdf(content: bytes, source: Path) -> xr.Dataset:
    try:
        results = xr.load_dataset(BytesIO(content), engine="h5netcdf")
    except (OSError, ValueError, KeyError, RuntimeError):
        stored = source.name == RESULTS and source.with_name(MANIFEST).exists()
        remedy = _REBUILD if stored else "give a sweep's folder"
        raise ValueError(f"{source} is damaged or not netCDF; {remedy}") from None
    check_version(source, results.attrs.get("format_version"))
    for name in sorted(variables_of((Errors(),)).keys() - results.keys()):
        raise ValueError(f"{source} has no {name}; give a sweep's whole results")
    return results


def as_csv(results: xr.Dataset) -> bytes:
    """A row for each cell, at its own horizon. The entries of small arrays come last."""
    entries = entries_of(results)
    scalars = [name for name, index in entries.values() if not index]
    estimates = [
        x for name in scalars for x in (name, f"{name}_se", f"exact_{name}") if x in results
    ]
    names = list(
        dict.fromkeys((*axes_of(results), "steps", "burn_in", "diverged", *estimates, *_THEORY))
    )
    arrays = [(name + se, index) for name, index in entries.values() if index for se in ("", "_se")]
    writer, constants = (
        csv.writer(text := StringIO()),
        [results.attrs[name] for name in _ATTRIBUTES],
    )
    first, *last = (f"{x}_" if x in names else x for x in ("cell", "limit_trace", *_ATTRIBUTES))
    writer.writerow([first, *names, *last, *(f"{name}{list(index)}" for name, index in arrays)])
    for number, cell in enumerate(cells_of(results)):
        row = [
            number,
            *(np.ravel(cell[name])[-1] for name in names),
            cell["limit_covariance"].trace(),
        ]
        row += constants + [final_entry(cell, name, index) for name, index in arrays]
        writer.writerow(map(_inert, row))
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel garbles Greek letters.


def same_values(stored: xr.Dataset, rebuilt: xr.Dataset) -> bool:
    """Up to the rounding of another machine, and apart from what a later version has added.

    An earlier version may have stored a number that is now withheld, with a note that says why.
    """
    noted = rebuilt.divergence_note != ""
    heavy = rebuilt.get(ERRORS_NOTE, "") != ""

    def same(name: Any) -> bool:
        old, new = stored[name].values, rebuilt[name].values
        if old.shape == new.shape and old.dtype.kind == new.dtype.kind == "f":
            withheld = rebuilt[name].isnull() & (noted | (heavy & name.endswith("_se")))
            close = np.isclose(old, new, rtol=1e-6, atol=0, equal_nan=True)
            return bool((rebuilt[name].copy(data=close) | withheld).all())
        return old.tolist() == new.tolist()

    names = stored.variables.keys() - {"divergence_note"}  # A later version may reword it.
    return all(x in rebuilt.variables and same(x) for x in names)


def summarises(content: bytes, results: xr.Dataset) -> bool:
    """Whether a CSV has every cell's row, apart from columns that a later version has added."""
    try:
        stored, wanted = (
            list(csv.DictReader(StringIO(each.decode("utf-8-sig"), newline="")))
            for each in (content, as_csv(results))
        )
    except (ValueError, csv.Error):
        return False
    rows = zip(stored, wanted, strict=False)
    return len(stored) == len(wanted) and all(old.items() <= new.items() for old, new in rows)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if np.isnan(value) else value
