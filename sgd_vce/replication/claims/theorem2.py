"""Theorem 2: the average is normal in the limit, and the identities behind that."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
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
    compare_variances,
    compute_variances,
    estimate_mean,
    plot_identity,
    share,
)

H = np.array([[2.0, 0.5], [0.5, 1.0]])
# Three independent variates make the five entries of (ξ, ε), so their covariance is singular.
_MIXING = np.array([[1, 0, 0], [0.5, 1, 0], [0.6, 0, 0.8], [0, -0.6, 0.8], [0, 0, 1]])
_JOINT = _MIXING @ _MIXING.T
S, Q, C0 = _JOINT[:2, :2], _JOINT[2:, 2:], _JOINT[:2, 2:]
M = np.array([[1.0, 0.0, 0.5], [0.0, 1.0, -0.5]])
N = np.array([[0.0, 1.0, 0.0], [0.5, 0.0, 1.0]])
_UPPER = np.triu_indices(2)

CORRELATIONS = np.array([-1, -0.75, -0.5, -0.25, 0, 0.5, 1])


class Case(NamedTuple):
    problem: vce.Problem
    run: vce.Run
    exact: vce.ExactMoments  # at the lab's horizons
    limit: np.ndarray
    usual: np.ndarray  # the limit with no error


def _build_in_the_plane(error: vce.ErrorProcess, objective: Any, noise: vce.Noise) -> vce.Problem:
    step_size = vce.StepSize(0.7, UNIT_ALPHA)
    return build_problem(error, objective=objective, noise=noise, step_size=step_size)


def _predict_limit(hessian: np.ndarray, Gamma: np.ndarray, K: np.ndarray) -> np.ndarray:
    """Theorem 2's covariance. It is written out, so that no check rests on `limit_covariance`."""
    inverse = np.linalg.inv(hessian)
    return inverse @ (S + Gamma + C0 @ K.T + K @ C0.T) @ inverse


@share
def _simulate_cases(lab: Lab) -> dict[str, Case]:
    def simulate(objective: Any, hessian: np.ndarray, noise: vce.Noise, c: float) -> Case:
        problem = _build_in_the_plane(vce.HarmonicGain(c, loading=M), objective, noise)
        return Case(
            problem,
            lab.simulate(problem),
            jax.device_get(vce.exact_moments(problem, lab.horizons)),
            limit=_predict_limit(hessian, 2 * c / (2 * c - 1) * M @ Q @ M.T, M),
            usual=_predict_limit(hessian, np.zeros_like(S), np.zeros_like(M)),
        )

    signs = vce.RademacherNoise(S, Q, C0)
    student = vce.StudentTNoise(S, Q, C0, df=9)
    return {
        "quadratic, signs": simulate(vce.Quadratic(H), H, signs, c=1),
        "log cosh, Student t": simulate(vce.LogCosh(H), H + np.eye(2), student, c=2),
    }


def _plot_covariance(ax: Axes, run: vce.Run, T: Array, exact: Array, limit: Array) -> None:
    history = run.history
    for i, j in zip(*_UPPER, strict=True):
        value, se = history.scaled_cov[:, i, j], history.scaled_cov_se[:, i, j]
        colour = draw_band(ax, history.t, value, se, f"entry {i}, {j}")
        ax.plot(T, exact[:, i, j], "--", color=colour, linewidth=1)
        ax.axhline(limit[i, j], color=colour, linestyle=":")
    ax.set(xscale="log", xlabel="T", ylabel="T × covariance; computed dashed, limit dotted")


