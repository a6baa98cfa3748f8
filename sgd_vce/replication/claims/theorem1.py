"""Theorem 1: the last iterate converges, whatever the error's history."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from matplotlib.axes import Axes

import sgd_vce as vce

from ...core.arrays import Array
from ...report.plots.style import REFERENCE, band
from ..checks import AtMost, Check, Equal, Rival, TendsTo
from ..lab import Lab, claim, decades, mean_and_se, shared, unit_problem

ALPHA, D, SIGMA2, MU = 0.7, 1.0, 2.0, 1.0


class Adversary(vce.ErrorProcess):
    """An adapted error of size 1/√t that always pushes θ away from θ* = 0."""

    def init(self, eps: Array, theta: Array, key: Array) -> None:
        return None

    def step(self, state: None, t: Array, eps: Array, theta: Array, key: Array) -> tuple:
        return None, -theta / jnp.sqrt(t * (theta @ theta + 1e-30))


class BoundCase(NamedTuple):
    problem: vce.Problem
    run: vce.Run
    known: dict[str, float]  # constants that cannot be worked out
    curvature: float  # at θ*


def _power(exponent: Array, t: Array) -> Array:
    return t**-exponent


@shared
def _cases(lab: Lab) -> dict[str, BoundCase]:
    def case(
        objective: Any, error: vce.ErrorProcess, curvature: float, **known: float
    ) -> BoundCase:
        parts = {"objective": objective, "step_size": vce.StepSize(D, ALPHA), "theta1": [1.0, 1.0]}
        problem, watch = unit_problem(error, **parts), _watching(objective, lab.scale.steps)
        dtype = "float64" if lab.scale.steps > 10**5 else "float32"  # for the accumulator's sum
        paths = lab.scale.paths // 4
        run = lab.simulate(problem, paths=paths, dtype=dtype, accumulator=watch, trajectories=8)
        return BoundCase(problem, run, known, curvature)

    drifting = vce.HarmonicGain(2.0, remainder=Partial(_power, 0.5))
    return {
        "quadratic": case(vce.Quadratic(1.0), vce.RunningMean(), 1),
        "log cosh, with δ": case(vce.LogCosh(1.0), drifting, 2),
        "log cosh, adapted": case(vce.LogCosh(1.0), Adversary(), 2, B=1.0),
    }


def _watching(objective: Any, steps: int) -> vce.Accumulator:
    """E[V_{t+1} | past] against its bound and against V_{t+1}, and each decade's worst V."""
    ends = decades(10, steps).astype(np.float32)

    def update(seen: dict, step: vce.Step) -> dict:
        V, eta = step.theta @ step.theta, D * step.t**-ALPHA
        moved = step.theta - eta * (objective.grad(step.theta) + step.b)
        expected, fresh = moved @ moved + SIGMA2 * eta**2, SIGMA2 * eta**2
        bound = (1 - MU * eta / 2) * V + 3 * eta / MU * step.b @ step.b + fresh
        applies = eta * objective.curvature().L <= 1
        ratios = jnp.stack([expected / bound, expected / ((1 - MU * eta) * V + fresh)])
        inside = (step.t > ends / 10) & (step.t <= ends)
        return {
            "expected": expected,
            "surprise": seen["surprise"] + jnp.where(step.t > 1, (V - seen["expected"]) / eta, 0),
            "ratios": jnp.maximum(seen["ratios"], jnp.where(applies, ratios, 0)),
            "worst": jnp.maximum(seen["worst"], jnp.where(inside, V, 0)),
        }

    zeros = {"expected": 0.0, "surprise": 0.0, "ratios": np.zeros(2), "worst": np.zeros(len(ends))}
    return vce.Accumulator(zeros, update)


