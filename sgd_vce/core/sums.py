"""Compensated sums, and a test for updates that should have used one."""

from collections.abc import Callable
from functools import partial
from itertools import compress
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
    def from_value(cls, value: Array) -> "Sum":
        return cls(value, jnp.zeros_like(value))

    def add(self, term: Array) -> "Sum":
        term = term + self.lost
        value = self.value + term
        return Sum(value, term - (value - self.value))

    def defer(self, term: Array) -> "Sum":
        """Add a term with no compensation. The next `add` moves it into `value`."""
        return Sum(self.value, self.lost + term)

    def distance_to(self, x: Array) -> Array:
        """Return x minus the sum, with the part that rounding dropped."""
        return (x - self.value) - self.lost


def piles_up_rounding(update: Callable, carried: PyTree, *others: PyTree) -> bool:
    """Whether `update(carried, *others)` does arithmetic on a plain float that it carries.

    A tuple that holds a `Sum` is taken to look after its own rounding.
    """
    nodes = jax.tree.leaves(carried, _is_compensated)
    is_plain = [not _is_compensated(node) for node in nodes for _ in jax.tree.leaves(node)]
    # JAX would remember the trace of `update` itself, but a new `partial` is new to it.
    return _does_round(jax.make_jaxpr(partial(update))(carried, *others).jaxpr, is_plain)


def _is_compensated(node: PyTree) -> bool:
    return isinstance(node, tuple) and any(isinstance(x, Sum) for x in (node, *node))


def _does_round(jaxpr: Any, is_followed: list[bool]) -> bool:
    """Whether a float that comes from the marked inputs goes through an operation that rounds."""
    reached = set(compress(jaxpr.invars, is_followed))
    for equation in jaxpr.eqns:
        reads = [not isinstance(x, Literal) and x in reached for x in equation.invars]
        floats = [x for x in equation.outvars if jnp.issubdtype(x.aval.dtype, jnp.floating)]
        if not (any(reads) and floats):
            continue
        if equation.primitive.name in ("jit", "pjit"):
            inner = equation.params["jaxpr"]
            if _does_round(getattr(inner, "jaxpr", inner), reads):
                return True
        elif equation.primitive.name not in _EXACT:
            return True
        reached.update(floats)
    return False
