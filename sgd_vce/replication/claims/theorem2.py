"""Theorem 2: the average is normal in the limit, with a covariance that the error changes."""

from math import erf, pi
from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import sgd_vce as vce

from ...report.plots.style import REFERENCE, band
from ..checks import Check, Equal, Rival, TendsTo
from ..lab import Lab, claim, mean_and_se, shared, unit_problem

ALPHA, H = 0.6, np.array([[2.0, 0.5], [0.5, 1.0]])
# Three independent variates make the five entries of (ξ, ε), so their covariance is singular.
MIXING = np.array([[1, 0, 0], [0.5, 1, 0], [0.6, 0, 0.8], [0, -0.6, 0.8], [0, 0, 1]])
LOADING = np.array([[1.0, 0.0, 0.5], [0.0, 1.0, -0.5]])
CORRELATIONS = np.linspace(-1, 1, 9)


class LimitCase(NamedTuple):
    run: vce.Run
    exact: np.ndarray  # n Cov(θ̄) at the lab's horizons
    at_end: np.ndarray
    limit: np.ndarray
    usual: np.ndarray
    approximation: float  # the relative error of linearising


@shared
def _cases(lab: Lab) -> dict[str, LimitCase]:
    joint = MIXING @ MIXING.T
    S, Q, C0 = joint[:2, :2], joint[2:, 2:], joint[:2, 2:]

    def case(objective: vce.Quadratic | vce.LogCosh, noise: object, c: float) -> LimitCase:
        error = vce.HarmonicGain(c, loading=LOADING)
        problem = unit_problem(
            error, objective=objective, noise=noise, step_size=vce.StepSize(0.7, ALPHA)
        )
        exact = vce.exact_moments(problem, lab.horizons)
        # The formula is written out here, so that the check does not rest on `limit_covariance`.
        inverse = np.linalg.inv(H + np.eye(2) * isinstance(objective, vce.LogCosh))
        effective = (
            S + 2 * c / (2 * c - 1) * LOADING @ Q @ LOADING.T + C0 @ LOADING.T + LOADING @ C0.T
        )
        return LimitCase(
            lab.simulate(problem),
            np.asarray(exact.scaled_cov),
            np.asarray(exact.scaled_cov)[np.searchsorted(lab.horizons, lab.scale.steps)],
            limit=inverse @ effective @ inverse,
            usual=inverse @ S @ inverse,
            approximation=lab.scale.steps**-ALPHA * exact.linearised,
        )

    return {
        "quadratic, signs": case(vce.Quadratic(H), vce.RademacherNoise(S, Q, C0), 1),
        "log cosh, Student t": case(vce.LogCosh(H), vce.StudentTNoise(S, Q, C0, df=9), 2),
    }


