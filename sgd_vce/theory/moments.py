"""TODO"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..core import inputs
from ..core.arrays import FLOAT64, Array, NDArray, Printed, Times, cast, matvec
from ..model.data_problem import AnyProblem
from ..model.errors import Weights
from ..model.gains import GainProcess
from ..model.minimum import hessian
from ..model.problem import Problem
from ..model.schedules import Schedule
from .chains import (
    MAX_HORIZON,
    MEAN,
    Blocks,
    Chain,
    ChainMoments,
    Map,
    diagonal,
    evolve,
    pushed,
    total,
)
from .float64 import check_reach, in_float64, whole_times
from .hypotheses import check_step
from .linear import (
    Innovations,
    LinearField,
    PowerLaw,
    linear_error,
    linearised,
    start_moments,
    step_at,
    weights_between,
)

# SECTION: The iteration on a quadratic, as a linear chain.

EPS = 2.0**-52
# Two more columns of means stand for the rounding: in the means, and in the roots of the variances.
MEAN_ERROR, ROOT_ERROR = "mean error", "root error"
_VECTORS = "y0", "start_mean"


class System(Chain):
    """The vectors at time t are e = θ_t − θ*, the momentum m, s = Σ e before t, and y = M z_t.

    The matrices are blocks, in the sense of `chains.maps`.
    """

    step_size: Schedule
    error: GainProcess | PowerLaw
    beta: Array  # None for plain SGD
    H: Array
    S: Array
    Q: Array  # Cov(Mε)
    C0: Array  # Cov(ξ, Mε)
    y0: Array
    start_mean: Array
    start_cov: Array
    axes: Array = None  # H's eigenvectors, if the blocks are diagonals in that basis

    @classmethod
    def of(cls, problem: Problem, H: Array) -> "System":
        error, M, S, Q, C0 = innovations = Innovations.of(problem)
        mean, cov = start_moments(problem)
        vectors = (x[:, None] for x in (innovations.initial_error(), mean))
        # This keeps the gradient in a covariance symmetric too.
        S, Q, cov = ((x + x.T) / 2 for x in (S, M @ Q @ M.T, cov))
        matrices = H.reshape(H.shape or (1, 1)), S, Q, C0 @ M.T, *vectors, cov
        return cls(*_parts(problem, error), *(x[..., None] for x in matrices))

    def with_steps_of(self, problem: Problem) -> "System":
        """With the step size, gain and momentum of a problem that is otherwise the same."""
        step_size, error, beta = _parts(problem, linear_error(problem.error))
        return replace(self, step_size=step_size, error=error, beta=beta)

    def diagonalised(self) -> "System":
        """For traces alone, in O(p) a step if H is symmetric. The matrices must not be traced."""
        H = np.asarray(self.H)[..., 0]
        if not is_symmetric(H):
            return self
        curvatures, axes = np.linalg.eigh(H * np.eye(len(self.S)) if len(H) == 1 else H)
        matrices = {
            name: np.einsum("ji,jkn,ki->in", axes, getattr(self, name), axes, optimize=True)
            for name in ("S", "Q", "C0", "start_cov")
        }
        vectors = {name: axes.T @ np.asarray(getattr(self, name))[:, 0] for name in _VECTORS}
        diagonals = {"H": curvatures[:, None]} | matrices | vectors
        blocks: dict[str, Array] = {name: x[:, None] for name, x in diagonals.items()}
        return replace(self, axes=axes, **blocks)

    def start(self) -> ChainMoments:
        names, gain = "esy" if self.beta is None else "emsy", self.error.gain_at(jnp.ones(()))
        mean = {(i, MEAN): jnp.zeros_like(self.y0) for i in names}
        for column in MEAN_ERROR, ROOT_ERROR:
            mean |= {(i, column): jnp.zeros_like(self.y0) for i in names[:-1]}
        cov = {(i, j): jnp.zeros_like(self.S) for i in names for j in names if i <= j}
        mean |= {("e", MEAN): self.start_mean, ("y", MEAN): (1 - gain) * self.y0}
        cov |= {("e", "e"): self.start_cov, ("y", "y"): gain**2 * self.Q}
        return ChainMoments(mean, cov)

    def schedule(self, t: Array) -> tuple[Array, ...]:
        error, delta, p = self.error, None, len(self.S)
        if isinstance(error, GainProcess) and error.remainder is not None:
            delta = jnp.broadcast_to(error.remainder_at(t, p), p)
            delta = (delta if self.axes is None else delta @ self.axes)[:, None]
        numbers = step_at(self.step_size, t), error.scale_at(t), error.gain_at(t + 1)
        return *(jnp.reshape(x, (1, 1)) for x in numbers), delta

    def step(self, scheduled: tuple[Array, ...]) -> Map:
        eta, scale, gain, delta = scheduled
        one = jnp.ones_like(eta)
        change: Blocks = {("s", "e"): one, ("y", "y"): -gain}
        shares = {"e": -eta}  # of the noisy gradient, in each vector that it moves
        if self.beta is not None:
            shares = {"e": -eta * (1 - self.beta), "m": one * (1 - self.beta)}
            change |= {("e", "m"): -eta * self.beta, ("m", "m"): -shares["m"]}
        cov = {("y", "y"): gain**2 * self.Q}
        for i, share in shares.items():
            change = total(change, {(i, "e"): share * self.H, (i, "y"): share * scale})
            cov |= {(i, j): share * shares[j] * self.S for j in shares if i <= j}
            # ε_{t+1} reaches y in the very step in which ξ_{t+1} reaches e.
            cov[i, "y"] = share * gain * self.C0
        mean = {} if delta is None else {(i, MEAN): share * delta for i, share in shares.items()}
        return Map(change, mean, cov)

    def restarted(self, moments: ChainMoments) -> ChainMoments:
        """With the sum emptied, at the first time after the burn-in."""
        mean, cov = (
            {names: jnp.zeros_like(x) if "s" in names else x for names, x in blocks.items()}
            for blocks in moments
        )
        return ChainMoments(mean, cov)

    @staticmethod
    def after(moments: ChainMoments, through: Map) -> ChainMoments:
        """A large gain or step can swing a vector so far that what is left later is mere rounding.

        So as a moment falls, the rounding of what it loses joins a column of errors, which the
        maps then shrink and sum as they do a mean.
        """
        means = {names: x for names, x in moments.mean.items() if names[1] == MEAN}
        errors = {names: x for names, x in moments.mean.items() if names[1] != MEAN}
        later = ChainMoments(*pushed(means, moments.cov, through))
        before, after, change = lax.stop_gradient((moments, later, through.change))
        # Rounding keeps to no eigenvector.
        uneven = np.linspace(1, 1.5, len(means["e", MEAN]))[:, None, None]
        for i in sorted({i for i, _ in errors}):
            of_mean = abs(before.mean[i, MEAN]) - abs(after.mean[i, MEAN])
            of_variance = diagonal(before.cov[i, i]) - diagonal(after.cov[i, i])
            weight = -uneven if i == "m" else uneven  # m is taken from e, and must not cancel it.
            errors[i, MEAN_ERROR] += weight * EPS * jnp.maximum(of_mean, 0)
            errors[i, ROOT_ERROR] += weight * jnp.sqrt(EPS * jnp.maximum(of_variance, 0))
        errors, _ = pushed(lax.stop_gradient(errors), {}, Map(change, {}, {}))
        return ChainMoments(later.mean | errors, later.cov)


def is_symmetric(H: np.ndarray) -> bool:
    return bool(abs(H - H.T).max() <= 1e-13 * abs(H).max())


def _parts(problem: Problem, error: GainProcess | Weights) -> tuple[Schedule, Any, Array]:
    assert isinstance(error, GainProcess)
    method = problem.method
    gain = (
        PowerLaw.of(error, law) if error.remainder is None and (law := error.power_law()) else error
    )
    return problem.step_size, gain, None if method.is_plain() else method.momentum()


# SECTION: Exact moments under general weights, in O(T²), from the response to each ξ_s and ε_s.

_COLUMNS_AT_ONCE = 64


@partial(jax.jit, static_argnames="longest")
def moments_by_responses(
    H: Array,
    step_size: Schedule,
    beta: Array,
    innovations: Innovations,
    start: tuple[Array, Array],
    burn_in: Array,
    horizons: Array,
    longest: int,
) -> ChainMoments:
    """Of e = θ_T − θ* and of s, the sum of e after the burn-in, at each horizon."""
    error, M, S, Q, C0 = innovations
    assert isinstance(error, Weights)
    times, p, (start_mean, start_cov) = jnp.arange(1.0, longest + 1), len(M), start
    joint = jnp.block([[S, C0], [C0.T, Q]])

    # These only gauge the rounding. Momentum overshoots where SGD would with a flatter F.
    curvatures = jnp.linalg.eigvalsh(lax.stop_gradient(jnp.atleast_2d(H))) * (1 - beta) / (1 + beta)
    noise_size = start_cov.trace() + step_size(1.0) ** 2 * (S.trace() + Q.trace() * (M**2).max())

    def at_horizon(T: Array) -> ChainMoments:
        def back(carry: tuple[Array, Array, Array], t: Array) -> tuple[tuple, Array]:
            """From the coefficients of e and m at t + 1 to those at t, and of ξ_{t+1} + b_t."""
            (later, of_momentum, squared_rounding), eta = carry, step_size(t)
            squared_rounding *= ((1 - eta * curvatures) ** 2).max()
            squared_rounding += EPS**2 * (later[p:] ** 2).sum()
            of_momentum -= eta * later
            drive = (1 - beta) * of_momentum
            direct = jnp.stack([t == T, (t > burn_in) & (t <= T)])
            through = later + jax.vmap(matvec, (None, 0))(H.T, drive)
            now = through + jnp.kron(direct[:, None], jnp.eye(p))
            return (now, beta * of_momentum, squared_rounding), drive

        nothing = jnp.zeros((2 * p, p)), jnp.zeros((2 * p, p)), jnp.zeros(())
        (of_start, _, squared_rounding), of_b = lax.scan(back, nothing, times, reverse=True)

        @jax.checkpoint
        def of_eps(s: Array) -> Array:
            column = weights_between(error, times, s, T)
            if column.ndim == 1:
                return jnp.einsum("tip,t->ip", of_b, column) @ M
            return jnp.einsum("tir,trq->iq", of_b @ M, column)

        of_xi = jnp.concatenate([jnp.zeros_like(of_b[:1]), of_b[:-1]])
        of_noise = jnp.concatenate([of_xi, lax.map(of_eps, times, batch_size=_COLUMNS_AT_ONCE)], 2)
        cov = jnp.einsum("sia,ab,sjb->ij", of_noise, joint, of_noise)
        cov += of_start @ start_cov @ of_start.T
        deltas = jax.vmap(lambda t: jnp.broadcast_to(error.remainder_at(t, p), p))(times)
        mean = of_start @ start_mean + jnp.einsum("tip,tp->i", of_b, deltas)
        parts = {"e": slice(p), "s": slice(p, None)}
        means = {(i, MEAN): mean[part, None, None] for i, part in parts.items()}
        covs = {(i, i): cov[part, part, None] for i, part in parts.items()}
        mean_size = start_mean @ start_mean + step_size(1.0) ** 2 * deltas[0] @ deltas[0]
        errors = {
            ("s", MEAN_ERROR): (squared_rounding * mean_size) ** 0.5,
            ("s", ROOT_ERROR): (squared_rounding * noise_size * cov.diagonal()[p:]) ** 0.25,
        }
        return ChainMoments(means | lax.stop_gradient(errors), covs)

    return lax.map(at_horizon, horizons)


# SECTION: Exact moments at a finite horizon. For a quadratic F, the iterates are linear in the noise.

_TOLERANCE = 1e-5  # A moment is NaN if its relative rounding error seems to be larger.
_LARGE_P, _SHORTEST_LARGE_LEAP = 8, 2048  # Matrix products then outweigh a step's overhead.


class ExactMoments(Printed):
    """The exact values of what `simulate` estimates. A list of horizons adds a leading axis.

    Attributes:
        mse_last: E‖θ_T − θ*‖².
        mse_average: E‖θ̄_T − θ*‖².
        bias_average: E θ̄_T − θ*, of shape (p,).
        scaled_cov: (T − burn_in) · Cov(θ̄_T), of shape (p, p).
        linearised: whether these are approximations, because the objective was replaced by its
            quadratic at θ*, or a sampler or rows by independent noise of the same covariance.
    """

    mse_last: Float[NDArray, " *times"]
    mse_average: Float[NDArray, " *times"]
    bias_average: Float[NDArray, "*times p"]
    scaled_cov: Float[NDArray, "*times p p"]
    linearised: bool = eqx.field(static=True)


@in_float64
def exact_moments(problem: AnyProblem, steps: Times, burn_in: int = 0) -> ExactMoments:
    """The moments that `simulate` estimates. Works under `jit`, `vmap` and `grad`.

    Args:
        problem: with plain SGD or momentum. Any F but a quadratic is linearised at θ*.
        steps: one horizon T, or a list of them, which adds a leading axis. T may be up to 1e15 if
            the step size and the gain are built in or `Smooth`, and then costs O(log² T).
        burn_in: the average is over burn_in < t ≤ T.

    Returns:
        The moments. Those of the average are NaN within the burn-in, and any is NaN where
        rounding has swamped it.

    Raises:
        HypothesisError: for a part of the problem that has no known linear form.

    Examples:
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.RunningMean()
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.6), theta1=0.0)
        >>> print(f"{vce.exact_moments(problem, 100).mse_average:.3f}")
        0.035
    """
    problem = linearised(problem)
    times = whole_times("steps", steps, MAX_HORIZON)
    burn_in = inputs.whole_number("burn_in", burn_in, 0, int(times.max()) - 1)
    problem, flat = cast(problem, FLOAT64), times.ravel()
    if isinstance(problem.error, Weights):
        check_reach("steps", times, smooth=False)
        parts = _curvature(problem), problem.step_size, problem.method.momentum()
        noise = Innovations.of(problem), start_moments(problem)
        rows = moments_by_responses(*parts, *noise, 1.0 * burn_in, 1.0 * flat, int(flat.max()))
        results = _results(rows, 1.0 * (times - burn_in), lags=False)
    else:
        results = moments_of(system_of(problem), times, burn_in)
    last, average, bias, cov = results
    return ExactMoments(last, average, bias, cov, is_linearised(problem))


def is_linearised(problem: AnyProblem) -> bool:
    if not isinstance(problem, Problem) or isinstance(problem.objective, LinearField):
        return True
    return problem.objective.constant_hessian() is None or not problem.noise.is_iid()


def is_smooth(problem: Problem) -> bool:
    """Whether the moments can be reached in leaps."""
    return _is_smooth(problem.step_size, linear_error(problem.error))


def _is_smooth(step_size: Schedule, error: GainProcess | PowerLaw | Weights) -> bool:
    return bool(not isinstance(error, Weights) and error.is_smooth() and step_size.is_smooth())


def system_of(problem: Problem) -> System:
    """For a problem in float64 whose error is a gain, or none."""
    return System.of(problem, _curvature(problem))


def moments_of(system: System, times: np.ndarray, burn_in: int, **options: int) -> list[Array]:
    """The fields of `ExactMoments` at one time or a vector of them, with `evolve`'s options."""
    check_reach("steps", times, smooth := _is_smooth(system.step_size, system.error))
    if system.H.shape[1] > _LARGE_P:
        options["shortest_leap"] = _SHORTEST_LARGE_LEAP
    rows = evolve(system, times.ravel(), smooth=smooth, restart=burn_in + 1, **options)
    return _results(rows, 1.0 * (times - burn_in), lags=True)


