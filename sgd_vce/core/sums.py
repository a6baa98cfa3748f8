"""Compensated sums."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .arrays import Array, PyTree
from .jax_internals import Literal

# Primitives that pick or move numbers, and so round none.
_EXACT = {"max", "min", "select_n", "abs", "neg", "convert_element_type", "broadcast_in_dim"}
_EXACT |= {"reshape", "squeeze", "slice", "concatenate", "reduce_max", "reduce_min", "scatter"}
_EXACT |= {"dynamic_slice", "dynamic_update_slice", "gather", "copy"}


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


def piles_up_rounding(update: Callable, carried: PyTree, *others: PyTree) -> bool:
    """Whether `update(carried, *others)` does arithmetic on a plain float that it carries.

    A tuple that holds a `Sum` is taken to look after its own rounding.
    """

    def is_careful(node: PyTree) -> bool:
        return isinstance(node, tuple) and any(isinstance(x, Sum) for x in (node, *node))

    def rounds(jaxpr: Any, fed: list[bool]) -> bool:
        reached = {x for x, is_fed in zip(jaxpr.invars, fed, strict=False) if is_fed}
        for equation in jaxpr.eqns:
            read = [not isinstance(x, Literal) and x in reached for x in equation.invars]
            floats = [x for x in equation.outvars if jnp.issubdtype(x.aval.dtype, jnp.floating)]
            if any(read) and floats:
                name, inner = equation.primitive.name, equation.params.get("jaxpr")
                if (
                    rounds(getattr(inner, "jaxpr", inner), read)
                    if name in ("jit", "pjit")
                    else name not in _EXACT
                ):
                    return True
                reached.update(floats)
        return False

    nodes = jax.tree.leaves(carried, is_careful)
    plain = [not is_careful(node) for node in nodes for _ in jax.tree.leaves(node)]
    return rounds(jax.make_jaxpr(lambda *x: update(*x))(carried, *others).jaxpr, plain)
