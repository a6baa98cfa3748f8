"""Verdicts on the theorems' hypotheses, and the tests of the objective, the noise and the error.

A closed form proves or disproves a hypothesis. A search or a sample can disprove it, or else only
leave it unrefuted or suspect.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, PyTree
from ..core.inputs import ROUNDING
from ..model.errors import NoError, Weights
from ..model.noise import GaussianNoise
from ..model.objectives import AbstractObjective
from ..model.parts import name_part
from ..model.problem import Problem
from .constants import decay_exponent
from .hypotheses import remainder_exponent, remainder_vanishes
from .linear import has_covariances, is_silent
from .search import Extreme, Slopes, search_balls
from .weights import weight_summary

# A sampler is drawn from at these shares of the radius, in a few directions, and at these times.
_DISTANCES = (0, 1 / 64, 1 / 16, 1 / 4, 1)
_TIMES = (1.0, 2.0, 1e3, 1e6)
_DRAWS, _DIRECTIONS = 4096, 4
_Z_LIMIT = 6  # A sampled mean with a larger z-score is not 0.

_NEAR = 0.02  # how far a measured exponent may be from the true one
_SIMULATED_PATHS, _SIMULATED_STEPS = 512, 2**13


class Verdict(StrEnum):
    """The outcome of checking a hypothesis, from best to worst.

    Attributes:
        HOLDS: it is proved.
        NOT_REFUTED: a search found nothing against it.
        SUSPECT: a constant keeps growing or vanishing as the search widens, or cannot be examined.
        VIOLATED: it is disproved.
    """

    HOLDS = "holds"
    NOT_REFUTED = "not refuted"
    SUSPECT = "suspect"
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
        """The detail and the witness, in one text."""
        parts = [self.detail] if self.detail else []
        if self.witness is not None:
            point = ", ".join(f"{x:.4g}" for x in self.witness)
            parts.append(f"witness [{point}]")
        return "; ".join(parts)


def judge_proof(holds: object) -> Verdict:
    """The verdict of a closed form, which settles the matter."""
    return Verdict.HOLDS if holds else Verdict.VIOLATED


def judge_search(suspect: object) -> Verdict:
    """The verdict of a search that has disproved nothing."""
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
        """The worst verdict among Theorem 1's assumptions."""
        return self._find_worst(1)

    @property
    def theorem2(self) -> Verdict:
        """The worst verdict among Theorem 2's assumptions."""
        return self._find_worst(2)

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self.findings}[name]

    def __str__(self) -> str:
        lines = [f"Theorem 1: {self.theorem1}", f"Theorem 2: {self.theorem2}"]
        for finding in self.findings:
            figure = "" if finding.figure is None else f" ({finding.figure:.4g})"
            detail = f"; {finding.remark}" if finding.remark else ""
            lines.append(f"  {finding.hypothesis}: {finding.verdict}{figure}{detail}")
        return "\n".join(lines)

    def _find_worst(self, theorem: int) -> Verdict:
        verdicts = (finding.verdict for finding in self.findings if theorem in finding.theorems)
        return max(verdicts, key=list(Verdict).index)


# The objective. Here and below, a `partial` is a hypothesis that still lacks its verdict.

_MINIMIZER = partial(Finding, "minimizer", (1, 2), "F has a minimizer")
_MU = partial(Finding, "mu", (1, 2), "F is strongly convex, mu > 0")
_L = partial(Finding, "L", (1, 2), "F is smooth, L < inf")
_LIPSCHITZ = partial(Finding, "hessian_lipschitz", (2,), "the Hessian is Lipschitz")


def judge_objective(
    objective: AbstractObjective, centre: np.ndarray, has_minimizer: bool, radius: float
) -> Iterator[Finding]:
    """The findings on F, from its closed forms, or else from a search about the centre."""
    known = objective.curvature()
    convex = known is not None and known.mu > 1e-14 * known.L
    if convex:
        yield _MINIMIZER(Verdict.HOLDS)
    elif objective.known_minimizer() is not None:  # Its θ* is stated, not found.
        bounded_below = known is not None and known.mu >= -1e-14 * np.abs(known.L)
        yield _MINIMIZER(judge_proof(bounded_below))
    elif has_minimizer:
        yield _MINIMIZER(Verdict.NOT_REFUTED)
    else:
        yield _MINIMIZER(Verdict.SUSPECT, detail="none found")
    if known is None:
        yield from _search_objective(objective, centre, radius)
        return
    # A constant Hessian fails everywhere, so any point shows it.
    witness = centre if objective.constant_hessian() is not None and not convex else None
    yield _MU(judge_proof(convex), float(known.mu), witness=witness)
    yield _L(Verdict.HOLDS, float(known.L))
    yield _LIPSCHITZ(Verdict.HOLDS, float(known.lipschitz))


