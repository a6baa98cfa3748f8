"""Exact moments at a finite horizon. For a quadratic F, the iterates are linear in the noise.

With a gain, the iteration is a linear chain (`System`). With general weights, the moments come in
O(T²) from the response to each ξ_s and ε_s. Either way, the rounding error is estimated alongside,
and a moment that it has swamped is set to NaN.
"""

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
from ..core.arrays import FLOAT64, Array, NDArray, Printed, Times, cast, get_namespace, matvec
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
    add_matrices,
    check_reach,
    diagonal,
    evolve,
    push,
    read_times,
)
from .float64 import in_float64
from .hypotheses import check_step
from .linear import (
    Innovations,
    LinearField,
    PowerLaw,
    as_linear_error,
    as_linear_problem,
    get_coupling,
    known_power_law,
    start_moments,
    step_at,
    weights_between,
)

_EPS = 2.0**-52
# Two more columns of means stand for the rounding: in the means, and in the roots of the variances.
_MEAN_ERROR, _ROOT_ERROR = "mean error", "root error"
_TOLERANCE = 1e-5  # A moment is NaN if its relative rounding error seems to be larger.
_LARGE_P, _SHORTEST_LARGE_LEAP = 8, 2048  # Matrix products then outweigh a step's overhead.
_COLUMNS_AT_ONCE = 64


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
def exact_moments(problem: AnyProblem, steps: Times, burn_in: float = 0) -> ExactMoments:
    """The moments that `simulate` estimates. Works under `jit`, `vmap` and `grad`.

    Args:
        problem: with plain SGD or momentum. Any F but a quadratic is linearised at θ*.
        steps: one horizon T, or a list of them, which adds a leading axis. T may be up to 1e15 if
            the step size and the gain are built in or `Smooth`, and then costs O(log² T).
        burn_in: the average is over burn_in < t ≤ T. Between 0 and 1, it is a share of the last T.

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
    problem = as_linear_problem(problem)
    times = read_times("steps", steps, MAX_HORIZON)
    burn_in = inputs.as_burn_in(burn_in, int(times.max()))
    problem = cast(problem, FLOAT64)
    if isinstance(problem.error, Weights):
        check_reach("steps", times, smooth=False)
        rows = _sum_responses(
            _read_curvature(problem),
            problem.step_size,
            problem.method.momentum(),
            Innovations.from_problem(problem),
            start_moments(problem),
            burn_in=1.0 * burn_in,
            horizons=1.0 * times.ravel(),
            longest=int(times.max()),
        )
        results = _read_results(rows, 1.0 * (times - burn_in), lags=False, p=problem.p)
    else:
        results = compute_system_moments(build_system(problem), times, burn_in)
    return ExactMoments(**results._asdict(), linearised=is_linearised(problem))


def is_linearised(problem: AnyProblem) -> bool:
    """Whether the problem's exact moments are only those of a linearisation."""
    if not isinstance(problem, Problem) or isinstance(problem.objective, LinearField):
        return True
    return problem.objective.constant_hessian() is None or not problem.noise.is_iid()


def is_smooth(problem: Problem) -> bool:
    """Whether the moments can be reached in leaps."""
    return _is_smooth(problem.step_size, as_linear_error(problem.error))


def _is_smooth(step_size: Schedule, error: GainProcess | PowerLaw | Weights) -> bool:
    return bool(not isinstance(error, Weights) and error.is_smooth() and step_size.is_smooth())


def is_symmetric(H: np.ndarray) -> bool:
    return bool(np.abs(H - H.T).max() <= 1e-13 * np.abs(H).max())


def _read_curvature(problem: Problem) -> Array:
    """The matrix H of the linear iteration. It refuses a step that has no linear form."""
    check_step("exact_moments", problem, momentum=True)
    H = problem.objective.constant_hessian()
    return hessian(problem) if H is None else H


# The iteration with a gain


