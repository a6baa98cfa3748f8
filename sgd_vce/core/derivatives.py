"""Derivatives of long loops, and of numbers that have none.

`call_differentiably` gives a loop its derivative in the cheaper mode, whichever is asked for. With
few differentiated numbers, one forward pass carries the whole Jacobian. The derivative is then a
product with it, which reverse mode can transpose with no checkpoints.

Where no derivative exists, the answer is NaN or an error, and never a wrong number. That is so for
a value that is NaN or infinite, and for a function that jumps: autodiff sees no jump, and so would
miss its share of a mean's derivative.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from .arrays import Array, Number, PyTree, Tree, is_traced, make_unrelated
from .functions import find_codes
from .jax_internals import (
    ClosedJaxpr,
    Primitive,
    Tracer,
    ad,
    batching,
    eval_jaxpr,
    mlir,
    walk_equations,
)

_MOST_FORWARD_NUMBERS = 8

# The search for a jump cuts a line into pieces, and then cuts the likeliest piece again.
_PIECES = 16
_ZOOMS = 5
_LEAST_JUMP = 1e-3  # relative to the median size of the values
# With none of these primitives, a function is continuous, and so is its gradient.
_BREAKS = {"lt", "le", "gt", "ge", "eq", "ne", "sign", "floor", "ceil", "round", "rem", "abs"}
_BREAKS |= {"max", "min", "clamp", "reduce_max", "reduce_min", "argmax", "argmin", "sort", "top_k"}
_BREAKS |= {"lt_to", "le_to", "cummax", "cummin", "atan2", "custom_vjp_call"}


# Long loops


class Jumps(NamedTuple):
    """What is known of a function's jumps, across which a derivative would be wrong.

    Attributes:
        refusal: what to say of a jump in the loop's state.
        in_state: whether there is known to be one.
        known: the leaves of the arguments in which the function is known to jump.
        probe: `probe(*arguments, shift)` gives a few steps' results, of shape (paths, columns), and
            each path's grain for `find_jump`. As a path's shift goes from 0 to 1, its state moves.
        paths: how many the probe takes.
        dtype: of its shifts.
    """

    refusal: str = ""
    in_state: bool = False
    known: Sequence[Array] = ()
    probe: Callable[..., tuple[Array, Array]] | None = None
    paths: int = 0
    dtype: Any = None


def call_differentiably(
    forward: Callable[..., Tree],
    reversible: Callable[..., Tree],
    *arguments: PyTree,
    on_reverse: Callable[[], object] = lambda: None,
    jumps: Jumps = Jumps(),  # noqa: B008
) -> Tree:
    """Return `forward(*arguments)`, with a derivative that uses the cheaper mode.

    `reversible` is the same function, in a form for reverse mode. `on_reverse` is called when a
    derivative turns to that form, which under an inner `jit` is after this call has returned.

    A derivative in an argument that `jumps` is NaN. With a jump in the state, any derivative is
    refused, or is NaN if the probe that finds it is traced.
    """
    leaves, structure = jax.tree.flatten(arguments)
    trace, shapes = jax.make_jaxpr(_FlatFunction(structure, forward), return_shape=True)(*leaves)

    # A user's function may close over traced values. A custom rule sees only its arguments, so
    # these outer values become the first arguments of each function.
    outer = list({id(x): x for x in trace.consts if isinstance(x, Tracer)}.values())
    fast = _open_closure(trace, shapes, outer)
    slow: Callable = _FlatFunction(structure, reversible)
    if outer:
        slow = _open_closure(jax.make_jaxpr(slow)(*leaves), shapes, outer)
    if jumps.probe is not None:
        shift = jax.ShapeDtypeStruct((jumps.paths,), jumps.dtype)
        probe: Callable = _FlatFunction(jax.tree.structure((*arguments, shift)), jumps.probe)
        if outer:
            probe = _open_closure(*jax.make_jaxpr(probe, return_shape=True)(*leaves, shift), outer)
        jumps = jumps._replace(probe=probe)

    # Forward mode cannot pass through a `custom_vjp`.
    has_custom_vjp = any("custom_vjp" in x.primitive.name for x in walk_equations(trace.jaxpr))
    most = 0 if has_custom_vjp else _MOST_FORWARD_NUMBERS
    # The rule may outlive the leaves, so it knows those that jump by their positions.
    known = {k for k, leaf in enumerate(leaves, len(outer)) if any(leaf is x for x in jumps.known)}
    find_jumps = partial(_find_jumping_arguments, jumps._replace(known=()), known)
    return _add_derivative(fast, slow, most, on_reverse, find_jumps)(*outer, *leaves)


def run_bounded_loop(
    body: Callable[[Array, Tree], Tree], carry: Tree, count: Array | int, most: int
) -> Tree:
    """Run `fori_loop(0, count)` as a scan of the static length `most`, which reverse mode needs."""

    def run_or_skip(carry: Tree, i: Array) -> tuple[Tree, None]:
        return lax.cond(i < count, body, lambda _, carry: carry, i, carry), None

    # Without the checkpoint, `cond` makes the scan store all of the body's constants each time.
    turn = jax.checkpoint(run_or_skip, prevent_cse=False)
    return lax.scan(turn, carry, jnp.arange(most, dtype=jnp.uint32))[0]


def fix_other_arguments(function: Callable, values: Sequence, positions: list[int]) -> Callable:
    """Return `function` of the arguments at `positions`, with the others fixed at `values`."""
    # The old values at those positions may be tracers, which the closure must not keep.
    fixed = {k: None if k in positions else value for k, value in enumerate(values)}

    def call(*moved: Array) -> PyTree:
        arguments = fixed | dict(zip(positions, moved, strict=True))
        return function(*arguments.values())

    return call


@dataclass(frozen=True)
class _FlatFunction:
    """A function of pytrees as one of their leaves. Equal ones share their compiled programs."""

    structure: Any
    function: Callable

    def __call__(self, *leaves: Array) -> PyTree:
        return self.function(*self.structure.unflatten(leaves))


def _open_closure(trace: ClosedJaxpr, shapes: PyTree, outer: list) -> Callable:
    """Return the trace as a function whose first arguments stand for the `outer` values."""
    # `call` keeps neither `trace` nor `outer`, whose tracers must not outlive their transformation.
    jaxpr = trace.jaxpr
    positions = {id(x): k for k, x in enumerate(outer)}
    consts = [(positions[id(x)], None) if id(x) in positions else (None, x) for x in trace.consts]

    def call(*values: Array) -> PyTree:
        filled = [const if k is None else values[k] for k, const in consts]
        results = eval_jaxpr(jaxpr, filled, *values[len(positions) :])
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _add_derivative(
    forward: Callable,
    reversible: Callable,
    most: int,
    on_reverse: Callable,
    find_jumps: Callable | None = None,
) -> Callable:
    """Return `forward`, with a rule that carries its Jacobian if at most `most` numbers move.

    In the rule, `moving` has the positions of the arguments that have tangents, and `change` has
    those tangents.
    """
    # `custom_jvp` copies its function's attributes and reads its signature, so give a plain one.
    function = jax.custom_jvp(lambda *values: forward(*values))  # noqa: PLW0108

    def push(values: Sequence, moving: list[int], change: list[Array]) -> tuple:
        if not 0 < sum(x.size for x in change) <= most:
            on_reverse()
            point = [values[k] for k in moving]
            return jax.jvp(fix_other_arguments(reversible, values, moving), point, change)
        # The Jacobian gets such a rule too, for the sake of second derivatives.
        fast = partial(_compute_jacobian, forward, moving)
        slow = partial(_compute_jacobian, reversible, moving)
        results, jacobian = _add_derivative(fast, slow, most, on_reverse)(*values)
        changes = _apply_jacobian(jacobian, eqx.filter(results, eqx.is_inexact_array), change)
        for_integers = jax.tree.map(lambda x: np.zeros(x.shape, jax.dtypes.float0), results)
        return results, eqx.combine(changes, for_integers)

    @partial(function.defjvp, symbolic_zeros=True)
    def _(values: Sequence, tangents: Sequence) -> tuple:
        moving = [k for k, x in enumerate(tangents) if _is_moving(x)]
        change = [tangents[k] for k in moving]
        jumping = find_jumps(values, moving) if find_jumps and moving else None
        results, changes = push(values, moving, change)
        return results, changes if jumping is None else _spoil_jumps(changes, jumping, change)

    return function


def _is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _compute_jacobian(function: Callable, moving: list[int], *values: Array) -> tuple:
    """Return the results, and the floats' derivatives in the moving numbers on a leading axis."""
    point = [values[k] for k in moving]
    flat, unravel = ravel_pytree(point)

    def split_results(*moved: Array) -> tuple:
        return eqx.partition(
            fix_other_arguments(function, values, moving)(*moved), eqx.is_inexact_array
        )

    def push(direction: jax.Array) -> tuple:
        floats, slopes, others = jax.jvp(split_results, point, unravel(direction), has_aux=True)
        return eqx.combine(floats, others), slopes

    directions: Any = np.eye(flat.size, dtype=flat.dtype)  # `vmap` makes JAX arrays of its rows.
    return jax.vmap(push, out_axes=(None, 0))(directions)