def _curvature(problem: Problem) -> Array:
    check_step("exact_moments", problem, momentum=True)
    H = problem.objective.constant_hessian()
    return hessian(problem) if H is None else H


class _Rounded(NamedTuple):
    """A vector's means and variances, with estimates of their rounding errors."""

    means: Array
    variances: Array
    mean_error: Array  # its norm
    variance_errors: Array

    @classmethod
    def read(cls, moments: ChainMoments, name: str) -> "_Rounded":
        means, variances = moments.mean[name, MEAN].ravel(), diagonal(moments.cov[name, name])
        of_means = moments.mean.get((name, MEAN_ERROR), np.zeros(1)).ravel()
        of_roots = moments.mean.get((name, ROOT_ERROR), np.zeros(1)).ravel()
        return cls(means, variances.ravel(), jnp.linalg.norm(of_means), of_roots**2)

    def mean_square(self) -> Array:
        value = self.means @ self.means + self.variances.sum()
        error = self.variance_errors.sum() + self.mean_error * jnp.linalg.norm(self.means)
        return jnp.where(error + self.mean_error**2 <= _TOLERANCE * value, value, jnp.nan)

    def has_variances(self) -> Array:
        return self.variance_errors <= _TOLERANCE * self.variances

    def has_mean(self) -> Array:
        """A mean that has died out is judged against the spread."""
        size = self.means @ self.means + jnp.where(self.has_variances(), self.variances, 0).sum()
        return self.mean_error <= _TOLERANCE * jnp.sqrt(size)


@partial(jax.jit, static_argnames="lags")
def _results(rows: ChainMoments, counts: Array, lags: bool) -> list[Array]:
    def results(moments: ChainMoments, count: Array) -> list[Array]:
        if lags:  # The sum still lacks the last iterate.
            moments = System.after(moments, Map({("s", "e"): jnp.ones((1, 1, 1))}, {}, {}))
        last, summed = _Rounded.read(moments, "e"), _Rounded.read(moments, "s")
        n, known = jnp.maximum(count, 1), summed.has_variances()
        cov = moments.cov["s", "s"][..., 0] / n
        averages = (
            summed.mean_square() / n**2,
            jnp.where(summed.has_mean(), summed.means / n, jnp.nan),
            jnp.where(jnp.outer(known, known), (cov + cov.T) / 2, jnp.nan),
        )
        return [last.mean_square(), *(jnp.where(count > 0, x, jnp.nan) for x in averages)]

    return [x.reshape(counts.shape + x.shape[1:]) for x in jax.vmap(results)(rows, counts.ravel())]
