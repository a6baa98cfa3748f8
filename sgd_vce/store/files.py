"""A finished sweep's two files: results.nc and summary.csv.

They are checked before they are used, and replaced only by larger ones.
"""

import csv
import json
import math
from io import BytesIO, StringIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..statistics.statistic import Errors
from ..sweeps.dataset import (
    IN_FLOAT32,
    NOTES,
    STANDARD_ERROR_NOTE,
    THEORY,
    list_axes,
    list_table_entries,
    list_variables,
)
from .folder import (
    BEFORE,
    CHECKSUMS,
    MANIFEST,
    RESULTS,
    SUMMARY,
    Folder,
    check_version,
    checksum,
    matches_checksum,
)

_THEORY_COLUMNS = ("linearised", "theorem1_bound", "theorem1_n", "recursive_bound", *NOTES)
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
    if matches_checksum(file, content) is False:
        raise ValueError(f"{file} is damaged or has been changed; {_REBUILD}")
    return from_netcdf(content, file)


def as_netcdf(results: xr.Dataset) -> bytes:
    # In memory, as HDF5 does not recover from a full disk.
    return bytes(results.to_netcdf(engine="h5netcdf"))


def load_netcdf(content: bytes) -> xr.Dataset:
    return xr.load_dataset(BytesIO(content), engine="h5netcdf")


def from_netcdf(content: bytes, source: Path) -> xr.Dataset:
    """Return the results in a file's content, which is refused if it is not a whole sweep's."""
    try:
        results = load_netcdf(content)
    except (OSError, ValueError, KeyError, RuntimeError):
        stored = source.name == RESULTS and source.with_name(MANIFEST).exists()
        remedy = _REBUILD if stored else "give a sweep's folder"
        raise ValueError(f"{source} is damaged or not netCDF; {remedy}") from None
    check_version(source, results.attrs.get("format_version"))
    optional = {"path_count", STANDARD_ERROR_NOTE, *THEORY}
    missing = list_variables((Errors(),)).keys() - {*optional, *results}
    if missing:
        raise ValueError(f"{source} has no {min(missing)}; give a sweep's whole results")
    return results


def _as_csv(results: xr.Dataset) -> bytes:
    """Return a row for each cell, at its own horizon. The entries of small arrays come last."""
    entries, final = list_table_entries(results), _FinalValues(results)
    names = [*list_axes(results), "steps", "burn_in", "diverged"]
    for name, index in entries.values():
        if not index:
            names += [x for x in (name, f"{name}_se", f"exact_{name}") if x in results]
    columns = {name: final.read(name) for name in (*names, *_THEORY_COLUMNS)}

    def avoid_clash(name: str) -> str:
        return f"{name}_" if name in columns else name  # An axis may have the name.

    # The limit is NaN past a cell's own dimension.
    variances = final.read("limit_covariance").diagonal(axis1=1, axis2=2)
    in_cell = np.arange(variances.shape[-1]) < final.read("p")[:, None]
    added = {"limit_trace": np.where(in_cell, variances, 0).sum(axis=1)}
    for name in _ATTRIBUTES:
        added[name] = np.full(final.count, results.attrs.get(name, ""), object)
    # In a folder that has been extended, these two differ between the cells.
    if "path_count" in results:
        added["paths"] = final.read("path_count")
    if IN_FLOAT32 in results:
        added["dtype"][final.read(IN_FLOAT32)] = "float32"
    added = {avoid_clash(name): x for name, x in added.items()}
    columns = {avoid_clash("cell"): np.arange(final.count)} | columns | added
    for label, (name, index) in entries.items():
        if index:
            for se in "", "_se":
                columns[label.replace("[", f"{se}[", 1)] = final.read(name + se).T[index[::-1]]

    text = StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows(zip(*(map(_as_csv_field, x.tolist()) for x in columns.values()), strict=True))
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel garbles Greek letters.