def _search_objective(
    objective: AbstractObjective, centre: np.ndarray, radius: float
) -> Iterator[Finding]:
    search = jax.device_get(search_balls(objective, centre, radius))
    region = f"searched balls up to radius {radius:g}"

    def judge_bound(finding: partial, extreme: Extreme, factor: float, slopes: Slopes) -> Finding:
        """Whether a constant seems finite: it grows neither far off nor across a jump."""
        verdict, detail = Verdict.NOT_REFUTED, region
        if extreme.widens(factor):
            verdict, detail = Verdict.SUSPECT, f"still growing at radius {radius:g}"
        elif slopes.steepens():
            verdict, detail = Verdict.SUSPECT, "grows on shorter segments"
            extreme = slopes.fine
        value, witness = extreme.largest()
        return finding(verdict, float(value), detail, witness)

    concavity, witness = search.concavity.largest()
    if concavity > 0:
        yield _MU(Verdict.VIOLATED, -float(concavity), "the Hessian is indefinite", witness)
    else:
        flattens = search.flattens()
        detail = f"vanishing within radius {radius:g}" if flattens else region
        yield _MU(judge_search(flattens), abs(float(concavity)), detail, witness)
    yield judge_bound(_L, search.curvature, 1.2, search.gradient_slopes)
    yield judge_bound(_LIPSCHITZ, search.hessian_slopes.fine, 1.5, search.hessian_slopes)


# The innovations

CENTRED = partial(Finding, "centred", (1, 2), "the innovations are centred")
BOUNDED = partial(Finding, "sigma2", (1, 2), "E|xi|^2 <= sigma2")
STEADY = partial(Finding, "eps", (1, 2), "eps is independent, with one Q")
IDENTICAL = partial(Finding, "iid", (2,), "(xi, eps) is i.i.d.")


def judge_noise(problem: Problem, centre: np.ndarray, radius: float) -> Iterator[Finding]:
    """The findings on ξ and ε."""
    noise = problem.noise
    if noise.is_iid():
        S, _, _ = noise.covariances(*problem.dimensions)
        yield CENTRED(Verdict.HOLDS)
        yield BOUNDED(Verdict.HOLDS, float(S.trace()))
        yield STEADY(Verdict.HOLDS)
        yield IDENTICAL(Verdict.HOLDS)
    elif noise.is_sampled():
        yield from _judge_sampler(problem, place_points(centre, radius), radius)
    else:
        detail = f"{name_part(noise)} cannot be examined; write it as a SampledNoise"
        for finding in CENTRED, BOUNDED, STEADY, IDENTICAL:
            yield finding(Verdict.SUSPECT, detail=detail)


def place_points(centre: np.ndarray, radius: float) -> np.ndarray:
    """Points about the centre, with the axes distance, direction and coordinate."""
    directions = np.random.default_rng(0).normal(size=(_DIRECTIONS, len(centre)))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return centre + radius * np.multiply.outer(_DISTANCES, directions)


