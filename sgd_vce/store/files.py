"""Results as netCDF and as CSV."""

import csv
import math
from io import BytesIO, StringIO
from os import PathLike
from pathlib import Path
from typing import Any

import xarray as xr

from ..statistics.errors import Errors
from ..sweeps.results.dataset import ERRORS_NOTE, NOTES, THEORY, variables_of
from ..sweeps.results.views import axes_of, cells_of, entries_of, final_entry
from .checksums import is_sound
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
    """Read the results of a finished sweep.

    Args:
        folder: the sweep's `out` folder, or its netCDF file.

    Returns:
        The Dataset that `sweep` returned, loaded into memory.

    Raises:
        ValueError: if the results are missing, unfinished, damaged, or in a newer format.
    """
    path = Path(folder).expanduser()
    file = path if path.is_file() else path / RESULTS
    try:
        content = file.read_bytes()
    except OSError as error:
        unfinished = (path / MANIFEST).exists()
        remedy = "run the sweep again to finish it" if unfinished else "give a sweep's folder"
        raise ValueError(f"{file} cannot be read: {error.strerror}; {remedy}") from None
    if is_sound(file, content) is False:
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
    for name in sorted(
        variables_of((Errors(),)).keys() - {"path_count", ERRORS_NOTE, *THEORY, *results}
    ):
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
    arrays = {
        label.replace("[", f"{se}[", 1): (name + se, index)
        for label, (name, index) in entries.items()
        for se in ("", "_se")[: 2 * bool(index)]
    }
    writer, constants = (
        csv.writer(text := StringIO()),
        [results.attrs.get(name, "") for name in _ATTRIBUTES],
    )
    first, *last = (f"{x}_" if x in names else x for x in ("cell", "limit_trace", *_ATTRIBUTES))
    writer.writerow([first, *names, *last, *arrays])
    for number, cell in enumerate(cells_of(results)):
        row = [
            number,
            *(cell[name][-1] if getattr(cell[name], "ndim", 0) else cell[name] for name in names),
            cell["limit_covariance"].trace(),
        ]
        paths = cell["path_count"][-1] if "path_count" in cell else constants[0]
        row += [paths, *constants[1:]] + [final_entry(cell, *entry) for entry in arrays.values()]
        writer.writerow(map(_inert, row))
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel garbles Greek letters.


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
    differing = {name for old, new in rows for name in old if old[name] != new.get(name)}
    return len(stored) == len(wanted) and differing <= {"format_version"}


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if math.isnan(value) else value
