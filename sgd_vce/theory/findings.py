"""TODO"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array
from ..core.inputs import ROUNDING
from ..model.errors import NoError, Weights
from ..model.noise import GaussianNoise
from ..model.objectives import AbstractObjective
from ..model.parts import named
from ..model.problem import Problem
from .constants import Extreme, Slopes, decay_exponent, search, widens
from .hypotheses import remainder_exponent, remainder_vanishes
from .linear import is_silent, knows_covariances
from .weights import weight_summary

# SECTION: Verdicts on hypotheses.


class Verdict(StrEnum):
    """The outcome of checking a hypothesis, from best to worst.

    Attributes:
        HOLDS: it is proved.
        NOT_REFUTED: a search found nothing against it.
        SUSPECT: a constant keeps growing or vanishing as the search widens, or cannot be examined.
        VIOLATED: it is disproved.
    """

    HOLDS = "holds"  # proved
    NOT_REFUTED = "not refuted"  # a search found nothing
    SUSPECT = "suspect"  # a constant keeps growing or vanishing, or cannot be examined
    VIOLATED = "violated"


@dataclass(frozen=True)
class Finding:
    """The verdict on one hypothesis.

    Attributes:
        name: its short name, such as "alpha" or "L".
        theorems: the numbers of the theorems that need it.
        hypothesis: its statement.
        verdict: a `Verdict`.
        figure: the number on which the verdict rests, if there is one.
        detail: more about the verdict, in words.
        witness: the θ, of shape (p,), at which a search met that figure, if there is one.
    """

    name: str
    theorems: tuple[int, ...]
    hypothesis: str
    verdict: Verdict
    figure: float | None = None
    detail: str = ""
    witness: np.ndarray | None = None

    @property
    def remark(self) -> str:
        point = None if self.witness is None else ", ".join(f"{x:.4g}" for x in self.witness)
        return "; ".join(filter(None, [self.detail, point and f"witness [{point}]"]))


def proved(holds: object) -> Verdict:
    return Verdict.HOLDS if holds else Verdict.VIOLATED


def searched(suspect: object) -> Verdict:
    return Verdict.SUSPECT if suspect else Verdict.NOT_REFUTED


@dataclass(frozen=True)
class Assumptions:
    """The result of `check_assumptions`. `report[name]` is the `Finding` with that name.

    Attributes:
        findings: one for each hypothesis.
        theorem1: the worst verdict among Theorem 1's hypotheses.
        theorem2: the worst verdict among Theorem 2's.
    """

    findings: tuple[Finding, ...]

    @property
    def theorem1(self) -> Verdict:
        return self._worst(1)

    @property
    def theorem2(self) -> Verdict:
        return self._worst(2)

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self.findings}[name]

    def __str__(self) -> str:
        lines = [f"Theorem 1: {self.theorem1}", f"Theorem 2: {self.theorem2}"]
        for finding in self.findings:
            figure = "" if finding.figure is None else f" ({finding.figure:.4g})"
            detail = f"; {finding.remark}" if finding.remark else ""
            lines.append(f"  {finding.hypothesis}: {finding.verdict}{figure}{detail}")
        return "\n".join(lines)

    def _worst(self, theorem: int) -> Verdict:
        verdicts = (finding.verdict for finding in self.findings if theorem in finding.theorems)
        return max(verdicts, key=list(Verdict).index)


# SECTION: The hypotheses on F.

_minimizer = partial(Finding, "minimizer", (1, 2), "F has a minimizer")
_mu = partial(Finding, "mu", (1, 2), "F is strongly convex, mu > 0")
_L = partial(Finding, "L", (1, 2), "F is smooth, L < inf")
_lipschitz = partial(Finding, "hessian_lipschitz", (2,), "the Hessian is Lipschitz")


def findings(
    objective: AbstractObjective, centre: np.ndarray, has_minimizer: bool, radius: float
) -> Iterator[Finding]:
    known = objective.curvature()
    convex = known is not None and known.mu > 1e-14 * known.L
    if convex:
        yield _minimizer(Verdict.HOLDS)
    elif objective.known_minimizer() is not None:  # Its θ* is stated, not found.
        bounded_below = known is not None and known.mu >= -1e-14 * np.abs(known.L)
        yield _minimizer(proved(bounded_below))
    else:
        yield _minimizer(searched(not has_minimizer), detail="" if has_minimizer else "none found")
    if known is None:
        yield from _searched(objective, centre, radius)
        return
    witness = centre if objective.constant_hessian() is not None and not convex else None
    yield _mu(proved(convex), float(known.mu), witness=witness)
    yield _L(Verdict.HOLDS, float(known.L))
    yield _lipschitz(Verdict.HOLDS, float(known.lipschitz))


def _searched(objective: AbstractObjective, centre: np.ndarray, radius: float) -> Iterator[Finding]:
    found = jax.device_get(search(objective, centre, radius))
    region = f"searched balls up to radius {radius:g}"

    def bounded(finding: partial, extreme: Extreme, factor: float, slopes: Slopes) -> Finding:
        verdict, detail = Verdict.NOT_REFUTED, region
        if widens(extreme, factor):
            verdict, detail = Verdict.SUSPECT, f"still growing at radius {radius:g}"
        elif slopes.steepens():
            verdict, detail, extreme = Verdict.SUSPECT, "grows on shorter segments", slopes.fine
        value, witness = extreme.largest()
        return finding(verdict, float(value), detail, witness)

    value, witness = found.concavity.largest()
    if found.not_convex():
        yield _mu(Verdict.VIOLATED, -float(value), "the Hessian is indefinite", witness)
    else:
        detail = f"vanishing within radius {radius:g}" if found.flattens() else region
        yield _mu(searched(found.flattens()), abs(float(value)), detail, witness)
    yield bounded(_L, found.curvature, 1.2, found.gradient_slopes)
    yield bounded(_lipschitz, found.hessian_slopes.fine, 1.5, found.hessian_slopes)


# SECTION: The hypotheses on the innovations.

_centred = partial(Finding, "centred", (1, 2), "the innovations are centred")
_bounded = partial(Finding, "sigma2", (1, 2), "E|xi|^2 <= sigma2")
_steady = partial(Finding, "eps", (1, 2), "eps is independent, with one Q")
_identical = partial(Finding, "iid", (2,), "(xi, eps) is i.i.d.")
ALL = _centred, _bounded, _steady, _identical

_DRAWS, _DIRECTIONS, _DISTANCES = 4096, 4, (0, 1 / 64, 1 / 16, 1 / 4, 1)
_TIMES = (1.0, 2.0, 1e3, 1e6)
_Z_LIMIT = 6


def points_around(centre: np.ndarray, radius: float) -> np.ndarray:
    """With the axes distance, direction and coordinate."""
    directions = np.random.default_rng(0).normal(size=(_DIRECTIONS, len(centre)))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return centre + radius * np.multiply.outer(_DISTANCES, directions)


def findings_noise(problem: Problem, centre: np.ndarray, radius: float) -> Iterator[Finding]:
    if problem.noise.is_iid():
        sigma2 = problem.noise.covariances(*problem.dimensions)[0].trace()
        yield from (_centred(Verdict.HOLDS), _bounded(Verdict.HOLDS, float(sigma2)))
        yield from (_steady(Verdict.HOLDS), _identical(Verdict.HOLDS))
        return
    if not problem.noise.is_sampled():
        detail = f"{named(problem.noise)} cannot be examined; write it as a SampledNoise"
        for finding in ALL:
            yield finding(Verdict.SUSPECT, detail=detail)
        return

    points, draw = points_around(centre, radius), partial(problem.noise.innovation, None)
    for axes in (0, None, None), (None, 0, None), (None, None, 0), (None, None, 0):
        draw = jax.vmap(draw, axes)
    # Both have the axes distance, direction, time, draw and coordinate, and share their keys.
    keys = jax.random.split(jax.random.key(0), _DRAWS)
    arguments: tuple = keys, np.array(_TIMES), points
    xi, eps = jax.device_get(draw(*arguments))
    both = np.concatenate([xi, eps], axis=-1)

    def largest(values: np.ndarray) -> tuple[float, np.ndarray]:
        index = np.unravel_index(values.argmax(), values.shape)
        return float(values[index]), points[index[:2]]

    # The draws may all have missed a rare event, which a stated variance includes.
    stated = np.zeros(both.shape[-1])
    if problem.noise.S is not None:
        S, Q, _ = problem.noise.covariances(*problem.dimensions)
        stated = np.concatenate([np.diag(S), np.diag(Q)])
    spread, mean = np.maximum(both.std(axis=3), stated**0.5), abs(both.mean(axis=3))
    constant = spread <= 1e-12 * mean
    z, witness = largest(mean * np.sqrt(_DRAWS) / np.where(constant, np.inf, spread))
    if z < _Z_LIMIT and mean[constant].any():
        detail = "an entry took one value, not 0, in every draw"
        yield _centred(Verdict.SUSPECT, None, detail, largest(mean * constant)[1])
    else:
        verdict = Verdict.NOT_REFUTED if z < _Z_LIMIT else Verdict.VIOLATED
        yield _centred(verdict, z, "the largest z-score of a sampled mean", witness)

    squares = (xi**2).sum(axis=-1).mean(axis=-1)
    sigma2, witness = largest(squares)
    grows = sigma2 > 1.5 * squares[:-1, :, :-1].max()
    detail = "still growing with theta or t" if grows else f"sampled up to radius {radius:g}"
    understated = (
        problem.noise.S is not None and squares[0].min() > 1.5 * stated[: len(centre)].sum()
    )
    detail = "above the trace of the stated S, even at the minimizer" if understated else detail
    yield _bounded(searched(grows or understated), sigma2, detail, witness)

    for finding, draws in (_steady, eps), (_identical, both):
        varies = not np.allclose(draws, draws[:1, :1, :1], rtol=1e-9, atol=0)
        yield finding(searched(varies), detail="the draws change with theta or t" if varies else "")


# SECTION: The hypotheses on the error b_t.

_limits = partial(Finding, "weight_limits", (2,), "the weights have limits Gamma and K")
_max_weight = partial(Finding, "max_weight", (2,), "max |K_Ts| / sqrt(T) -> 0")
_remainder = partial(Finding, "remainder", (2,), "sum of delta_t = o(sqrt(T))")

_NEAR = 0.02  # how far a measured exponent may be from the true one
_SIMULATED_PATHS, _SIMULATED_STEPS = 512, 2**13


def findings_error(problem: Problem, centre: np.ndarray) -> Iterator[Finding]:
    error, steps = problem.error, problem.step_size.power_law()
    alpha = 0.5 if steps is None else float(steps[1])  # With no α, judge what any α needs.
    if not knows_covariances(problem.noise):  # The weights' rates do not depend on Q's value.
        problem = replace(problem, noise=GaussianNoise(1.0, np.eye(problem.q)))
    law, absent = error.power_law(), isinstance(error, NoError) and error.is_linear()
    if absent or is_silent(problem):
        beta, weights = 1.0, [_limits(Verdict.HOLDS, 0.0), _max_weight(Verdict.HOLDS)]
    elif law is not None:
        beta, weights = float(decay_exponent(*law)), _power_law(*map(float, law))
    elif error.is_linear():
        beta, weights = _measured(problem)
    else:
        detail = f"the weights of {named(error)} are not known; write it as a gain or as Weights"
        beta = _simulated_exponent(problem, centre)
        weights = [finding(Verdict.SUSPECT, detail=detail) for finding in (_limits, _max_weight)]

    exact = (absent or law is not None) and error.remainder is None
    if error.remainder is not None:
        beta = min(beta, remainder_exponent(problem))

    def exceeds(threshold: float) -> Verdict:
        return proved(beta > threshold) if exact else searched(beta <= threshold + _NEAR)

    slack = _NEAR * (not exact)
    form = f"Theorem 1 takes its t^-{beta:.3g} form" if slack < beta < 1 - slack else ""
    yield Finding("beta", (1, 2), "E|b_t|^2 <= B t^-beta, beta > 0", exceeds(0), beta, form)
    threshold = max(0.5, 2 * alpha - 1)
    statement, detail = "beta > max(1/2, 2 alpha - 1)", f"against {threshold:.4g}"
    # As in a power gain's own hypotheses, a point on the line must not pass by rounding.
    verdict = exceeds(max(threshold, 2 * alpha - 1 + ROUNDING) if beta < 1 else threshold)
    if steps is None and verdict != Verdict.VIOLATED:
        verdict, detail = Verdict.SUSPECT, "alpha is not known"
    yield Finding("beta_clt", (2,), statement, verdict, beta, detail)
    yield from weights
    vanishes = remainder_vanishes(problem, alpha)
    yield _remainder(Verdict.HOLDS if error.remainder is None else searched(not vanishes))


def _power_law(a: float, rho: float) -> list[Finding]:
    stays_stable = 0 < rho < 1 or (rho == 0 and a < 2)
    holds = a > 0.5 if rho == 1 else a > 0 and stays_stable
    if not holds:
        detail = "the first weights grow as fast as sqrt(T)"
        return [finding(Verdict.VIOLATED, detail=detail) for finding in (_limits, _max_weight)]
    square = 2 * a / (2 * a - 1) if rho == 1 else 1.0
    return [_limits(Verdict.HOLDS, square, "Gamma is this times MQM'"), _max_weight(Verdict.HOLDS)]


def _measured(problem: Problem) -> tuple[float, list[Finding]]:
    """Compare the later half of a doubling sequence of horizons with the earlier half."""
    horizons = 2 ** np.arange(3, 13 if isinstance(problem.error, Weights) else 21)
    rows = jax.device_get(weight_summary(problem, horizons))
    variances = rows.error_cov.trace(axis1=1, axis2=2)
    beta = _exponent(horizons, variances)
    if beta > 1 + 5 * _NEAR and np.isfinite(beta) and _has_settled(variances):
        detail = "not needed, as beta > 1"
        return beta, [
            finding(Verdict.NOT_REFUTED, detail=detail) for finding in (_limits, _max_weight)
        ]

    def settles(values: np.ndarray) -> bool:
        early, late = (np.ptp(half, axis=0).max() for half in np.split(values, 2))
        return late <= 0.6 * early + 1e-3 * abs(values[-1]).max()

    detail, scaled = f"at T = {horizons[-1]:,}", rows.max_weight / np.sqrt(horizons)
    early, late = (half.max() for half in np.split(scaled, 2))
    unsettled = not (settles(rows.Gamma) and settles(rows.K))
    return beta, [
        _limits(searched(unsettled), float(rows.Gamma[-1].trace()), f"the trace of Gamma {detail}"),
        _max_weight(searched(not late <= 0.8 * early), float(scaled[-1]), detail),
    ]


def _exponent(times: np.ndarray, sizes: np.ndarray) -> float:
    """Minus the slope of log size against log time, for doubling times.

    A transient spoils the early slopes, and an oscillation the late ones.
    """
    first = -3 if _has_settled(sizes) else len(times) // 3
    times, sizes = times[first:], sizes[first:]
    if not np.isfinite(sizes).all():
        return 0.0
    if not sizes[-1]:
        return np.inf
    return -float(np.polyfit(np.log(times[sizes > 0]), np.log(sizes[sizes > 0]), 1)[0])


def _has_settled(sizes: np.ndarray) -> bool:
    """Whether the last three doublings have one slope."""
    with np.errstate(all="ignore"):
        return np.ptp(np.diff(np.log2(sizes[-4:]))) < _NEAR


def _simulated_exponent(problem: Problem, centre: np.ndarray) -> float:
    """From the user's process alone, on Gaussian innovations, with θ_t about √η_t from θ*."""
    error, (p, q) = problem.error, problem.dimensions

    def path(key: Array) -> Array:
        def step(state: Array, t: Array) -> tuple[Array, Array]:
            noise_key, own_key = jax.random.split(jax.random.fold_in(key, t.astype(int)))
            eps = jax.random.normal(noise_key, (q,))
            away = jax.random.normal(jax.random.fold_in(noise_key, 1), (p,))
            theta = jnp.asarray(centre) + problem.step_size(t) ** 0.5 * away
            state, signal = error.step(state, t, eps, theta, own_key)
            return state, (error.load(signal, t, p) ** 2).sum()

        state = error.init(jnp.zeros(q), jnp.asarray(centre), jax.random.fold_in(key, 0))
        state = error.reserve(state, _SIMULATED_STEPS)
        return lax.scan(step, state, jnp.arange(1.0, _SIMULATED_STEPS + 1))[1]

    sizes = np.asarray(jax.vmap(path)(jax.random.split(jax.random.key(0), _SIMULATED_PATHS)))
    ends = 2 ** np.arange(2, _SIMULATED_STEPS.bit_length())
    return _exponent(ends, np.array([sizes[:, end // 2 : end].mean() for end in ends]))
