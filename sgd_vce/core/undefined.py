"""Numbers that are NaN or infinite, with derivatives that stay honest.

Such a number has a NaN derivative. `jnp.where` would give it 0, as at a stationary point.
A plain product with NaN would, in reverse mode, spoil the gradient of a loss that ignores it.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array, is_traced
from .unstable import Primitive, ad, batching, mlir


def undefined_where(condition: Array, x: Array, fill: float = np.nan) -> Array:
    """`fill` where the condition holds, or else x."""
    if is_traced(condition) or is_traced(x):
        return _traced_where(condition, x, fill)
    return np.where(condition, fill, x)


@jax.custom_jvp
def _traced_where(condition: Array, x: Array, fill: float) -> Array:
    return jnp.where(condition, fill, x)


@_traced_where.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value = _traced_where(*primals)
    return value, chained(value, jnp.ones_like(value), jnp.broadcast_to(tangents[1], value.shape))


@jax.custom_jvp
def made_finite(x: Array) -> Array:
    """1 in the place of NaN and inf, so that what follows has slopes. It keeps x's derivative."""
    return jnp.where(jnp.isfinite(x), x, 1)


made_finite.defjvp(lambda primals, tangents: (made_finite(*primals), tangents[0]))


@jax.custom_jvp
def without_slope(x: Array, cause: Array) -> Array:
    """x, with a NaN derivative in any direction that moves `cause`, which broadcasts to it."""
    return x


@without_slope.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return primals[0], spoil_change(*tangents)


def spoil_change(change: Array, cause: Array) -> Array:
    """A tangent, with NaN wherever the tangent `cause` is not 0."""
    cause = jnp.broadcast_to(cause, change.shape).astype(change.dtype)
    return change + _chain.bind(jnp.full(change.shape, jnp.nan, change.dtype), cause)


def chained(value: Array, slope: Array, change: Array) -> Array:
    """slope · change, of one shape. The slope of an undefined value is NaN, and NaN · 0 is 0."""
    return _chain.bind(jnp.where(jnp.isfinite(value), slope, jnp.nan), change)


def _product(slope: Array, change: Array) -> Array:
    return jnp.where(change == 0, 0, slope * change)


def _batched(operands: Sequence, axes: Sequence) -> tuple[Array, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    return _chain.bind(*(batching.bdim_at_front(x, axis, size) for x, axis in pairs)), 0


# Only a primitive can be declared linear, and so keep its rule in reverse mode.
_chain = Primitive("chain")
_chain.def_impl(_product)
_chain.def_abstract_eval(lambda slope, change: slope)
ad.defbilinear(
    _chain, lambda ct, _, change: ct * change, lambda ct, slope, _: _chain.bind(slope, ct)
)
batching.primitive_batchers[_chain] = _batched
mlir.register_lowering(_chain, mlir.lower_fun(_product, multiple_results=False))