def _judge_sampler(problem: Problem, points: np.ndarray, radius: float) -> Iterator[Finding]:
    """The findings from draws with the same keys at each of the points and times."""
    noise = problem.noise
    draw: Callable = partial(noise.innovation, None)  # of a key, a time and θ
    for axes in (0, None, None), (None, 0, None), (None, None, 0), (None, None, 0):
        draw = jax.vmap(draw, axes)
    # Both have the axes distance, direction, time, draw and coordinate.
    keys = jax.random.split(jax.random.key(0), _DRAWS)
    xi, eps = jax.device_get(draw(keys, np.array(_TIMES), points))
    both = np.concatenate([xi, eps], axis=-1)

    def find_largest(values: np.ndarray) -> tuple[float, np.ndarray]:
        """The largest value, and the point at which it was drawn."""
        index = np.unravel_index(values.argmax(), values.shape)
        return float(values[index]), points[index[:2]]

    # The draws may all have missed a rare event, which a stated variance includes.
    stated = np.zeros(both.shape[-1])
    if noise.S is not None:
        S, Q, _ = noise.covariances(*problem.dimensions)
        stated = np.concatenate([np.diag(S), np.diag(Q)])
    spread = np.maximum(both.std(axis=3), stated**0.5)
    mean = abs(both.mean(axis=3))
    constant = spread <= 1e-12 * mean  # Such an entry has no z-score.
    z, witness = find_largest(mean * np.sqrt(_DRAWS) / np.where(constant, np.inf, spread))
    if z < _Z_LIMIT and mean[constant].any():
        _, witness = find_largest(mean * constant)
        detail = "an entry took one value, not 0, in every draw"
        yield CENTRED(Verdict.SUSPECT, None, detail, witness)
    else:
        verdict = Verdict.NOT_REFUTED if z < _Z_LIMIT else Verdict.VIOLATED
        yield CENTRED(verdict, z, "the largest z-score of a sampled mean", witness)

    squares = (xi**2).sum(axis=-1).mean(axis=-1)
    sigma2, witness = find_largest(squares)
    if noise.S is not None and squares[0].min() > 1.5 * stated[: points.shape[-1]].sum():
        verdict, detail = Verdict.SUSPECT, "above the trace of the stated S, even at the minimizer"
    elif sigma2 > 1.5 * squares[:-1, :, :-1].max():  # without the furthest points and latest time
        verdict, detail = Verdict.SUSPECT, "still growing with theta or t"
    else:
        verdict, detail = Verdict.NOT_REFUTED, f"sampled up to radius {radius:g}"
    yield BOUNDED(verdict, sigma2, detail, witness)

    for finding, draws in (STEADY, eps), (IDENTICAL, both):
        if np.allclose(draws, draws[:1, :1, :1], rtol=1e-9, atol=0):
            yield finding(Verdict.NOT_REFUTED)
        else:
            yield finding(Verdict.SUSPECT, detail="the draws change with theta or t")


# The error b_t

_BETA = partial(Finding, "beta", (1, 2), "E|b_t|^2 <= B t^-beta, beta > 0")
_BETA_CLT = partial(Finding, "beta_clt", (2,), "beta > max(1/2, 2 alpha - 1)")
_LIMITS = partial(Finding, "weight_limits", (2,), "the weights have limits Gamma and K")
_MAX_WEIGHT = partial(Finding, "max_weight", (2,), "max |K_Ts| / sqrt(T) -> 0")
_REMAINDER = partial(Finding, "remainder", (2,), "sum of delta_t = o(sqrt(T))")


def judge_error(problem: Problem, centre: np.ndarray) -> Iterator[Finding]:
    """The findings on how fast b_t decays, on its weights, and on its remainder."""
    error = problem.error
    step_law = problem.step_size.power_law()
    alpha = 0.5 if step_law is None else float(step_law[1])  # With no α, judge what any α needs.
    if not has_covariances(problem.noise):  # The weights' rates do not depend on Q's value.
        problem = replace(problem, noise=GaussianNoise(np.ones(()), np.eye(problem.q)))
    law = error.power_law()
    absent = isinstance(error, NoError) and error.is_linear()
    if absent or is_silent(problem):
        beta = 1.0
        on_weights = [_LIMITS(Verdict.HOLDS, 0.0), _MAX_WEIGHT(Verdict.HOLDS)]
    elif law is not None:
        beta = float(decay_exponent(*law))
        on_weights = _judge_power_law(*map(float, law))
    elif error.is_linear():
        beta, on_weights = _measure_weights(problem)
    else:
        detail = (
            f"the weights of {name_part(error)} are not known; write it as a gain or as Weights"
        )
        beta = _simulate_exponent(problem, centre)
        on_weights = _judge_both(Verdict.SUSPECT, detail)

    is_exact = (absent or law is not None) and error.remainder is None
    if error.remainder is not None:
        beta = min(beta, remainder_exponent(problem))
    slack = 0 if is_exact else _NEAR

    def judge_beta(threshold: float) -> Verdict:
        if is_exact:
            return judge_proof(beta > threshold)
        return judge_search(beta <= threshold + slack)

    form = f"Theorem 1 takes its t^-{beta:.3g} form" if slack < beta < 1 - slack else ""
    yield _BETA(judge_beta(0), beta, form)

    threshold = max(0.5, 2 * alpha - 1)
    detail = f"against {threshold:.4g}"
    if beta < 1:  # As in a power gain's hypotheses, a point on the line must not pass by rounding.
        threshold = max(threshold, 2 * alpha - 1 + ROUNDING)
    verdict = judge_beta(threshold)
    if step_law is None and verdict != Verdict.VIOLATED:
        verdict, detail = Verdict.SUSPECT, "alpha is not known"
    yield _BETA_CLT(verdict, beta, detail)

    yield from on_weights
    vanishes = remainder_vanishes(problem, alpha)
    yield _REMAINDER(Verdict.HOLDS if error.remainder is None else judge_search(not vanishes))


