"""TODO"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from math import isqrt
from typing import Any, NamedTuple, ParamSpec

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import inputs
from ..core.arrays import FLOAT64, Array, PyTree, Tree, default_dtype, is_traced, on_host, precision
from ..core.derivatives import varying
from ..core.jax_internals import (
    Jaxpr,
    Primitive,
    ad,
    batching,
    equations_of,
    eval_jaxpr,
    mlir,
    naming_mesh_remedies,
    under_transformation,
)
from ..core.xla import prevent_lapack_deadlock

# SECTION: Compute in float64 even when x64 is off, and round only the result.
#
# A million float32 steps lose the answer, and compensating them would not mend its gradient.
# Switching x64 on locally is not enough either: `grad` and `vmap` rewrite the code after the switch
# has gone back, and truncate it. So traced code is sealed in a primitive, whose every rule switches
# x64 on again.

Arguments = ParamSpec("Arguments")

_seal = Primitive("in_float64")
_seal.multiple_results = True

_NOT_ON_A_TPU = {"lu", "eigh", "svd"}  # in float64


def in_float64(function: Callable[Arguments, Tree]) -> Callable[Arguments, Tree]:
    @wraps(function)
    @naming_mesh_remedies()
    def wrapped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Tree:
        prevent_lapack_deadlock()  # `vmap` makes batches of the theory's solves.
        dtype = default_dtype()

        @precision(FLOAT64)
        def rounded() -> Tree:
            result = function(*arguments, **options)
            return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, result)

        if not under_transformation() or (dtype == FLOAT64 and jax.default_backend() != "tpu"):
            with on_host():
                return rounded()
        # Tracing finds every traced input, also one that a user's function closes over.
        program, shapes = jax.make_jaxpr(rounded, return_shape=True)()
        traced = [i for i, const in enumerate(program.consts) if is_traced(const)]
        inner = varying(partial(_evaluate, program.jaxpr), program.consts, traced)
        outputs = _seal.bind(*(program.consts[i] for i in traced), inner=inner)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return wrapped


def _evaluate(jaxpr: Jaxpr, *consts: Array) -> list[Array]:
    return eval_jaxpr(jaxpr, consts)


@_seal.def_impl
def _run(*values: Array, inner: Callable) -> list[Array]:
    with precision(FLOAT64):
        return inner(*values)


@_seal.def_abstract_eval
def _shapes(*values: Any, inner: Callable) -> list:
    with precision(FLOAT64):
        return jax.make_jaxpr(inner)(*values).out_avals


def _lower(context: Any, *values: Any, inner: Callable) -> Any:
    with precision(FLOAT64):
        return mlir.lower_fun(inner)(context, *values)


def _lower_for_tpu(context: Any, *values: Any, inner: Callable) -> Any:
    with precision(FLOAT64):
        program = jax.make_jaxpr(inner)(*context.avals_in)
    if lacking := _NOT_ON_A_TPU & {each.primitive.name for each in equations_of(program.jaxpr)}:
        raise ValueError(
            f"this theory needs {' and '.join(sorted(lacking))} in float64, which a TPU lacks; "
            'call it outside jit, vmap and grad, or put those within jax.default_device("cpu")'
        )
    return _lower(context, *values, inner=inner)


def _batch(values: Sequence, axes: Sequence, inner: Callable) -> tuple[list, list]:
    outputs = _seal.bind(*values, inner=jax.vmap(inner, tuple(axes)))
    return outputs, [0] * len(outputs)


def _jvp(values: Sequence, tangents: Sequence, inner: Callable) -> tuple[list, list]:
    outputs, count = _seal.bind(*values, inner=inner), len(values)
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    floating = [i for i, output in enumerate(outputs) if eqx.is_inexact_array(output)]

    def push(*both: Array) -> list[Array]:
        point = tuple(both[i] for i in moving)
        _, slopes = jax.jvp(varying(inner, both[:count], moving), point, both[count:])
        return [slopes[i] for i in floating]

    pushed = iter(_seal.bind(*values, *(tangents[i] for i in moving), inner=push))
    zeros = (ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs)
    return outputs, [next(pushed) if i in floating else zero for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence, *values: Any, inner: Callable) -> list:
    linear, count = [i for i, x in enumerate(values) if ad.is_undefined_primal(x)], len(values)
    filled = [ad.zeros_like_aval(x.aval) if i in linear else x for i, x in enumerate(values)]

    def pull(*both: Array) -> list[Array]:
        _, pullback = jax.vjp(varying(inner, both[:count], linear), *(both[i] for i in linear))
        return list(pullback(list(both[count:])))

    pulled = iter(_seal.bind(*filled, *map(ad.instantiate_zeros, cotangents), inner=pull))
    return [next(pulled) if i in linear else None for i in range(count)]


mlir.register_lowering(_seal, _lower)
mlir.register_lowering(_seal, _lower_for_tpu, platform="tpu")
batching.primitive_batchers[_seal] = _batch
ad.primitive_jvps[_seal] = _jvp
ad.primitive_transposes[_seal] = _transpose


# SECTION: Recursions over time, read at many horizons, whose gradient needs O(√T) memory.


def whole_times(name: str, value: Any, most: int = inputs.MAX_STEPS) -> np.ndarray:
    """One time or an array of times, known before tracing."""
    if is_traced(value):
        raise ValueError(f"{name} is traced, but it sets a size; pass it as a static argument")
    times = inputs.numbers(name, value, 0, 1)
    for time in times[(times < 1) | (times > most) | (times % 1 != 0)][:1]:
        raise ValueError(f"{name} has {time:.17g}; give whole numbers from 1 to {most}")
    return times.astype(np.int64)


def check_reach(name: str, times: np.ndarray, smooth: bool) -> None:
    """Refuse a horizon that would have to be reached one step at a time, and is too far."""
    if not smooth and times.max() > inputs.MAX_STEPS:
        raise ValueError(
            f"{name} has {times.max()}, but with your own step size or error each step is taken "
            f"in turn; give at most {inputs.MAX_STEPS}, or use the built-in parts"
        )


class Segments(NamedTuple):
    """Stretches of time, first < t ≤ last, one of which ends at each wanted time."""

    first: Array
    last: Array
    offsets: Array  # 1, …, the longest length
    wanted: Array

    @classmethod
    def to(cls, times: np.ndarray) -> "Segments":
        end = int(times.max())
        # √T segments of √T steps keep reverse mode small. With many times, shorter waste less.
        length = max(min(isqrt(end) + 1, end // times.size), 1)
        last = np.union1d(np.arange(length, end, length), times)
        first = np.concatenate([[0], last[:-1]])
        offsets = np.arange(1.0, length + 1)
        return cls(first * 1.0, last * 1.0, offsets, np.searchsorted(last, times))


def recur(
    schedule: Callable[[Array], PyTree],
    step: Callable[[Tree, PyTree], Tree],
    state: Tree,
    segments: Segments,
) -> Tree:
    """The states at the wanted times, from state = step(state, schedule(t)) for t = 1, 2, …"""

    def masked(state: Tree, inputs: tuple[Array, PyTree]) -> tuple[Tree, None]:
        inside, scheduled = inputs
        stepped = step(state, scheduled)
        return jax.tree.map(lambda new, old: jnp.where(inside, new, old), stepped, state), None

    @jax.checkpoint
    def segment(state: Tree, ends: tuple[Array, Array]) -> tuple[Tree, Tree]:
        t, last = ends[0] + segments.offsets, ends[1]
        state, _ = lax.scan(masked, state, (t <= last, jax.vmap(schedule)(jnp.minimum(t, last))))
        return state, state

    _, states = lax.scan(segment, state, (segments.first, segments.last))
    return jax.tree.map(lambda rows: rows[segments.wanted], states)
