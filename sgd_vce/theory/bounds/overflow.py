"""Bounds that pass float64's range, with derivatives that stay honest."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ...core.arrays import Array
from ...core.unstable import Primitive, ad, batching, mlir

_BASE = 1e100


class Wide(NamedTuple):
    """mantissa · 1e100^exponent, for a bound that large first steps inflate and later ones shrink.

    The mantissa is at least 1e100 where the exponent is positive.
    """

    mantissa: Array
    exponent: Array

    @property
    def root_unit(self) -> Array:
        """1 in the units of √mantissa. Past two exponents it is too large, and still negligible."""
        return jnp.where(self.exponent == 0, 1, jnp.where(self.exponent == 1, 1e-50, 1e-100))

    def normalised(self) -> "Wide":
        large, small = self.mantissa > _BASE**2, (self.mantissa < _BASE) & (self.exponent > 0)
        factor = jnp.where(large, 1 / _BASE, jnp.where(small, _BASE, 1))
        return Wide(factor * self.mantissa, self.exponent + 1.0 * large - 1.0 * small)

    def value(self) -> Array:
        value = self.mantissa * _BASE ** jnp.minimum(self.exponent, 3)
        return infinite_where(self.exponent > 2, value)


@jax.custom_jvp
def infinite_where(condition: Array, x: Array) -> Array:
    """inf where the condition holds, or else x. An infinite entry has a NaN derivative.

    `jnp.where` would give it the derivative 0. Multiplying by NaN would, in reverse mode, spoil
    the derivatives of the finite entries too.
    """
    return jnp.where(condition, jnp.inf, x)


@infinite_where.defjvp
def _slope(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    value = infinite_where(*primals)
    slope = jnp.broadcast_to(tangents[1], value.shape)
    return value, jnp.where(jnp.isinf(value), _times_nan.bind(slope), slope)


def _nan_unless_zero(x: Array) -> Array:
    return jnp.where(x == 0, x, jnp.nan)


# A product in which 0 · NaN is 0. Only a primitive can be declared linear, for reverse mode.
_times_nan = Primitive("times_nan")
_times_nan.def_impl(_nan_unless_zero)
_times_nan.def_abstract_eval(lambda x: x)
mlir.register_lowering(_times_nan, mlir.lower_fun(_nan_unless_zero, multiple_results=False))
ad.deflinear2(_times_nan, lambda cotangent, _: [_times_nan.bind(cotangent)])
batching.defvectorized(_times_nan)
