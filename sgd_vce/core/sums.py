"""Compensated sums."""

from typing import NamedTuple

import jax.numpy as jnp

from .arrays import Array


class Sum(NamedTuple):
    """A running sum that keeps what rounding drops (Kahan's method)."""

    value: Array
    lost: Array

    @classmethod
    def of(cls, value: Array) -> "Sum":
        return cls(value, jnp.zeros_like(value))

    def add(self, term: Array) -> "Sum":
        term = term + self.lost
        value = self.value + term
        return Sum(value, term - (value - self.value))

    def distance_to(self, x: Array) -> Array:
        return (x - self.value) - self.lost
