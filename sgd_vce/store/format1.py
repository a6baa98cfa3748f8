"""Everything that only reads format 1, which release 0.1 wrote. Its blocks are never rewritten.

A block was the file blocks/paths-B-K, for range K of the paths of batch B. It began with a SHA-256
of the folder's spec.json, of its cells, paths and shapes, and of the rest. So we cut the cells and
the paths as that release did, and the checksum proves that we have cut them the same way.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import sha256
from itertools import count, product
from math import ceil
from typing import Any

import jax
import numpy as np
import xarray as xr

from ..core.cache import structure_of
from ..core.dtypes import precision
from ..engine.running.cells import Cells
from ..engine.running.programs import tile_shapes
from ..sweeps.batches import Simulation, footprint_of, give_keys, simulations_of
from ..sweeps.results.dataset import Sheet
from ..sweeps.spec import Spec
from . import fingerprint as code
from .blocks import Arrays, Block
from .description import Description
from .folder import Folder, warn_of_damage
from .names import name_arrays, unpack

_CHECKSUM_BYTES, _FEWEST_PATHS = 32, 64


def upgraded(document: dict[str, Any]) -> dict[str, Any]:
    """A spec in which each cell has its own horizon, burn-in and tracer."""
    rest, axes = dict(document), dict(document["axes"])
    tracer = rest.pop(code.TRACER, None)
    first = rest["problem"] | {name: rest[name][0] for name in ("steps", "burn_in")}

    def cell(point: tuple, own: dict[str, Any]) -> dict[str, Any]:
        horizon = {k: x for k, x in zip(axes, point, strict=True) if k in ("steps", "burn_in")}
        has_code = any(code.is_code(k) for k, x in (first | own).items() if x is not None)
        return own | horizon | {code.TRACER: tracer if has_code else None}

    cells = list(map(cell, product(*axes.values()), rest["cells"]))
    return rest | {"problem": first, "cells": cells, "probed_to": rest["save_at"][-1]}


def counted(results: xr.Dataset) -> xr.Dataset:
    """With `path_count`."""
    counts = results.attrs["paths"] * (results.t <= results.steps).broadcast_like(results.diverged)
    return results.assign(path_count=counts.transpose(*results.diverged.dims))


class Stored:
    """The blocks of format 1. They can be found only for a sweep that has all of its cells."""

    def __init__(
        self, manifest: dict[str, Any], folder: Folder, leader: Callable, asked: Description
    ) -> None:
        self.folder, self.leader = folder, leader
        self.identity = sha256(json.dumps(manifest).encode()).digest()
        self.block_bytes = manifest["limits"]["block_bytes"]
        self.old, self.asked = Description.of(upgraded(manifest["spec"])), asked
        listing = leader(lambda: json.dumps(folder.names("blocks/*-*")).encode())
        self.names = {name.removeprefix("blocks/") for name in json.loads(listing)}

    def blocks(self, spec: Spec, keys: Callable) -> Iterator[tuple[Block, Callable[[], Arrays]]]:
        """Each block of paths, and how to read it as one of today's."""
        if min(places := self._places(spec)) < 0:
            return
        horizons = (own["steps"] for own in self.old.cells.values())
        cells = [
            spec.grid.cells[k]._replace(steps=T) for k, T in zip(places, horizons, strict=True)
        ]
        old = spec._replace(
            grid=spec.grid._replace(cells=cells),
            paths=self.old.options["paths"],
            times=np.array(self.old.options["save_at"], np.uint32),
        )
        numbers, found = count(), keys(places)
        for group in _groups(
            give_keys(simulations_of(old), dict(enumerate(map(found.get, places))))
        ):
            size = len(group)
            while group:
                size = self._size(number := next(numbers)) or size
                yield from self._of_batch(number, group[:size], size, old)
                group = group[size:]

    def fill_theory(self, sheet: Sheet, cells: list[int]) -> list[int]:
        """Of these cells, as far as it is stored. Returns the others."""
        spec, lacking = sheet.spec, set(cells)
        if spec.times.tolist() == self.old.options["save_at"]:
            pairs = zip(self._places(spec), self.old.cells.values(), strict=True)
            for index, (cell, own) in enumerate(pairs):
                if cell in lacking and sheet.steps[cell] == own["steps"]:
                    content = self._read(f"theory-{index}")
                    if self._is_sound(content, str(index)):
                        sheet.fill(cell, unpack(content[_CHECKSUM_BYTES:]))
                        lacking.remove(cell)
        return sorted(lacking)

    def _places(self, spec: Spec) -> list[int]:
        """Of each old cell's problem in the new grid, or -1."""
        axes = [x for x in self.asked.axes | self.old.axes if x != "steps" or x in spec.grid.reads]
        places = {point: k for k, point in enumerate(self.asked.points(axes))}
        return [places.get(point, -1) for point in self.old.points(axes)]

    def _files(self, number: int) -> list[str]:
        names = (f"paths-{number}-{k}" for k in range(len(self.names) + 1))
        return [name for name in names if name in self.names]

    def _size(self, number: int) -> int:
        """A batch's cells with their repeats, or 0 if no file of it can be read."""
        for name in self._files(number):
            try:
                return len(unpack(self._read(name)[_CHECKSUM_BYTES:])["log0"])
            except Exception:  # A damaged archive may fail in any way. Its checksum will, too.
                continue
        return 0

    def _of_batch(
        self, number: int, members: list[Simulation], size: int, spec: Spec
    ) -> Iterator[tuple[Block, Callable[[], Arrays]]]:
        if not (files := self._files(number)):
            return
        dynamics, steps = members[0].dynamics, members[0].steps
        path, room = footprint_of(dynamics, steps, spec).times(size), dynamics.room_for(steps)
        with precision(spec.dtype):
            shapes = tile_shapes(
                Cells.of([dynamics] * size, False), spec.save_at(0), size=1, room=room
            )
        names = [list(name_arrays(each, spec.statistics)) for each in shapes]
        cells = [(member.cells[0], member.is_twin) for member in members]
        leading = [leaf.shape[:-1] for leaf in jax.tree.leaves(shapes)]
        most = max(self.block_bytes // (path.state + path.scratch), _FEWEST_PATHS)
        for name in files:
            content, k = self._read(name), int(name.rpartition("-")[2])
            for parts in ceil(spec.paths / most), len(files):
                paths = range(spec.paths * k // parts, spec.paths * (k + 1) // parts)
                if self._is_sound(content, repr((cells, paths, leading))):
                    stored = unpack(content[_CHECKSUM_BYTES:])
                    block = Block(
                        keys=[member.key for member in members],
                        paths=[paths.start, paths.stop],
                        t=int(stored["t"]),
                        times=spec.times[: stored["saved"]].tolist(),
                        state_bytes=len(content) * ("paths0" in stored),
                        room=room,
                        effort=str(stored["effort"]),
                    )
                    yield block, partial(self._arrays, name, *names)
                    break
            else:
                warn_of_damage(self.folder.path / "blocks" / name)

    def _arrays(self, name: str, of_paths: list[str], of_log: list[str]) -> Arrays:
        """The leaves were numbered in the order of `Paths` and `Log`, with every save time."""
        stored = unpack(self._read(name)[_CHECKSUM_BYTES:])
        log = {x: stored[f"log{k}"][:, : stored["saved"]] for k, x in enumerate(of_log)}
        return log | {x: stored[f"paths{k}"] for k, x in enumerate(of_paths) if "paths0" in stored}

    def _read(self, name: str) -> bytes:
        return (
            self.leader(lambda: self.folder.read(f"blocks/{name}")) if name in self.names else b""
        )

    def _is_sound(self, content: bytes, about: str) -> bool:
        checksum, rest = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return checksum == sha256(self.identity + about.encode() + rest).digest()


def _groups(simulations: list[Simulation]) -> Iterator[list[Simulation]]:
    """By structure, and within that by burn-in and horizon, each in the order of the grid."""
    groups: dict[Any, dict] = defaultdict(lambda: defaultdict(list))
    for each in simulations:
        groups[structure_of(each.dynamics)][each.burn_in, each.steps].append(each)
    return (group for alike in groups.values() for group in alike.values())
