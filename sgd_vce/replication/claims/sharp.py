"""No gain whose rows sum to 1 costs less than Q, and a power gain attains that."""

from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial
from matplotlib.axes import Axes

import sgd_vce as vce

from ...report.plots import REFERENCE, draw_band
from ..checks import AtMost, Check, Equal, Rival, TendsTo
from ..lab import (
    UNIT_ALPHA,
    Array,
    Lab,
    build_problem,
    claim,
    compare_variances,
    compute_variances,
    plot_identity,
    share,
    summarise_weights,
)

SIZES = np.array([1.0, 0.5, 0.2])
EXPONENTS = np.array([0.55, 0.6, 0.7])
GAINS = {
    f"a = {a:g}, ρ = {rho:g}": vce.PowerGain(a, rho)
    for a, rho in zip(SIZES, EXPONENTS, strict=True)
}


@share
def _summarise_gains(lab: Lab) -> vce.WeightSummary:
    return summarise_weights(map(build_problem, GAINS.values()), lab.horizons)


def _look_up(table: Array, t: Array, s: Array) -> Array:
    return table[t.astype(int) - 1, s.astype(int) - 1]


def _draw_tables(seed: int, count: int, steps: int) -> np.ndarray:
    """Tables of weights whose rows sum to 1. The first has a short memory, and the last a long."""
    lags = np.subtract.outer(np.arange(steps), np.arange(steps))
    memories = np.geomspace(1, 100, count)[:, None, None]
    draws = np.random.default_rng(seed).exponential(size=(count, steps, steps))
    tables = np.tril(draws * np.exp(-abs(lags) / memories))
    return tables / tables.sum(axis=2, keepdims=True)


