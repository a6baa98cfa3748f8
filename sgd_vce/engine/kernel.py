"""The back end for an NVIDIA card: one or more threads keep a path in registers, from step to step.

What is the same for all paths, such as η_t, is first taken out of the step, so that no thread
computes it. XLA fills a table with it before each launch.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..codegen.launch import per_thread
from ..codegen.values import require_at_most
from ..core.arrays import Array, PyTree
from ..core.jax_internals import JaxprEqn, Literal, evaluate
from ..statistics.statistic import Time
from . import step
from .oracles import Draw
from .paths_last import list_arrays
from .random import QUAD, QuadStream
from .segments import SEGMENT, Carry, run_segments
from .state import Dynamics, Paths

_TABLE_ENTRIES = 2**15  # for one cell
_WIDEST_ROW = 2**11  # It has room for a vector or two as long as the widest θ.
_MOST_SEGMENTS = 64  # in one launch
_ENTRIES_A_PATH = 16


class Kernel(eqx.Module):
    """Gives each path to one thread of generated GPU code, or a wide path to several."""

    name = "kernel"
    most_stops = 16  # It covers the default save times in the first table.
    table_entries: int = eqx.field(default=_TABLE_ENTRIES, static=True)
    lanes: int | None = eqx.field(default=None, static=True)  # By default the step's sizes decide.

    def for_any_batch(self, paths: int) -> "Kernel":
        """Return a kernel whose table is about as small as the state of so many paths."""
        # A caller's `vmap` multiplies the table.
        return Kernel(min(_ENTRIES_A_PATH * paths, _TABLE_ENTRIES), self.lanes)

    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stops: jax.Array, burn_in: Time
    ) -> tuple[Paths, jax.Array]:
        """Make one launch, as `loop.Backend` describes. It halts where its table ends."""
        first_path = partial(jax.tree.map, itemgetter((..., 0)))

        def draw_quad(quad: Array, index: Array) -> list[Draw]:
            stream = QuadStream(dynamics.key, quad, index[None], approximate=True)
            return first_path(dynamics.draws(stream))

        path = first_path(paths)
        t = jnp.ones((), dynamics.dtype)
        draw = jax.eval_shape(draw_quad, start, path.index)[0]
        split = _split_step(partial(step.update_iterate, dynamics.rule), t, path.iterate, draw)
        require_at_most(_WIDEST_ROW, split.width, "a function of time takes {} numbers")

        # The table covers whole segments from `origin` on, with a row for each time.
        segments = self.table_entries // (SEGMENT * split.width)
        span = SEGMENT * int(np.clip(segments, 1, _MOST_SEGMENTS))
        origin = start // SEGMENT * SEGMENT
        stops = jnp.minimum(stops, origin + span)
        # The rows that no step reads still get a time within the run.
        last = jnp.maximum(start, stops[-1] - 1)
        times = jnp.clip(origin + jnp.arange(span, dtype=jnp.uint32), start, last)
        table = jax.vmap(jax.vmap(split.make_row))(times.astype(t.dtype).reshape(-1, QUAD))

        def take_one(carry: Carry, row: list[Array], draw: Draw) -> Carry:
            return carry.add(split.take_step(row, carry.iterate, draw))

        def run_thread(_: PyTree, path: Paths) -> Paths:
            def read_quad(quad: Array) -> list[tuple]:
                """Return the table's row and the draw for each of the quad's times."""
                columns = jax.tree.map(partial(_read_entry, quad - origin // QUAD), table)
                rows = [jax.tree.map(itemgetter(k), columns) for k in range(QUAD)]
                return list(zip(rows, draw_quad(quad, path.index), strict=True))

            def run_to(path_and_t: tuple[Paths, Array], stop: Array) -> tuple[tuple, Paths]:
                path, t = path_and_t
                take_steps = partial(_take_steps, read_quad, take_one)
                path = run_segments(dynamics.statistics, take_steps, path, t, stop, burn_in)
                return (path, stop), path

            # The writer stores each stop's path in memory as soon as the thread gets there.
            return lax.scan(run_to, (path, start), stops)[1]

        shared: PyTree = None  # The closure brings the table and the problem.
        return per_thread(run_thread, shared, paths, self.lanes), stops


def _read_entry(k: Array, column: Array) -> Array:
    return lax.dynamic_index_in_dim(column, k, keepdims=False, allow_negative_indices=False)


def _take_steps(
    read_quad: Callable, take_one: Callable, carry: Carry, start: Array, stop: Array
) -> Carry:
    """Take the steps of one segment, in one thread.

    Whole quads run in a loop with no tests in it, and the steps around them one by one.
    """

    def take_quad(quad: Array, carry: Carry) -> Carry:
        for row, draw in read_quad(quad):
            carry = take_one(carry, row, draw)
        return carry

    def take_single(t: Array, carry: Carry) -> Carry:
        choices = [lambda given=given: given for given in read_quad(t // QUAD)]
        row, draw = lax.switch((t % QUAD).astype(jnp.int32), choices)
        return take_one(carry, row, draw)

    def take_turn(t_and_carry: tuple[Array, Carry]) -> tuple[Array, Carry]:
        """Take single steps up to the next quad or to `stop`, and then all the whole quads."""
        t, carry = t_and_carry
        ragged_end = jnp.where(stop - t < QUAD, stop, (t + QUAD - 1) // QUAD * QUAD)
        carry = lax.fori_loop(t, ragged_end, take_single, carry)
        carry = lax.fori_loop(ragged_end // QUAD, stop // QUAD, take_quad, carry)
        return jnp.maximum(ragged_end, stop // QUAD * QUAD), carry

    # A second turn takes the single steps at the end, so their code is written only once.
    return lax.while_loop(lambda t_and_carry: t_and_carry[0] < stop, take_turn, (start, carry))[1]


# Taking the functions of time out of a step


class _Kind(IntEnum):
    """What a value depends on. A result has the greatest kind among its operands."""

    NOTHING = 0
    PROBLEM = 1
    TIME = 2
    PATH = 3


class _SplitStep(NamedTuple):
    make_row: Callable  # t → the numbers that all paths share at that time
    take_step: Callable  # (row, *per_path) → the step's result
    width: int  # how many numbers `make_row` needs at once


def _split_step(function: Callable, t: Array, *per_path: PyTree) -> _SplitStep:
    """Split `function(t, *per_path)` into a part for the table and a part for each thread.

    The arguments only give shapes. What depends on neither t nor the path is computed here, and
    both parts close over it.
    """
    closed, result = jax.make_jaxpr(function, return_shape=True)(t, *per_path)
    jaxpr = closed.jaxpr
    time, *inputs = jaxpr.invars
    kinds = dict.fromkeys(jaxpr.constvars, _Kind.PROBLEM) | dict.fromkeys(inputs, _Kind.PATH)
    kinds[time] = _Kind.TIME
    equations: dict[_Kind, list[JaxprEqn]] = {kind: [] for kind in _Kind}
    for equation in _prune(jaxpr.eqns, jaxpr.outvars):
        kind = max((kinds[x] for x in _drop_literals(equation.invars)), default=_Kind.NOTHING)
        if equation.effects or (kind == _Kind.TIME and not _is_for_table(equation)):
            kind = _Kind.PATH
        equations[kind].append(equation)
        kinds |= dict.fromkeys(equation.outvars, kind)

    # The table has a column for each function of time that a thread reads.
    read = [x for equation in equations[_Kind.PATH] for x in equation.invars] + list(jaxpr.outvars)
    columns = [x for x in dict.fromkeys(_drop_literals(read)) if kinds[x] == _Kind.TIME]
    known = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    evaluate(equations[_Kind.NOTHING] + equations[_Kind.PROBLEM], known, [])  # It fills `known`.

    def make_row(t: Array) -> list[Array]:
        return evaluate(equations[_Kind.TIME], known | {time: t}, columns)

    def take_step(row: list[Array], *per_path: PyTree) -> PyTree:
        given = dict(zip([*columns, *inputs], jax.tree.leaves((row, per_path)), strict=True))
        # Pure constants are made again in the kernel, where an index can then be folded.
        in_thread = equations[_Kind.NOTHING] + equations[_Kind.PATH]
        leaves = evaluate(in_thread, known | given, jaxpr.outvars)
        return jax.tree.unflatten(jax.tree.structure(result), leaves)

    row: Any = jax.make_jaxpr(make_row)(t)
    sizes = [x.size for x in list_arrays(row.jaxpr)]
    return _SplitStep(make_row, take_step, max(1, sum(x.size for x in row.out_avals), *sizes))


def _is_for_table(equation: Any) -> bool:
    """Return whether a function of time belongs in the table."""
    has_keys = any(jnp.issubdtype(x.aval.dtype, jax.dtypes.extended) for x in equation.outvars)
    # Copies of a number would only make the table wider.
    return not has_keys and equation.primitive.name != "broadcast_in_dim"


def _prune(equations: list[JaxprEqn], outputs: list) -> list[JaxprEqn]:
    """Return the equations that have an effect, or on which the outputs depend."""
    # The writer's pruner will not do here. It drops effects, which must stay so that the kernel
    # refuses them, and it drops the unused operands of an inner call, which `evaluate` needs.
    wanted = set(_drop_literals(outputs))
    kept = []
    for equation in reversed(equations):
        if equation.effects or wanted.intersection(equation.outvars):
            wanted.update(_drop_literals(equation.invars))
            kept.append(equation)
    return kept[::-1]


def _drop_literals(atoms: list) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
