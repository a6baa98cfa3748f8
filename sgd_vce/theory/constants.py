"""TODO"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import inputs
from ..core.arrays import FLOAT64, Array, PyTree, cast
from ..core.cache import cached
from ..core.derivatives import undefined_where
from ..model.errors import ErrorProcess, Hypothesis, Weights
from ..model.gains import GainProcess
from ..model.minimum import hessian_at, minimizer
from ..model.objectives import AbstractObjective
from ..model.problem import Problem
from .linear import Innovations, LinearField, check_covariances, is_silent, weights_between

# SECTION: Bounds that pass float64's range, with derivatives that stay honest.

_BASE = 1e100


class Wide(NamedTuple):
    """mantissa · 1e100^exponent, for a bound that large first steps inflate and later ones shrink.

    The mantissa is at least 1e100 where the exponent is positive.
    """

    mantissa: Array
    exponent: Array

    @property
    def root_unit(self) -> Array:
        """1 in the units of √mantissa. Past two exponents it is too large, and still negligible."""
        return jnp.where(self.exponent == 0, 1, jnp.where(self.exponent == 1, 1e-50, 1e-100))

    def normalised(self) -> "Wide":
        large, small = self.mantissa > _BASE**2, (self.mantissa < _BASE) & (self.exponent > 0)
        factor = jnp.where(large, 1 / _BASE, jnp.where(small, _BASE, 1))
        return Wide(factor * self.mantissa, self.exponent + 1.0 * large - 1.0 * small)

    def log(self) -> Array:
        """Of a number that is a little larger, and never 0."""
        return jnp.log(self.mantissa + _BASE**-3) + self.exponent * jnp.log(_BASE)

    def value(self) -> Array:
        value = self.mantissa * _BASE ** jnp.minimum(self.exponent, 3)
        return infinite_where(self.exponent > 2, value)


def infinite_where(condition: Array, x: Array) -> Array:
    return undefined_where(condition, jnp.asarray(x), jnp.inf)


# SECTION: Search widening balls for the extremes of a Hessian, and for jumps in it and in the gradient.

RADIUS = 256.0  # A little further, exp and cosh overflow once autodiff has squared them.
_BALLS = 9  # Each has half the radius of the next.
_SAMPLES, _CLIMBERS, _PROPOSALS = 1024, 8, 4
_ROUNDS_PER_COORDINATE, _ROUNDS = 16, (32, 160)
_SEGMENTS, _HALVINGS, _COARSE_HALVINGS = 32, 32, 24
_ROUNDING = 1e-12


class Extreme(NamedTuple):
    """A value and the point that shows it. In a `Search`, one for each ball."""

    value: Array
    witness: Array

    def largest(self) -> "Extreme":
        return Extreme(self.value.max(), self.witness[self.value.argmax()])


class Slopes(NamedTuple):
    """The steepest secant of a function, on all segments and on the longer ones alone."""

    fine: Extreme
    coarse: Array

    def steepens(self) -> Array:
        return self.fine.value.max() > 2 * self.coarse.max()


class Search(NamedTuple):
    concavity: Extreme  # minus the least eigenvalue
    curvature: Extreme  # the largest eigenvalue
    gradient_slopes: Slopes
    hessian_slopes: Slopes

    def not_convex(self) -> Array:
        return self.concavity.value.max() > 0

    def flattens(self) -> Array:
        least, earlier = -self.concavity.value.max(), -self.concavity.value[:-2].max()
        return (1.2 * least <= earlier) | (least <= 1e3 * _ROUNDING * self.curvature.value[0])


def widens(extreme: Extreme, factor: float) -> Array:
    """Whether the last two balls raised it by the factor, or it has run into overflow."""
    values = extreme.value
    return (values.max() > factor * values[:-2].max()) | (values.max() > 1e100)


@cached
@jax.jit
def search(objective: AbstractObjective, centre: Array, radius: Array) -> Search:
    """Points at which the derivatives are NaN are passed over."""
    radii = radius / 2.0 ** np.arange(_BALLS)[::-1]
    keys = jax.random.split(jax.random.key(0), _BALLS)
    found = lax.map(lambda ball: _search_ball(objective, centre, *ball), (radii, keys))
    return lax.stop_gradient(found)


def extreme_eigenvalues(objective: AbstractObjective, theta: Array) -> Array:
    """Minus the least eigenvalue, less its rounding error, and the largest."""
    H = hessian_at(objective, theta)
    least, largest = jnp.linalg.eigvalsh(jnp.nan_to_num(H))[np.array([0, -1])]
    extremes = jnp.stack([-least - _ROUNDING * abs(largest), largest])
    return jnp.where(jnp.isfinite(H).all(), extremes, -jnp.inf)


def _search_ball(objective: AbstractObjective, centre: Array, radius: Array, key: Array) -> Search:
    sample_key, climb_key = jax.random.split(key)
    distances = jnp.linspace(0, radius, _SAMPLES)
    points = centre[None] + distances[:, None] * _directions(sample_key, _SAMPLES, len(centre))
    score = partial(lax.map, partial(extreme_eigenvalues, objective), batch_size=_CLIMBERS * 8)

    def climb(best: Extreme, key: Array) -> tuple[Extreme, None]:
        """Random steps on every scale: unlike gradient steps, they cross flats and jumps."""
        direction_key, length_key = jax.random.split(key)
        shape = (_PROPOSALS, *best.value.shape)
        lengths = radius * 10 ** jax.random.uniform(length_key, (*shape, 1), minval=-3, maxval=0)
        moves = _directions(direction_key, lengths.size, len(centre)).reshape(*shape, -1)
        offsets = (best.witness - centre[None, None])[None] + lengths * moves
        offsets /= jnp.maximum(jnp.linalg.norm(offsets, axis=-1, keepdims=True) / radius, 1)
        trials = centre[None, None, None] + offsets
        scores = score(trials.reshape(-1, len(centre))).reshape(*shape, 2)
        own = jnp.stack([scores[:, 0, :, 0], scores[:, 1, :, 1]], axis=1)
        pool = jax.tree.map(
            lambda old, new: jnp.vstack([old[None], new]), best, Extreme(own, trials)
        )
        return jax.vmap(jax.vmap(Extreme.largest, 1), 1)(pool), None

    values, chosen = lax.top_k(score(points).T, _CLIMBERS)
    start = Extreme(values, points[chosen])
    rounds = np.clip(_ROUNDS_PER_COORDINATE * len(centre), *_ROUNDS)
    climbers, _ = lax.scan(climb, start, jax.random.split(climb_key, rounds))
    # The segments between the flattest and the steepest points cross any jump between them.
    spread = points[:: _SAMPLES // (2 * _SEGMENTS)].reshape(2, _SEGMENTS, -1)
    ends = jnp.hstack([climbers.witness, spread])
    return Search(
        Extreme(climbers.value[0], climbers.witness[0]).largest(),
        Extreme(climbers.value[1], climbers.witness[1]).largest(),
        _slopes(lambda theta: objective.grad(theta)[:, None], ends),
        _slopes(partial(hessian_at, objective), ends),
    )


def _directions(key: Array, count: int, size: int) -> Array:
    normals = jax.random.normal(key, (count, size))
    return normals / jnp.linalg.norm(normals, axis=1, keepdims=True)


def _slopes(function: Callable[[Array], Array], ends: Array) -> Slopes:
    """Keep the half of each segment that changes more. Across a jump, its slope keeps doubling."""

    def halve(segment: tuple, _: None) -> tuple[tuple, Extreme]:
        (a, fa), (b, fb) = segment
        middle = (a + b) / 2
        f_middle, norm = function(middle), jnp.linalg.norm
        left = norm(f_middle - fa) >= norm(fb - f_middle)
        change = norm(jnp.nan_to_num(fb - fa), ord=2) - _ROUNDING * (norm(fa) + norm(fb))
        # Two climbers may have met. Their distance is then mere rounding.
        apart = norm(b - a) > _ROUNDING * (1 + norm(middle))
        slope = jnp.where((change > 0) & apart, change / norm(b - a), 0)
        end = jnp.where(left, a, b), jnp.where(left, fa, fb)
        return (end, (middle, f_middle)), Extreme(slope, middle)

    def follow(a: Array, b: Array) -> Slopes:
        _, levels = lax.scan(halve, ((a, function(a)), (b, function(b))), length=_HALVINGS)
        return Slopes(levels.largest(), levels.value[:_COARSE_HALVINGS].max())

    fine, coarse = jax.vmap(follow)(*ends)
    return Slopes(fine.largest(), coarse.max())


# SECTION: E‖b_t‖², exactly, and the exponent β at which it decays.


class ErrorSize(NamedTuple):
    """The recursion's state at some time t."""

    unit_variance: Array  # of a gain's z_t, were Q = 1
    cached: Array  # what is left of M z_0
    parts: Array  # the variance of b_t and the square of its mean, which add up to E‖b_t‖²

    @classmethod
    def before_start(cls, innovations: Innovations) -> "ErrorSize":
        return cls(jnp.zeros(()), innovations.initial_error(), jnp.zeros(2))

    @staticmethod
    def schedule(innovations: Innovations, t: Array, longest: int) -> PyTree:
        """The gain, the scale, δ_t, and the variance of general weights."""
        error = innovations.error
        delta = error.remainder_at(t, len(innovations.M))
        if isinstance(error, GainProcess):
            return error.gain_at(t), error.scale_at(t), delta, 0.0
        assert isinstance(error, Weights)
        row = weights_between(error, t, jnp.arange(1.0, longest + 1), t)
        return 0.0, 0.0, delta, innovations.spread(row).trace()

    def step(self, scheduled: PyTree, innovation_variance: Array) -> "ErrorSize":
        gain, scale, delta, variance = scheduled
        unit_variance = (1 - gain) ** 2 * self.unit_variance + gain**2
        cached = (1 - gain) * self.cached
        mean = scale * cached + delta
        variance += scale**2 * unit_variance * innovation_variance
        return ErrorSize(unit_variance, cached, jnp.stack([variance, mean @ mean]))