@claim(
    "No normalised weights beat Q",
    r"\sum_{s \leq t} w_{t,s} = 1 \;\Rightarrow\; \Gamma_T - Q"
    r" = \frac{Q}{T} \sum_{s \leq T} (k_{T,s} - 1)^2 \geq 0",
)
def check_sum_of_squares(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """If each error is an average of past innovations, the column sums have mean 1. The excess over
    Q is then their variance, so it vanishes only as they flatten.

    Q = 1, T = 32, and eight random tables of weights, from recent to evenly spread.
    """
    count, steps = 8, 32
    tables = _draw_tables(lab.seed, count, steps)

    def build(table: int) -> vce.Problem:
        return build_problem(vce.Weights(Partial(_look_up, tables[table])))

    results = lab.sweep("weights", build, {"table": range(count)}, steps=steps)
    final = results.isel(t=-1, i=0, j=0)
    simulated, se = final.error_sum_cov.values, final.error_sum_cov_se.values
    summary = summarise_weights(map(build, range(count)), steps)
    Gamma, flatness = summary.Gamma[:, 0], np.asarray(summary.flatness)[:, 0]
    dense = (tables @ tables.mT).sum(axis=(1, 2)) / steps  # the sum of every Cov(b_t, b_u)

    order = flatness.argsort()
    draw_band(left, flatness[order], simulated[order], se[order], line=1 + flatness[order])
    left.axhline(1, **REFERENCE)
    left.set(xlabel="variance of the column sums", ylabel=r"$\Gamma_T / Q$")
    for table in 0, count // 2, count - 1:
        vce.plot_kernel(build(table).error, steps, label=f"table {table}", ax=right)
    right.axhline(1, **REFERENCE)

    free = Rival("normalised rows give exactly Q", 1)
    return [
        Equal("Γ_T against the dense covariance", Gamma, dense, rival=free),
        Equal("Γ_T against the column sums' variance", Gamma, 1 + flatness, rival=free),
        Equal("simulated Γ_T", simulated, 1 + flatness, se=se, rival=free),
        AtMost("Q / Γ_T", 1 / Gamma, 1, rival=Rival("none beats the running mean's 2Q", 1 / 2)),
    ]


@claim(
    "A power gain's weights are an average",
    r"\gamma_1 = 1, \quad \gamma_t = a\,t^{-\rho}, \quad 0 < a \leq 1:"
    r" \qquad w_{t,s} \geq 0, \qquad \sum_{s \leq t} w_{t,s} = 1",
    r"\frac{\max_s k_{T,s}}{\sqrt{T}} \leq \frac{1}{\sqrt{T}}"
    r" + \left[\frac{1}{T} \sum_{s \leq T} (k_{T,s} - 1)^2\right]^{1/2}",
)
def check_normalised_weights(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """A first gain of 1 makes each row sum to 1, also for a < 1, where the first innovation takes
    the weight that the others leave. The column sums flatten like T^(ρ−1), which bounds the
    largest of them.

    (a, ρ) = (1, 0.55), (0.5, 0.6) and (0.2, 0.7). The row is that of t = 100.
    """
    T, summary = lab.horizons, _summarise_gains(lab)
    flatness = np.asarray(summary.flatness)
    s = np.arange(1, 101)
    weights = np.array([vce.weights(gain, len(s)) for gain in GAINS.values()])
    largest = summary.max_weight / np.sqrt(T)[None]

    left.semilogy(s, weights.T, "o-", markersize=2, label=list(GAINS))
    left.set(xlabel="s", ylabel="weight of the innovation at s")
    left.legend()
    right.loglog(T, flatness.T, "o-")
    right.set(xlabel="T", ylabel="variance of the column sums")

    # With γ_1 = a, this much of each row would stay with z₀.
    missing = np.prod(1 - SIZES[:, None] * s[None] ** -EXPONENTS[:, None], axis=1)
    short_row = Rival("a first gain of a", 1 - missing)
    short_mean = Rival("the first innovation is left out", 1 - 1 / T)
    even = Rival("no weight is below 1/t", -1 / len(s))
    uneven = Rival("1, as for a running mean", 1)
    flat = Rival("no column sum exceeds 1", T**-0.5)
    return [
        Equal("the row's sum", weights.sum(axis=1), 1, rival=short_row),
        AtMost("minus the smallest weight", -weights.min(axis=1), 0, rival=even),
        Equal("the mean column sum K_T", summary.K, 1, rival=short_mean),
        TendsTo("their variance", flatness, 0, horizons=T, rate=1 - EXPONENTS, rival=uneven),
        AtMost("the largest / √T", largest, T[None] ** -0.5 + np.sqrt(flatness), rival=flat),
    ]


class AbelSums(NamedTuple):
    d: Array = 0.0  # this and z are the latest values
    z: Array = 0.0
    interior: Array = 0.0  # the sum on the right
    excess: Array = 0.0  # the sum on the left


@claim(
    "The Abel identity",
    r"\sum_{t \leq T} (z_t - \varepsilon_t) = -d_T z_T + \sum_{t < T} (d_{t+1} - d_t)\,z_t,"
    r" \qquad d_t = 1/\gamma_t - 1",
)
def check_abel(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Under a power gain, the sum of the errors differs from the plain sum of the innovations by
    terms of mean square O(T^ρ). That is why the gain costs only Q.

    Q = 1, and the gain 0.5 t^−0.6 after a first gain of 1.
    """
    rho = 0.6
    gain = vce.PowerGain(0.5, rho)

    def update(sums: AbelSums, step: vce.Step) -> AbelSums:
        d = 1 / gain.gain_at(step.t) - 1
        z = step.b[0]
        interior = sums.interior + (d - sums.d) * sums.z
        return AbelSums(d, z, interior, excess=sums.excess + z - step.eps[0])

    run = lab.simulate(
        build_problem(gain),
        paths=lab.scale.paths // 8,
        dtype="float64",
        accumulator=vce.Accumulator(AbelSums(), update),
        statistic=lambda path: path.accumulated.excess**2 / path.t,
    )
    sums, history = run.accumulated, run.history
    both_terms = sums.interior - sums.d * sums.z
    late = history.t >= 10
    t, size, se = history.t[late], history.statistic[late], history.statistic_se[late]

    sides = {"both terms": both_terms, "without the first": sums.interior}
    plot_identity(left, sums.excess, sides, "sum of z − ε")
    draw_band(right, t, size, se, "simulated")
    right.loglog(t, size[-1] * (t / t[-1]) ** (rho - 1), label=r"$T^{\rho-1}$", **REFERENCE)
    right.set(xlabel="T", ylabel="mean square of the sum / T")
    right.legend()

    no_edge = Rival("no edge term", sums.interior)
    stays = Rival("1, as for a running mean", 1)
    return [
        Equal("the identity, on each path", sums.excess, both_terms, rival=no_edge),
        TendsTo("its mean square / T", size, 0, se=se, horizons=t, rate=1 - rho, rival=stays),
    ]


@claim(
    "A power gain attains the bound",
    r"\gamma_t = a\,t^{-\rho}: \qquad \Gamma_T = Q + O(T^{\rho-1}),"
    r" \qquad t^{\rho}\,\mathrm{E}\,b_t^2 \to \frac{aQ}{2},"
    r" \qquad \frac{\max_s k_{T,s}}{\sqrt{T}} \to 0",
)
def check_power_gain(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """It is a worse estimate than the running mean, by a factor that grows without bound. Yet in
    the limit it costs the average half as much, for any a. With a small a, that limit comes late.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, and (a, ρ) = (1, 0.55), (0.5, 0.6) and (0.2, 0.7).
    """
    T, summary = lab.horizons, _summarise_gains(lab)
    results = lab.sweep("power", build_problem(vce.NoError()), {"error": GAINS})
    final = results.isel(t=-1, i=0, j=0)
    size, size_se = final.mse_error, final.mse_error_se
    cost, cost_se = final.error_sum_cov, final.error_sum_cov_se
    scaled_sizes = summary.error_cov * T[None] ** EXPONENTS[:, None]
    largest = summary.max_weight / np.sqrt(T)[None]
    variances = compute_variances(map(build_problem, GAINS.values()), T)

    vce.plot_history(results, "mse_error", ax=left)
    left.plot(results.t, 1 / results.t, label="running mean", **REFERENCE)
    left.legend()
    vce.plot_history(results, "error_sum_cov", ax=right)
    right.set_prop_cycle(None)
    right.plot(T, summary.Gamma.T, "--", linewidth=1)
    right.axhline(1, **REFERENCE)
    right.set_title("exact values are dashed")

    rates = 1 - EXPONENTS
    twice = Rival("2, as for a running mean", 2)
    precise = Rival("1/t, as for a running mean", 1 / lab.scale.steps)
    any_a = Rival("1/2 for every a", 1 / 2)
    heavy = Rival("it stays as at T = 100", largest[:, 0])
    running = Rival("S + 2Q, as for a running mean", 3)
    return [
        Equal("simulated Γ_T", cost, summary.Gamma[:, lab.end], se=cost_se, rival=twice),
        Equal("simulated E[b²]", size, summary.error_cov[:, lab.end], se=size_se, rival=precise),
        TendsTo("exact Γ_T", summary.Gamma, 1, horizons=T, rate=rates, rival=twice),
        TendsTo("exact t^ρ E[b²]", scaled_sizes, SIZES / 2, horizons=T, rate=rates, rival=any_a),
        TendsTo("the largest weight / √T", largest, 0, horizons=T, rate=0.5, rival=heavy),
        *compare_variances(lab, final, variances, 2, np.minimum(rates, 1 - UNIT_ALPHA), running),
    ]
