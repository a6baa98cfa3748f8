"""A finished sweep's two files: checked before they are used, and replaced only by larger ones."""

import json

import xarray as xr

from . import files
from .folder import BEFORE, CHECKSUMS, RESULTS, SUMMARY, Folder, checksum, matches_checksum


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
            intact = files.summarises(summary, latest if old is None else old)
        if not intact:
            folder.set_aside(SUMMARY)
            kept[SUMMARY] = None
        is_current = (
            intact and new is None and BEFORE.encode() not in (folder.read(CHECKSUMS) or b"")
        )
    contents = {
        RESULTS: files.as_netcdf(new) if new is not None else kept[RESULTS] or b"",
        SUMMARY: summary if summary and is_current else files.as_csv(latest),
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
        json.loads(files.from_netcdf(content, folder.path / RESULTS).attrs["spec"])
    except (ValueError, KeyError):
        return False
    return True
