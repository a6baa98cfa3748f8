"""One program for all the devices. Each takes a tile of its own, so they never communicate."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..core.arrays import Array, to_numpy
from .backend import Backend
from .cells import Cells, run_until
from .fusion import TILE_COMPILER_OPTIONS
from .loop import Course, Tile

_SPLIT, _COPIED = PartitionSpec("tiles"), PartitionSpec()


def stacked(tiles: list[Tile]) -> Tile:
    return jax.tree.map(lambda *leaves: np.array(leaves), *tiles)


def unstacked(tiles: Tile) -> list[Tile]:
    tiles = to_numpy(tiles)
    return [jax.tree.map(lambda x, k=k: x[k], tiles) for k in range(len(tiles.t))]


def compile_for(
    backend: Backend, cells: Cells, course: Course, tiles: Tile
) -> Callable[[Tile, Array], Tile]:
    """`run_until` for stacked tiles. The constants go to the devices once."""
    program, copy = programs_for(backend.devices)
    constants = copy(to_numpy((cells, course)))
    return partial(program.lower(*constants, tiles, np.uint32(0)).compile(), *constants)


@cache
def programs_for(devices: tuple[Any, ...]) -> tuple[Any, Callable]:
    def on_one_device(cells: Cells, course: Course, tiles: Tile, until: Array) -> Tile:
        tile = run_until(cells, course, jax.tree.map(lambda x: x[0], tiles), until)
        return jax.tree.map(lambda x: x[None], tile)

    mesh, specs = Mesh(devices, "tiles"), (_COPIED, _COPIED, _SPLIT, _COPIED)
    program = jax.jit(
        jax.shard_map(on_one_device, mesh=mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False),
        in_shardings=tuple(NamedSharding(mesh, spec) for spec in specs),
        out_shardings=NamedSharding(mesh, _SPLIT),
        compiler_options=TILE_COMPILER_OPTIONS if devices[0].platform == "cpu" else None,
    )
    # Ten times quicker than `device_put` for many small arrays.
    return program, jax.jit(lambda tree: tree, out_shardings=NamedSharding(mesh, _COPIED))