@claim(
    "The covariance of the average",
    r"\sqrt{T}\,(\bar\theta_T - \theta^*) \Rightarrow N(0,\; H^{-1}\Sigma_\mathrm{eff}H^{-\top}),"
    r" \qquad \Sigma_\mathrm{eff} = S + \Gamma + C_0 K^\top + K C_0^\top",
)
def check_covariance(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The error vanishes, yet it adds Γ and two cross terms to the usual S. This needs no Gaussian
    noise, no quadratic objective, no p = q and no invertible covariance.

    H = [[2, 0.5], [0.5, 1]], the loading is [[1, 0, 0.5], [0, 1, −0.5]], D = 0.7, α = 0.6, θ₁ = θ*.
    From three unit variates, ξ = (u, 0.5u + v) and ε = (0.6u + 0.8w, 0.8w − 0.6v, w). A quadratic
    with random signs and a running mean; and log cosh with Student t (df = 9) and the gain 2/t.
    """
    checks: list[Check] = []
    for ax, (name, case) in zip((left, right), _simulate_cases(lab).items(), strict=True):
        _plot_covariance(ax, case.run, lab.horizons, case.exact.scaled_cov, case.limit)
        ax.set(title=name)

        exact = case.exact.scaled_cov[:, *_UPPER].T
        source = "linearised" if case.exact.linearised else "exact"
        linearising = None
        if case.exact.linearised:
            size = lab.scale.steps**-UNIT_ALPHA * exact[:, lab.end].max()
            linearising = Approximation("T^−α for linearising", size)
        limit = case.limit[_UPPER]
        usual = Rival("the usual H⁻¹SH⁻¹", case.usual[_UPPER])
        reported = vce.limit_covariance(case.problem)[_UPPER]
        checks += [
            Equal(
                f"simulated: {name}",
                case.run.scaled_cov[_UPPER],
                exact[:, lab.end],
                se=case.run.scaled_cov_se[_UPPER],
                approximation=linearising,
                rival=usual,
            ),
            TendsTo(
                f"{source}: {name}",
                exact,
                limit,
                horizons=lab.horizons,
                rate=1 - UNIT_ALPHA,
                rival=usual,
            ),
            Equal(f"the package's limit: {name}", reported, limit, rival=usual),
        ]
    right.legend()
    return checks


@claim(
    "The average is normal",
    r"\mathrm{P}(\Vert Z\Vert^2 \leq r) = 1 - e^{-r/2}, \qquad \mathrm{E}|Z_i| = \sqrt{2/\pi}",
)
def check_normality(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Whitened by the covariance of its linearisation, the average Z is a standard normal pair,
    though the innovations are random signs or heavy-tailed. So confidence ellipses cover as stated.

    As in covariance.
    """
    levels = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 0.95])
    squared_radii = -2 * np.log(1 - levels)
    finite_T = Approximation("T^−α", lab.scale.steps**-UNIT_ALPHA)
    checks: list[Check] = []
    for name, case in _simulate_cases(lab).items():
        factor = np.linalg.cholesky(case.exact.scaled_cov[lab.end] / lab.scale.steps)
        scores = np.linalg.solve(factor, case.run.average.T).T
        covered = ((scores**2).sum(axis=1)[:, None] <= squared_radii).mean(axis=0)
        covered_se = np.sqrt(levels * (1 - levels) / len(scores))
        size, size_se = estimate_mean(abs(scores))

        vce.plot_normality(scores[:, 0], label=name, ax=left)
        draw_band(right, levels, covered - levels, covered_se, name)
        checks += [
            Equal(
                f"coverage of ellipses: {name}",
                covered,
                levels,
                se=covered_se,
                approximation=finite_T,
                rival=Rival("a variance 20% larger", 1 - np.exp(-squared_radii / 2.4)),
            ),
            Equal(
                f"E|Z|: {name}",
                size,
                np.sqrt(2 / np.pi),
                se=size_se,
                approximation=finite_T,
                rival=Rival("the shape of random signs", 1),
            ),
        ]
    right.axhline(0, **REFERENCE)
    right.set(xlabel="stated coverage of the ellipse", ylabel="measured less stated coverage")
    return checks


def _weigh_two_ways(t: Array, s: Array) -> Array:
    """W_{t,s}: M on a plain mean of the innovations, and N on a mean that favours recent ones."""
    return (jnp.asarray(M, t.dtype) + 2 * s / t * jnp.asarray(N, t.dtype)) / t


