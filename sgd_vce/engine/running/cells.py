"""Problems of one structure, stepped together.

Only the numbers that differ get an axis. The random stream depends on none of them, so `vmap`
draws it once for all the cells.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ...core.arrays import Array, PyTree
from .. import loop
from ..backends.backend import Backend
from ..loop import Tile
from ..records import Log, SaveAt
from ..state import Dynamics, Paths

_CELL: Any = 0
_SHARED: Any = None
_PATH_AXES = Paths(_SHARED, *[_CELL] * 5)
_TILE_AXES = Tile(_PATH_AXES, _SHARED, _SHARED, _SHARED, _CELL)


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
    def first(self) -> Dynamics:
        if self.varied is None:
            return self.shared
        return eqx.combine(self.shared, jax.tree.map(lambda x: x[0, ...], self.varied))

    @property
    def dtype(self) -> np.dtype:
        return (self.shared if self.shared.minimizer is not None else self.first).dtype

    def rows(self, log: Log, rows: slice) -> Log:
        return jax.tree.map(lambda x: x[rows] if self.varied is None else x[:, rows], log)

    def start_paths(self, index: Array, burn_in: Array, room: int) -> Paths:
        return self._each(partial(loop.start_paths, room=room), (None, None), _PATH_AXES)(
            index, burn_in
        )

    def with_room(self, paths: Paths, room: int) -> Paths:
        return self._each(partial(loop.with_room, room=room), (_PATH_AXES,), _PATH_AXES)(paths)

    def blank_log(self, save_at: SaveAt, paths: Paths) -> Log:
        return self._each(loop.blank_log, (None, _PATH_AXES), 0)(save_at, paths)

    def run_until(self, backend: Backend, save_at: SaveAt, tile: Tile, until: Array) -> Tile:
        run = self._each(loop.run_until, (None, None, _TILE_AXES, None), _TILE_AXES)
        return run(backend, save_at, tile, until)

    def _each(self, function: Callable, in_axes: tuple, out_axes: PyTree) -> Callable:
        """Map a function whose first argument is one cell's dynamics."""
        if self.varied is None:
            return partial(function, self.shared)

        def one(varied: Dynamics, *arguments: PyTree) -> PyTree:
            return function(eqx.combine(varied, self.shared), *arguments)

        return partial(jax.vmap(one, (0, *in_axes), out_axes, axis_size=self.count), self.varied)
