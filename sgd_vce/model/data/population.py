"""Means of a model over rows: all of those that are held, or many that are drawn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import inputs
from ...core.arrays import Array, PyTree
from .plug_in import PlugInModel, kernel_bandwidth
from .rng import Variates
from .rows import HeldRows, Rows

CHAINS = 1024  # independent sequences of rows, which are drawn side by side
_WARM_UP = 4096  # steps that a Markov chain takes before its rows count


def started(rows: Rows, dtype: Any) -> PyTree:
    """The state of each chain, once it has had time to forget its start."""
    keys = jax.random.split(_key(0), CHAINS)
    states = jax.vmap(partial(rows.begin, dtype=dtype))(keys)
    if rows.independent:
        return states
    return along_chains(rows, states, range(_WARM_UP), dtype, lambda total, _: (total, None), 0)[0]


def along_chains(
    rows: Rows, states: PyTree, steps: range, dtype: Any, visit: Callable, total: PyTree
) -> tuple[PyTree, PyTree, PyTree]:
    """Scan `total, kept = visit(total, a row of each chain)`. Returns the states, and those two."""
    draw = jax.vmap(partial(rows.draw, rows.prepare()))

    def step(carry: tuple, k: Array) -> tuple[tuple, PyTree]:
        variates = Variates.from_key(jax.random.fold_in(_key(1), k), rows.counts, dtype, CHAINS)
        states, drawn = draw(variates, carry[0])
        total, kept = visit(carry[1], drawn)
        return (states, total), kept

    (states, total), kept = lax.scan(step, (states, total), jnp.arange(steps.start, steps.stop))
    return states, total, kept


def first_rows(rows: Rows, steps: int, dtype: Any) -> tuple[PyTree, PyTree, int]:
    """All held rows, or `steps` of each chain. Then the chains' states, and the steps taken."""
    if isinstance(rows, HeldRows):
        return jax.tree.map(jnp.asarray, rows.data), None, 0
    span = range(_WARM_UP, _WARM_UP + steps)
    states, _, kept = along_chains(rows, started(rows, dtype), span, dtype, lambda _, x: (0, x), 0)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), kept), states, span.stop


@partial(jax.jit, static_argnames=("count", "dtype"))
def some_rows(rows: Rows, count: int, dtype: Any) -> PyTree:
    """At most `count` rows that stand for all."""
    sample = first_rows(rows, -(-count // CHAINS), dtype)[0]
    chosen = np.random.default_rng(0).permutation(length(sample))[:count]
    return jax.tree.map(lambda part: part[chosen], sample)


def length(sample: PyTree) -> int:
    return len(jax.tree.leaves(sample)[0])


def mean_over(sample: PyTree, function: Callable) -> PyTree:
    return jax.tree.map(lambda x: x.mean(axis=0), jax.vmap(function)(sample))


def bandwidth_at(model: PlugInModel, theta: Array, nu: Array, sample: PyTree) -> Array | None:
    """For `model.smoothed`."""
    residuals = jax.vmap(partial(model.residual, theta, nu))(sample)
    if residuals is None:
        return None
    # Where most residuals are 0, so is their median.
    spread = jnp.maximum(jnp.median(abs(residuals)), 1e-3 * abs(residuals).mean())
    return lax.stop_gradient(kernel_bandwidth(spread, len(residuals)))


def jacobian(function: Callable[[Array], Array], at: Array) -> Array:
    """A column or a row at a time, as all at once would take the rows' memory once for each."""
    value, linear = jax.linearize(function, at)
    transposed = jax.linear_transpose(linear, at) if len(value) < len(at) else None
    # A `while_loop` has no reverse mode.
    if transposed is not None and not inputs.failure(lambda: transposed(value)):
        return lax.map(transposed, jnp.eye(len(value), dtype=at.dtype))[0]
    return lax.map(linear, jnp.eye(len(at), dtype=at.dtype)).T


def _key(seed: int) -> Array:
    """Fixed, so that θ* belongs to the problem and not to a run."""
    return jax.random.key(seed, impl="threefry2x32")