class System(Chain):
    """The iteration on a quadratic, as a linear chain.

    The vectors at time t are e = θ_t − θ*, the momentum m, s = Σ e before t, and y = M z_t. With
    the noisy gradient g = H e + ξ_{t+1} + scale · y + δ_t, a step is

        m ← β m + (1 − β) g,    e ← e − η_t m,    y ← y + γ_{t+1} (M ε_{t+1} − y).

    With a coupling, y is z itself. It enters g as M y, and it moves by
    γ_{t+1} (ε_{t+1} − A y − B e). Zeros then pad e or y to the size of the other.

    The matrices are blocks, in the sense of `chains`.
    """

    p: int = eqx.field(static=True)
    step_size: Schedule
    error: GainProcess | PowerLaw
    beta: Array | None  # None for plain SGD
    H: Array
    S: Array
    Q: Array  # Cov(Mε)
    C0: Array  # Cov(ξ, Mε)
    y0: Array
    start_mean: Array
    start_cov: Array
    M: Array | None = None  # These three are for a coupling.
    A: Array | None = None
    B: Array | None = None
    axes: Array | None = None  # H's eigenvectors, if the blocks are diagonals in that basis

    def with_steps_of(self, problem: Problem) -> "System":
        """The system with the step size, gain and momentum of a problem that is otherwise alike."""
        return replace(self, **_read_steps(problem, as_linear_error(problem.error)))

    def diagonalise(self) -> "System":
        """The system in H's eigenvectors, if H is symmetric. The matrices must not be traced.

        A step then costs O(p). It keeps only the diagonals, so only traces can be read from it.
        """
        H = np.asarray(self.H)[..., 0]
        if self.A is not None or not is_symmetric(H):
            return self
        curvatures, axes = np.linalg.eigh(H * np.eye(len(self.S)) if len(H) == 1 else H)
        blocks: dict = {"H": curvatures[:, None, None]}
        for name in "S", "Q", "C0", "start_cov":
            matrix = getattr(self, name)
            blocks[name] = np.einsum("ji,jkn,ki->in", axes, matrix, axes, optimize=True)[:, None]
        for name in "y0", "start_mean":
            blocks[name] = (axes.T @ np.asarray(getattr(self, name))[:, 0])[:, None]
        return replace(self, axes=axes, **blocks)

    def start(self) -> ChainMoments:
        # Each letter names a part of the state: e = θ − θ*, the momentum m, the sum s ← s + e of
        # the averaged iterates, and the signal y = Mz.
        names = "esy" if self.beta is None else "emsy"
        mean: Blocks = {(i, MEAN): jnp.zeros_like(self.y0) for i in names}
        # Only a coupling can carry the rounding of y from a quick direction into a slow one.
        rounded = names[:-1] if self.A is None else names
        for column in _MEAN_ERROR, _ROOT_ERROR:
            mean |= {(i, column): jnp.zeros_like(self.y0) for i in rounded}
        cov: Blocks = {(i, j): jnp.zeros_like(self.S) for i in names for j in names if i <= j}
        mean |= {("e", MEAN): self.start_mean, ("y", MEAN): self.y0}
        cov["e", "e"] = self.start_cov
        # Row 1 moves y alone.
        gain = jnp.reshape(self.error.gain_at(jnp.ones(())), (1, 1, 1))
        return ChainMoments(*push(mean, cov, self._step_signal(gain)))

    def _step_signal(self, gain: Array) -> Map:
        """The part of a step that moves y."""
        change: Blocks = {("y", "y"): -gain if self.A is None else -gain * self.A}
        if self.B is not None:
            change["y", "e"] = -gain * self.B
        return Map(change, {}, {("y", "y"): gain**2 * self.Q})

    def schedule(self, t: jax.Array) -> tuple:
        """The numbers η_t, the scale, γ_{t+1} and δ_t, as blocks. A δ_t of 0 is None."""
        error, p = self.error, len(self.S)
        delta = None
        if isinstance(error, GainProcess) and error.remainder is not None:
            delta = jnp.broadcast_to(error.remainder_at(t, p), p)
            delta = (delta if self.axes is None else delta @ self.axes)[:, None]
        numbers = step_at(self.step_size, t), error.scale_at(t), error.gain_at(t + 1)
        return *(jnp.reshape(x, (1, 1)) for x in numbers), delta

    def step(self, scheduled: tuple) -> Map:
        eta, scale, gain, delta = scheduled
        one = jnp.ones_like(eta)
        change, _, cov = self._step_signal(gain)
        change["s", "e"] = one
        loading = scale if self.M is None else scale * self.M
        shares = {"e": -eta}  # of the noisy gradient, in each vector that it moves
        if self.beta is not None:
            shares = {"e": -eta * (1 - self.beta), "m": one * (1 - self.beta)}
            change |= {("e", "m"): -eta * self.beta, ("m", "m"): -shares["m"]}
        for i, share in shares.items():
            change = add_matrices(change, {(i, "e"): share * self.H, (i, "y"): share * loading})
            cov |= {(i, j): share * shares[j] * self.S for j in shares if i <= j}
            # ε_{t+1} reaches y in the very step in which ξ_{t+1} reaches e.
            cov[i, "y"] = share * gain * self.C0
        mean = {} if delta is None else {(i, MEAN): share * delta for i, share in shares.items()}
        return Map(change, mean, cov)

    def restart(self, moments: ChainMoments) -> ChainMoments:
        """The moments with the sum s emptied, for the first time after the burn-in."""

        def empty_sum(blocks: Blocks) -> Blocks:
            return {names: jnp.zeros_like(x) if "s" in names else x for names, x in blocks.items()}

        return ChainMoments(empty_sum(moments.mean), empty_sum(moments.cov))

    @staticmethod
    def advance(moments: ChainMoments, through: Map) -> ChainMoments:
        """The moments after a map, with their estimates of rounding brought up to date."""
        # A large gain or step can swing a vector so far that what is left later is mere rounding.
        # So as a moment falls, the rounding of what it loses joins a column of errors, which the
        # maps then shrink and sum as they do a mean.
        means = {names: x for names, x in moments.mean.items() if names[1] == MEAN}
        errors = {names: x for names, x in moments.mean.items() if names[1] != MEAN}
        later = ChainMoments(*push(means, moments.cov, through))
        before, after, change = lax.stop_gradient((moments, later, through.change))
        # Rounding keeps to no eigenvector.
        uneven = np.linspace(1, 1.5, len(means["e", MEAN]))[:, None, None]
        for i in sorted({i for i, _ in errors}):
            mean_fall = jnp.abs(before.mean[i, MEAN]) - jnp.abs(after.mean[i, MEAN])
            variance_fall = diagonal(before.cov[i, i]) - diagonal(after.cov[i, i])
            weight = -uneven if i == "m" else uneven  # m is taken from e, and must not cancel it.
            errors[i, _MEAN_ERROR] += weight * _EPS * jnp.maximum(mean_fall, 0)
            errors[i, _ROOT_ERROR] += weight * jnp.sqrt(_EPS * jnp.maximum(variance_fall, 0))
        errors, _ = push(lax.stop_gradient(errors), {}, Map(change, {}, {}))
        return ChainMoments(later.mean | errors, later.cov)


