"""Trees of one structure, held as one: the cells of a sweep, or the one problem of `simulate`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple

import jax
import numpy as np

from .arrays import Array, PyTree, Tree, get_namespace
from .cache import describe_structure


class CellBatch(NamedTuple):
    """How one compiled program takes several cells. It is static."""

    structure: Any
    size: int  # With one cell, nothing has an axis of cells.
    varied: tuple[int, ...]  # the positions of the leaves that have that axis

    def map(self, function: Callable, in_axes: tuple = (), out_axes: PyTree = 0) -> Callable:
        """Map `function(cell, *arguments)` over the cells, which come as `Stack.gather`'s list."""

        def call_on_leaves(leaves: list[Array], *arguments: PyTree) -> PyTree:
            return function(self.structure.unflatten(leaves), *arguments)

        if self.size == 1:
            return call_on_leaves
        # What the cells share is not mapped, so the work that rests on it is done once.
        axes = [0 if k in self.varied else None for k in range(self.structure.num_leaves)]
        return jax.vmap(call_on_leaves, (axes, *in_axes), out_axes, axis_size=self.size)


@dataclass(frozen=True, eq=False)
class Stack(Generic[Tree]):
    """Cells that differ only in their numbers.

    Attributes:
        example: a tree with their structure, and with the leaves that they share.
        count: how many cells there are.
        columns: for each leaf that differs, by its position: a table of its distinct values, and
            each cell's row in that table. So a data set is held once, however many cells read it.
    """

    example: Tree
    count: int = 1
    columns: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)

    @cached_property
    def signature(self) -> Hashable:
        """A key that is equal for two stacks if one compiled program serves both."""
        return describe_structure(self.example)

    @cached_property
    def _leaves(self) -> list[Array]:
        return jax.tree.leaves(self.example)

    @cached_property
    def _structure(self) -> Any:
        return jax.tree.structure(self.example)

    def batch(self, size: int, varied: tuple[int, ...]) -> CellBatch:
        return CellBatch(self._structure, size, varied if size > 1 else ())

    def take(self, cells: np.ndarray) -> "Stack[Tree]":
        """Return the cells with these indices."""
        columns = {k: (table, rows[cells]) for k, (table, rows) in self.columns.items()}
        return replace(self, count=len(cells), columns=columns)

    def cell(self, index: int) -> Tree:
        if not self.columns:
            return self.example
        return self._structure.unflatten(self.gather(index, self.batch(1, ())))

    def list_cells(self, first: int, size: int) -> np.ndarray:
        """Return `size` indices from `first` on. Past the last cell, they repeat it."""
        return np.minimum(first + np.arange(size), self.count - 1)

    def gather(self, first: int, batch: CellBatch) -> list[Array]:
        """Return the leaves of a program's cells, from `first` on."""
        leaves = list(self._leaves)
        if batch.size == 1:
            for k, (table, rows) in self.columns.items():
                leaves[k] = table[rows[first], ...]  # The dots keep a number an array.
            return leaves
        cells = self.list_cells(first, batch.size)
        for k in batch.varied:
            if k in self.columns:
                table, rows = self.columns[k]
                leaves[k] = table[rows[cells]]
            else:  # The program also serves a stack in which this leaf differs.
                leaves[k] = np.repeat(leaves[k][None], batch.size, axis=0)
        return leaves

    def column(self, select: Callable[[Tree], Array]) -> Array:
        """Return one leaf's value in each cell, along a leading axis."""
        varied = self._find_varied(select)
        if varied:
            table, rows = self.columns[varied[0]]
            return table[rows]
        leaf = select(self.example)
        return get_namespace(leaf).asarray(leaf)[None].repeat(self.count, axis=0)

    def with_column(
        self, select: Callable[[Tree], Array], table: np.ndarray, rows: np.ndarray
    ) -> "Stack[Tree]":
        """Return a stack with the values `table[rows]` in one leaf, in that leaf's precision."""
        (k,) = self._find_positions(select)
        column = table.astype(self._leaves[k].dtype), rows
        return replace(self, columns=self.columns | {k: column})

    def group(self, select: Callable[[Tree], PyTree]) -> list[np.ndarray]:
        """Return the cells' indices, in groups that agree on the selected part."""
        rows = [self.columns[k][1] for k in self._find_varied(select)]
        return group_equal(*rows) if rows else [np.arange(self.count)]

    def _find_positions(self, select: Callable[[Tree], PyTree]) -> list[int]:
        """Return the positions of the selected leaves."""
        return jax.tree.leaves(select(self._structure.unflatten(range(len(self._leaves)))))

    def _find_varied(self, select: Callable[[Tree], PyTree]) -> list[int]:
        return (
            [k for k in self._find_positions(select) if k in self.columns] if self.columns else []
        )


def stack_leaves(example: Tree, trees: Sequence[list], choices: np.ndarray) -> Stack[Tree]:
    """Return the stack whose cell k has the leaves `trees[choices[k]]`.

    `example` is one of the trees. Equal leaves must be one object.
    """
    columns = {}
    for k, leaves in enumerate(zip(*trees, strict=True)):
        distinct = {id(leaf): leaf for leaf in leaves}
        if len(distinct) > 1:
            row_of = {key: row for row, key in enumerate(distinct)}
            rows = np.array([row_of[id(leaf)] for leaf in leaves])
            columns[k] = np.stack(list(distinct.values())), rows[choices]
    return Stack(example, len(choices), columns)


def group_equal(*keys: np.ndarray) -> list[np.ndarray]:
    """Return the groups of indices at which all keys are equal, in order of their first index."""
    order = np.lexsort(keys)
    changes = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    groups = np.split(order, np.flatnonzero(changes) + 1) if len(order) else []
    return sorted(groups, key=lambda group: group[0])
