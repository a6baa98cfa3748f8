"""The linear form of a problem: the parts that second moments depend on, as float64 matrices.

A `DataProblem` first becomes the `Problem` to which the theory applies, with a linear mean field
and Gaussian noise.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import FLOAT64, Array, Number, as_matrix, cast, get_namespace, is_traced
from ..core.inputs import ROUNDING
from ..model.closed_forms import Solution
from ..model.covariance import nan_if_indefinite
from ..model.data_problem import AnyProblem, DataProblem
from ..model.errors import ErrorProcess, NoError, Weights
from ..model.gains import GainProcess
from ..model.minimum import minimizer
from ..model.noise import GaussianNoise, Noise
from ..model.objectives import Quadratic
from ..model.parts import name_part
from ..model.problem import Problem
from ..model.schedules import Schedule
from ..model.solution import find_solution
from ..model.starts import RandomStart
from .hypotheses import HypothesisError


class _ZeroGain(GainProcess):
    """`NoError` as a gain, which leaves b_t = δ_t."""

    def gain_at(self, t: jax.Array) -> jax.Array:
        return jnp.zeros_like(t)

    def power_law(self) -> tuple:
        return 0.0, 1.0


def step_at(step_size: Schedule, t: jax.Array) -> Array:
    """The step size η_t."""
    law = step_size.power_law()
    if law is None:
        return step_size(t)
    D, alpha = law
    # Across a batch, exp and log are several times quicker than a power.
    return D * jnp.exp(-alpha * jnp.log(t + getattr(step_size, "offset", 0)))


class PowerLaw(NamedTuple):
    """Any built-in gain in one form, so that they share their compiled programs."""

    first: Array  # γ_1
    a: Array
    rho: Array
    remainder: None = None

    @classmethod
    def from_gain(cls, error: GainProcess, law: tuple[Number, Number]) -> "PowerLaw":
        one: Any = np.ones(())  # In NumPy, a built-in gain compiles nothing.
        numbers = error.gain_at(one), *law
        return cls(*(get_namespace(x).asarray(x, FLOAT64) for x in numbers))

    def gain_at(self, t: Array) -> Array:
        return jnp.where(t == 1, self.first, self.a / t**self.rho)

    def scale_at(self, t: Array) -> Array:
        return jnp.ones_like(t)

    def is_smooth(self) -> bool:
        return True


def known_power_law(error: ErrorProcess) -> tuple[Number, Number] | None:
    """The (a, ρ) of the gain a · t^−ρ, if there is no remainder δ_t beside it."""
    return error.power_law() if error.remainder is None else None


def has_covariances(noise: Noise) -> bool:
    """Whether the noise states S, Q and C0, and is of a kind that they describe."""
    return noise.S is not None and (noise.is_iid() or noise.is_sampled())


def check_covariances(noise: Noise, remedy: str = "give it S, Q and C0") -> None:
    """Refuse noise whose covariances are not known."""
    if noise.S is None:
        raise HypothesisError(f"the theory needs the sampler's covariance; {remedy}")
    if not has_covariances(noise):
        raise HypothesisError(
            f"the covariance of {name_part(noise)} is not known; "
            "write it as a SampledNoise, with S, Q and C0"
        )


def as_linear_error(error: ErrorProcess) -> GainProcess | Weights:
    """The error as b_t = Σ_s W_{t,s} ε_s + δ_t, with weights that the theory can read."""
    if not isinstance(error, GainProcess | Weights | NoError) or not error.is_linear():
        raise HypothesisError(
            f"the weights of {name_part(error)} are not known; "
            "write it as a GainProcess or as Weights"
        )
    if isinstance(error, NoError):
        return cast(_ZeroGain(remainder=error.remainder), FLOAT64)
    return cast(error, FLOAT64)


def weights_between(error: Weights, t: Number, s: Array, last: Number) -> Array:
    """W(t, s) along a vector of t or of s. It is 0, and W is not asked, unless s ≤ t ≤ last."""
    t, s = jnp.broadcast_arrays(t, s)
    valid_t = jnp.minimum(t, last)
    values = jax.vmap(error.weight)(valid_t, jnp.minimum(s, valid_t))
    return jnp.where(jnp.expand_dims((s <= t) & (t <= last), range(1, values.ndim)), values, 0)


class Innovations(NamedTuple):
    """The error, with its loading M, and the covariances that drive it."""

    error: GainProcess | Weights
    M: Array
    S: Array
    Q: Array
    C0: Array
    A: Array | None = None  # With it, a gain's z_t is z_{t−1} + γ_t (ε_t − A z_{t−1}).

    @classmethod
    def from_problem(cls, problem: Problem) -> "Innovations":
        check_covariances(problem.noise)
        error = as_linear_error(problem.error)
        noise = cast(problem.noise, FLOAT64)
        p, q = problem.dimensions
        columns = q  # of M. Matrix weights may give the signal another size than ε's.
        if isinstance(error, Weights):
            weight = jax.eval_shape(lambda: error.weight(jnp.ones(()), jnp.ones(())))
            columns = weight.shape[0] if weight.ndim else q
        M = as_matrix(error.loading, p, columns)
        if isinstance(problem.error, NoError):
            M = np.zeros((p, q))
        elif M.shape != (p, columns) or (p != columns and error.loading.ndim == 0):
            raise ValueError(
                f"error gives a signal of {columns} entries, but θ has {p}; "
                f"give error.loading as a {p}×{columns} matrix"
            )
        field = get_coupling(problem)
        return cls(error, M, *noise.covariances(p, q), None if field is None else field.A)

    def power_law(self) -> tuple[Number, Number] | None:
        """The (a, ρ) of the gain a · t^−ρ, if that alone gives the weights and the mean of b_t."""
        return known_power_law(self.error) if self.A is None else None

    def load(self, weights: Array) -> Array:
        """The p×q matrices M w_s, from a vector of weights that are numbers or matrices."""
        return jnp.einsum("pq,n->npq" if weights.ndim == 1 else "pr,nrq->npq", self.M, weights)

    def spread(self, weights: Array) -> Array:
        """The covariance Σ_s M w_s Q w_sᵀ Mᵀ of a weighted sum of innovations."""
        if weights.ndim == 1:
            return weights @ weights * (self.M @ self.Q @ self.M.T)
        return self.M @ jnp.einsum("sij,jk,slk->il", weights, self.Q, weights) @ self.M.T

    def variance(self) -> Number:
        """The trace of MQMᵀ for a gain, and 0 for general weights."""
        return self.spread(jnp.ones(1)).trace() if isinstance(self.error, GainProcess) else 0.0

    def initial_signal(self) -> Array:
        """The z_0 that a gain starts from."""
        z0 = self.error._start if isinstance(self.error, GainProcess) else None
        return (0.0 if z0 is None else z0) * np.ones(self.M.shape[1])

    def initial_error(self) -> Array:
        """The error M z_0."""
        return self.M @ self.initial_signal()


def is_silent(problem: Problem) -> Array | bool:
    """Whether a power-law gain's signal is always 0, as with no loading, or with c = 0."""
    error = problem.error
    if not isinstance(error, GainProcess) or not has_covariances(problem.noise):
        return False
    law = error.power_law()
    if law is None or not error.is_linear() or get_coupling(problem) is not None:
        return False
    a, _ = law
    innovations = Innovations.from_problem(problem)
    never_moves = (a == 0) & (error.gain_at(jnp.ones(())) == 0)
    has_no_input = ((innovations.M @ innovations.Q) == 0).all()
    return (never_moves | has_no_input) & (innovations.initial_error() == 0).all()


