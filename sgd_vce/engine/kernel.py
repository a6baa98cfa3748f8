"""TODO"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from operator import itemgetter
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..codegen.launch import per_thread
from ..codegen.values import MOST_ENTRIES, require_at_most
from ..core.arrays import Array, PyTree
from ..core.jax_internals import JaxprEqn, Literal, equations_of, evaluate
from . import step
from .oracles import Draw
from .random import BLOCK, BlockStream
from .segments import SEGMENT, Carry, all_segments
from .state import Backend, Dynamics, Paths

# SECTION: Take out of a step what is the same for all paths, such as η_t, so that no thread computes it.


class _Kind(IntEnum):
    """What a value depends on."""

    NOTHING = 0
    PROBLEM = 1
    TIME = 2
    PATH = 3


def hoisted(
    step: Callable[..., PyTree], t: Array, *own: PyTree
) -> tuple[Callable[[Array], list[Array]], Callable[..., PyTree], int]:
    """Split `step(t, *own)` into `row_at(t)` and `rest(row, *own)`. The arguments give shapes.

    What depends on neither t nor the path is computed now, and both functions close over it.
    The third result is how many numbers `row_at` needs at once.
    """
    closed, result = jax.make_jaxpr(step, return_shape=True)(t, *own)
    jaxpr, (time, *inputs) = closed.jaxpr, closed.jaxpr.invars
    kinds = dict.fromkeys(jaxpr.constvars, _Kind.PROBLEM) | dict.fromkeys(inputs, _Kind.PATH)
    kinds[time] = _Kind.TIME
    equations: dict[_Kind, list[JaxprEqn]] = {kind: [] for kind in _Kind}
    for equation in _needed(jaxpr.eqns, jaxpr.outvars):
        kind = max((kinds[x] for x in _variables(equation.invars)), default=_Kind.NOTHING)
        kind = _Kind.PATH if kind == _Kind.TIME and not _tabulates(equation) else kind
        equations[_Kind.PATH if equation.effects else kind].append(equation)
        kinds |= dict.fromkeys(equation.outvars, _Kind.PATH if equation.effects else kind)
    read = [x for equation in equations[_Kind.PATH] for x in equation.invars] + list(jaxpr.outvars)
    columns = [x for x in dict.fromkeys(_variables(read)) if kinds[x] == _Kind.TIME]

    structure = jax.tree.structure(result)
    known = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    evaluate(equations[_Kind.NOTHING] + equations[_Kind.PROBLEM], known, [])

    def row_at(t: Array) -> list[Array]:
        return evaluate(equations[_Kind.TIME], known | {time: t}, columns)

    def rest(row: list[Array], *own: PyTree) -> PyTree:
        given = dict(zip([*columns, *inputs], jax.tree.leaves((row, own)), strict=True))
        # Pure constants are made again in the kernel, where an index can then be folded.
        steps = equations[_Kind.NOTHING] + equations[_Kind.PATH]
        return jax.tree.unflatten(structure, evaluate(steps, known | given, jaxpr.outvars))

    row: Any = jax.make_jaxpr(row_at)(t)
    within = (x.aval for each in equations_of(row.jaxpr) for x in each.outvars)
    sizes = [getattr(x, "size", 0) for x in within]
    return row_at, rest, max(1, sum(x.size for x in row.out_avals), *sizes)


def _tabulates(equation: Any) -> bool:
    """Copies of a number would only make the table wider."""
    numeric = not any(jnp.issubdtype(x.aval.dtype, jax.dtypes.extended) for x in equation.outvars)
    return numeric and equation.primitive.name != "broadcast_in_dim"


def _needed(equations: list[JaxprEqn], outputs: list) -> list[JaxprEqn]:
    wanted, kept = set(_variables(outputs)), []
    for equation in reversed(equations):
        if equation.effects or wanted.intersection(equation.outvars):
            wanted.update(_variables(equation.invars))
            kept.append(equation)
    return kept[::-1]


def _variables(atoms: list) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


# SECTION: The back end for an NVIDIA card: a thread keeps one path in registers, from step to step.

_TABLE_ENTRIES, _MOST_SEGMENTS = 2**15, 64  # for one cell, and in one launch
_ENTRIES_A_PATH = 16


class Kernel(Backend):
    name = "kernel"
    most_stops = 16  # It covers the default save times in the first table.
    table_entries: int = eqx.field(default=_TABLE_ENTRIES, static=True)

    @classmethod
    def for_any_batch(cls, paths: int) -> "Kernel":
        """A caller's `vmap` multiplies the table, so keep it near the size of the paths' state."""
        return cls(min(_ENTRIES_A_PATH * paths, _TABLE_ENTRIES))

    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stops: Array, burn_in: Array
    ) -> tuple[Paths, Array]:
        """One launch, which halts where its table of the functions of time ends."""

        def draws(block: Array, index: Array) -> list[Draw]:
            stream = BlockStream(dynamics.key, block, index[None], approximate=True)
            return jax.tree.map(itemgetter((..., 0)), dynamics.oracle.draws(stream))

        path, t = jax.tree.map(itemgetter((..., 0)), paths), jnp.ones((), dynamics.dtype)
        draw = jax.eval_shape(draws, start, path.index)[0]
        row_at, following, width = hoisted(partial(step.following, dynamics), t, path.iterate, draw)
        require_at_most(MOST_ENTRIES, width, "a function of time takes {} numbers")
        segments = self.table_entries // (SEGMENT * width)
        span = SEGMENT * int(np.clip(segments, 1, _MOST_SEGMENTS))

        origin = start // SEGMENT * SEGMENT
        stops = jnp.minimum(stops, origin + span)
        # The rows that no step reads still get a time within the run.
        last = jnp.maximum(start, stops[-1] - 1)
        times = jnp.clip(origin + jnp.arange(span, dtype=jnp.uint32), start, last)
        table = jax.vmap(jax.vmap(row_at))(times.astype(t.dtype).reshape(-1, BLOCK))

        def take(carry: Carry, row: list[Array], draw: Draw) -> Carry:
            return carry.then(following(row, carry.iterate, draw))

        def thread(_: PyTree, path: Paths) -> Paths:
            def block_at(block: Array) -> list[tuple]:
                rows = jax.tree.map(partial(_row, block - origin // BLOCK), table)
                each = [jax.tree.map(itemgetter(k), rows) for k in range(BLOCK)]
                return list(zip(each, draws(block, path.index), strict=True))

            def run_to(now: tuple[Paths, Array], stop: Array) -> tuple[tuple[Paths, Array], Paths]:
                path, t = now
                steps = partial(_steps, block_at, take)
                path = all_segments(dynamics.statistics, steps, path, t, stop, burn_in)
                return (path, stop), path

            # The writer stores each stop's path in memory as soon as the thread gets there.
            return lax.scan(run_to, (path, start), stops)[1]

        shared: PyTree = None  # The closure brings the table and the problem.
        return per_thread(thread, shared, paths), stops


def _row(k: Array, column: Array) -> Array:
    return lax.dynamic_index_in_dim(column, k, keepdims=False, allow_negative_indices=False)


def _steps(block_at: Callable, take: Callable, carry: Carry, start: Array, stop: Array) -> Carry:
    """Whole blocks run in a loop with no tests in it, and the steps around them one by one."""

    def whole_block(block: Array, carry: Carry) -> Carry:
        for row, draw in block_at(block):
            carry = take(carry, row, draw)
        return carry

    def one_step(t: Array, carry: Carry) -> Carry:
        choices = [lambda given=given: given for given in block_at(t // BLOCK)]
        return take(carry, *lax.switch((t % BLOCK).astype(jnp.int32), choices))

    def onward(now: tuple[Array, Carry]) -> tuple[Array, Carry]:
        """Single steps up to the next block or to `stop`, and then all the whole blocks."""
        t, carry = now
        ragged = jnp.where(stop - t < BLOCK, stop, (t + BLOCK - 1) // BLOCK * BLOCK)
        carry = lax.fori_loop(t, ragged, one_step, carry)
        carry = lax.fori_loop(ragged // BLOCK, stop // BLOCK, whole_block, carry)
        return jnp.maximum(ragged, stop // BLOCK * BLOCK), carry

    return lax.while_loop(lambda now: now[0] < stop, onward, (start, carry))[1]
