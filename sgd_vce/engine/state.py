"""What the engine carries from one step to the next."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..core import inputs
from ..core.arrays import Array, PyTree
from ..core.dtypes import cast
from ..core.identity import pinned
from ..core.sums import Sum
from ..model.problem import Problem


class Step(NamedTuple):
    """One path at time t, as an `Accumulator` sees it: θ_t, ξ_t, ε_t and b_t."""

    t: Array
    theta: Array
    xi: Array
    eps: Array
    b: Array


def _as_floats(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf * 1.0, tree)


class Accumulator(eqx.Module):
    """A value folded along each path: `value = update(value, step)` for t = 1, …, T."""

    initial: PyTree = eqx.field(converter=_as_floats)
    update: Callable = eqx.field(converter=partial(inputs.function, "update"))

    def pinned_for(self, p: int, q: int, dtype: np.dtype) -> "Accumulator":
        def rehearse(own: Accumulator, dtype: np.dtype) -> None:
            value, step = own.initial, Step(*(jnp.ones(x, dtype) for x in ((), p, p, q, p)))
            for _ in range(2):  # The first step may change the value's type.
                value = own.update(cast(jax.tree.map(jnp.asarray, value), dtype), step)

        return pinned(self, rehearse, dtypes=[dtype])


class Dynamics(eqx.Module):
    """What all paths share, in the precision of the run."""

    problem: Problem
    minimizer: Array
    start_rounding: Array  # what θ_1 − θ* loses when each is rounded to that precision
    prepared_noise: PyTree
    key: Array
    accumulator: Accumulator | None
    q: int = eqx.field(static=True)

    @property
    def p(self) -> int:
        return self.minimizer.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.minimizer.dtype


class Iterate(NamedTuple):
    """What a step changes. It holds e_t = θ_t − θ*, which keeps its digits when θ* is large."""

    deviation: Sum
    error_state: PyTree
    b: Array
    accumulated: PyTree


class Paths(NamedTuple):
    """Some paths at one time. Every leaf has them on its last axis, where they vectorise."""

    index: Array
    iterate: Iterate
    deviation_sum: Sum  # after the burn-in
    error_sum: Sum
    diverged: Array
    peak: Array  # the largest ‖e_t‖² in `deviation_sum`, among those at which a leg ended


class State(eqx.Module):
    """All paths at time `t`. `advance` continues from it."""

    dynamics: Dynamics
    paths: Paths
    t: int = eqx.field(static=True)
    burn_in: int = eqx.field(static=True)
