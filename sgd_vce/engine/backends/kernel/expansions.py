"""Primitives that JAX itself defines by others. The kernel is written from JAX's definitions."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from ....core.arrays import Array
from ....core.unstable import ClosedJaxpr, JaxprEqn, gamma_sampler, threefry_prng_impl

_as_keys = partial(jax.random.wrap_key_data, impl="threefry2x32")


def _over(rank: int, function: Callable[..., Array]) -> Callable[..., Array]:
    return jax.vmap(_over(rank - 1, function)) if rank else function


def _seed(seeds: Array, **_: Any) -> Array:
    return _as_keys(_over(seeds.ndim, threefry_prng_impl.seed)(seeds))


def _split(keys: Array, *, shape: tuple[int, ...], **_: Any) -> Array:
    split = _over(keys.ndim, lambda key: threefry_prng_impl.split(key, shape))
    return _as_keys(split(jax.random.key_data(keys)))


def _fold_in(keys: Array, numbers: Array) -> Array:
    shape = jnp.broadcast_shapes(keys.shape, numbers.shape)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    fold_in = _over(len(shape), threefry_prng_impl.fold_in)
    return _as_keys(fold_in(words, jnp.broadcast_to(numbers, shape)))


def _bits(keys: Array, *, bit_width: int, shape: tuple[int, ...], **_: Any) -> Array:
    bits = _over(keys.ndim, lambda key: threefry_prng_impl.random_bits(key, bit_width, shape))
    return bits(jax.random.key_data(keys))


def _gamma(keys: Array, a: Array, *, log_space: bool, **_: Any) -> Array:
    """Each variate has a key of its own."""
    each = _split(keys, shape=(prod(a.shape[keys.ndim :]),))
    sample = jax.vmap(partial(gamma_sampler(), log_space=log_space))
    return sample(each.ravel(), a.ravel()).reshape(a.shape)


def _polynomial(x: Array, *coefficients: Array, **_: Any) -> Array:
    shape = jnp.broadcast_shapes(x.shape, *(each.shape for each in coefficients))
    return jnp.broadcast_to(reduce(lambda total, each: total * x + each, coefficients[::-1]), shape)


def _definition(equation: JaxprEqn) -> Callable[..., Any] | None:
    match equation.primitive.name:
        case "random_seed":
            return _seed
        case "random_split":
            return _split
        case "random_fold_in":
            return _fold_in
        case "random_bits" if len(equation.outvars) == 1 and not equation.params.get("order"):
            return _bits
        case "random_gamma" if gamma_sampler():
            return _gamma
        case "polynomial":
            return _polynomial
        case "call_hi_primitive":
            return equation.primitive.to_lojax
    return None


def expansion(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The trace of the equation's definition, if it has one."""
    definition = _definition(equation)
    if definition is None:
        return None
    with equation.ctx.manager:  # It holds `jax_threefry_partitionable`.
        trace = jax.make_jaxpr(lambda *operands: definition(*operands, **equation.params))
        return trace(*(operand.aval for operand in equation.invars))