def _judge_both(verdict: Verdict, detail: str) -> list[Finding]:
    """One verdict on both hypotheses about the weights."""
    return [_LIMITS(verdict, detail=detail), _MAX_WEIGHT(verdict, detail=detail)]


def _judge_power_law(a: float, rho: float) -> list[Finding]:
    """The findings on the weights of the gain a · t^−ρ."""
    stays_stable = 0 < rho < 1 or (rho == 0 and a < 2)
    holds = a > 0.5 if rho == 1 else a > 0 and stays_stable
    if not holds:
        return _judge_both(Verdict.VIOLATED, "the first weights grow as fast as sqrt(T)")
    square = 2 * a / (2 * a - 1) if rho == 1 else 1.0
    return [_LIMITS(Verdict.HOLDS, square, "Gamma is this times MQM'"), _MAX_WEIGHT(Verdict.HOLDS)]


def _measure_weights(problem: Problem) -> tuple[float, list[Finding]]:
    """The exponent β and the findings on the weights, from their sums at doubling horizons."""
    # General weights cost O(T²), so their horizons end sooner.
    horizons = 2 ** np.arange(3, 13 if isinstance(problem.error, Weights) else 21)
    rows = jax.device_get(weight_summary(problem, horizons))
    variances = rows.error_cov.trace(axis1=1, axis2=2)
    beta = _fit_exponent(horizons, variances)
    if beta > 1 + 5 * _NEAR and np.isfinite(beta) and _has_settled(variances):
        return beta, _judge_both(Verdict.NOT_REFUTED, "not needed, as beta > 1")

    def settles(values: np.ndarray) -> bool:
        """Whether the values move clearly less over the later half of the horizons."""
        early, late = (np.ptp(half, axis=0).max() for half in np.split(values, 2))
        return late <= 0.6 * early + 1e-3 * abs(values[-1]).max()

    unsettled = not (settles(rows.Gamma) and settles(rows.K))
    scaled = rows.max_weight / np.sqrt(horizons)
    early, late = (half.max() for half in np.split(scaled, 2))
    trace, detail = float(rows.Gamma[-1].trace()), f"at T = {horizons[-1]:,}"
    return beta, [
        _LIMITS(judge_search(unsettled), trace, f"the trace of Gamma {detail}"),
        _MAX_WEIGHT(judge_search(not late <= 0.8 * early), float(scaled[-1]), detail),
    ]


def _fit_exponent(times: np.ndarray, sizes: np.ndarray) -> float:
    """Minus the slope of log size against log time, for doubling times."""
    # A transient spoils the early slopes, and an oscillation the late ones.
    first = -3 if _has_settled(sizes) else len(times) // 3
    times, sizes = times[first:], sizes[first:]
    if not np.isfinite(sizes).all():
        return 0.0
    if not sizes[-1]:
        return np.inf
    slope, _ = np.polyfit(np.log(times[sizes > 0]), np.log(sizes[sizes > 0]), 1)
    return -float(slope)


def _has_settled(sizes: np.ndarray) -> bool:
    """Whether the last three doublings have one slope."""
    with np.errstate(all="ignore"):
        return np.ptp(np.diff(np.log2(sizes[-4:]))) < _NEAR


def _simulate_exponent(problem: Problem, centre: np.ndarray) -> float:
    """The β of the user's process alone, on Gaussian innovations, with θ_t about √η_t from θ*."""
    error = problem.error
    p, q = problem.dimensions

    def run_path(key: Array) -> Array:
        """The values of ‖b_t‖² along one path."""

        def step(state: PyTree, t: jax.Array) -> tuple[PyTree, Array]:
            noise_key, error_key = jax.random.split(jax.random.fold_in(key, t.astype(int)))
            eps = jax.random.normal(noise_key, (q,))
            away = jax.random.normal(jax.random.fold_in(noise_key, 1), (p,))
            theta = jnp.asarray(centre) + problem.step_size(t) ** 0.5 * away
            state, signal = error.step(state, t, eps, theta, error_key)
            return state, (error.load(signal, t, p) ** 2).sum()

        state = error.init(jnp.zeros(q), jnp.asarray(centre), jax.random.fold_in(key, 0))
        state = error.reserve(state, _SIMULATED_STEPS)
        return lax.scan(step, state, jnp.arange(1.0, _SIMULATED_STEPS + 1))[1]

    sizes = np.asarray(jax.vmap(run_path)(jax.random.split(jax.random.key(0), _SIMULATED_PATHS)))
    ends = 2 ** np.arange(2, _SIMULATED_STEPS.bit_length())
    return _fit_exponent(ends, np.array([sizes[:, end // 2 : end].mean() for end in ends]))