@claim(
    "The covariance of the average",
    r"\sqrt{T}\,(\bar\theta_T - \theta^*) \Rightarrow N(0,\; H^{-1}\Sigma_\mathrm{eff}H^{-\top}),"
    r" \qquad \Sigma_\mathrm{eff} = S + \Gamma + C_0 K^\top + K C_0^\top",
)
def covariance(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The error vanishes, yet it adds Γ and two cross terms to the usual S. This needs no Gaussian
    noise, no quadratic objective, no p = q and no invertible covariance.

    H = [[2, 0.5], [0.5, 1]], the loading is [[1, 0, 0.5], [0, 1, −0.5]], D = 0.7, α = 0.6, θ₁ = θ*.
    From three unit variates, ξ = (u, 0.5u + v) and ε = (0.6u + 0.8w, 0.8w − 0.6v, w). A quadratic
    with random signs and a running mean; and log cosh with Student t (df = 9) and the gain 2/t.
    """
    checks: list[Check] = []
    upper = np.triu_indices(2)
    for ax, (name, case) in zip((left, right), _cases(lab).items(), strict=True):
        history, source = case.run.history, "linearised" if case.approximation else "exact"
        for i, j in zip(*upper, strict=True):
            colour = band(
                ax,
                history.t,
                history.scaled_cov[:, i, j],
                history.scaled_cov_se[:, i, j],
                f"entry {i}, {j}",
            )
            ax.plot(lab.horizons, case.exact[:, i, j], "--", color=colour, linewidth=1)
            ax.axhline(case.limit[i, j], color=colour, linestyle=":")
        ax.set(
            xscale="log",
            xlabel="T",
            ylabel=f"T × covariance; {source} dashed, limit dotted",
            title=name,
        )
        order = (
            "T^−α for linearising" * bool(case.approximation),
            case.approximation * case.at_end.max(),
        )
        usual = Rival("the usual H⁻¹SH⁻¹", case.usual[upper])
        simulated, se = case.run.scaled_cov[upper], case.run.scaled_cov_se[upper]
        checks += [
            Equal(
                f"simulated: {name}",
                simulated,
                case.at_end[upper],
                se=se,
                approximation=order,
                rival=usual,
            ),
            TendsTo(
                f"{source}: {name}",
                case.exact[:, *upper].T,
                case.limit[upper],
                horizons=lab.horizons,
                rate=1 - ALPHA,
                rival=usual,
            ),
        ]
    right.legend()
    return checks


@claim(
    "The average is normal",
    r"\mathrm{P}(\Vert Z\Vert^2 \leq r) = 1 - e^{-r/2}, \qquad \mathrm{E}|Z_i| = \sqrt{2/\pi}",
)
def normality(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Whitened by the covariance of its linearisation, the average Z is a standard normal pair,
    though the innovations are random signs or heavy-tailed. So confidence ellipses cover as stated.

    As in covariance.
    """
    checks: list[Check] = []
    levels, order = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 0.95]), ("T^−α", lab.scale.steps**-ALPHA)
    for name, case in _cases(lab).items():
        factor = np.linalg.cholesky(case.at_end / lab.scale.steps)
        scores = np.linalg.solve(factor, case.run.average.T).T
        covered = ((scores**2).sum(axis=1)[:, None] <= -2 * np.log(1 - levels)).mean(axis=0)
        se, (size, size_se) = np.sqrt(levels * (1 - levels) / len(scores)), mean_and_se(abs(scores))
        vce.plot_normality(scores[:, 0], label=name, ax=left)
        band(right, levels, covered - levels, se, name)
        signs = Rival("the shape of random signs", 1)
        checks += [
            Equal(f"coverage of ellipses: {name}", covered, levels, se=se, approximation=order),
            Equal(
                f"E|Z|: {name}", size, (2 / pi) ** 0.5, se=size_se, approximation=order, rival=signs
            ),
        ]
    right.axhline(0, **REFERENCE)
    right.set(xlabel="stated coverage of the ellipse", ylabel="measured less stated coverage")
    return checks


@shared
def correlated(lab: Lab) -> tuple[xr.Dataset, np.ndarray]:
    """The unit problem with a running mean for each C0, and its exact T Var(θ̄) at the horizons."""

    def build(C0: float) -> vce.Problem:
        return unit_problem(vce.RunningMean(), noise=vce.GaussianNoise(C0=C0))

    results = lab.sweep("correlated", build, {"C0": CORRELATIONS}, theory=True)
    exact = [vce.exact_moments(build(C0), lab.horizons).scaled_cov[:, 0, 0] for C0 in CORRELATIONS]
    return results, np.array(exact)


@claim(
    "The cross terms count",
    r"\Sigma_\mathrm{eff} = S + 2Q + 2C_0 \quad \text{for a running mean, with } p = q = 1",
)
def cross_terms(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Correlation between the fresh noise and the error's innovations moves the variance either
    way. An interval that drops the cross terms is too short for C0 > 0, and wasteful for C0 < 0.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, a running mean, and C0 from −1 to 1.
    """
    results, exact = correlated(lab)
    final = results.isel(t=-1, i=0, j=0)
    vce.plot_axis(results, "C0", "scaled_cov", label="simulated, and exact", ax=left)
    left.axhline(3, label="with no cross terms", **REFERENCE)
    left.legend()
    coverage = np.vectorize(lambda variance: erf(1.96 * (3 / variance / 2) ** 0.5))
    spread = (coverage(final.scaled_cov - final.scaled_cov_se) - coverage(final.scaled_cov)).clip(0)
    band(right, CORRELATIONS, coverage(final.scaled_cov), spread)
    right.axhline(0.95, **REFERENCE)
    right.set(xlabel="C0", ylabel="implied coverage of a 95% interval without them")
    dropped = Rival("no cross terms", np.full(len(exact), 3.0))
    return [
        Equal(
            "simulated T Var",
            final.scaled_cov,
            final.exact_scaled_cov,
            se=final.scaled_cov_se,
            rival=dropped,
        ),
        TendsTo(
            "exact T Var",
            exact,
            3 + 2 * CORRELATIONS,
            horizons=lab.horizons,
            rate=1 - ALPHA,
            rival=dropped,
        ),
    ]