@claim(
    "The weights may be any matrices",
    r"W_{t,s} = \frac{M}{t} + \frac{2sN}{t^2}: \qquad K = M + N, \qquad \Gamma = 2MQM^\top"
    r" + \frac{4}{3} NQN^\top + \frac{3}{2} (MQN^\top + NQM^\top)",
)
def check_matrix_weights(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """These weights are no multiple of one loading. The column sums tend to M log(1/x) + 2N(1 − x),
    whose integrals are K and Γ, and Theorem 2 holds with those.

    The quadratic and the random signs of covariance, with its loading as M, and N = [[0, 1, 0],
    [0.5, 0, 1]]. General weights cost O(T²), so the horizons are short.
    """
    T, steps = np.array([20, 100, 500, 2000]), 100
    noise = vce.RademacherNoise(S, Q, C0)
    problem = _build_in_the_plane(vce.Weights(_weigh_two_ways), vce.Quadratic(H), noise)
    run = lab.simulate(problem, steps=steps, paths=lab.scale.paths // 4)
    exact = np.asarray(vce.exact_moments(problem, T).scaled_cov)
    summary = jax.device_get(vce.weight_summary(problem, T))

    K = M + N
    separate = 2 * M @ Q @ M.T + 4 / 3 * N @ Q @ N.T
    Gamma = separate + 3 / 2 * (M @ Q @ N.T + N @ Q @ M.T)
    limit = _predict_limit(H, Gamma, K)

    _plot_covariance(left, run, T, exact, limit)
    left.legend()
    right.loglog(T, np.linalg.matrix_norm(summary.Gamma - Gamma), "o-", label=r"$\Gamma_T$")
    right.loglog(T, np.linalg.matrix_norm(summary.K - K), "o-", label="$K_T$")
    right.set(xlabel="T", ylabel="distance from the limit")
    right.legend()

    row = np.searchsorted(T, steps)
    unmixed = Rival("M and N act on independent noise", separate[_UPPER])
    unmixed_limit = Rival(unmixed.name, _predict_limit(H, separate, K)[_UPPER])
    one_loading = Rival("M alone", M.ravel())
    Gammas, Ks = summary.Gamma[:, *_UPPER].T, summary.K.reshape(len(T), -1).T
    covariances = exact[:, *_UPPER].T
    return [
        # Both gaps are of order log T / T.
        TendsTo("K_T", Ks, K.ravel(), horizons=T, rate=0.75, rival=one_loading),
        TendsTo("Γ_T", Gammas, Gamma[_UPPER], horizons=T, rate=0.75, rival=unmixed),
        Equal(
            "simulated Γ_T",
            run.error_sum_cov[_UPPER],
            Gammas[:, row],
            se=run.error_sum_cov_se[_UPPER],
            rival=unmixed,
        ),
        Equal(
            "simulated T Cov",
            run.scaled_cov[_UPPER],
            covariances[:, row],
            se=run.scaled_cov_se[_UPPER],
            rival=unmixed_limit,
        ),
        TendsTo(
            "exact T Cov",
            covariances,
            limit[_UPPER],
            horizons=T,
            rate=1 - UNIT_ALPHA,
            rival=unmixed_limit,
        ),
    ]


@share
def sweep_correlations(lab: Lab) -> tuple[xr.Dataset, np.ndarray]:
    """A running mean's sweep over C0, and its exact T Var(θ̄) for each C0 and horizon."""

    def build(C0: float) -> vce.Problem:
        return build_problem(vce.RunningMean(), noise=vce.GaussianNoise(C0=C0))

    results = lab.sweep("correlated", build, {"C0": CORRELATIONS})
    return results, compute_variances(map(build, CORRELATIONS), lab.horizons)


@claim(
    "The cross terms count",
    r"\Sigma_\mathrm{eff} = S + 2Q + 2C_0 \quad \text{for a running mean, with } p = q = 1",
)
def check_cross_terms(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Correlation between the fresh noise and the error's innovations moves the variance either
    way. An interval that drops the cross terms is too short for C0 > 0, and wasteful for C0 < 0.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, a running mean, and C0 from −1 to 1.
    """
    results, exact = sweep_correlations(lab)
    final = results.isel(t=-1, i=0, j=0)
    variance, se = final.scaled_cov.values, final.scaled_cov_se.values

    def imply_coverage(variance: np.ndarray) -> np.ndarray:
        return 2 * stats.norm.cdf(1.96 * np.sqrt(3 / variance)) - 1

    draw_band(left, CORRELATIONS, variance, se, "simulated, and exact", line=exact[:, lab.end])
    left.axhline(3, label="with no cross terms", **REFERENCE)
    left.set(xlabel="C0", ylabel="T × variance of the average")
    left.legend()
    coverage = imply_coverage(variance)
    draw_band(right, CORRELATIONS, coverage, imply_coverage(variance - se) - coverage)
    right.axhline(0.95, **REFERENCE)
    right.set(xlabel="C0", ylabel="implied coverage of a 95% interval without them")

    dropped = Rival("no cross terms", 3)
    return compare_variances(lab, final, exact, 3 + 2 * CORRELATIONS, 1 - UNIT_ALPHA, dropped)


# The setting of the two identities.
_ALPHA, _D, _CURVATURE = 0.75, 0.5, 2.0
_GAIN = vce.HarmonicGain(2.0)


class Sums(NamedTuple):
    """One path's sums at time t. The decomposition's end at T = t − 1, as it needs θ_{T+1}."""

    e: Array = 0.0  # this and the next two are the latest values
    b: Array = 0.0
    xi: Array = 0.0
    deviations: Array = 0.0
    interior: Array = 0.0  # √T A_T, but for its term in e_{T+1}
    edges: Array = 0.0  # √T A_T
    noise: Array = 0.0  # of ξ_{t+1} + b_t
    mispaired: Array = 0.0  # of ξ_t + b_t
    remainders: Array = 0.0
    errors: Array = 0.0  # this and the next two end at t
    weighted: Array = 0.0  # of k_{T,s} ε_s
    innovations: Array = 0.0


@share
def _simulate_sums(lab: Lab) -> vce.Run:
    """A run whose accumulator is a `Sums`."""
    objective = vce.Objective(
        lambda theta: (theta**2 + (jnp.sin(theta) - theta) / 2).sum(), minimizer=0.0
    )
    column_sums = jnp.asarray(vce.column_sums(_GAIN, lab.scale.steps))

    def invert_step(t: Array) -> Array:
        """1/η_t, and 0 before the first step."""
        return jnp.maximum(t, 0) ** _ALPHA / _D

    def update(sums: Sums, step: vce.Step) -> Sums:
        T = step.t - 1
        e, b, xi, eps = step.theta[0], step.b[0], step.xi[0], step.eps[0]
        interior = sums.interior + (invert_step(T) - invert_step(T - 1)) * sums.e
        remainder = objective.grad(sums.e[None])[0] - _CURVATURE * sums.e
        used = jnp.where(T > 0, xi, 0)  # No update uses ξ_1.
        return Sums(
            e=e,
            b=b,
            xi=xi,
            deviations=sums.deviations + sums.e,
            interior=interior,
            edges=interior - invert_step(T) * e,
            noise=sums.noise + used + sums.b,
            mispaired=sums.mispaired + sums.xi + sums.b,
            remainders=sums.remainders + remainder,
            errors=sums.errors + b,
            weighted=sums.weighted + column_sums[T.astype(int)] * eps,
            innovations=sums.innovations + eps,
        )

    def square_terms(path: vce.Snapshot) -> dict:
        names = "noise", "edges", "remainders"
        return {name: getattr(path.accumulated, name) ** 2 / path.t for name in names}

    step_size = vce.StepSize(_D, _ALPHA)
    return lab.simulate(
        build_problem(_GAIN, objective=objective, step_size=step_size, theta1=1.0),
        paths=lab.scale.paths // 16,
        dtype="float64",
        accumulator=vce.Accumulator(Sums(), update),
        statistic=square_terms,
    )


@claim(
    "The swap of sums",
    r"\sum_{t \leq T} b_t = \sum_{s \leq T} K_{T,s}\,\varepsilon_s, \qquad K_{T,s}"
    r" = \sum_{t=s}^{T} W_{t,s}",
)
def check_swap_of_sums(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The total error is a weighted sum of independent innovations. Its variance is set by the
    column sums K, and not by how small each error is.

    The gain 2/t, with Q = 1.
    """
    sums = _simulate_sums(lab).accumulated

    sides = {"weighted by K": sums.weighted, "each counted once": sums.innovations}
    plot_identity(left, sums.errors, sides, "sum of the errors")
    vce.plot_kernel(_GAIN, lab.scale.steps, ax=right)
    right.axhline(1, **REFERENCE)

    once = Rival("each innovation counted once", sums.innovations)
    return [Equal("the sum, on each path", sums.errors, sums.weighted, rival=once)]


@claim(
    "The exact decomposition",
    r"\frac{H}{\sqrt{T}} \sum_{t \leq T} e_t = A_T"
    r" - \frac{1}{\sqrt{T}} \sum_{t \leq T} (\xi_{t+1} + b_t)"
    r" - \frac{1}{\sqrt{T}} \sum_{t \leq T} r_t",
    r"A_T = \frac{1}{\sqrt{T}} \left[\frac{e_1}{\eta_1} - \frac{e_{T+1}}{\eta_T}"
    r" + \sum_{t=2}^{T} \left(\frac{1}{\eta_t} - \frac{1}{\eta_{t-1}}\right) e_t\right],"
    r" \qquad r_t = \nabla F(\theta_t) - H e_t",
)
def check_decomposition(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Summation by parts splits the average into edge terms, the noise with the error, and a
    Taylor remainder. The first vanishes like T^((α−1)/2) and the last like T^(1/2−α), which leaves
    the middle one.

    F = θ² + (sin θ − θ)/2, so H = 2; S = Q = 1, the gain 2/t, D = 0.5, α = 0.75, θ₁ = 1.
    """
    run = _simulate_sums(lab)
    sums, history = run.accumulated, run.history
    squares, squares_se = history.statistic, history.statistic_se
    total = _CURVATURE * sums.deviations
    small_terms = sums.edges - sums.remainders

    sides = {"all three terms": small_terms - sums.noise, "the middle term alone": -sums.noise}
    plot_identity(left, total, sides, "H × sum of the deviations")
    labels = {"noise": "noise and error", "edges": "$A_T$", "remainders": "remainder"}
    for name, label in labels.items():
        draw_band(right, history.t[1:], squares[name][1:], squares_se[name][1:], label)
    right.set(xscale="log", yscale="log", xlabel="T", ylabel="mean square of the term")
    right.legend()

    def expect_to_vanish(name: str, label: str, rate: float) -> Check:
        stays = Rival("it is as large as the noise", squares["noise"][-1])
        return TendsTo(
            label, squares[name], 0, se=squares_se[name], horizons=history.t, rate=rate, rival=stays
        )

    mispaired = Rival("ξ_t in place of ξ_{t+1}", small_terms - sums.mispaired)
    return [
        Equal("the identity, on each path", total, small_terms - sums.noise, rival=mispaired),
        expect_to_vanish("edges", "the mean square of A_T", 1 - _ALPHA),
        expect_to_vanish("remainders", "the mean square of the remainder", 2 * _ALPHA - 1),
    ]


@claim(
    "The Taylor remainder is quadratic",
    r"\Vert\nabla F(\theta^* + e) - He\Vert \leq \frac{L_H}{2}\,\Vert e\Vert^2",
)
def check_taylor_remainder(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """With a Hessian whose Lipschitz constant is L_H, this holds at any distance from θ*. The
    constant is attained near θ* if the Hessian changes fastest there, as it does on the right.

    p = 2, at 72 angles and at distances from 0.01 to 100. Log cosh with the H of covariance; and
    the logistic loss of the one row (1.2, 1.6), with a ridge of 0.64.
    """
    radii = np.geomspace(0.01, 100, 41)
    angles = np.linspace(0, 2 * np.pi, 72, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    deviations = radii[:, None, None] * directions[None]
    objectives: dict[str, Any] = {
        "log cosh": vce.LogCosh(H),
        "logistic": vce.RidgeLogistic([[1.2, 1.6]], [1], ridge=0.64),
    }
    checks: list[Check] = []
    for ax, (name, objective) in zip((left, right), objectives.items(), strict=True):
        problem = build_problem(vce.NoError(), objective=objective)
        points = np.asarray(vce.minimizer(problem)) + deviations
        gradients = np.asarray(jax.jit(jax.vmap(jax.vmap(objective.grad)))(points))
        remainders = gradients - deviations @ np.asarray(vce.hessian(problem))
        sizes = np.linalg.norm(remainders, axis=2).max(axis=1) / radii**2
        bound = float(objective.curvature().lipschitz) / 2

        ax.semilogx(radii, sizes, "o-", markersize=3)
        ax.axhline(bound, label="$L_H / 2$", **REFERENCE)
        ax.set(xlabel="‖e‖", ylabel="largest ‖r‖ / ‖e‖²", title=name)
        ax.legend()
        halved = Rival("L_H / 4", bound / 2)
        checks.append(AtMost(f"‖r‖ / ‖e‖²: {name}", sizes, bound, rival=halved))
    return checks
