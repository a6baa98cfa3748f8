"""What each hypothesis of Theorem 2 is for: the cases at its edge, and just past it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from matplotlib.axes import Axes
from scipy import stats

import sgd_vce as vce

from ...report.plots import REFERENCE, draw_band
from ..checks import Approximation, AtMost, Check, Equal, Rival, TendsTo
from ..lab import (
    UNIT_ALPHA,
    Array,
    Lab,
    build_problem,
    claim,
    compute_variances,
    sum_reciprocals,
    summarise_weights,
)
from .theorem2 import CORRELATIONS, sweep_correlations

_RADII = np.array([0.25, 0.5, 1, 1.5])


def _find_normal_chance(radius: Array) -> np.ndarray:
    """P(|Z| ≤ radius) for a standard normal Z. It is odd in the radius."""
    return 2 * stats.norm.cdf(radius) - 1


class Witness(NamedTuple):
    """The gain a t^−ρ after a first gain of 1, and the scale t^growth (level + wave sin log t)."""

    a: float
    rho: float
    growth: float = 0.0
    level: float = 1.0
    wave: float = 0.0

    def gain_at(self, t: Array) -> Array:
        return jnp.where(t == 1, 1, self.a * t**-self.rho)

    def scale_at(self, t: Array) -> Array:
        return t**self.growth * (self.level + self.wave * jnp.sin(jnp.log(t)))

    def predict_size(self, T: np.ndarray) -> np.ndarray:
        """T^β E b_T² in the limit."""
        tracking = self.a / 2 if 0 < self.rho < 1 else 1
        return tracking * (self.level + self.wave * np.sin(np.log(T))) ** 2

    def build_error(self) -> vce.CustomGain:
        # As a Partial's arguments the numbers are leaves, so the witnesses share their programs.
        return vce.CustomGain(Partial(Witness.gain_at, self), Partial(Witness.scale_at, self))


class Regime(NamedTuple):
    """An error of mean square t^−β, whose Γ_T / shape tends to the limit at this rate."""

    witness: Witness
    beta: float
    limit: float
    rate: float
    shape: str = "1"


_FIRST_ONLY = Witness(0.0, 0.0, growth=-0.5)  # b_t = ε_1 / √t
_REGIMES = {
    "β = 1.5, negligible": Regime(Witness(1.0, 1.0, growth=-0.25), 1.5, limit=0, rate=0.5),
    "β = 1, bounded": Regime(_FIRST_ONLY, 1, limit=4, rate=0.5),
    "β = 0.75, zero": Regime(Witness(1.0, 0.0, growth=-0.375), 0.75, limit=0, rate=0.75),
    "β = 0.75, finite": Regime(Witness(1.0, 0.75), 0.75, limit=1, rate=0.25),
    "β = 0.75, divergent": Regime(
        Witness(1.0, 1.0, growth=0.125), 0.75, limit=64 / 45, rate=0.75, shape="T^0.25"
    ),
    "β = 0.75, oscillating": Regime(
        Witness(1.0, 0.75, level=2.0, wave=1.0), 0.75, limit=1, rate=0.25, shape="its wave"
    ),
}


def _integrate_wave(T: np.ndarray) -> np.ndarray:
    """The integral of (2 + sin log xT)² over 0 < x < 1."""
    L = np.log(T)
    return 4.5 + 2 * (np.sin(L) - np.cos(L)) - (np.cos(2 * L) + 2 * np.sin(2 * L)) / 10


@claim(
    "The size of the error decides its sum only for β > 1",
    r"\mathrm{E}\left\Vert \frac{1}{\sqrt{T}} \sum_{t \leq T} b_t \right\Vert^2"
    r" \leq \frac{1}{T} \left(\sum_{t \leq T} \sqrt{\mathrm{E}\Vert b_t\Vert^2}\right)^2"
    r" \leq \frac{B}{T} \left(\sum_{t \leq T} t^{-\beta/2}\right)^2",
)
def check_regimes(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """By Minkowski's inequality the sum is negligible for β > 1, and bounded by 4B for β = 1. For
    β < 1 anything can happen: four errors with one β have sums that vanish, settle, diverge and
    oscillate.

    H = S = Q = D = 1 and α = 0.6. The gains and scales are 1/t and t^−0.25; only a first gain, and
    t^−0.5; 1 and t^−0.375; t^−0.75 and 1; 1/t and t^0.125; and t^−0.75 and 2 + sin log t.
    """
    T = lab.near_horizons
    errors = {name: regime.witness.build_error() for name, regime in _REGIMES.items()}
    problems = [build_problem(error) for error in errors.values()]
    results = lab.sweep("regimes", build_problem(vce.NoError()), {"error": errors})
    final = results.isel(t=-1, i=0, j=0)
    summary = summarise_weights(problems, T)
    Gamma = summary.Gamma
    bounds = np.array([vce.cumulative_error_bound(problem, T) for problem in problems])

    vce.plot_history(results, "error_sum_cov", ax=left)
    left.set_yscale("log")
    left.legend().remove()  # The right panel's serves both.
    right.loglog(T, Gamma.T, "o-", markersize=3, label=list(errors))
    right.set_prop_cycle(None)
    right.loglog(T, bounds.T, ":")
    right.set(xlabel="T", ylabel="the same, exact, and its bound (dotted)")
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    betas = np.array([regime.beta for regime in _REGIMES.values()])
    constants = np.array([regime.witness.predict_size(T) for regime in _REGIMES.values()])
    sizes = summary.error_cov * T[None] ** betas[:, None] / constants
    # For the first three, E b² is exactly t^−β.
    norms = np.arange(1, T[0] + 1)[None] ** (-betas[:3, None] / 2)
    (downstream,) = compute_variances(problems[:1], T)
    by_last = summary.error_cov * T[None]
    last_error = "T times the last error's variance"
    checks: list[Check] = [
        TendsTo(
            "T^β E[b²] over its constant",
            sizes,
            1,
            horizons=T,
            rate=0.25,
            rival=Rival("a larger β", 0),
        ),
        Equal(
            "the bound at T = 100, where E[b²] is t^−β",
            bounds[:3, 0],
            norms.sum(axis=1) ** 2 / T[0],
            rival=Rival("independent errors", (norms**2).sum(axis=1) / T[0]),
        ),
        TendsTo(
            "β = 1.5: T Var of the average",
            downstream,
            1,
            horizons=T,
            rate=1 - UNIT_ALPHA,
            rival=Rival("S + Q", 2),
        ),
        Equal(
            "simulated Γ_T",
            final.error_sum_cov,
            Gamma[:, lab.end],
            se=final.error_sum_cov_se,
            rival=Rival(last_error, by_last[:, lab.end]),
        ),
        AtMost("Γ_T against Minkowski's bound", Gamma, bounds, rival=Rival(last_error, by_last)),
        AtMost("the bound for β = 1, against 4B", bounds[1], 4, rival=Rival("2B", 2)),
    ]
    shapes: dict[str, Array] = {"1": 1, "T^0.25": T**0.25, "its wave": _integrate_wave(T)}
    for exact, (name, regime) in zip(Gamma, _REGIMES.items(), strict=True):
        label = f"{name}: Γ_T" if regime.shape == "1" else f"{name}: Γ_T / {regime.shape}"
        scaled = exact / shapes[regime.shape]
        running = Rival("2, as for a running mean", 2)
        checks.append(
            TendsTo(label, scaled, regime.limit, horizons=T, rate=regime.rate, rival=running)
        )
    return checks


class RarelyLong(vce.ErrorProcess):
    """δ_t = 1 while U < 1/t, for one uniform U on each path."""

    def init(self, eps: Array, theta: Array, key: Array) -> Array:
        return jax.random.uniform(key, dtype=theta.dtype)

    def step(self, state: Array, t: Array, eps: Array, theta: Array, key: Array) -> tuple:
        return state, jnp.where(state < 1 / t, 1.0, 0.0)


def _measure_rare_runs(path: vce.Snapshot) -> dict:
    square = path.error_sum[0] ** 2
    score = jnp.sqrt(path.t) * path.average[0]
    return {
        "square": square / path.t,
        "large": square > path.t + 0.5,  # Both are whole numbers, so this is safe from rounding.
        "within": abs(score) <= _RADII.astype(score.dtype),
    }


@claim(
    "A sum can vanish in probability and not in mean square",
    r"\delta_t = 1\{U < 1/t\}:"
    r" \qquad \mathrm{P}\left(\sum_{t \leq T} \delta_t > \sqrt{T}\right) \to 0,"
    r" \qquad \frac{1}{T}\,\mathrm{E}\left(\sum_{t \leq T} \delta_t\right)^2 = 2"
    r" - \frac{h_T}{T} \to 2",
)
def check_only_in_probability(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """This remainder has mean square 1/t and a sum that is finite on every path. Rare long runs
    still keep the second moment of that sum near 2T.

    One uniform U for each path. Seeing the rare runs takes far more paths than steps.
    """
    problem = build_problem(RarelyLong())
    run = lab.simulate(problem, steps=200, paths=32 * lab.scale.paths, statistic=_measure_rare_runs)
    # At t = 1 nothing is random.
    history = jax.tree.map(lambda rows: rows[1:], run.history)
    t, mean, se = history.t, history.statistic, history.statistic_se
    chance = 1 / (np.floor(np.sqrt(t)) + 1)
    second_moment = 2 - sum_reciprocals(t) / t

    draw_band(left, t, mean["large"], se["large"], line=chance)
    left.set(xscale="log", xlabel="T", ylabel="chance that the sum exceeds √T", ylim=(0, None))
    draw_band(right, t, mean["square"], se["square"], line=second_moment)
    right.axhline(2, **REFERENCE)
    right.set(xscale="log", xlabel="T", ylabel="mean square of the sum / T", ylim=(0, None))

    stays = Rival("it stays at 1/2", 1 / 2)
    vanishes = Rival("it vanishes too", chance)
    return [
        Equal("the chance", mean["large"], chance, se=se["large"], rival=stays),
        Equal(
            "the mean square / T", mean["square"], second_moment, se=se["square"], rival=vanishes
        ),
    ]


@claim(
    "A remainder that vanishes in probability leaves the limit alone",
    r"\frac{1}{\sqrt{T}} \sum_{t \leq T} \delta_t \to_p 0 \;\Rightarrow\;"
    r" \sqrt{T}\,(\bar\theta_T - \theta^*) \Rightarrow N(0, H^{-1}SH^{-\top})",
)
def check_rare_remainder(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """With the remainder of only-in-probability, Theorem 2 holds with Γ = 0, although the second
    moment of the sum tends to 2T. So Γ describes the limit's distribution, and need not be the
    limit of a covariance.

    H = S = D = 1, α = 0.6, θ₁ = θ*, and δ = 1 while U < 1/t.
    """
    run = lab.simulate(build_problem(RarelyLong()), statistic=_measure_rare_runs)
    t = run.history.t
    within, se = run.history.statistic["within"].T, run.history.statistic_se["within"].T
    chances = _find_normal_chance(_RADII)

    vce.plot_normality(np.sqrt(t[-1]) * run.average[:, 0], label="√T × the average", ax=left)
    late = t >= 10
    for row, radius in enumerate(_RADII):
        colour = draw_band(right, t[late], within[row, late], se[row, late], f"r = {radius:g}")
        right.axhline(chances[row], color=colour, linestyle=":")
    right.set(xscale="log", xlabel="T", ylabel="chance of lying within r; limit dotted")
    right.legend()

    # The rare runs have a chance of T^−0.5, so the usual T^(α−1) is the slower.
    return [
        TendsTo(
            "the chance of lying within 0.25 to 1.5",
            within,
            chances,
            se=se,
            horizons=t,
            rate=1 - UNIT_ALPHA,
            rival=Rival("a normal limit of variance S + 2", _find_normal_chance(_RADII / 3**0.5)),
        )
    ]


@claim(
    "One heavy weight breaks normality",
    r"b_t = \frac{\varepsilon_1}{\sqrt{t}}: \qquad \frac{\max_s k_{T,s}}{\sqrt{T}} \to 2,"
    r" \qquad \sqrt{T}\,(\bar\theta_T - \theta^*) \Rightarrow N(0, S) - 2\varepsilon_1",
)
def check_not_normal(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Here β = 1, and Γ and K have limits. But one innovation keeps a fixed share of the sum, and
    so keeps its own distribution. With random signs, the limit has two humps.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, and random signs for both ξ and ε.
    """
    T, steps = lab.near_horizons, lab.scale.steps
    problem = build_problem(_FIRST_ONLY.build_error(), noise=vce.RademacherNoise(1.0, 1.0))
    errorless = build_problem(problem.error, noise=vce.RademacherNoise(1.0, 0.0))
    whole, fresh = np.sqrt(compute_variances([problem, errorless], T)[:, lab.end])
    scores = np.sqrt(steps) * lab.simulate(problem).average[:, 0] / whole
    largest = vce.weight_summary(problem, T).max_weight / np.sqrt(T)

    # A normal of the fresh noise's spread, moved either way by ε_1's share.
    shift = np.sqrt(whole**2 - fresh**2)
    near_edge = _find_normal_chance((_RADII * whole - shift) / fresh)
    far_edge = _find_normal_chance((_RADII * whole + shift) / fresh)
    chances = (near_edge + far_edge) / 2

    vce.plot_normality(scores, label="the average", ax=left)
    right.semilogx(T, largest, "o-")
    right.axhline(2, **REFERENCE)
    right.set(xlabel="T", ylabel="largest weight / √T", ylim=(0, 2.2))

    vanishes = Rival("it vanishes", 0)
    return [
        TendsTo("the largest weight / √T", largest, 2, horizons=T, rate=0.5, rival=vanishes),
        Equal(
            "the chance of lying within 0.25 to 1.5 deviations",
            (abs(scores)[:, None] <= _RADII).mean(axis=0),
            chances,
            se=np.sqrt(chances * (1 - chances) / len(scores)),
            approximation=Approximation("1/T for the sum of signs", 1 / steps),
            rival=Rival("a normal limit", _find_normal_chance(_RADII)),
        ),
    ]


