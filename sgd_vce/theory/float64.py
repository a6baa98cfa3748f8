"""Compute in float64 even when x64 is off, and round only the result.

A million float32 steps lose the answer, and compensating them would not mend its gradient.
Switching x64 on locally is not enough either: `grad` and `vmap` rewrite the code after the switch
has gone back, and truncate it. So traced code is sealed in a primitive, whose every rule switches
x64 on again. The primitive's parameter `inner` is the sealed function.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec

import equinox as eqx
import jax

from ..core.arrays import FLOAT64, Array, Tree, get_default_dtype, is_traced, on_host, use_precision
from ..core.derivatives import fix_other_arguments
from ..core.jax_internals import (
    Jaxpr,
    Primitive,
    ad,
    batching,
    eval_jaxpr,
    explain_mesh_errors,
    is_call_traced,
    mlir,
    walk_equations,
)
from ..core.xla import prevent_lapack_deadlock

Arguments = ParamSpec("Arguments")

_seal = Primitive("in_float64")
_seal.multiple_results = True

_NOT_ON_A_TPU = {"lu", "eigh", "svd"}  # in float64


def in_float64(function: Callable[Arguments, Tree]) -> Callable[Arguments, Tree]:
    """Make a function compute in float64 on the host, and return JAX's default precision."""

    @wraps(function)
    @explain_mesh_errors()
    def wrapped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Tree:
        prevent_lapack_deadlock()  # `vmap` makes batches of the theory's solves.
        dtype = get_default_dtype()

        @use_precision(FLOAT64)
        def compute() -> Tree:
            result = function(*arguments, **options)
            return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, result)

        # The seal is needless unless a transformation may truncate the code, or a TPU run it.
        if not is_call_traced() or (dtype == FLOAT64 and jax.default_backend() != "tpu"):
            with on_host():
                return compute()
        # Tracing finds every traced input, also one that a user's function closes over.
        program, shapes = jax.make_jaxpr(compute, return_shape=True)()
        traced = [i for i, const in enumerate(program.consts) if is_traced(const)]
        inner = fix_other_arguments(partial(_evaluate, program.jaxpr), program.consts, traced)
        outputs = _seal.bind(*(program.consts[i] for i in traced), inner=inner)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return wrapped


def _evaluate(jaxpr: Jaxpr, *consts: Array) -> list[Array]:
    return eval_jaxpr(jaxpr, consts)


@_seal.def_impl
def _run(*values: Array, inner: Callable) -> list[Array]:
    with use_precision(FLOAT64):
        return inner(*values)


@_seal.def_abstract_eval
def _infer_shapes(*values: Any, inner: Callable) -> list:
    with use_precision(FLOAT64):
        return jax.make_jaxpr(inner)(*values).out_avals


def _lower(context: Any, *values: Any, inner: Callable) -> Any:
    with use_precision(FLOAT64):
        return mlir.lower_fun(inner)(context, *values)


def _lower_for_tpu(context: Any, *values: Any, inner: Callable) -> Any:
    """Lower as elsewhere, but first refuse the operations that a TPU cannot do in float64."""
    with use_precision(FLOAT64):
        program = jax.make_jaxpr(inner)(*context.avals_in)
    lacking = _NOT_ON_A_TPU & {
        equation.primitive.name for equation in walk_equations(program.jaxpr)
    }
    if lacking:
        raise ValueError(
            f"this theory needs {' and '.join(sorted(lacking))} in float64, which a TPU lacks; "
            'call it outside jit, vmap and grad, or put those within jax.default_device("cpu")'
        )
    return _lower(context, *values, inner=inner)


def _batch(values: Sequence, axes: Sequence, inner: Callable) -> tuple[list, list]:
    outputs = _seal.bind(*values, inner=jax.vmap(inner, tuple(axes)))
    return outputs, [0] * len(outputs)


def _jvp(values: Sequence, tangents: Sequence, inner: Callable) -> tuple[list, list]:
    """The outputs and their tangents. The tangents come from a second sealed call."""
    outputs = _seal.bind(*values, inner=inner)
    count = len(values)
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    floating = [i for i, output in enumerate(outputs) if eqx.is_inexact_array(output)]

    def push(*both: Array) -> list[Array]:
        """The tangents of the float outputs, from all the values and then the moving tangents."""
        point = tuple(both[i] for i in moving)
        _, slopes = jax.jvp(fix_other_arguments(inner, both[:count], moving), point, both[count:])
        return [slopes[i] for i in floating]

    pushed = iter(_seal.bind(*values, *(tangents[i] for i in moving), inner=push))
    zeros = (ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs)
    return outputs, [next(pushed) if i in floating else zero for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence, *values: Any, inner: Callable) -> list:
    """The cotangents of the linear inputs, from a sealed call."""
    count = len(values)
    linear = [i for i, x in enumerate(values) if ad.is_undefined_primal(x)]
    filled = [ad.zeros_like_aval(x.aval) if i in linear else x for i, x in enumerate(values)]

    def pull(*both: Array) -> list[Array]:
        """The cotangents of the linear inputs, from all the values and then the outputs' own."""
        _, pullback = jax.vjp(
            fix_other_arguments(inner, both[:count], linear), *(both[i] for i in linear)
        )
        return list(pullback(list(both[count:])))

    pulled = iter(_seal.bind(*filled, *map(ad.instantiate_zeros, cotangents), inner=pull))
    return [next(pulled) if i in linear else None for i in range(count)]


mlir.register_lowering(_seal, _lower)
mlir.register_lowering(_seal, _lower_for_tpu, platform="tpu")
batching.primitive_batchers[_seal] = _batch
ad.primitive_jvps[_seal] = _jvp
ad.primitive_transposes[_seal] = _transpose