def check_start(problem: Problem) -> None:
    """Refuse a random start whose moments are not known."""
    if isinstance(problem.theta1, RandomStart) and problem.theta1.moments() is None:
        raise HypothesisError(
            f"the moments of a sampled theta1, {name_part(problem.theta1)}, are not known; "
            "state them as a GaussianStart"
        )


def start_moments(problem: Problem) -> tuple[Array, Array]:
    """The mean and the covariance of θ_1 − θ*."""
    check_start(problem)
    start = cast(problem.theta1, FLOAT64)
    centre = minimizer(problem)
    p = len(centre)
    if not isinstance(start, RandomStart):
        # The checker cannot see that a problem has converted a number or a list to an array.
        return start - centre, np.zeros((p, p))  # type: ignore[operator]
    moments = start.moments()
    assert moments is not None
    mean, cov = moments
    return mean - centre, nan_if_indefinite(as_matrix(cov, p, p))


# The linearisation of a model


class LinearField(Quadratic):
    """The mean field H (θ − θ*) of a linearised model. H need not be symmetric.

    A nuisance that is learned, or that reads θ, has the mean field B (θ − θ*) + A z. Then the
    problem's error is not the whole story: its gain takes steps down that field.
    """

    A: Array | None = None  # None for a statistic of the rows alone
    B: Array | None = None  # None unless θ feeds back into ν

    def __init__(
        self, H: Array, minimizer: Array, A: Array | None = None, B: Array | None = None
    ) -> None:
        self.H, self.minimizer, self.A, self.B = H, minimizer, A, B

    def hessian_at(self, theta: Array) -> Array:
        return jnp.asarray(self.H)

    def is_gradient(self) -> Array:
        """Whether H is symmetric up to rounding, whatever the units of θ."""
        xp = get_namespace(self.H)
        scale = xp.abs(self.H.diagonal()) ** 0.5
        return xp.all(xp.abs(self.H - self.H.T) <= ROUNDING * scale[:, None] * scale[None])


def is_coupled(problem: AnyProblem) -> bool:
    """Whether the problem has a nuisance that is learned, or that reads θ."""
    if not isinstance(problem, DataProblem) or not problem.has_nuisance:
        return False
    return problem.model.learns_nuisance or problem.model.statistic_reads_theta


def get_coupling(problem: Problem) -> LinearField | None:
    """The problem's field, if that has slopes for the nuisance."""
    field = problem.objective
    return field if isinstance(field, LinearField) and field.A is not None else None


def check_no_feedback(subject: str, problem: Problem) -> None:
    """Refuse a problem whose error depends on θ, since the notes' model has no such error."""
    field = get_coupling(problem)
    if field is not None and field.B is not None:
        raise HypothesisError(
            f"{subject} does not apply where theta feeds back into the nuisance; use exact_moments"
        )


def as_linear_problem(problem: AnyProblem) -> Problem:
    """The linearisation of a `DataProblem`. A `Problem` comes back as it is."""
    if not isinstance(problem, DataProblem):
        return problem
    if not problem.rows.independent:
        raise HypothesisError(
            "the theory needs independent rows, and MarkovRows are not; simulate the problem"
        )
    return linearise_at(problem, find_solution(problem))


def linearise_at(problem: DataProblem, solution: Solution) -> Problem:
    """The linear problem at this solution, whether or not the theory covers the model."""
    batch = problem.batch  # The solution's covariances are those of one row.
    A, B = solution.A, solution.B
    if B is not None and not is_traced(B) and not B.any():
        B = None
    if A is None and B is not None:
        A = np.eye(problem.q)
    return Problem(
        LinearField(solution.H, solution.theta, A, B),
        GaussianNoise(solution.S / batch, solution.Q / batch, solution.C0 / batch),
        problem.centre_error(solution.nu, solution.M),
        problem.step_size,
        problem.theta1,
        method=problem.method,
        project=problem.project,
    )