@claim(
    "One step contracts, up to the error and the noise",
    r"\mathrm{E}[V_{t+1} \mid \mathcal{F}_t] \leq (1 - \mu\eta_t/2)\,V_t"
    r" + (3\eta_t/\mu)\,\Vert b_t\Vert^2 + \sigma^2\eta_t^2,"
    r" \qquad V_t = \Vert\theta_t - \theta^*\Vert^2",
)
def one_step(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Once η ≤ 1/L, this holds at every step of every path. The error is not centred given the
    past, so it costs half of the contraction and a term of its own.

    p = 2, S = Q = I, D = 1, α = 0.7, θ₁ = (1, 1). A quadratic with a running mean; log cosh with
    the gain 2/t and δ = 1/√t; and log cosh with an adapted error that pushes θ outwards.
    """
    seen = {name: case.run.accumulated for name, case in _cases(lab).items()}
    surprise, se = np.transpose([mean_and_se(each["surprise"]) for each in seen.values()])
    worst = np.array([each["ratios"].max(axis=0) for each in seen.values()])
    for name, each in seen.items():
        for ax, ratios in zip((left, right), each["ratios"].T, strict=True):
            ax.ecdf(ratios, label=name)
    for ax, bound in (left, "the bound"), (right, "the bound for a centred error"):
        ax.axvline(1, **REFERENCE)
        ax.set(xlabel=f"a path's largest E[V | past] / {bound}", ylabel="share of paths")
    left.legend()
    # That bound fails just where its own ratio, the second, exceeds 1.
    centred = Rival("the bound for a centred error", worst[:, 0] / worst[:, 1])
    return [
        Equal("V less its conditional mean, summed along a path", surprise, 0, se=se),
        AtMost(
            "the conditional mean over its bound, at worst",
            worst[:, 0],
            1,
            approximation=("float32", 1e-6),
            rival=centred,
        ),
    ]


@claim(
    "The bound on the mean squared error",
    r"\mathrm{E}\Vert\theta_t - \theta^*\Vert^2 \leq a_n e^{-c_0 (t^{1-\alpha} - n^{1-\alpha})}"
    r" + \frac{4D\sigma^2}{\mu}\,t^{-\alpha} + \frac{12B}{\mu^2}\,t^{-1}, \qquad t \geq n",
)
def mse_bound(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """It holds for any adapted error with E‖b‖² ≤ B/t. It is not tight: where H = μI, it tends to
    8 times the truth.

    As in one-step.
    """
    checks: list[Check] = []
    for name, (problem, run, known, _) in _cases(lab).items():
        t, mse, se = run.history.t, run.history.mse_last, run.history.mse_last_se
        bound = vce.theorem1_bound(problem, t, **known)
        late = t >= bound.n
        left.plot(t[late], bound.value[late], "--", color=band(left, t, mse, se, name))
        checks.append(AtMost(f"MSE: {name}", mse[late], bound.value[late], se=se[late]))
    left.set(xscale="log", yscale="log", xlabel="t", ylabel="MSE, and its bound (dashed)")
    left.legend()

    (problem, run, *_), T = _cases(lab)["quadratic"], lab.horizons[1:]
    exact = vce.exact_moments(problem, np.union1d(T, lab.scale.steps)).mse_last
    at_end, exact = exact[np.searchsorted(T, lab.scale.steps)], exact[-len(T) :]
    slack = vce.mse_bound(problem, T) / exact
    right.semilogx(T, slack, "o-")
    right.axhline(8, **REFERENCE)
    right.set(xlabel="t", ylabel="bound / exact MSE, for the quadratic", ylim=(0, 10))
    tight = Rival("a tight bound", 1)
    return [
        *checks,
        Equal("MSE against its exact value", run.mse_last, at_end, se=run.mse_last_se),
        TendsTo("the slack", slack, 8, horizons=T, rate=1 - ALPHA, rival=tight),
    ]


@claim(
    "The rate is that of SGD with no error",
    r"t^{\alpha}\,\mathrm{E}\Vert\theta_t - \theta^*\Vert^2 \to D\,\mathrm{tr}\,\Sigma,"
    r" \qquad H\Sigma + \Sigma H = S",
)
def rate(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """An error of mean square B/t is of lower order than the noise. The MSE falls like t^−α, with
    the constant of ordinary SGD, on a nonlinear objective too.

    As in one-step.
    """
    cases, T = _cases(lab), lab.horizons
    limits = np.array([D * SIGMA2 / (2 * case.curvature) for case in cases.values()])
    t = (history := cases["quadratic"].run.history).t
    scaled, se = (
        np.array([getattr(case.run.history, name) * t**ALPHA for case in cases.values()])
        for name in ("mse_last", "mse_last_se")
    )
    for name, values, errors, limit in zip(cases, scaled, se, limits, strict=True):
        left.axhline(limit, color=band(left, history.t, values, errors, name), linestyle=":")
    left.set(xscale="log", yscale="log", xlabel="t", ylabel=r"$t^\alpha$ × MSE")
    left.legend()
    exact = vce.exact_moments(cases["quadratic"].problem, T).mse_last * T**ALPHA
    right.loglog(T, exact - limits[0], "o-", label="exact, for the quadratic")
    right.loglog(
        T, (exact[0] - limits[0]) * (T / T[0]) ** (ALPHA - 1), label=r"$t^{\alpha-1}$", **REFERENCE
    )
    right.set(xlabel="t", ylabel="gap to the limit")
    right.legend()
    # The adversary's push is correlated with θ, so its cross term has half the exponent.
    rates, late = (1 - ALPHA) / np.array([1, 1, 2]), t >= 10
    faster, doubled = (
        Rival("a rate faster than t^−α", 0),
        Rival("S + Q in place of S", 2 * limits[0]),
    )
    return [
        TendsTo(
            "simulated t^α MSE",
            scaled[:, late],
            limits,
            se=se[:, late],
            horizons=t[late],
            rate=rates,
            rival=faster,
        ),
        TendsTo("exact t^α MSE", exact, limits[0], horizons=T, rate=1 - ALPHA, rival=doubled),
    ]


@claim("Every path converges", r"\theta_t \to \theta^* \quad \text{almost surely}")
def paths_converge(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Not only the mean: the largest squared error of any path, at any time in a decade, tends to
    0. It is of order t^−α but for a logarithm, so the check allows t^−0.6.

    As in one-step.
    """
    cases, ends = _cases(lab), decades(10, lab.scale.steps)
    vce.plot_trajectories(cases["log cosh, adapted"].run, ax=left)
    worst = np.array([case.run.accumulated["worst"].max(axis=0) for case in cases.values()])
    for name, values in zip(cases, worst, strict=True):
        right.loglog(ends, values, "o-", label=name)
    right.set(xlabel="end of the decade", ylabel="largest squared error of any path")
    right.legend()
    stalled = Rival("a floor, as with a constant step", worst[:, 1])
    return [TendsTo("the worst path", worst, np.zeros(3), horizons=ends, rate=0.6, rival=stalled)]


@claim(
    "A slower error sets the rate",
    r"\mathrm{E}\Vert b_t\Vert^2 \leq B\,t^{-\beta} \;\Rightarrow\;"
    r" \mathrm{E}\Vert\theta_t - \theta^*\Vert^2 = O(t^{-\alpha} + t^{-\beta})",
)
def slow_error(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """For β < 1, the bound's last term becomes 12B/μ² · t^−β. A deterministic error attains that
    order: θ follows −δ/H, so for β < α the MSE is t^−β in the limit.

    H = S = D = 1, α = 0.6, θ₁ = θ*, and b = δ = t^(−β/2) with β = 0.1, 0.2 and 0.3.
    """

    def build(beta: float) -> vce.Problem:
        return unit_problem(vce.NoError(remainder=vce.Smooth(Partial(_power, beta / 2))))

    betas, T = np.array([0.1, 0.2, 0.3]), lab.horizons
    results = lab.sweep("slow-error", build, {"beta": betas}, paths=lab.scale.paths // 4)
    final, times = results.isel(t=-1), np.union1d(T, lab.scale.steps)
    bounds = [vce.mse_bound(build(beta), lab.scale.steps, B=1.0, beta=beta) for beta in betas]
    exact = np.array([vce.exact_moments(build(beta), times).mse_last for beta in betas])
    scaled = exact * times ** betas[:, None]
    vce.plot_history(results, "mse_last", ax=left)
    for beta, values in zip(betas, scaled, strict=True):
        right.semilogx(times, values, "o-", label=f"beta = {beta}")
    right.axhline(1, **REFERENCE)
    right.set(xlabel="t", ylabel=r"$t^\beta$ × exact MSE")
    unchanged = Rival(
        "the bound for β = 1", vce.mse_bound(build(0.1), lab.scale.steps, B=1.0, beta=1.0)
    )
    at_end, se = exact[:, np.searchsorted(times, lab.scale.steps)], final.mse_last_se
    return [
        AtMost("MSE against its bound", final.mse_last, bounds, se=se, rival=unchanged),
        Equal("MSE against its exact value", final.mse_last, at_end, se=se),
        TendsTo(
            "exact t^β MSE", scaled, np.ones(3), horizons=times, rate=np.minimum(0.6 - betas, 0.4)
        ),
    ]
