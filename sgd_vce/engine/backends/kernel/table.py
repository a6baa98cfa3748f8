"""Take out of a step what is the same for all paths, such as η_t, so that no thread computes it."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp

from ....core.arrays import Array, PyTree
from ....core.unstable import JaxprEqn, Literal, equations_of, evaluate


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
