"""TODO"""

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
    ERRORS_NOTE,
    IN_FLOAT32,
    NOTES,
    THEORY,
    axes_of,
    entries_of,
    variables_of,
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

# SECTION: Results as netCDF and as CSV.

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
    if matches_checksum(file, content) is False:
        raise ValueError(f"{file} is damaged or has been changed; {_REBUILD}")
    return from_netcdf(content, file)


def as_netcdf(results: xr.Dataset) -> bytes:
    # In memory, as HDF5 does not recover from a full disk.
    return bytes(results.to_netcdf(engine="h5netcdf"))


def load_netcdf(content: bytes) -> xr.Dataset:
    return xr.load_dataset(BytesIO(content), engine="h5netcdf")


def from_netcdf(content: bytes, source: Path) -> xr.Dataset:
    """The results in a file's content, which is refused if it is not a whole sweep's."""
    try:
        results = load_netcdf(content)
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
    entries, final = entries_of(results), _FinalValues(results)
    names = [*axes_of(results), "steps", "burn_in", "diverged"]
    for name in (name for name, index in entries.values() if not index):
        names += [x for x in (name, f"{name}_se", f"exact_{name}") if x in results]
    columns = {name: final.read(name) for name in (*names, *_THEORY)}

    def free(name: str) -> str:
        return f"{name}_" if name in columns else name  # An axis may have the name.

    count, limits = len(final.p), final.read("limit_covariance")
    in_cell = np.arange(limits.shape[-1]) < final.p[:, None]
    added = {"limit_trace": np.where(in_cell, limits.diagonal(axis1=1, axis2=2), 0).sum(axis=1)}
    added |= {name: np.full(count, results.attrs.get(name, ""), object) for name in _ATTRIBUTES}
    if "path_count" in results:
        added["paths"] = final.read("path_count")
    if IN_FLOAT32 in results:
        added["dtype"][final.read(IN_FLOAT32)] = "float32"
    columns = {free("cell"): np.arange(count), **columns, **{free(k): x for k, x in added.items()}}
    for label, (name, index) in entries.items():
        for se in ("", "_se") if index else ():
            columns[label.replace("[", f"{se}[", 1)] = final.read(name + se).T[index[::-1]]

    text = StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows(zip(*(map(_inert, x.tolist()) for x in columns.values()), strict=True))
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel garbles Greek letters.


class _FinalValues:
    """Reads a variable at each cell's horizon. A folder's grid may have gaps, which it skips."""

    def __init__(self, results: xr.Dataset) -> None:
        self.results = results
        cells = np.argwhere(results.p.values > 0)
        self.count, self.index = len(cells), dict(zip(axes_of(results), cells.T, strict=True))
        self.index["t"] = np.searchsorted(results.t.values, self.read("steps"), "right") - 1
        self.p = self.read("p")

    def read(self, name: str) -> np.ndarray:
        """Its values, with a row for each cell."""
        variable = self.results.variables[name]
        index = tuple(self.index[dim] for dim in variable.dims if dim in self.index)
        if not index:
            return np.broadcast_to(variable.values, (self.count, *variable.shape))
        return variable.values[index]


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


# SECTION: A finished sweep's two files: checked before they are used, and replaced only by larger ones.


def read_intact_results(folder: Folder) -> bytes | None:
    """The content of results.nc. A damaged one is set aside."""
    if (content := folder.read(RESULTS)) is None:
        return None
    intact = matches_checksum(folder.path / RESULTS, content)
    if intact or (intact is None and _can_be_read(content, folder)):
        return content
    folder.set_aside(RESULTS)
    return None


def write(folder: Folder, old: xr.Dataset | None, new: xr.Dataset | None) -> None:
    """Replace the `old` results by the `new`, and mend a summary that is missing or damaged."""
    kept = {RESULTS: None if old is None else folder.read(RESULTS), SUMMARY: folder.read(SUMMARY)}
    latest = old if new is None else new
    assert latest is not None
    is_current = False
    if (summary := kept[SUMMARY]) is not None:
        intact = matches_checksum(folder.path / SUMMARY, summary)
        if intact is None:
            intact = summarises(summary, latest if old is None else old)
        if not intact:
            folder.set_aside(SUMMARY)
            kept[SUMMARY] = None
        is_current = (
            intact and new is None and BEFORE.encode() not in (folder.read(CHECKSUMS) or b"")
        )
    contents = {
        RESULTS: as_netcdf(new) if new is not None else kept[RESULTS] or b"",
        SUMMARY: summary if summary and is_current else as_csv(latest),
    }
    # The record goes first and knows both versions, so a kill leaves no file that fails it.
    record = {name: checksum(content) for name, content in contents.items()}
    changed = [name for name in contents if contents[name] != kept[name]]
    _record(folder, record | {x + BEFORE: checksum(was) for x in changed if (was := kept[x])})
    for name in changed:
        folder.write(name, contents[name])
    _record(folder, record)


def _record(folder: Folder, checksums: dict[str, str]) -> None:
    if (content := json.dumps(checksums).encode()) != folder.read(CHECKSUMS):
        folder.write(CHECKSUMS, content)


def _can_be_read(content: bytes, folder: Folder) -> bool:
    try:
        json.loads(from_netcdf(content, folder.path / RESULTS).attrs["spec"])
    except (ValueError, KeyError):
        return False
    return True