class _FinalValues:
    """Reads a variable at each cell's horizon. A folder's grid may have gaps, which it skips."""

    def __init__(self, results: xr.Dataset) -> None:
        self.results = results
        cells = np.argwhere(results.p.values > 0)
        self.count = len(cells)
        self.index = dict(zip(list_axes(results), cells.T, strict=True))
        self.index["t"] = np.searchsorted(results.t.values, self.read("steps"), "right") - 1

    def read(self, name: str) -> np.ndarray:
        """Return the variable's values, with a row for each cell."""
        variable = self.results.variables[name]
        index = tuple(self.index[dim] for dim in variable.dims if dim in self.index)
        if not index:
            return np.broadcast_to(variable.values, (self.count, *variable.shape))
        return variable.values[index]


def _is_summary(content: bytes, results: xr.Dataset) -> bool:
    """Whether a CSV has every cell's row, apart from columns that a later version has added."""
    try:
        stored, wanted = (
            list(csv.DictReader(StringIO(text.decode("utf-8-sig"), newline="")))
            for text in (content, _as_csv(results))
        )
    except (ValueError, csv.Error):
        return False
    rows = zip(stored, wanted, strict=False)
    differing = {name for old, new in rows for name in old if old[name] != new.get(name)}
    return len(stored) == len(wanted) and differing <= {"format_version"}


def _as_csv_field(value: Any) -> Any:
    """Return a value as the CSV has it. NaN is an empty field."""
    if isinstance(value, str):  # A spreadsheet would run text that begins like a formula.
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    return "" if math.isnan(value) else value


# The two files in a folder


def read_intact_results(folder: Folder) -> bytes | None:
    """Return the content of results.nc. A damaged one is set aside."""
    content = folder.read(RESULTS)
    if content is None:
        return None
    intact = matches_checksum(folder.path / RESULTS, content)
    if intact or (intact is None and _can_be_read(content, folder)):
        return content
    folder.set_aside(RESULTS)
    return None


def write_results(folder: Folder, old: xr.Dataset | None, new: xr.Dataset | None) -> None:
    """Replace the `old` results by the `new`, and mend a summary that is missing or damaged."""
    latest = old if new is None else new
    assert latest is not None
    before = {
        RESULTS: None if old is None else folder.read(RESULTS),
        SUMMARY: _read_intact_summary(folder, latest if old is None else old),
    }
    # After a kill between the two files, the summary may be that of the results before.
    was_interrupted = BEFORE.encode() in (folder.read(CHECKSUMS) or b"")
    summary = before[SUMMARY] if new is None and not was_interrupted else None
    netcdf = before[RESULTS] if new is None else as_netcdf(new)
    contents = {RESULTS: netcdf or b"", SUMMARY: summary or _as_csv(latest)}

    # The record goes first and knows both versions, so a kill leaves no file that fails it.
    record = {name: checksum(content) for name, content in contents.items()}
    changed = {name: content for name, content in before.items() if content != contents[name]}
    replaced = {name + BEFORE: checksum(content) for name, content in changed.items() if content}
    _write_checksums(folder, record | replaced)
    for name in changed:
        folder.write(name, contents[name])
    _write_checksums(folder, record)


def _read_intact_summary(folder: Folder, results: xr.Dataset) -> bytes | None:
    """Return the content of summary.csv. A damaged one is set aside."""
    content = folder.read(SUMMARY)
    if content is None:
        return None
    intact = matches_checksum(folder.path / SUMMARY, content)
    if intact or (intact is None and _is_summary(content, results)):
        return content
    folder.set_aside(SUMMARY)
    return None


def _write_checksums(folder: Folder, checksums: dict[str, str]) -> None:
    content = json.dumps(checksums).encode()
    if content != folder.read(CHECKSUMS):
        folder.write(CHECKSUMS, content)


def _can_be_read(content: bytes, folder: Folder) -> bool:
    try:
        json.loads(from_netcdf(content, folder.path / RESULTS).attrs["spec"])
    except (ValueError, KeyError):
        return False
    return True
