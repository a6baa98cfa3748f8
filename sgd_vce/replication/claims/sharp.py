"""No gain whose rows sum to 1 costs less than Q, and a power gain attains that."""

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from matplotlib.axes import Axes

import sgd_vce as vce

from ...core.arrays import Array
from ...report.plots.style import REFERENCE, band
from ..checks import AtMost, Check, Equal, Rival, TendsTo
from ..lab import Lab, claim, unit_problem, variance_checks
from .identities import against

_SHORT, _TABLES, _RHO = 32, 8, 0.6
EXPONENTS = np.array([0.55, 0.6, 0.7])


def _entry(table: Array, t: Array, s: Array) -> Array:
    return table[t.astype(int) - 1, s.astype(int) - 1]


@claim(
    "No normalised weights beat Q",
    r"\sum_{s \leq t} w_{t,s} = 1 \;\Rightarrow\; \Gamma_T - Q"
    r" = \frac{Q}{T} \sum_{s \leq T} (k_{T,s} - 1)^2 \geq 0",
)
def sum_of_squares(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """If each error is an average of past innovations, the column sums have mean 1. The excess over
    Q is then their variance, so it vanishes only as they flatten.

    Q = 1, T = 32, and eight random tables of weights, from recent to evenly spread.
    """
    rng, lags = np.random.default_rng(lab.seed), np.subtract.outer(*[np.arange(_SHORT)] * 2)
    memories = np.geomspace(1, 100, _TABLES)[:, None, None]
    tables = np.tril(
        rng.exponential(size=(_TABLES, _SHORT, _SHORT)) * np.exp(-abs(lags) / memories)
    )
    tables /= tables.sum(axis=2, keepdims=True)

    def build(table: int) -> vce.Problem:
        return unit_problem(vce.Weights(Partial(_entry, tables[table])))

    results = lab.sweep("weights", build, {"table": range(_TABLES)}, steps=_SHORT).isel(
        t=-1, i=0, j=0
    )
    flatness = np.array([vce.weight_summary(build(k), _SHORT).flatness for k in range(_TABLES)])
    dense = (tables @ tables.mT).sum(axis=(1, 2)) / _SHORT  # the sum of every Cov(b_t, b_u)
    x, ordered = np.sort(flatness), results.isel(table=flatness.argsort())
    band(left, x, ordered.error_sum_cov, ordered.error_sum_cov_se, line=1 + x)
    left.axhline(1, **REFERENCE)
    left.set(xlabel="variance of the column sums", ylabel=r"$\Gamma_T / Q$")
    for k in 0, _TABLES // 2, _TABLES - 1:
        vce.plot_kernel(build(k).error, _SHORT, label=f"table {k}", ax=right)
    right.axhline(1, **REFERENCE)
    free = Rival("normalised rows give exactly Q", 1)
    return [
        Equal("Γ_T from the dense covariance", dense, 1 + flatness, rival=free),
        Equal(
            "simulated Γ_T",
            results.error_sum_cov,
            1 + flatness,
            se=results.error_sum_cov_se,
            rival=free,
        ),
        AtMost("Q − Γ_T", 1 - dense, 0),
    ]


@claim(
    "The Abel identity",
    r"\sum_{t \leq T} (z_t - \varepsilon_t) = -d_T z_T + \sum_{t < T} (d_{t+1} - d_t)\,z_t,"
    r" \qquad d_t = 1/\gamma_t - 1",
)
def abel(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Under a power gain, the sum of the errors differs from the plain sum of the innovations by
    terms of mean square O(T^ρ). That is why the gain costs only Q.

    Q = 1, and the gain t^−0.6.
    """
    gain = vce.PowerGain(1.0, _RHO)

    def update(sums: dict, step: vce.Step) -> dict:
        d, z = 1 / gain.gain_at(step.t) - 1, step.b[0]
        parts = sums["parts"] + (d - sums["d"]) * sums["z"]
        return {"d": d, "z": z, "parts": parts, "gap": sums["gap"] + z - step.eps[0]}

    run = lab.simulate(
        unit_problem(gain),
        paths=lab.scale.paths // 4,
        dtype="float64",
        accumulator=vce.Accumulator(dict.fromkeys(["d", "z", "parts", "gap"], 0.0), update),
        statistic=lambda path: jnp.square(path.accumulated["gap"]) / path.t,
    )
    sums, history, late = run.accumulated, run.history, run.history.t >= 10
    whole = sums["parts"] - sums["d"] * sums["z"]
    against(
        left, sums["gap"], {"both terms": whole, "without the first": sums["parts"]}, "sum of z − ε"
    )
    t, size, se = history.t[late], history.statistic[late], history.statistic_se[late]
    band(right, t, size, se, "simulated")
    right.loglog(t, size[-1] * (t / t[-1]) ** (_RHO - 1), label=r"$T^{\rho-1}$", **REFERENCE)
    right.set(xlabel="T", ylabel="mean square of the sum / T")
    right.legend()
    return [
        Equal(
            "the identity, on each path",
            sums["gap"],
            whole,
            rival=Rival("no edge term", sums["parts"]),
        ),
        TendsTo(
            "its mean square / T",
            size,
            0,
            se=se,
            horizons=t,
            rate=1 - _RHO,
            rival=Rival("1, as for a running mean", 1),
        ),
    ]


@claim(
    "A power gain attains the bound",
    r"\gamma_t = a\,t^{-\rho}: \qquad \Gamma_T = Q + O(T^{\rho-1}),"
    r" \qquad t^{\rho}\,\mathrm{E}\,b_t^2 \to \frac{aQ}{2},"
    r" \qquad \frac{\max_s k_{T,s}}{\sqrt{T}} \to 0",
)
def power_gain(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """It is a worse estimate than the running mean, by a factor that grows without bound. Yet in
    the limit it costs the average half as much.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, a = 1, and ρ = 0.55, 0.6 and 0.7.
    """

    def build(rho: float) -> vce.Problem:
        return unit_problem(vce.PowerGain(1.0, rho))

    T, row = lab.horizons, np.searchsorted(lab.horizons, lab.scale.steps)
    results = lab.sweep("power", build, {"rho": EXPONENTS})
    final, rows = results.isel(t=-1, i=0, j=0), [vce.weight_summary(build(x), T) for x in EXPONENTS]
    Gamma, sizes = (
        np.array([getattr(x, name)[:, 0, 0] for x in rows]) for name in ("Gamma", "error_cov")
    )
    largest, ones = np.array([x.max_weight for x in rows]) / np.sqrt(T), np.ones(len(EXPONENTS))
    vce.plot_history(results, "mse_error", ax=left)
    left.plot(results.t, 1 / results.t, label="running mean", **REFERENCE)
    vce.plot_history(results, "error_sum_cov", ax=right)
    right.set_prop_cycle(None)
    right.plot(T, Gamma.T, "--", linewidth=1)
    right.axhline(1, **REFERENCE)
    right.set_title("exact values are dashed")
    left.legend()
    twice = Rival("S + 2Q, as for a running mean", 3 * ones)
    rates, scaled = 1 - EXPONENTS, sizes * T ** EXPONENTS[:, None]
    return [
        Equal("simulated Γ_T", final.error_sum_cov, Gamma[:, row], se=final.error_sum_cov_se),
        Equal("simulated E[b²]", final.mse_error, sizes[:, row], se=final.mse_error_se),
        TendsTo(
            "exact Γ_T",
            Gamma,
            ones,
            horizons=T,
            rate=rates,
            rival=Rival("2, as for a running mean", 2 * ones),
        ),
        TendsTo(
            "exact t^ρ E[b²]",
            scaled,
            ones / 2,
            horizons=T,
            rate=rates,
            rival=Rival("an error of order 1/t", 0 * ones),
        ),
        TendsTo("the largest weight / √T", largest, 0 * ones, horizons=T, rate=0.5),
        *variance_checks(
            lab, map(build, EXPONENTS), final, 2 * ones, np.minimum(rates, 0.4), twice
        ),
    ]