def build_system(problem: Problem) -> System:
    """The linear chain of a problem in float64 whose error is a gain, or none."""
    H = _read_curvature(problem)
    innovations = Innovations.from_problem(problem)
    M, Q, C0 = innovations.M, innovations.Q, innovations.C0
    mean, cov = start_moments(problem)

    def symmetrise(matrix: Array) -> Array:
        # This keeps the gradient in a covariance symmetric too.
        return (matrix + matrix.T) / 2

    matrices: dict[str, Any] = {
        "H": H.reshape(H.shape or (1, 1)),
        "S": symmetrise(innovations.S),
        "start_mean": mean[:, None],
        "start_cov": symmetrise(cov),
    }
    field = get_coupling(problem)
    if field is None:
        y0 = innovations.initial_error()[:, None]
        matrices |= {"Q": symmetrise(M @ Q @ M.T), "C0": C0 @ M.T, "y0": y0}
    else:
        y0 = innovations.initial_signal()[:, None]
        matrices |= {"Q": symmetrise(Q), "C0": C0, "y0": y0, "M": M, "A": field.A, "B": field.B}
        matrices = _pad(matrices, max(problem.dimensions))
    blocks = jax.tree.map(lambda x: x[..., None], matrices)
    return System(problem.p, **_read_steps(problem, innovations.error), **blocks)


