"""Problems of one structure, stepped together.

Only the numbers that differ get an axis. The random stream depends on none of them, so `vmap`
draws it once for all the cells.
"""

from collections.abc import Callable, Sequence
from functools import partial

import equinox as eqx
import jax
import numpy as np

from ..core.arrays import Array, PyTree
from . import loop
from .loop import Course, Tile
from .records import Log
from .state import Dynamics, Paths

_PATH_AXES = Paths(None, 0, 0, 0, 0, 0)  # type: ignore[arg-type]
_TILE_AXES = Tile(_PATH_AXES, None, None, None, 0)  # type: ignore[arg-type]


class Cells(eqx.Module):
    """The loop's functions for several cells. Their paths and logs have a leading axis of cells.

    `Cells(dynamics)` is a single problem, with no such axis.
    """

    shared: Dynamics
    varied: Dynamics | None = None
    count: int = eqx.field(default=1, static=True)

    @classmethod
    def of(cls, members: Sequence[Dynamics], varying: PyTree) -> "Cells":
        varied = (eqx.filter(member, varying) for member in members)
        stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *varied)
        return cls(eqx.filter(members[0], varying, inverse=True), stacked, len(members))

    @property
    def dtype(self) -> np.dtype:
        return (self.shared if self.varied is None else eqx.combine(self.shared, self.varied)).dtype

    def each(self, function: Callable, in_axes: tuple, out_axes: PyTree) -> Callable:
        """Map a function whose first argument is one cell's dynamics."""
        if self.varied is None:
            return partial(function, self.shared)

        def one(varied: Dynamics, *arguments: PyTree) -> PyTree:
            return function(eqx.combine(varied, self.shared), *arguments)

        return partial(jax.vmap(one, (0, *in_axes), out_axes, axis_size=self.count), self.varied)


@partial(jax.jit, static_argnames="room")
def start_paths(cells: Cells, index: Array, averaging: Array, room: int) -> Paths:
    def start(dynamics: Dynamics) -> Paths:
        paths = loop.start_paths(dynamics, index, averaging)
        return loop.reserve(dynamics, paths, room) if room else paths

    return cells.each(start, (), _PATH_AXES)()


@jax.jit
def blank_log(cells: Cells, course: Course, paths: Paths) -> Log:
    return cells.each(loop.blank_log, (None, _PATH_AXES), 0)(course, paths)


def run_until(cells: Cells, course: Course, tile: Tile, until: Array) -> Tile:
    return cells.each(loop.run_until, (None, _TILE_AXES, None), _TILE_AXES)(course, tile, until)