@claim(
    "The lower bound S + Q needs C0 = 0", r"S + 2Q + 2C_0 < S + Q \;\Leftrightarrow\; C_0 < -Q/2"
)
def check_below_the_bound(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """With independent noises, no normalised gain takes the average below S + Q. With negatively
    correlated ones the error is a control variate, and even the running mean does.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, a running mean, and C0 from −1 to 0.
    """
    results, exact = sweep_correlations(lab)
    shown = CORRELATIONS <= 0
    results, exact, C0 = results.isel(C0=shown), exact[shown], CORRELATIONS[shown]
    final = results.isel(t=-1, i=0, j=0)
    variance, se, at_end = final.scaled_cov, final.scaled_cov_se, exact[:, lab.end]

    draw_band(left, C0, variance, se, "simulated, and exact", line=at_end)
    left.axvline(-0.5, color="0.6", linewidth=1, label="C0 = −Q/2")
    left.axhline(2, label="S + Q", **REFERENCE)
    left.set(xlabel="C0", ylabel="T × variance of the average")
    left.legend()
    vce.plot_history(results.sel(t=slice(10, None)), "scaled_cov", ax=right)
    right.set_ylim(0)

    below, above = exact[C0 < -0.5, -1], exact[C0 > -0.5, -1]
    (crossing,) = exact[C0 == -0.5]
    floored = Rival("never below S + Q", at_end.clip(2))
    cancelled = Rival("at most S", 1)
    uncorrelated = Rival("S + 2Q", 3)
    return [
        Equal("simulated T Var", variance, at_end, se=se, rival=floored),
        AtMost("exact T Var for C0 < −Q/2, against S + Q", below, 2, rival=cancelled),
        AtMost(
            "(S + Q) / exact T Var for C0 > −Q/2",
            2 / above,
            1,
            rival=Rival("never below S + 2Q", 2 / 3),
        ),
        TendsTo(
            "exact T Var at C0 = −Q/2",
            crossing,
            2,
            horizons=lab.horizons,
            rate=1 - UNIT_ALPHA,
            rival=uncorrelated,
        ),
    ]
