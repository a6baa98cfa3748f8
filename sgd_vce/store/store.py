"""A sweep's folder, as process 0 uses it."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from ..core.arrays import FLOAT64
from ..sweeps.dataset import NO_THEORY, THEORY, Sheet
from ..sweeps.spec import Spec
from . import files, migrate
from . import files as final
from .blocks import Blocks, read_layouts
from .description import Description, conflict, describe, digest, warn_if_probed
from .folder import FORMAT_VERSION, MANIFEST, RESULTS, Folder, SweepError, matches_checksum
from .outdated import TIER_REASON, explain_old_estimates, explain_old_theory, find_revisions
from .results import OLD_ESTIMATES, OLD_THEORY, Earlier, Held


class Store:
    """spec.json lists every cell that the folder has work of, so that none is ever mixed up.

    Attributes:
        stored: that list as it was found, or None for a new folder.
        asked: the sweep that has claimed the folder.
        layouts: the shapes of tiles that the folder's sweeps have compiled.
        outdated: for each reason, the cells whose stored work cannot be used.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        manifest, self._migration = migrate.upgrade_manifest(folder.open() or {}, folder)
        self._manifest: dict[str, Any] = {"identity": secrets.token_hex(16)} | manifest
        self.stored = Description.of(manifest["spec"]) if "spec" in manifest else None
        self.layouts = read_layouts(manifest.get("layouts", {}))
        self.outdated = defaultdict[str, set[int]](set)
        self._whole = self.stored  # what spec.json lists once it is written
        self._is_begun, self._is_written = self.stored is not None, True

    @property
    def dtype(self) -> np.dtype:
        """The precision of the folder's work.

        The description keeps the first, in which its functions were traced.
        """
        assert self._whole is not None
        return FLOAT64 if self._manifest.get("widened") else np.dtype(self._whole.options["dtype"])

    def check_dtype(self, dtype: np.dtype) -> None:
        if dtype != self.dtype:
            raise self._refuse(f"dtype was {self.dtype.name!r} and is now {dtype.name!r}")

    def find_truths(self, spec: Spec) -> list[tuple[int, list]]:
        """The templates that must take a solution that the folder has, with that solution."""
        return self._migration.find_truths(spec)

    def claim(self, spec: Spec) -> None:
        """Refuse another experiment. spec.json changes only when there is new work to store."""
        self._spec, self._is_written = spec, False
        if self.stored is None:
            self.asked = self._whole = describe(spec)
            return
        self.asked = self._migration.describe(spec, self.stored)
        self.asked.options["dtype"] = self.stored.options["dtype"]
        change = conflict(self.stored, self.asked, spec.grid.reads)
        if change:
            raise self._refuse(change)
        warn_if_probed(self.stored, self.asked)
        self._whole = self.stored.joined(self.asked)
        if self.folder.read_only and _measure(self._whole) != _measure(self.stored):
            raise SweepError(f"{self.folder.path} is read-only; copy it, and extend the copy")

    def begin(self, spec: Spec) -> None:
        """Prepare for an attempt in the spec's precision, which may be wider than the folder's."""
        if not self._is_begun:
            self.claim(spec)
        elif spec.dtype != self.dtype:
            self._manifest["widened"], self._is_written = True, False

    def list_path_keys(self, spec: Spec, cells: np.ndarray, is_twin: bool) -> list[str]:
        """What each cell's paths are stored under. Two revisions or precisions never mix."""
        ending = "-twin" if is_twin else ""
        if self._manifest.get("widened"):
            ending += "-float64"
        keys, revisions = self.asked.keys(spec.grid.reads, cells), find_revisions(spec, cells)
        listed = []
        for cell, revision in zip(cells, revisions, strict=True):
            listed.append(keys[cell] + ending + revision.ending)
            if not self.blocks.of[listed[-1]] and keys[cell] + ending in self._stored_cells:
                self.outdated[revision.reason or TIER_REASON].add(int(cell))
        return listed

    def list_theory_keys(self, sheet: Sheet, cells: list[int]) -> dict[int, str]:
        """What each cell's theory is stored under."""
        # The notes depend on the paths, and the arrays' shapes on the largest cell and the names.
        spec = sheet.spec
        setting = repr((spec.paths, spec.times.tolist(), sheet.sizes["i"], sorted(THEORY)))
        keys = {
            cell: digest(f"{key} {sheet.steps[cell]} {setting}".encode())
            for cell, key in self.asked.keys(spec.grid.reads, cells).items()
        }
        self._migration.add_theory(self.blocks, spec, self.asked, keys)
        reasons = explain_old_theory(spec, self.asked, cells)
        revised = (cell for cell, reason in zip(cells, reasons, strict=True) if reason)
        return keys | {cell: f"{keys[cell]}+revised" for cell in revised}

    @cached_property
    def _stored_cells(self) -> set[str]:
        """The keys that had blocks when the folder was opened, without their revisions."""
        return {key.partition("+")[0] for key, blocks in self.blocks.of.items() if blocks}

    @cached_property
    def blocks(self) -> Blocks:
        blocks = Blocks(self.folder, self._manifest["identity"], self._write)
        self._migration.add_paths(blocks, self._spec, self.asked)
        return blocks

    def read_results(self) -> Earlier | None:
        """The folder's results. Damaged ones are set aside."""
        path, content = self.folder.path / RESULTS, final.read_intact_results(self.folder)
        if not content:
            return None
        self._results = files.from_netcdf(content, path)
        has_checksum = matches_checksum(path, content)
        is_unchecked = not has_checksum and bool(self.folder.names("blocks/*"))
        earlier = Earlier(migrate.upgrade_results(self._results), is_unchecked)
        # A checksum shows only that the file is intact, as it may have been copied in with it.
        if change := conflict(earlier.description, self.asked, self._spec.grid.reads):
            raise ValueError(f"{path} is another sweep's: {change}; move it away")
        return earlier

    def select(self, earlier: Earlier, spec: Spec) -> tuple[Sheet, Held]:
        """What the results have of the spec's cells, and how much of that answers it."""
        stored, held = earlier.select(self.asked, spec)
        if self._forget_outdated(earlier, stored):
            stored, held = earlier.select(self.asked, spec)
        self._migration.mask(stored, np.flatnonzero(held.estimates & (spec.paths > 0)))
        return stored, held

    def _forget_outdated(self, earlier: Earlier, stored: Sheet) -> bool:
        """Whether any old estimates or theory that the sweep asks for are outdated."""
        spec = stored.spec
        simulated = (stored.arrays["path_count"] > 0).any(axis=1) & (spec.paths > 0)
        has_theory = (stored.arrays["exact_note"] != NO_THEORY) & spec.theory
        in_float32 = earlier.results.attrs["dtype"] == "float32"
        for kind, is_asked, explain in (
            (OLD_ESTIMATES, simulated, partial(explain_old_estimates, in_float32=in_float32)),
            (OLD_THEORY, has_theory, explain_old_theory),
        ):
            old = earlier.find_old(self.asked, kind)
            cells = np.intersect1d(old, np.flatnonzero(is_asked)).tolist()
            pairs = zip(cells, explain(spec, self.asked, cells), strict=True)
            reasons = {cell: reason for cell, reason in pairs if reason}
            if reasons:
                earlier.forget(self.asked, np.array(list(reasons)), kind, stored.variables)
            for cell, reason in reasons.items():
                self.outdated[reason].add(cell)
        return earlier.has_forgotten

    @property
    def may_have_rerun(self) -> bool:
        """Whether the blocks may hold another run of the paths than the results do."""
        return self._migration.is_under_way

    def set_results_aside(self) -> None:
        self.folder.set_aside(RESULTS)

    def finish(self, earlier: Earlier | None, results: xr.Dataset | None) -> None:
        """With None for `results`, the earlier ones stay."""
        if results is not None:
            self._write_manifest()
            if earlier is not None and earlier.has_forgotten:
                self.folder.keep_copy(RESULTS)
        final.write(self.folder, self._results if earlier else None, results)

    def _refuse(self, change: str) -> ValueError:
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
        spec = self._whole.document()
        manifest = {"format_version": FORMAT_VERSION, "spec": spec, "layouts": self.layouts}
        self.folder.write(MANIFEST, json.dumps(self._manifest | manifest).encode())
        self._is_begun = self._is_written = True


def _measure(description: Description) -> tuple[int, int]:
    """The steps of all its cells, and its paths."""
    steps = sum(entries["steps"] for entries in description.cells.values())
    return steps, description.options["paths"]


@contextmanager
def open_store(out: Path | None) -> Iterator[Store | None]:
    """The locked folder's store, or None with no folder."""
    if out is None:
        yield None
        return
    folder = Folder(out)
    try:
        yield Store(folder)
    finally:
        folder.release()
