"""A sweep's folder as every process sees it, through process 0."""

import json
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import xarray as xr

from ..sweeps.spec import Spec
from ..sweeps.team import SweepError, Team
from . import files, final, format1
from .blocks import Blocks
from .changes import conflict, warn_if_probed
from .checksums import is_sound
from .description import Description
from .earlier import Earlier
from .folder import FORMAT_VERSION, MANIFEST, RESULTS, Folder


class Store:
    """spec.json lists every cell that the folder has work of, so that none is ever mixed up.

    Attributes:
        stored: that list as it was found, or None for a new folder.
    """

    def __init__(self, team: Team, folder: Folder) -> None:
        self.team, self.folder, self._unwritten = team, folder, False
        self._manifest: dict[str, Any] = json.loads(team.leader(self._opened))
        spec = self._manifest.get("spec")
        self.stored = Description.of(spec) if spec else None

    def claim(self, spec: Spec, asked: Description) -> None:
        """Refuse another experiment. spec.json changes only when there is new work to store."""
        self._spec, self._asked, self._unwritten = spec, asked, True
        self._whole = asked
        if self.stored is not None:
            if change := conflict(self.stored, asked, spec.grid.reads):
                raise ValueError(
                    f"{self.folder.path} holds another experiment: {change}; "
                    "undo that, or choose a new folder"
                )
            warn_if_probed(self.stored, asked)
            self._whole = self.stored.joined(asked)
            self.team.leader(self._check_writable)

    def keys(self, cells: Iterable[int]) -> dict[int, str]:
        return self._asked.keys(self._spec.grid.reads, cells)

    @property
    def was_format1(self) -> bool:
        return "format_1" in self._manifest

    @property
    def is_migrating(self) -> bool:
        """Whether an earlier run has added work to a folder of format 1."""
        return self.was_format1 and "format_version" in self._manifest

    @cached_property
    def blocks(self) -> Blocks:
        blocks = Blocks(self.team, self.folder, self._manifest["identity"], self._write)
        for block, reader in self.format1.blocks(self._spec, self.keys) if self.format1 else ():
            blocks.adopt(block, reader)
        return blocks

    @cached_property
    def format1(self) -> format1.Stored | None:
        if (manifest := self._manifest.get("format_1")) is None:
            return None
        return format1.Stored(manifest, self.folder, self.team.leader, self._asked)

    def earlier(self) -> tuple[Earlier | None, bool]:
        """The folder's results, and whether only its blocks can vouch for them."""
        path = self.folder.path / RESULTS
        if not (content := self.team.leader(lambda: final.sound_results(self.folder))):
            return None, False
        earlier = Earlier(files.from_netcdf(content, path))
        if self.team.leader(lambda: b"sound" * bool(is_sound(path, content))):
            return earlier, False
        if change := conflict(earlier.description, self._asked, self._spec.grid.reads):
            raise ValueError(f"{path} is another sweep's: {change}; move it away")
        return earlier, bool(self.team.leader(lambda: b"x" * len(self.folder.names("blocks/*"))))

    def set_results_aside(self) -> None:
        self.team.leader(lambda: self.folder.set_aside(RESULTS))

    def finish(self, earlier: Earlier | None, results: xr.Dataset | None) -> None:
        """With None for `results`, the earlier ones stay."""

        def write() -> None:
            if results is not None:
                self._write_manifest()
            final.write(self.folder, earlier.results if earlier else None, results)

        self.team.leader(write)

    def _opened(self) -> bytes:
        manifest = self.folder.open() or {}
        if manifest.get("format_version") == 1:
            manifest = {"spec": format1.upgraded(manifest["spec"]), "format_1": manifest}
        return json.dumps({"identity": secrets.token_hex(16)} | manifest).encode()

    def _check_writable(self) -> None:
        def size(description: Any) -> tuple:
            steps = sum(own["steps"] for own in description.cells.values())
            return steps, description.options["paths"]

        if self.folder.read_only and size(self._whole) != size(self.stored):
            raise SweepError(f"{self.folder.path} is read-only; copy it, and extend the copy")

    def _write(self, name: str, content: bytes) -> None:
        self._write_manifest()
        self.folder.write(name, content)

    def _write_manifest(self) -> None:
        if self._unwritten:
            manifest = {"format_version": FORMAT_VERSION, "spec": self._whole.document()}
            self.folder.write(MANIFEST, json.dumps(self._manifest | manifest).encode())
            self._unwritten = False


@contextmanager
def open_store(out: Path | None, team: Team) -> Iterator[Store | None]:
    if len(set(team.each(lambda: b"out" * (out is not None)))) > 1:
        raise ValueError("only some of the processes have a folder; give all the same out")
    if out is None:
        yield None
        return
    folder = Folder(out)
    try:
        yield Store(team, folder)
    finally:
        folder.release()
