"""Where a hypothesis is needed: each case breaks one, and the conclusion with it."""

from math import erf

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

import sgd_vce as vce

from ...core.arrays import Array
from ...report.plots.style import REFERENCE, band
from ..checks import AtMost, Check, Equal, Rival, TendsTo
from ..lab import Lab, claim, harmonic_number, unit_problem
from .regimes import BOUNDED
from .theorem2 import CORRELATIONS, correlated

_RARE_STEPS = 200


class RarelyLong(vce.ErrorProcess):
    """δ_t = 1 while U < 1/t, for one uniform U on each path."""

    def init(self, eps: Array, theta: Array, key: Array) -> Array:
        return jax.random.uniform(key, dtype=theta.dtype)

    def step(self, state: Array, t: Array, eps: Array, theta: Array, key: Array) -> tuple:
        return state, jnp.where(state < 1 / t, 1.0, 0.0)


@claim(
    "A sum can vanish in probability and not in mean square",
    r"\delta_t = 1\{U < 1/t\}:"
    r" \qquad \mathrm{P}\left(\sum_{t \leq T} \delta_t > \sqrt{T}\right) \to 0,"
    r" \qquad \frac{1}{T}\,\mathrm{E}\left(\sum_{t \leq T} \delta_t\right)^2 = 2"
    r" - \frac{h_T}{T} \to 2",
)
def only_in_probability(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """This remainder has mean square 1/t and a sum that is finite on every path, so Theorem 2 holds
    with Γ = 0. Rare long runs still keep the second moment of its sum near 2T. So Γ describes the
    limit's distribution, and need not be the limit of a covariance.

    One uniform U for each path. Seeing the rare runs takes far more paths than steps.
    """

    def measured(path: vce.Snapshot) -> dict:
        total = path.error_sum[0]
        return {"square": total**2 / path.t, "large": total**2 > path.t + 0.5}

    options = {"steps": _RARE_STEPS, "paths": 32 * lab.scale.paths, "statistic": measured}
    history = lab.simulate(unit_problem(RarelyLong()), **options).history
    t, (square, large), (square_se, large_se) = (
        history.t[1:],
        *(
            [x[name][1:] for name in ("square", "large")]
            for x in (history.statistic, history.statistic_se)
        ),
    )
    second_moment, chance = 2 - harmonic_number(t) / t, 1 / (np.floor(np.sqrt(t)) + 1)
    band(left, t, large, large_se, line=chance)
    left.set(xscale="log", xlabel="T", ylabel="chance that the sum exceeds √T", ylim=(0, None))
    band(right, t, square, square_se, line=second_moment)
    right.axhline(2, **REFERENCE)
    right.set(xscale="log", xlabel="T", ylabel="mean square of the sum / T", ylim=(0, None))
    return [
        Equal("the chance", large, chance, se=large_se),
        Equal(
            "the mean square / T",
            square,
            second_moment,
            se=square_se,
            rival=Rival("it vanishes too", chance),
        ),
    ]


@claim(
    "One heavy weight breaks normality",
    r"b_t = \frac{\varepsilon_1}{\sqrt{t}}: \qquad \frac{\max_s k_{T,s}}{\sqrt{T}} \to 2,"
    r" \qquad \sqrt{T}\,(\bar\theta_T - \theta^*) \Rightarrow N(0, S) - 2\varepsilon_1",
)
def not_normal(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Here β = 1, and Γ and K have limits. But one innovation keeps a fixed share of the sum, and
    so keeps its own distribution. With random signs, the limit has two humps.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, and random signs for both ξ and ε.
    """
    T, steps = lab.near_horizons, lab.scale.steps
    problem, quiet = (
        unit_problem(BOUNDED.error(), noise=vce.RademacherNoise(1, Q)) for Q in (1, 0)
    )
    whole, fresh = (float(vce.exact_moments(x, steps).scaled_cov[0, 0]) for x in (problem, quiet))
    scores, shift = (
        lab.simulate(problem).average[:, 0] * (steps / whole) ** 0.5,
        (whole - fresh) ** 0.5,
    )
    radii, within = np.array([0.25, 0.5, 1, 1.5]), np.vectorize(lambda x: erf(x / 2**0.5))
    chances = sum(within((radii * whole**0.5 + x) / fresh**0.5) for x in (shift, -shift)) / 2
    largest = vce.weight_summary(problem, T).max_weight / np.sqrt(T)
    vce.plot_normality(scores, label="the average", ax=left)
    right.semilogx(T, largest, "o-")
    right.axhline(2, **REFERENCE)
    right.set(xlabel="T", ylabel="largest weight / √T", ylim=(0, 2.2))
    return [
        TendsTo(
            "the largest weight / √T",
            largest,
            2,
            horizons=T,
            rate=0.5,
            rival=Rival("it vanishes", 0),
        ),
        Equal(
            "the chance of lying within 0.25 to 1.5 deviations",
            (abs(scores)[:, None] <= radii).mean(axis=0),
            chances,
            se=np.sqrt(chances * (1 - chances) / len(scores)),
            approximation=("1/T for the sum of signs", 1 / steps),
            rival=Rival("a normal limit", within(radii)),
        ),
    ]


@claim(
    "The lower bound S + Q needs C0 = 0", r"S + 2Q + 2C_0 < S + Q \;\Leftrightarrow\; C_0 < -Q/2"
)
def below_the_bound(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """With independent noises, no normalised gain takes the average below S + Q. With negatively
    correlated ones the error is a control variate, and even the running mean does.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, a running mean, and C0 from −1 to 0.
    """
    results, exact = correlated(lab)
    results = results.sel(C0=slice(0))
    final, below = results.isel(t=-1, i=0, j=0), CORRELATIONS < -0.5
    vce.plot_axis(results, "C0", "scaled_cov", ax=left).axvline(
        -0.5, color="0.6", lw=1, label="C0 = −Q/2"
    )
    vce.plot_history(results.sel(t=slice(10, None)), "scaled_cov", ax=right).set_ylim(0)
    left.axhline(2, label="S + Q", **REFERENCE)
    left.legend()
    floored = Rival("never below S + Q", final.exact_scaled_cov.clip(2))
    return [
        Equal(
            "simulated T Var",
            final.scaled_cov,
            final.exact_scaled_cov,
            se=final.scaled_cov_se,
            rival=floored,
        ),
        AtMost("exact T Var for C0 < −Q/2, against S + Q", exact[below, -1], 2),
        AtMost("S + Q, against exact T Var for C0 > −Q/2", 2, exact[CORRELATIONS > -0.5, -1]),
        TendsTo(
            "exact T Var at C0 = −Q/2",
            exact[CORRELATIONS == -0.5][0],
            2,
            horizons=lab.horizons,
            rate=0.4,
        ),
    ]