def known_power_law(error: ErrorProcess) -> tuple[Array, Array] | None:
    """(a, ρ), if they describe the error at all times."""
    return error.power_law() if error.remainder is None else None


def decay_exponent(a: Array, rho: Array) -> Array:
    """The largest β ≤ 1 with E‖b_t‖² = O(t^−β), for γ_t = a · t^−ρ. It is 0 if b_t stays."""
    # At a = 1/2 the order is log t / t, so any β below 1 will do.
    harmonic = jnp.where(a == 0.5, 0.99, jnp.minimum(2 * a, 1))
    return jnp.where(rho == 1, harmonic, jnp.where((rho > 0) & (rho < 1) & (a > 0), rho, 0))


def later_constants(
    law: tuple[Array, Array], variance: Array, size: ErrorSize, N: int, beta: Array, t: Array
) -> Array:
    """Bounds on s^β times the two parts of E‖b_s‖² for N < s ≤ t, from the state at N."""
    a, rho = law
    gain, parts = a * (N + 1) ** -rho, size.parts
    # The variance of z moves towards γ / (2 − γ), so it never rises past the larger of v and γ.
    crude = t**beta * jnp.maximum(parts, jnp.stack([gain * variance, 0]))
    crude = infinite_where((rho < 0) | (gain > 1), crude)
    # Scaled by s^β, it moves towards a level that falls with s, once the slack is positive.
    kept = jnp.where(rho == 1, (1 - gain) ** 2, 1)
    slack = 2 - gain - kept * beta / (N * jnp.where(gain > 0, gain, 1))
    settled = (slack > 0) & (gain > 0) & (gain <= 1) & (beta <= rho) & (rho <= 1)
    level = (N + 1) ** beta * gain * variance / jnp.where(settled, slack, 1)
    sharp = jnp.maximum(N**beta * parts, jnp.stack([level, 0]))
    return jnp.where(settled, jnp.minimum(sharp, crude), crude)


