"""What a sweep asks of its folder: to take the sweep on, to find stored work, and to keep more."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..core.arrays import FLOAT64
from ..sweeps.dataset import (
    NO_THEORY,
    THEORY,
    Sheet,
    check_trajectories_fit,
    measure_dimensions,
    write_rows,
)
from ..sweeps.spec import Spec
from . import files, migrate
from .blocks import Block, Blocks, as_plain_arrays, read_layouts
from .description import Description, describe, digest, find_conflict, warn_if_probed
from .folder import FORMAT_VERSION, MANIFEST, RESULTS, Folder, SweepError, matches_checksum
from .outdated import TIER_REASON, explain_old_estimates, explain_old_theory, find_revisions
from .results import OLD_ESTIMATES, OLD_THEORY, Held, StoredResults


class Store:
    """A locked folder, as process 0 uses it.

    spec.json lists a cell before any of its work is stored, so that none is ever mixed up.

    Attributes:
        stored: that list as it was found, or None for a new folder.
        asked: the sweep that has claimed the folder.
        migration: what an older release's folder needs.
        layouts: the shapes of tiles that the folder's sweeps have compiled.
        outdated: for each reason, the cells whose stored work cannot be used.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        manifest, self.migration = migrate.upgrade_manifest(folder.open() or {}, folder)
        self._manifest: dict[str, Any] = {"identity": secrets.token_hex(16)} | manifest
        self.stored = Description.from_json(manifest["spec"]) if "spec" in manifest else None
        self.layouts = read_layouts(manifest.get("layouts", {}))
        self.outdated = defaultdict[str, set[int]](set)
        self._theory_keys: dict[int, str] = {}
        self._whole = self.stored  # what spec.json lists once it is written
        self._is_begun = self.stored is not None  # whether there is a spec.json
        self._is_written = True  # whether it is up to date

    @property
    def dtype(self) -> np.dtype:
        """The precision of the folder's work."""
        # The description keeps the first precision, in which its functions were traced.
        assert self._whole is not None
        return FLOAT64 if self._manifest.get("widened") else np.dtype(self._whole.options["dtype"])

    def check_dtype(self, dtype: np.dtype) -> None:
        if dtype != self.dtype:
            raise self._make_refusal(f"dtype was {self.dtype.name!r} and is now {dtype.name!r}")

    def claim(self, spec: Spec) -> None:
        """Take the sweep on, or refuse it. spec.json changes only once there is work to store."""
        self._spec, self._is_written = spec, False
        if self.stored is None:
            self.asked = self._whole = describe(spec)
            return
        self.asked = self.migration.describe(spec, self.stored)
        self.asked.options["dtype"] = self.stored.options["dtype"]
        change = find_conflict(self.stored, self.asked, spec.grid.function_axes)
        if change:
            raise self._make_refusal(change)
        warn_if_probed(self.stored, self.asked)
        self._whole = self.stored.join(self.asked)
        if self.folder.read_only and _measure_work(self._whole) != _measure_work(self.stored):
            raise SweepError(f"{self.folder.path} is read-only; copy it, and extend the copy")

    def begin(self, spec: Spec) -> None:
        """Prepare for an attempt in the spec's precision, which may be wider than the folder's."""
        if not self._is_begun:  # Until it has work, a new folder takes each attempt's precision.
            self.claim(spec)
        elif spec.dtype != self.dtype:
            self._manifest["widened"], self._is_written = True, False

    def list_path_keys(self, spec: Spec, cells: np.ndarray, is_twin: bool) -> list[str]:
        """Return the keys of these cells' paths. Two revisions or precisions never mix."""
        ending = "-twin" if is_twin else ""
        if self._manifest.get("widened"):
            ending += "-float64"
        bases = self.asked.make_keys(spec.grid.function_axes, cells)
        keys = []
        revisions = find_revisions(spec, cells, spec.study.intervals)
        for cell, revision in zip(cells, revisions, strict=True):
            unrevised = bases[cell] + ending
            key = unrevised + revision.ending
            if not self.blocks.by_key[key] and unrevised in self._stored_cells:
                self.outdated[revision.reason or TIER_REASON].add(int(cell))
            keys.append(key)
        return keys

    def read_theory(self, sheet: Sheet, cells: list[int]) -> np.ndarray:
        """Write into the sheet what blocks have of these cells' theory, and return the others."""
        keys = self._theory_keys = self._make_theory_keys(sheet, cells)
        by_block = defaultdict[Block, list[int]](list)
        lacking = []
        for cell, key in keys.items():
            if self.blocks.by_key[key]:
                by_block[self.blocks.by_key[key][0]].append(cell)
            else:
                lacking.append(cell)
        for block, its_cells in by_block.items():
            arrays = self.blocks.load(block)
            if arrays is None:
                lacking += its_cells
                continue
            rows = [block.rows[keys[cell]] for cell in its_cells]
            write_rows(sheet.arrays, its_cells, {name: x[rows] for name, x in arrays.items()})
        return np.array(sorted(lacking), int)

    def save_theory(self, sheet: Sheet, cells: list[int]) -> None:
        """Store the theory of some cells that `read_theory` did not find."""
        if cells:
            rows = as_plain_arrays({name: sheet.arrays[name][cells] for name in THEORY})
            self.blocks.save(Block(keys=[self._theory_keys[cell] for cell in cells]), rows)

    def _make_theory_keys(self, sheet: Sheet, cells: list[int]) -> dict[int, str]:
        # The notes depend on the paths, and the arrays' shapes on the largest cell and the names.
        spec = sheet.spec
        setting = repr((spec.paths, spec.times.tolist(), sheet.sizes["i"], sorted(THEORY)))
        keys = {
            cell: digest(f"{key} {sheet.steps[cell]} {setting}".encode())
            for cell, key in self.asked.make_keys(spec.grid.function_axes, cells).items()
        }
        self.migration.add_theory(self.blocks, spec, self.asked, keys)
        # Where an older release's theory is outdated, another key keeps its blocks from use.
        for cell, reason in zip(cells, explain_old_theory(spec, self.asked, cells), strict=True):
            if reason:
                keys[cell] += "+revised"
        return keys

    @cached_property
    def _stored_cells(self) -> set[str]:
        """The keys that had blocks when the folder was opened, without their revisions."""
        return {key.partition("+")[0] for key, blocks in self.blocks.by_key.items() if blocks}

    @cached_property
    def blocks(self) -> Blocks:
        """The stored work. It is listed only for a sweep that the results do not answer."""
        blocks = Blocks(self.folder, self._manifest["identity"], self._write)
        self.migration.add_paths(blocks, self._spec, self.asked)
        return blocks

    def read_results(self) -> StoredResults | None:
        """Return the folder's results. Damaged ones are set aside."""
        path = self.folder.path / RESULTS
        content = files.read_intact_results(self.folder)
        if not content:
            return None
        self._results = files.from_netcdf(content, path)
        has_checksum = matches_checksum(path, content)
        is_unchecked = not has_checksum and bool(self.folder.list_names("blocks/*"))
        earlier = StoredResults(migrate.upgrade_results(self._results), is_unchecked)
        # A checksum shows only that the file is intact, as it may have been copied in with it.
        change = find_conflict(earlier.description, self.asked, self._spec.grid.function_axes)
        if change:
            raise ValueError(f"{path} is another sweep's: {change}; move it away")
        self._check_fit(earlier)
        return earlier

    def _check_fit(self, earlier: StoredResults) -> None:
        """Refuse trajectories that would not fit, as every cell of the folder has room for them."""
        whole = self._whole
        if whole is not None and whole.options["trajectories"]:
            cells, saves = prod(map(len, whole.axes.values())), len(whole.options["save_at"])
            p = max(earlier.results.sizes["i"], measure_dimensions(self._spec)["i"])
            check_trajectories_fit(whole.options["trajectories"], cells, saves, p)

    def select(self, earlier: StoredResults, spec: Spec) -> tuple[Sheet, Held]:
        """Return what the results have of the spec's cells, and how much of that answers it."""
        earlier.forget_other_burn_ins(self.asked, spec)
        stored, held = earlier.select(self.asked, spec)
        if self._forget_outdated(earlier, stored):
            stored, held = earlier.select(self.asked, spec)
        self.migration.mask(stored, np.flatnonzero(held.estimates & (spec.paths > 0)))
        return stored, held

    def _forget_outdated(self, earlier: StoredResults, stored: Sheet) -> bool:
        """Drop the outdated numbers of the sweep's cells, and return whether any have gone."""
        spec = stored.spec
        simulated = (stored.arrays["path_count"] > 0).any(axis=1) & (spec.paths > 0)
        has_theory = (stored.arrays["exact_note"] != NO_THEORY) & spec.theory
        in_float32 = earlier.results.attrs["dtype"] == "float32"
        explain_estimates = partial(
            explain_old_estimates, in_float32=in_float32, intervals=earlier.old_intervals
        )
        for kind, is_asked, explain in (
            (OLD_ESTIMATES, simulated, explain_estimates),
            (OLD_THEORY, has_theory, explain_old_theory),
        ):
            old = earlier.find_old(self.asked, kind)
            cells = np.intersect1d(old, np.flatnonzero(is_asked)).tolist()
            pairs = zip(cells, explain(spec, self.asked, cells), strict=True)
            reasons = {cell: reason for cell, reason in pairs if reason}
            if reasons:
                earlier.forget(self.asked, np.array(list(reasons)), kind)
            for cell, reason in reasons.items():
                self.outdated[reason].add(cell)
        return earlier.has_forgotten

    def finish(self, earlier: StoredResults | None, results: xr.Dataset | None) -> None:
        """Write the folder's results, summary and checksums. With None, the earlier ones stay."""
        if results is not None:
            self._write_manifest()
            if earlier is not None and earlier.has_forgotten:
                self.folder.keep_copy(RESULTS)
        files.write_results(self.folder, self._results if earlier else None, results)

    def _make_refusal(self, change: str) -> ValueError:
        return ValueError(
            f"{self.folder.path} holds another experiment: {change}; "
            "undo that, or choose a new folder"
        )

    def _write(self, name: str, content: bytes) -> None:
        self._write_manifest()
        self.folder.write(name, content)

    def _write_manifest(self) -> None:
        if self._is_written:
            return
        assert self._whole is not None
        spec = self._whole.to_json()
        manifest = {"format_version": FORMAT_VERSION, "spec": spec, "layouts": self.layouts}
        self.folder.write(MANIFEST, json.dumps(self._manifest | manifest).encode())
        self._is_begun = self._is_written = True


def _measure_work(description: Description) -> tuple[int, ...]:
    """Return the steps of all its cells, and its counts of paths, trajectories and intervals."""
    steps = sum(entries["steps"] for entries in description.cells.values())
    options = description.options
    return steps, options["paths"], options.get("trajectories", 0), len(description.intervals)


@contextmanager
def open_store(out: Path | None) -> Iterator[Store | None]:
    """Lock the folder, and yield its store, or None with no folder."""
    if out is None:
        yield None
        return
    folder = Folder(out)
    try:
        yield Store(folder)
    finally:
        folder.release()
