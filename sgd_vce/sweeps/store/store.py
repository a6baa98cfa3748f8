"""The folder as every process sees it, through process 0. With no folder, nothing is kept."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from ..batches import Limits
from ..team import Team
from . import files, final
from .description import difference
from .folder import RESULTS, Folder


@dataclass(frozen=True)
class Store:
    team: Team
    folder: Folder | None
    limits: Limits

    @property
    def keeps(self) -> bool:
        return self.folder is not None

    def load(self, name: str, content: str) -> bytes | None:
        if (folder := self.folder) is None:
            return None
        return self.team.leader(lambda: folder.load_block(name, content))

    def save(self, name: str, content: str, packed: bytes) -> None:
        if folder := self.folder:
            self.team.leader(lambda: folder.save_block(name, content, packed))

    def finished(self, description: dict[str, Any]) -> xr.Dataset | None:
        """The stored results. None if they must be made, or be checked against the blocks."""
        if (folder := self.folder) is None:
            return None
        if not (content := self.team.leader(lambda: final.trusted_results(folder, description))):
            return None
        self.finish(results := files.from_netcdf(content, folder.path / RESULTS))
        return results

    def finish(self, results: xr.Dataset) -> None:
        self.team.leader(lambda: final.write(self.folder, results) if self.folder else None)


@contextmanager
def open_store(
    out: Path | None, description: dict[str, Any], limits: Limits, team: Team
) -> Iterator[Store]:
    folder = None if out is None else Folder(out)
    own = description | {"giving out": out is not None}
    if team.size > 1:
        leaders = json.loads(team.leader(lambda: json.dumps(own).encode()))
        team.each(lambda: _check_same(leaders, own))

    def claim() -> bytes:
        kept = folder.claim(description, limits._asdict()) if folder else limits._asdict()
        return json.dumps(kept).encode()

    try:
        yield Store(team, folder, Limits(**json.loads(team.leader(claim))))
    finally:
        if folder:
            folder.release()


def _check_same(leaders: dict[str, Any], own: dict[str, Any]) -> None:
    if change := difference(leaders, own):
        raise ValueError(f"the experiment is not that of process 0: {change}; give all the same")
