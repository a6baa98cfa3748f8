"""`vmap` of a kernel. A thread takes a group of the batch, and does its common work once."""

from collections.abc import Sequence
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np

from ....core.arrays import Array
from ....core.unstable import ClosedJaxpr, is_batched, jaxpr_as_fun
from .limits import Unsupported
from .program import FULL_CARD, Program

LARGEST_GROUP = 8
_REGISTERS = 200  # of a thread's 255. The rest are for a step's own working.


class Grouping:
    """How a batch is split into `groups` of `width`, and the `program` that runs them.

    `batched` says which operands have the batch, and `results` which results do.
    """

    def __init__(self, single: Program, batched: Sequence[bool], size: int) -> None:
        self.single, self.batched, self.size = single, batched, size
        width = max(min(size, LARGEST_GROUP), 1)
        whole, differ = _vmapped(single.jaxpr, batched, width)
        self.results = [x or size == 0 for x in differ]  # No thread is there to find a common one.
        # Splitting a batch of tangents would repeat the work of their primal.
        common = compress(whole.out_avals, [not x for x in differ])
        if size > width or not any(jnp.issubdtype(x.dtype, jnp.floating) for x in common):
            groups_to_fill = -(-FULL_CARD // max(single.threads, 1))
            width = min(width, max(size // groups_to_fill, 1))
        # A batch that is a multiple of LARGEST_GROUP for each card then divides among the cards.
        while size % LARGEST_GROUP == 0 and size % width:
            width -= 1
        while True:
            self.groups = -(-size // width)
            self.width = -(-size // self.groups) if size else 1  # the least padding
            if self.width == 1:
                self.program = self._on_grid(single.jaxpr)
                return
            same = self.width == min(size, LARGEST_GROUP)
            jaxpr = whole if same else _vmapped(single.jaxpr, batched, self.width)[0]
            self.program = self._on_grid(jaxpr)
            if _fits(self.program):
                return
            width = -(-self.width // 2)

    def _on_grid(self, jaxpr: ClosedJaxpr) -> Program:
        varies = tuple((x, *rest) for x, rest in zip(self.batched, self.single.varies, strict=True))
        return Program(jaxpr, (self.groups, *self.single.grid), varies)

    def split(self, operand: Array, axis: int, varies: Sequence[bool]) -> Array:
        """Lay a batched operand out for the program."""
        operand = jnp.moveaxis(operand, axis, 0)
        if self.groups * self.width > self.size:  # Zeros might never leave a loop. Copies do.
            operand = operand[np.minimum(np.arange(self.groups * self.width), self.size - 1)]
        if self.width == 1:
            return operand
        grouped = operand.reshape(self.groups, self.width, *operand.shape[1:])
        return jnp.moveaxis(grouped, 1, 1 + sum(varies[:-1]))

    def merge(self, result: Array, batched: bool) -> Array:
        """A result of the program, with the batch in front if it has one."""
        if not batched:
            return result[0]
        if self.width == 1:
            return result
        grouped = jnp.moveaxis(result, len(self.single.grid), 1)
        return grouped.reshape(self.groups * self.width, *grouped.shape[2:])[: self.size]


def _fits(program: Program) -> bool:
    try:
        return program.source.registers <= _REGISTERS
    except Unsupported:
        return False


def _vmapped(
    jaxpr: ClosedJaxpr, batched: Sequence[bool], width: int
) -> tuple[ClosedJaxpr, list[bool]]:
    """The trace for a group, and which of its results differ within the group."""
    differ: list[bool] = []

    def member(*operands: Array) -> tuple[list[Array], list[Array]]:
        results = jaxpr_as_fun(jaxpr)(*operands)
        differ.extend(map(is_batched, results))
        return list(compress(results, differ)), list(compress(results, [not x for x in differ]))

    def group(*operands: Array) -> list[Array]:
        axes = tuple(0 if x else None for x in batched)
        own, common = map(iter, jax.vmap(member, axes, (0, None))(*operands))
        return [next(own if x else common) for x in differ]

    shapes = [
        jax.ShapeDtypeStruct((width,) * has + x.shape, x.dtype, weak_type=x.weak_type)
        for x, has in zip(jaxpr.in_avals, batched, strict=True)
    ]
    return jax.make_jaxpr(group)(*shapes), differ