def _pad(matrices: dict[str, Any], size: int) -> dict[str, Array]:
    """A system's matrices and columns, filled up with zeros to one size."""
    padded = {}
    for name, x in matrices.items():
        if x is not None:
            columns = 1 if name in ("y0", "start_mean") else size
            padded[name] = get_namespace(x).pad(x, ((0, size - len(x)), (0, columns - x.shape[1])))
    return padded


def compute_system_moments(
    system: System, times: np.ndarray, burn_in: int, **options: int
) -> "_Results":
    """The fields of `ExactMoments` at one time or a vector of them, with `evolve`'s options."""
    smooth = _is_smooth(system.step_size, system.error)
    check_reach("steps", times, smooth)
    if system.H.shape[1] > _LARGE_P:
        options["shortest_leap"] = _SHORTEST_LARGE_LEAP
    rows = evolve(system, times.ravel(), smooth=smooth, restart=burn_in + 1, **options)
    return _read_results(rows, 1.0 * (times - burn_in), lags=True, p=system.p)


def _read_steps(problem: Problem, error: GainProcess | Weights) -> dict[str, Any]:
    """The fields of a `System` that tuning may change."""
    assert isinstance(error, GainProcess)
    law = known_power_law(error)
    return {
        "step_size": problem.step_size,
        "error": error if law is None else PowerLaw.from_gain(error, law),
        "beta": None if problem.method.is_plain() else problem.method.momentum(),
    }


# The iteration with general weights


@partial(jax.jit, static_argnames="longest")
def _sum_responses(
    H: Array,
    step_size: Schedule,
    beta: Array,
    innovations: Innovations,
    start: tuple[Array, Array],
    burn_in: Array,
    horizons: Array,
    longest: int,
) -> ChainMoments:
    """The moments of e = θ_T − θ* and of s, the sum of e after the burn-in, at each horizon.

    Both are linear in the start, the ξ_s and the ε_s. A name `of_x` is the coefficient of x, with
    p rows for e and then p for s.
    """
    error, M, S, Q, C0, _ = innovations
    assert isinstance(error, Weights)
    start_mean, start_cov = start
    times, p = jnp.arange(1.0, longest + 1), len(M)
    joint = jnp.block([[S, C0], [C0.T, Q]])

    # These only gauge the rounding. Momentum overshoots where SGD would with a flatter F.
    curvatures = jnp.linalg.eigvalsh(lax.stop_gradient(jnp.atleast_2d(H))) * (1 - beta) / (1 + beta)
    noise_size = start_cov.trace() + step_size(1.0) ** 2 * (S.trace() + Q.trace() * (M**2).max())

    def sum_to(T: Array) -> ChainMoments:
        def step_back(carry: tuple, t: Array) -> tuple[tuple, Array]:
            """Go from the coefficients of e and m at t + 1 to those at t, and give that of b_t."""
            of_e, of_momentum, squared_rounding = carry
            eta = step_size(t)
            squared_rounding *= ((1 - eta * curvatures) ** 2).max()
            squared_rounding += _EPS**2 * (of_e[p:] ** 2).sum()
            of_momentum -= eta * of_e
            of_gradient = (1 - beta) * of_momentum
            # e_t acts through e_{t+1} and the gradient, and it may count in the results directly.
            of_e = of_e + jax.vmap(matvec, (None, 0))(H.T, of_gradient)
            direct = jnp.stack([t == T, (t > burn_in) & (t <= T)])
            of_e += jnp.kron(direct[:, None], jnp.eye(p))
            return (of_e, beta * of_momentum, squared_rounding), of_gradient

        zeros = jnp.zeros((2 * p, p)), jnp.zeros((2 * p, p)), jnp.zeros(())
        (of_start, _, squared_rounding), of_b = lax.scan(step_back, zeros, times, reverse=True)

        @jax.checkpoint
        def respond_to_eps(s: Array) -> Array:
            """The coefficient of ε_s, which is Σ_t of_b_t M W(t, s)."""
            column = weights_between(error, times, s, T)
            if column.ndim == 1:
                return jnp.einsum("tip,t->ip", of_b, column) @ M
            return jnp.einsum("tir,trq->iq", of_b @ M, column)

        # ξ_{t+1} enters beside b_t, and ξ_1 is never used.
        of_xi = jnp.concatenate([jnp.zeros_like(of_b[:1]), of_b[:-1]])
        of_eps = lax.map(respond_to_eps, times, batch_size=_COLUMNS_AT_ONCE)
        of_noise = jnp.concatenate([of_xi, of_eps], 2)
        cov = jnp.einsum("sia,ab,sjb->ij", of_noise, joint, of_noise)
        cov += of_start @ start_cov @ of_start.T
        deltas = jax.vmap(lambda t: jnp.broadcast_to(error.remainder_at(t, p), p))(times)
        mean = of_start @ start_mean + jnp.einsum("tip,tp->i", of_b, deltas)

        parts = {"e": slice(p), "s": slice(p, None)}
        means = {(i, MEAN): mean[part, None, None] for i, part in parts.items()}
        covs: Blocks = {(i, i): cov[part, part, None] for i, part in parts.items()}
        mean_size = start_mean @ start_mean + step_size(1.0) ** 2 * deltas[0] @ deltas[0]
        errors = {
            ("s", _MEAN_ERROR): (squared_rounding * mean_size) ** 0.5,
            ("s", _ROOT_ERROR): (squared_rounding * noise_size * cov.diagonal()[p:]) ** 0.25,
        }
        return ChainMoments(means | lax.stop_gradient(errors), covs)

    return lax.map(sum_to, horizons)


