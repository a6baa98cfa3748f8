"""A finished sweep's two files: checked before they are used, and rebuilt if they are damaged."""

import json
from collections.abc import Callable
from typing import Any

import xarray as xr

from . import files
from .checksums import CHECKSUMS, checksum, recorded_in
from .description import difference
from .folder import RESULTS, SUMMARY, Folder


def trusted_results(folder: Folder, description: dict[str, Any]) -> bytes | None:
    """The content of results.nc, unless it is missing or the blocks must be consulted."""
    if (content := folder.read(RESULTS)) is None:
        return None
    if recorded := recorded_in(folder.path).get(RESULTS):
        return content if recorded == checksum(content) else None
    if (stored := _parsed(content, folder)) is None:
        return None
    if change := difference(json.loads(stored.attrs["spec"]), description):
        raise ValueError(f"{folder.path / RESULTS} is another sweep's: {change}; move it away")
    # With no checksum and no blocks, nothing short of the whole simulation could check it.
    return None if any(folder.path.glob("blocks/paths-*")) else content


def write(folder: Folder, results: xr.Dataset) -> None:
    """Write each file that is missing or damaged. A sound one is never replaced."""
    recorded = recorded_in(folder.path)

    def sound(name: str, agrees: Callable[[bytes], bool]) -> bytes | None:
        """By its checksum, or else by its values."""
        if (content := folder.read(name)) is None:
            return None
        if recorded[name] == checksum(content) if name in recorded else agrees(content):
            return content
        folder.set_aside(name)
        return None

    def has_the_results(content: bytes) -> bool:
        return (stored := _parsed(content, folder)) is not None and files.same_values(
            stored, results
        )

    def has_their_summary(content: bytes) -> bool:
        return files.summarises(content, files.from_netcdf(netcdf, folder.path / RESULTS))

    kept = {RESULTS: sound(RESULTS, has_the_results)}
    netcdf = kept[RESULTS] or files.as_netcdf(results)
    kept[SUMMARY] = sound(SUMMARY, has_their_summary)
    contents = {RESULTS: netcdf, SUMMARY: kept[SUMMARY] or files.as_csv(results)}
    # The record goes first, so that a kill leaves no file that it does not vouch for.
    if (checksums := {name: checksum(x) for name, x in contents.items()}) != recorded:
        folder.write(CHECKSUMS, json.dumps(checksums).encode())
    for name in filter(lambda name: kept[name] is None, contents):
        folder.write(name, contents[name])


def _parsed(content: bytes, folder: Folder) -> xr.Dataset | None:
    try:
        results = files.from_netcdf(content, folder.path / RESULTS)
        json.loads(results.attrs["spec"])
    except (ValueError, KeyError):
        return None
    return results
