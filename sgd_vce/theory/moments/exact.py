"""Exact moments at a finite horizon. For a quadratic F, the iterates are linear in the noise."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ...core import inputs
from ...core.arrays import Array, Printed, matvec
from ...core.dtypes import FLOAT64, cast
from ...model.errors import Weights
from ...model.gains import GainProcess
from ...model.minimum import hessian
from ...model.problem import Problem
from ...model.schedules import Schedule
from ..float64 import in_float64
from ..hypotheses import check_step
from ..linear import Innovations, start_moments, weights_between
from ..recursion import Legs, recur, whole_times

_COLUMNS_AT_ONCE = 64
_EPS, _TRUSTED = 2.0**-52, 1e-5


class ExactMoments(Printed):
    """The quantities that `simulate` estimates under the same names.

    `linearised` marks an approximation: the objective was replaced by its quadratic at θ*, or a
    sampler by independent noise of its stated covariance.
    """

    mse_last: Array
    mse_average: Array
    bias_average: Array
    scaled_cov: Array
    linearised: bool = eqx.field(static=True)


class _System(NamedTuple):
    H: Array
    step_size: Schedule
    innovations: Innovations
    start_mean: Array
    start_cov: Array
    burn_in: Array


class _Moments(NamedTuple):
    """Means and covariances of e = θ_t − θ* and of s, the sum of e after the burn-in."""

    e: Array
    s: Array
    ee: Array
    ss: Array
    rounding: Array  # about how much of tr(ss) + ‖s‖² rounding may have made up


@in_float64
def exact_moments(problem: Problem, steps: Any, burn_in: int = 0) -> ExactMoments:
    """The moments at one horizon, or along a leading axis at many, in one pass.

    The average's moments are NaN within the burn-in, and where rounding has swamped them.
    """
    check_step("exact_moments", problem)
    times = whole_times("steps", steps)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, int(times.max()) - 1)
    problem = cast(problem, FLOAT64)
    innovations = Innovations.of(problem)
    if (H := problem.objective.constant_hessian()) is None:
        H = hessian(problem)
    system = _System(H, problem.step_size, innovations, *start_moments(problem), float(burn_in))
    if isinstance(innovations.error, Weights):
        rows = _backward(system, times.ravel() * 1.0, int(times.max()))
    else:
        rows = _forward(system, Legs.to(times.ravel()))
    results = _results(rows, times.ravel() - float(burn_in))
    last, average, bias, cov = (x.reshape(times.shape + x.shape[1:]) for x in results)
    return ExactMoments(last, average, bias, cov, is_linearised(problem))


def is_linearised(problem: Problem) -> bool:
    return problem.objective.constant_hessian() is None or not problem.noise.is_iid()


@jax.jit
def _results(rows: _Moments, counts: Array) -> tuple[Array, ...]:
    def results(moments: _Moments, count: Array) -> tuple[Array, ...]:
        n = jnp.maximum(count, 1)
        bias, scaled_cov = moments.s / n, (moments.ss + moments.ss.T) / (2 * n)
        averages = bias @ bias + scaled_cov.trace() / n, bias, scaled_cov
        mse_last = moments.e @ moments.e + moments.ee.trace()
        # An unstable start can swing e so far that its sum cancels to nothing but rounding.
        trusted = moments.rounding <= _TRUSTED * averages[0] * n**2 + _EPS
        return mse_last, *(jnp.where((count > 0) & trusted, x, jnp.nan) for x in averages)

    return jax.vmap(results)(rows, counts)


@jax.jit
def _forward(system: _System, legs: Legs) -> _Moments:
    """A gain, in O(T): carry the moments of (e, y, s), where y = M z has the covariance v·MQMᵀ."""
    error, M, S, Q, C0 = system.innovations
    assert isinstance(error, GainProcess)
    Q, C0, p = M @ Q @ M.T, C0 @ M.T, len(M)

    def schedule(t: Array) -> tuple[Array, ...]:
        """What takes time t − 1 to t. At t = 1, θ does not move."""
        before = jnp.maximum(t - 1, 1)
        eta = jnp.where(t > 1, system.step_size(before), 0)
        pull, drift = eta * error.scale_at(before), eta * error.remainder_at(before, p)
        return eta, pull, drift, error.gain_at(t), 1.0 * (t > system.burn_in)

    def step(state: tuple, scheduled: tuple[Array, ...]) -> tuple:
        (e, s, ee, ss, rounding), (y, v, ey, es, ys) = state
        eta, pull, drift, gain, counted = scheduled

        def contracted(x: Array) -> Array:
            return x - eta * jax.vmap(matvec, (None, 1), 1)(system.H, x)

        e = e - eta * matvec(system.H, e) - pull * y - drift
        ey, es = contracted(ey), contracted(es) - pull * ys
        ee = contracted(contracted(ee).T) - pull * (ey + ey.T) + eta**2 * S + pull**2 * v * Q
        # ε_t reaches y in the very step in which ξ_t reaches e.
        ey = (1 - gain) * (ey - pull * v * Q) - eta * gain * C0
        y, v = (1 - gain) * y, (1 - gain) ** 2 * v + gain**2
        s, ss = s + counted * e, ss + counted * (es + es.T + ee)
        es, ys = es + counted * ee, (1 - gain) * ys + counted * ey.T
        rounding += counted * _EPS * (ee.trace() + _EPS / _TRUSTED * e @ e)
        return _Moments(e, s, ee, ss, rounding), (y, v, ey, es, ys)

    zero = jnp.zeros((p, p))
    start = _Moments(system.start_mean, zero[0], system.start_cov, zero, zero[0, 0])
    hidden = system.innovations.initial_error(), zero[0, 0], zero, zero, zero
    return recur(schedule, step, (start, hidden), legs)[0]


@partial(jax.jit, static_argnames="longest")
def _backward(system: _System, horizons: Array, longest: int) -> _Moments:
    """General weights, in O(T²): find the coefficient of each ξ_s and ε_s in (e_T, s_T)."""
    error, M, S, Q, C0 = system.innovations
    assert isinstance(error, Weights)
    times, p = jnp.arange(1.0, longest + 1), len(M)
    joint = jnp.block([[S, C0], [C0.T, Q]])

    curvatures = jnp.linalg.eigvalsh(lax.stop_gradient(jnp.atleast_2d(system.H)))
    inputs_size = system.start_mean @ system.start_mean + system.start_cov.trace()
    inputs_size += system.step_size(1.0) ** 2 * (S.trace() + system.innovations.variance())

    def at_horizon(T: Array) -> _Moments:
        def back(carry: tuple[Array, Array], t: Array) -> tuple[tuple, Array]:
            """From the coefficient of e_{t+1} to those of e_t and of ξ_{t+1} + b_t."""
            (later, squared_rounding), eta = carry, system.step_size(t)
            squared_rounding *= ((1 - eta * curvatures) ** 2).max()
            squared_rounding += _EPS**2 * (later[p:] ** 2).sum()
            drive = -eta * later
            direct = jnp.stack([t == T, (t > system.burn_in) & (t <= T)])
            through = later + jax.vmap(matvec, (None, 0))(system.H, drive)
            return (through + jnp.kron(direct[:, None], jnp.eye(p)), squared_rounding), drive

        nothing = jnp.zeros((2 * p, p)), jnp.zeros(())
        (of_start, squared_rounding), of_b = lax.scan(back, nothing, times, reverse=True)

        @jax.checkpoint
        def of_eps(s: Array) -> Array:
            column = weights_between(error, times, s, T)
            if column.ndim == 1:
                return jnp.einsum("tip,t->ip", of_b, column) @ M
            return jnp.einsum("tir,trq->iq", of_b @ M, column)

        of_xi = jnp.concatenate([jnp.zeros_like(of_b[:1]), of_b[:-1]])
        of_noise = jnp.concatenate([of_xi, lax.map(of_eps, times, batch_size=_COLUMNS_AT_ONCE)], 2)
        cov = jnp.einsum("sia,ab,sjb->ij", of_noise, joint, of_noise)
        cov += of_start @ system.start_cov @ of_start.T
        deltas = jax.vmap(lambda t: jnp.broadcast_to(error.remainder_at(t, p), p))(times)
        mean = of_start @ system.start_mean + jnp.einsum("tip,tp->i", of_b, deltas)
        size = squared_rounding * inputs_size * (mean[p:] @ mean[p:] + cov[p:, p:].trace())
        return _Moments(
            mean[:p], mean[p:], cov[:p, :p], cov[p:, p:], lax.stop_gradient(size) ** 0.5
        )

    return lax.map(at_horizon, horizons)