# The results


class _Results(NamedTuple):
    """The arrays of `ExactMoments`."""

    mse_last: Array
    mse_average: Array
    bias_average: Array
    scaled_cov: Array


class _Vector(NamedTuple):
    """A vector's means and variances, with estimates of their rounding errors."""

    means: Array
    variances: Array
    mean_error: Array  # its norm
    variance_errors: Array

    @classmethod
    def read(cls, moments: ChainMoments, name: str) -> "_Vector":
        mean_errors = moments.mean.get((name, _MEAN_ERROR), np.zeros(1)).ravel()
        root_errors = moments.mean.get((name, _ROOT_ERROR), np.zeros(1)).ravel()
        return cls(
            means=moments.mean[name, MEAN].ravel(),
            variances=diagonal(moments.cov[name, name]).ravel(),
            mean_error=jnp.linalg.norm(mean_errors),
            variance_errors=root_errors**2,
        )

    def mean_square(self) -> Array:
        """E‖x‖², or NaN if rounding has swamped it."""
        value = self.means @ self.means + self.variances.sum()
        error = self.variance_errors.sum() + self.mean_error * jnp.linalg.norm(self.means)
        return jnp.where(error + self.mean_error**2 <= _TOLERANCE * value, value, jnp.nan)

    def has_variances(self) -> Array:
        """For each entry, whether its variance has outlasted the rounding."""
        return self.variance_errors <= _TOLERANCE * self.variances

    def has_mean(self) -> Array:
        """Whether the mean has outlasted the rounding."""
        # A mean that has died out is judged against the spread.
        size = self.means @ self.means + jnp.where(self.has_variances(), self.variances, 0).sum()
        return self.mean_error <= _TOLERANCE * jnp.sqrt(size)


@partial(jax.jit, static_argnames=("lags", "p"))
def _read_results(rows: ChainMoments, counts: Array, lags: bool, p: int) -> _Results:
    """The results for averages of `counts` iterates. A sum that lags lacks the last iterate."""

    def read(moments: ChainMoments, count: Array) -> _Results:
        if lags:
            moments = System.advance(moments, Map({("s", "e"): jnp.ones((1, 1, 1))}, {}, {}))
        last, total = _Vector.read(moments, "e"), _Vector.read(moments, "s")
        n = jnp.maximum(count, 1)
        known = total.has_variances()[:p]
        cov = moments.cov["s", "s"][:p, :p, 0] / n
        averages = (
            total.mean_square() / n**2,
            jnp.where(total.has_mean(), total.means[:p] / n, jnp.nan),
            jnp.where(known[:, None] & known[None], (cov + cov.T) / 2, jnp.nan),
        )
        # Within the burn-in there is no average.
        return _Results(last.mean_square(), *(jnp.where(count > 0, x, jnp.nan) for x in averages))

    results = jax.vmap(read)(rows, counts.ravel())
    return jax.tree.map(lambda x: x.reshape(counts.shape + x.shape[1:]), results)
