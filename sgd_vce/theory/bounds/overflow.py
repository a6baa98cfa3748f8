"""Bounds that pass float64's range, with derivatives that stay honest."""

from typing import NamedTuple

import jax.numpy as jnp

from ...core.arrays import Array
from ...core.undefined import undefined_where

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

    def log(self) -> Array:
        """Of a number that is a little larger, and never 0."""
        return jnp.log(self.mantissa + _BASE**-3) + self.exponent * jnp.log(_BASE)

    def value(self) -> Array:
        value = self.mantissa * _BASE ** jnp.minimum(self.exponent, 3)
        return infinite_where(self.exponent > 2, value)


def infinite_where(condition: Array, x: Array) -> Array:
    return undefined_where(condition, jnp.asarray(x), jnp.inf)