@jax.jit
def _apply_jacobian(jacobian: PyTree, results: PyTree, change: list[Array]) -> PyTree:
    flat = ravel_pytree(change)[0]

    def multiply(slopes: Array, result: Array) -> Array:
        factors = lax.broadcast_in_dim(flat.astype(slopes.dtype), slopes.shape, [0])
        return _apply_chain_rule(result[None], slopes, factors).sum(0)

    return jax.tree.map(multiply, jacobian, results)


# Jumps


def reads_argument(function: Callable, argument: PyTree) -> bool:
    """Whether the function's trace computes anything from its argument, which only gives shapes."""
    jaxpr = jax.make_jaxpr(function)(argument).jaxpr
    used = [*jaxpr.outvars, *(x for equation in jaxpr.eqns for x in equation.invars)]
    return any(x is part for x in used for part in jaxpr.invars)


def may_jump(tree: PyTree) -> bool:
    """Whether some user's code in the tree compares, rounds or picks numbers."""
    programs = [trace.program for code in find_codes(tree) for trace in code.traces]
    # A trace that was pickled has no program, and so may do anything.
    return any(x is None or any(map(_may_break, walk_equations(x.jaxpr))) for x in programs)


def _may_break(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "convert_element_type":
        before, after = equation.invars[0].aval.dtype, equation.params["new_dtype"]
        return jnp.issubdtype(before, jnp.floating) and not jnp.issubdtype(after, jnp.floating)
    return name in _BREAKS


def find_jump(
    along: Callable[[Array], Array], grain: Array, floor: Number = 0
) -> tuple[Array, Array]:
    """Search some lines for a jump, by zooming in on the likeliest place of each.

    A kink or a steep slope fades as the pieces shrink, but a jump keeps its size.

    Args:
        along: from a point in [0, 1] on each line to values of shape (lines, samples, columns).
        grain: for each line, the distance within which rounding may make the function a staircase.
        floor: for each column, a further step that rounding may make.

    Returns:
        Whether the function jumps, and each column's largest step from rounding.
    """
    # A piece is compared with the two beside it, so there is one more at each end.
    shares = jnp.arange(-1, _PIECES + 2, dtype=grain.dtype)[:, None] / _PIECES
    rounding = 100 * jnp.finfo(grain.dtype).eps

    def zoom(carry: tuple, width: Array) -> tuple[tuple, Array]:
        start, stair = carry
        values = lax.map(along, start[None] + width * shares)
        changes = jnp.nan_to_num(jnp.diff(values, axis=0), nan=0, posinf=0, neginf=0)
        # The height of rounding's stairs is set by the first view, which is of the whole line.
        slope = _PIECES * abs(changes).max(axis=0)
        stair = jnp.where(width == 1, jnp.minimum(grain, 1)[:, None, None] * slope, stair)
        # Across a kink, a piece's change lies between those of its neighbours.
        left, middle, right = changes[:-2], changes[1:-1], changes[2:]
        explained = jnp.clip(middle, jnp.minimum(left, right), jnp.maximum(left, right))
        unexplained = abs(middle - explained)
        allowed = rounding * (abs(values[1:-2]) + abs(values[2:-1]))
        allowed += stair[None] + jnp.reshape(floor, (1, 1, 1, -1))
        # A tabular model's steps are mostly 0, and the others give the column its size.
        nonzero = jnp.where(values[1] == 0, jnp.nan, abs(values[1]))
        sizes = jnp.nan_to_num(jnp.nanmedian(nonzero, axis=(0, 1), keepdims=True))[None]
        excess = (unexplained - allowed) / jnp.maximum(sizes, 1e-30)
        excess = jnp.where(jnp.isfinite(allowed), excess, -1).max(axis=(2, 3))
        # The next view is of each line's worst piece.
        start += width / _PIECES * excess.argmax(axis=0).astype(start.dtype)
        return (start, stair), excess.max()

    widths = (1 / _PIECES) ** jnp.arange(_ZOOMS, dtype=grain.dtype)
    first = jnp.zeros_like(grain), jnp.zeros_like(jax.eval_shape(along, grain))
    (_, stair), excesses = lax.scan(zoom, first, widths)
    return excesses[-1] > _LEAST_JUMP, stair.max(axis=(0, 1))


def _find_jumping_arguments(
    jumps: Jumps, known: set[int], values: Sequence, moving: list[int]
) -> Array | None:
    """Return for each moving value whether it has no derivative, or None if all surely have one."""
    if jumps.in_state:
        raise ValueError(jumps.refusal)
    is_known = np.array([k in known for k in moving])
    if jumps.probe is None:
        return is_known if is_known.any() else None
    zeros = np.zeros(jumps.paths, jumps.dtype)
    in_state, in_values = _search_for_jumps(
        jumps.probe, tuple(moving), zeros, lax.stop_gradient(values)
    )
    if not is_traced(in_state) and in_state:
        raise ValueError(jumps.refusal)
    return in_state | in_values | is_known


@partial(jax.jit, static_argnums=(0, 1))
def _search_for_jumps(probe: Callable, moving: tuple, zeros: Array, values: Sequence) -> tuple:
    """Return whether the probe jumps as its state moves, and as each value changes by a fifth."""
    _, grain = probe(*values, zeros)
    in_state, floor = find_jump(lambda shift: probe(*values, shift)[0][:, None], grain)

    # `which` is traced, so that one compiled search serves all the moving values.
    def has_jump(which: Array) -> Array:
        def probe_at(share: Array) -> Array:
            moved = list(values)
            for number, k in enumerate(moving):
                x = values[k]
                direction = make_unrelated(x.shape, x.dtype) * jnp.where(x == 0, 0.1, x) / 8
                distance = jnp.where(which == number, share[0] - 0.5, 0).astype(x.dtype)
                moved[k] = x + distance * direction
            return probe(*moved, zeros)[0][None]

        grain = jnp.full(1, 1000 * jnp.finfo(zeros.dtype).eps, zeros.dtype)
        return find_jump(probe_at, grain, floor)[0]

    return in_state, lax.map(has_jump, jnp.arange(len(moving)))


def _spoil_jumps(changes: PyTree, jumping: Array, change: list[Array]) -> PyTree:
    """Return the results' changes, which are NaN if a value that jumps has changed."""
    # The rule must stay linear in `change`, so a weighted sum stands in for "is any not 0".
    cause = sum(
        jnp.where(jumping[k], (make_unrelated(x.shape, x.dtype) * x).sum(), 0)
        for k, x in enumerate(change)
    )
    return jax.tree.map(lambda x: _spoil_change(x, cause) if _is_moving(x) else x, changes)


# Numbers that are NaN or infinite
#
# Such a number has a NaN derivative. `jnp.where` would give it 0, as at a stationary point.
# A plain product with NaN would, in reverse mode, spoil the gradient of a loss that ignores it.


def mask_where(condition: Array | bool, x: Number, fill: float = np.nan) -> Array:
    """Return x, but `fill`, with a NaN derivative, where the condition holds."""
    if is_traced(condition) or is_traced(x):
        return _fill_traced(condition, x, fill)
    return np.where(condition, fill, x)


@jax.custom_jvp
def _fill_traced(condition: Array, x: Array, fill: float) -> Array:
    return jnp.where(condition, fill, x)


@_fill_traced.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    value = _fill_traced(*primals)
    slope = jnp.ones_like(value)
    return value, _apply_chain_rule(value, slope, jnp.broadcast_to(tangents[1], value.shape))


@jax.custom_jvp
def make_finite(x: Array) -> Array:
    """Return x with 1 for NaN and inf, so that what follows has slopes. It keeps x's derivative."""
    return jnp.where(jnp.isfinite(x), x, 1)


make_finite.defjvp(lambda primals, tangents: (make_finite(*primals), tangents[0]))


@jax.custom_jvp
def spoil_slope(x: Array, cause: Array) -> Array:
    """Return x, with a NaN derivative in any direction that moves `cause`, broadcast to x."""
    return x


spoil_slope.defjvp(lambda primals, tangents: (primals[0], _spoil_change(*tangents)))


def _spoil_change(change: Array, cause: Number) -> Array:
    """Return the tangent `change`, with NaN wherever the tangent `cause` is not 0."""
    cause = jnp.broadcast_to(cause, change.shape).astype(change.dtype)
    return change + _chain.bind(jnp.full(change.shape, jnp.nan, change.dtype), cause)


def _apply_chain_rule(value: Array, slope: Array, change: Array) -> Array:
    """Return slope · change, of one shape. An undefined value's slope is NaN, and NaN · 0 is 0."""
    return _chain.bind(jnp.where(jnp.isfinite(value), slope, jnp.nan), change)


def _multiply(slope: Array, change: Array) -> Array:
    return jnp.where(change == 0, 0, slope * change)


def _vmap_chain(operands: Sequence, axes: Sequence) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return _chain.bind(*(batching.bdim_at_front(x, axis, size) for x, axis in pairs)), 0


# Only a primitive can be declared linear, and so keep its rule in reverse mode.
_chain = Primitive("chain")
_chain.def_impl(_multiply)
_chain.def_abstract_eval(lambda slope, change: slope)
ad.defbilinear(
    _chain,
    lambda cotangent, _, change: cotangent * change,
    lambda cotangent, slope, _: _chain.bind(slope, cotangent),
)
batching.primitive_batchers[_chain] = _vmap_chain
mlir.register_lowering(_chain, mlir.lower_fun(_multiply, multiple_results=False))
