"""The scalar recursions behind every bound, run together in one pass."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array, Tree
from ...model.problem import Problem
from ...model.schedules import Schedule, StepSize
from ..linear import Innovations, root, start_moments, step_at
from ..recursion import Segments, recur
from .constants import exponent, given
from .error_size import ErrorSize
from .overflow import Wide, infinite_where

_LARGEST_ERROR = 1e290  # Past it, E‖b_t‖² counts as infinite for good.


class Setting(NamedTuple):
    """The error is described by its innovations, or else by B · t^−β."""

    step_size: Schedule
    innovations: Innovations | None
    B: Array  # or None
    beta: Array
    mu: Array = 0.0
    L: Array = 0.0
    sigma2: Array = 0.0
    v_1: Array = 0.0
    n: Array = 1.0

    @classmethod
    def of(cls, problem: Problem, B: Any, beta: Any, *others: Array) -> "Setting":
        innovations = Innovations.of(problem) if B is None else None
        B, beta = given("B", B, least=0), exponent(problem, beta)
        return cls(problem.step_size, innovations, B, beta, *others)

    def of_error_alone(self) -> "Setting":
        return Setting(StepSize(1.0, 0.0), self.innovations, self.B, self.beta)


class Totals(NamedTuple):
    size: ErrorSize | None
    error_norm: Array  # √E‖b_t‖²
    v: Array  # the recursive bound; a `Wide` within the recursion
    v_n: Array  # the same at min(t, n)
    suprema: Array  # so far, of t^β times the two parts of E‖b_t‖²
    norm_sum: Array
    squared_sum: Array = None  # norm_sum², once the recursion has ended
    log_v: Array = None  # likewise; it is finite where v has overflowed


def initial_mse(problem: Problem) -> Array:
    mean, cov = start_moments(problem)
    return mean @ mean + cov.trace()


def totals_at(setting: Setting, times: np.ndarray) -> Totals:
    rows = _totals(setting, Segments.to(times.ravel()), int(times.max()))
    return jax.tree.map(lambda x: x.reshape(times.shape + x.shape[1:]), rows)


@partial(jax.jit, static_argnames="longest")
def _totals(setting: Setting, segments: Segments, longest: int) -> Totals:
    innovations = setting.innovations
    variance = None if innovations is None else innovations.variance()

    def schedule(t: Array) -> tuple:
        """What takes time t − 1 to t. At t = 1, θ does not move."""
        eta = jnp.where(t > 1, step_at(setting.step_size, jnp.maximum(t - 1, 1)), 0)
        contraction = jnp.maximum(abs(1 - eta * setting.mu), abs(1 - eta * setting.L))
        of_error = None if innovations is None else ErrorSize.schedule(innovations, t, longest)
        return t <= setting.n, t**setting.beta, eta, contraction, of_error

    def step(totals: Totals, scheduled: tuple) -> Totals:
        before_n, power, eta, contraction, of_error = scheduled
        kept = Wide(totals.v.mantissa, jnp.where(contraction == 0, 0, totals.v.exponent))
        length = abs(eta) * kept.root_unit
        drifted = contraction * root(kept.mantissa) + length * totals.error_norm
        v = Wide(drifted**2 + setting.sigma2 * length**2, kept.exponent).normalised()
        size = totals.size
        if size is not None:  # An overflow would spoil the derivatives at earlier times too.
            size = _chosen(_overflowed(size), size, size.step(of_error, variance))
        parts = jnp.stack([setting.B / power, 0]) if size is None else size.parts
        error_norm, v_n = root(parts.sum()), _chosen(before_n, v, totals.v_n)
        suprema = jnp.maximum(totals.suprema, power * parts)
        return Totals(size, error_norm, v, v_n, suprema, totals.norm_sum + error_norm)

    size = None if innovations is None else ErrorSize.before_start(innovations)
    zero = jnp.zeros(())
    v_1 = Wide(zero + setting.v_1, zero)
    rows = recur(schedule, step, Totals(size, zero, v_1, v_1, jnp.zeros(2), zero), segments)
    return jax.vmap(_finished)(rows)


def _finished(totals: Totals) -> Totals:
    bounded = partial(infinite_where, totals.size is not None and _overflowed(totals.size))
    return totals._replace(
        v=bounded(totals.v.value()),
        v_n=bounded(totals.v_n.value()),
        suprema=bounded(totals.suprema),
        squared_sum=bounded(totals.norm_sum**2),
        log_v=totals.v.log(),
    )


def _overflowed(size: ErrorSize) -> Array:
    return jnp.maximum(size.parts.sum(), size.unit_variance) > _LARGEST_ERROR


def _chosen(condition: Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(partial(jnp.where, condition), first, second)