# SECTION: The constants that the bounds rest on: given by the user, or worked out from the problem.


class UnprovedConstantWarning(UserWarning):
    """A bound uses a constant that came from a search, or that you stated and was not checked."""


class Constants(NamedTuple):
    mu: Array
    L: Array
    sigma2: Array
    hypotheses: tuple[Hypothesis, ...]
    caveats: tuple[str, ...]


def given(name: str, value: Any, **bounds: float) -> Array | None:
    return None if value is None else cast(inputs.scalar(name, value, **bounds), FLOAT64)


def constants(problem: Problem, mu: Any, L: Any, sigma2: Any) -> Constants:
    mu, L, sigma2 = given("mu", mu), given("L", L, above=0), given("sigma2", sigma2, least=0)
    hypotheses, caveats = [], []
    if isinstance(problem.objective, LinearField):
        hypotheses.append(
            Hypothesis("a mean field that is a gradient", problem.objective.is_gradient())
        )
        caveats.append("it is for the model's linearisation")
    if mu is None or L is None:
        objective = cast(problem.objective, FLOAT64)
        if (known := objective.curvature()) is not None:
            least, most = known.mu, known.L
        else:
            found = search(objective, minimizer(problem), RADIUS)
            # Evaluated again at the witnesses, they have derivatives in the objective's numbers.
            least = -extreme_eigenvalues(objective, found.concavity.largest().witness)[0]
            most = extreme_eigenvalues(objective, found.curvature.largest().witness)[1]
            unbounded = widens(found.curvature, 1.2) | found.gradient_slopes.steepens()
            if mu is None:
                hypotheses.append(
                    Hypothesis("a mu, which a search does not find", ~found.flattens())
                )
            if L is None:
                hypotheses.append(Hypothesis("an L, which a search does not find", ~unbounded))
            caveats.append(f"mu and L are sampled within {RADIUS:g} of the minimizer")
        mu, L = least if mu is None else mu, most if L is None else L
    hypotheses.append(Hypothesis("mu <= L", mu <= L * (1 + inputs.ROUNDING)))
    if sigma2 is None:
        check_covariances(problem.noise, "give sigma2, or S and Q")
        sigma2 = cast(problem.noise, FLOAT64).covariances(*problem.dimensions)[0].trace()
        if not problem.noise.is_iid():
            caveats.append("sigma2 is the trace of the sampler's stated S")
    return Constants(mu, L, sigma2, tuple(hypotheses), tuple(caveats))


def exponent(problem: Problem, beta: Any) -> Array:
    """The user's β, or the gain's, or else 1."""
    if beta is not None:
        return given("beta", beta, above=0)
    law = cast(problem.error, FLOAT64).power_law()
    if law is None:
        return jnp.ones(())
    beta = decay_exponent(*law)
    return jnp.where((beta == 0) & is_silent(problem), 1, beta)


def unproved(caveats: tuple[str, ...]) -> str:
    reasons = ", and ".join(caveats)
    return reasons and f"this bound is not proved: {reasons}; give your own if you can"


def warn_of(caveats: tuple[str, ...]) -> None:
    if caveats:
        warnings.warn(unproved(caveats), UnprovedConstantWarning, stacklevel=3)
