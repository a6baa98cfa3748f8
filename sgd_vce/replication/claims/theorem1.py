"""Theorem 1: the last iterate converges, whatever the error's history."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from matplotlib.axes import Axes

import sgd_vce as vce

from ...report.plots import REFERENCE, draw_band
from ..checks import Approximation, AtMost, Check, Equal, Rival, TendsTo
from ..lab import UNIT_ALPHA, Array, Lab, build_problem, claim, estimate_mean, list_decades, share

ALPHA, D, SIGMA2, MU = 0.7, 1.0, 2.0, 1.0
_TINY = 1e-30  # keeps a division by ‖θ‖ finite at θ = 0
_MARTINGALE = "quadratic, martingale noise"
_ADAPTED = "log cosh, adapted error"


class SidewaysNoise(vce.GaussianNoise):
    """ξ is centred given the past, with E‖ξ‖² = 2, but always at right angles to θ."""

    def innovation(self, prepared: Any, draw: Any, t: Array, theta: Array) -> tuple[Array, Array]:
        xi, eps = super().innovation(prepared, draw, t, theta)
        sideways = jnp.stack([-theta[1], theta[0]]) / jnp.sqrt(theta @ theta + _TINY)
        return xi.sum() * sideways, eps


class Adversary(vce.ErrorProcess):
    """An adapted error of size 1/√t that always pushes θ away from θ* = 0."""

    def init(self, eps: Array, theta: Array, key: Array) -> None:
        return None

    def step(self, state: None, t: Array, eps: Array, theta: Array, key: Array) -> tuple:
        return None, -theta / jnp.sqrt(t * (theta @ theta + _TINY))


class Case(NamedTuple):
    problem: vce.Problem
    run: vce.Run
    limit: float  # of t^α × MSE
    rate: float  # at which that limit arrives
    B: float | None  # if the package cannot work it out


class Watched(NamedTuple):
    """What one path has shown so far, where V is its squared error."""

    expected: Array  # E[V_{t+1} | past]
    surprise: Array  # the sum of (V − its conditional mean) / η, which is a martingale
    ratio: Array  # the largest of `expected` over its bound
    centred_ratio: Array  # the same, with the bound for an error that is centred given the past
    peaks: Array  # the largest V in each decade
    sums: Array  # of η V over each decade


def _decay(exponent: Array, t: Array) -> Array:
    return t**-exponent


def _build_in_the_plane(error: vce.ErrorProcess, **parts: Any) -> vce.Problem:
    return build_problem(error, step_size=vce.StepSize(D, ALPHA), theta1=[1.0, 1.0], **parts)


@share
def _simulate_cases(lab: Lab) -> dict[str, Case]:
    def simulate(problem: vce.Problem, curvature: float, rate: float, B: float | None) -> Case:
        run = lab.simulate(
            problem,
            paths=lab.scale.paths // 4,
            dtype="float64" if lab.scale.steps > 10**5 else "float32",  # for the watched sums
            accumulator=_watch(problem.objective, lab.scale.steps),
            trajectories=8,
        )
        return Case(problem, run, D * SIGMA2 / (2 * curvature), rate, B)

    drifting = vce.HarmonicGain(2.0, remainder=Partial(_decay, 0.5))
    martingale = _build_in_the_plane(vce.RunningMean(), noise=SidewaysNoise())
    biased = _build_in_the_plane(drifting, objective=vce.LogCosh(1.0))
    adapted = _build_in_the_plane(Adversary(), objective=vce.LogCosh(1.0))
    return {
        _MARTINGALE: simulate(martingale, curvature=1, rate=1 - ALPHA, B=2.0),
        "log cosh, with δ": simulate(biased, curvature=2, rate=1 - ALPHA, B=None),
        # This error is correlated with θ, so its cross term has half the exponent.
        _ADAPTED: simulate(adapted, curvature=2, rate=(1 - ALPHA) / 2, B=1.0),
    }


def _watch(objective: Any, steps: int) -> vce.Accumulator:
    """An accumulator whose value is a `Watched`."""
    ends = list_decades(10, steps).astype(np.float32)

    def update(seen: Watched, step: vce.Step) -> Watched:
        V = step.theta @ step.theta
        eta = D * step.t**-ALPHA
        surprise = jnp.where(step.t > 1, (V - seen.expected) / eta, 0)

        moved = step.theta - eta * (objective.grad(step.theta) + step.b)
        fresh = SIGMA2 * eta**2
        expected = moved @ moved + fresh
        bound = (1 - MU * eta / 2) * V + 3 * eta / MU * step.b @ step.b + fresh
        centred_bound = (1 - MU * eta) * V + fresh
        # The bounds say nothing until η ≤ 1/L.
        bounded = jnp.where(eta * objective.curvature().L <= 1, expected, 0)

        by_decade = jnp.where((step.t > ends / 10) & (step.t <= ends), V, 0)
        return Watched(
            expected=expected,
            surprise=seen.surprise + surprise,
            ratio=jnp.maximum(seen.ratio, bounded / bound),
            centred_ratio=jnp.maximum(seen.centred_ratio, bounded / centred_bound),
            peaks=jnp.maximum(seen.peaks, by_decade),
            sums=seen.sums + eta * by_decade,
        )

    decades = np.zeros(len(ends))
    return vce.Accumulator(Watched(0.0, 0.0, 0.0, 0.0, decades, decades), update)


@share
def _solve_quadratic(lab: Lab) -> np.ndarray:
    """The exact MSE at the horizons, for the quadratic case with i.i.d. noise."""
    problem = _build_in_the_plane(vce.RunningMean())
    return np.asarray(vce.exact_moments(problem, lab.horizons).mse_last)


@claim(
    "One step contracts, up to the error and the noise",
    r"\mathrm{E}[V_{t+1} \mid \mathcal{F}_t] \leq (1 - \mu\eta_t/2)\,V_t"
    r" + (3\eta_t/\mu)\,\Vert b_t\Vert^2 + \sigma^2\eta_t^2,"
    r" \qquad V_t = \Vert\theta_t - \theta^*\Vert^2",
)
def check_one_step(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Once η ≤ 1/L, this holds at every step of every path. The error is not centred given the
    past, so it costs half of the contraction and a term of its own.

    p = 2, σ² = 2, Q = I, D = 1, α = 0.7, θ₁ = (1, 1). A quadratic with a running mean, whose noise
    is always at right angles to θ; log cosh with the gain 2/t and δ = 1/√t; and log cosh with an
    adapted error that pushes θ outwards.
    """
    watched = {name: case.run.accumulated for name, case in _simulate_cases(lab).items()}
    surprise, se = np.transpose([estimate_mean(seen.surprise) for seen in watched.values()])
    worst = np.array([seen.ratio.max() for seen in watched.values()])
    worst_centred = np.array([seen.centred_ratio.max() for seen in watched.values()])

    for name, seen in watched.items():
        left.ecdf(seen.ratio, label=name)
        right.ecdf(seen.centred_ratio)
    for ax, bound in (left, "the bound"), (right, "the bound for a centred error"):
        ax.axvline(1, **REFERENCE)
        ax.set(xlabel=f"a path's largest E[V | past] / {bound}", ylabel="share of paths")
    left.legend()

    eta = D * np.arange(1, lab.scale.steps) ** -ALPHA
    noiseless = Rival("a conditional mean with no σ²η²", SIGMA2 * eta.sum())
    # This is rejected just where that bound's own ratio exceeds 1.
    centred = Rival("the bound for a centred error", worst / worst_centred)
    return [
        Equal(
            "V less its conditional mean, summed along a path", surprise, 0, se=se, rival=noiseless
        ),
        AtMost(
            "the conditional mean over its bound, at worst",
            worst,
            1,
            approximation=Approximation("float32", 1e-6),
            rival=centred,
        ),
    ]


@claim(
    "The bound on the mean squared error",
    r"\mathrm{E}\Vert\theta_t - \theta^*\Vert^2 \leq a_n e^{-c_0 (t^{1-\alpha} - n^{1-\alpha})}"
    r" + \frac{4D\sigma^2}{\mu}\,t^{-\alpha} + \frac{12B}{\mu^2}\,t^{-1}, \qquad t \geq n",
)
def check_mse_bound(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Each of the three terms is needed: there is a problem whose exact MSE exceeds the sum of the
    other two. The first is tight at t = n. Where H = μI, the second tends to 8 times the MSE that
    the noise causes, and the third to 12 times the error's.

    p = 2, H = 2I, D = 0.45, α = 0.6 and a running mean, so n = 42. A far start has θ₁ = (1e6, 1e6),
    S = 3I and Q = 5I. The others start at θ*, one with Q = 0 and one with S = 0.
    """
    # No constant is 1, so that a wrong power of any of them shows.
    mu, step, alpha, S, Q, n = 2.0, 0.45, 0.6, 3.0, 5.0, 42
    early = np.geomspace(n, 1000, 12).round().astype(int)
    t = np.union1d(early, lab.horizons)

    def solve(start: float, noise: vce.Noise) -> tuple[np.ndarray, vce.Theorem1Bound]:
        problem = build_problem(
            vce.RunningMean(),
            objective=vce.Quadratic(mu),
            noise=noise,
            step_size=vce.StepSize(step, alpha),
            theta1=[start, start],
        )
        return np.asarray(vce.exact_moments(problem, t).mse_last), vce.theorem1_bound(problem, t)

    cases = {  # by the term that dominates
        "transient": ("a far start", *solve(1e6, vce.GaussianNoise(S, Q))),
        "noise": ("noise alone", *solve(0.0, vce.GaussianNoise(S, 0.0))),
        "error": ("error alone", *solve(0.0, vce.GaussianNoise(0.0, Q))),
    }
    checks: list[Check] = []
    slack = {}
    for term, (name, mse, bound) in cases.items():
        value = np.asarray(bound.value)
        slack[term] = value / mse
        others = sum(np.asarray(getattr(bound, other)) for other in cases if other != term)
        # As ratios, the late and small values count as much as the early ones.
        with np.errstate(divide="ignore", invalid="ignore"):  # A wrong bound may be 0.
            needless = Rival(f"a bound with no {term} term", others / value)
            checks.append(AtMost(f"exact MSE / bound: {name}", mse / value, 1, rival=needless))
        (line,) = left.loglog(t, mse, "o-", label=name)
        left.plot(t, value, "--", color=line.get_color())
        right.loglog(t, slack[term], "o-")
    left.set(xlabel="t", ylabel="exact MSE, and its bound (dashed)")
    left.legend()
    for limit in 1, 8, 12:
        right.axhline(limit, **REFERENCE)
    right.set(xlabel="t", ylabel="bound / exact MSE")

    _, _, far = cases["transient"]
    c0 = mu * step / (2 * (1 - alpha))
    elapsed = early ** (1 - alpha) - n ** (1 - alpha)
    stated = [
        float(far.a_n) * np.exp(-c0 * elapsed),
        4 * step * (2 * S) / mu * early**-alpha,
        12 * (2 * Q) / mu**2 / early,
    ]
    terms = np.array([far.transient, far.noise, far.error])[:, np.isin(t, early)]
    tight = Rival("a tight bound", 1)
    return [
        *checks,
        Equal("each term over its formula", terms / stated, 1, rival=Rival("half of each", 2)),
        TendsTo(
            "the slack: noise alone", slack["noise"], 8, horizons=t, rate=1 - alpha, rival=tight
        ),
        TendsTo(
            "the slack: error alone", slack["error"], 12, horizons=t, rate=1 - alpha, rival=tight
        ),
    ]


@claim(
    "The noise need only be a martingale",
    r"\mathrm{E}[\xi_{t+1} \mid \mathcal{F}_t] = 0,"
    r" \qquad \mathrm{E}[\Vert\xi_{t+1}\Vert^2 \mid \mathcal{F}_t] \leq \sigma^2,"
    r" \qquad \mathrm{E}\Vert b_t\Vert^2 \leq B/t",
)
def check_martingale_noise(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The bound asks no independence of the noise or of the error: both may depend on the path.
    On the quadratic, H = μI and only the noise's direction does. Its MSE is then exactly that of
    i.i.d. noise.

    As in one-step.
    """
    cases = _simulate_cases(lab)
    checks: list[Check] = []
    for name, case in cases.items():
        history = case.run.history
        t, mse, se = history.t, history.mse_last, history.mse_last_se
        bound = vce.theorem1_bound(case.problem, t, sigma2=SIGMA2, B=case.B)
        late = t >= bound.n
        value = np.asarray(bound.value)[late]
        smaller = Rival("a bound 50 times smaller", value / 50)
        checks.append(AtMost(f"MSE: {name}", mse[late], value, se=se[late], rival=smaller))
        colour = draw_band(left, t, mse, se, name)
        left.plot(t[late], value, "--", color=colour)
    left.set(xscale="log", yscale="log", xlabel="t", ylabel="MSE, and its bound (dashed)")
    left.legend()

    history = cases[_MARTINGALE].run.history
    T = lab.horizons[: lab.end + 1]
    exact = _solve_quadratic(lab)[: lab.end + 1]
    saved = np.isin(history.t, T)
    mse, se = history.mse_last[saved], history.mse_last_se[saved]
    draw_band(right, T, mse / exact, se / exact)
    right.axhline(1, **REFERENCE)
    right.set(xscale="log", xlabel="t", ylabel="MSE with martingale noise / with i.i.d. noise")

    halved = Rival("noise in one direction counts half", exact / 2)
    return [*checks, Equal("MSE against that of i.i.d. noise", mse, exact, se=se, rival=halved)]


@claim(
    "The rate is that of SGD with no error",
    r"t^{\alpha}\,\mathrm{E}\Vert\theta_t - \theta^*\Vert^2 \to D\,\mathrm{tr}\,\Sigma,"
    r" \qquad H\Sigma + \Sigma H = S",
)
def check_rate(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """An error of mean square B/t is of lower order than the noise. The MSE falls like t^−α, with
    the constant of ordinary SGD, on a nonlinear objective too.

    As in one-step.
    """
    cases = _simulate_cases(lab)
    t, T = cases[_MARTINGALE].run.history.t, lab.horizons
    scaled = np.array([case.run.history.mse_last * t**ALPHA for case in cases.values()])
    se = np.array([case.run.history.mse_last_se * t**ALPHA for case in cases.values()])
    limits = np.array([case.limit for case in cases.values()])
    exact = _solve_quadratic(lab) * T**ALPHA

    for row, name in enumerate(cases):
        colour = draw_band(left, t, scaled[row], se[row], name)
        left.axhline(limits[row], color=colour, linestyle=":")
    left.set(xscale="log", yscale="log", xlabel="t", ylabel=r"$t^\alpha$ × MSE")
    left.legend()
    gaps = exact - limits[0]
    right.loglog(T, gaps, "o-", label="exact, for the quadratic")
    right.loglog(T, gaps[0] * (T / T[0]) ** (ALPHA - 1), label=r"$t^{\alpha-1}$", **REFERENCE)
    right.set(xlabel="t", ylabel="gap to the limit")
    right.legend()

    rates = [case.rate for case in cases.values()]
    faster = Rival("a rate faster than t^−α", 0)
    doubled = Rival("S + Q in place of S", 2 * limits[0])
    return [
        TendsTo("simulated t^α MSE", scaled, limits, se=se, horizons=t, rate=rates, rival=faster),
        TendsTo("exact t^α MSE", exact, limits[0], horizons=T, rate=1 - ALPHA, rival=doubled),
    ]


@claim("The weighted squared errors are summable", r"\sum_t \eta_t V_t < \infty")
def check_summable(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The steps alone have an infinite sum, so V must tend to 0. Each decade adds 10^(1−2α) times
    what the one before did, so the decades form a geometric series, on the worst path too.

    As in one-step.
    """
    cases = _simulate_cases(lab)
    T = list_decades(10, lab.scale.steps)
    sums = np.stack([case.run.accumulated.sums for case in cases.values()], axis=1)
    mean, se = estimate_mean(sums)
    worst = sums.max(axis=0)
    # The integral of η_t × limit × t^−α from T/10 to T is this, times T^−exponent.
    exponent = 2 * ALPHA - 1
    limits = np.array([D * case.limit * (10**exponent - 1) / exponent for case in cases.values()])

    for row, name in enumerate(cases):
        colour = draw_band(left, T, mean[row], se[row], name)
        left.plot(T, limits[row] * T**-exponent, ":", color=colour)
        right.loglog(T, worst[row], "o-")
    left.set(xscale="log", yscale="log", ylabel="mean sum of ηV over the decade; limit dotted")
    right.set(ylabel="the largest such sum of any path")
    for ax in left, right:
        ax.set(xlabel="end of the decade")
    left.legend()

    return [
        TendsTo(
            "T^(2α−1) × a decade's mean sum",
            mean * T**exponent,
            limits,
            se=se * T**exponent,
            horizons=T,
            rate=[case.rate for case in cases.values()],
            rival=Rival("sums that fall faster", 0),
        ),
        TendsTo(
            "a decade's sum, on the worst path",
            worst,
            0,
            horizons=T,
            rate=exponent,
            rival=Rival("each decade adds as much", worst[:, 1]),
        ),
    ]


@claim("Every path converges", r"\theta_t \to \theta^* \quad \text{almost surely}")
def check_paths_converge(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Not only the mean: the largest squared error of any path, at any time in a decade, tends to
    0. It is of order t^−α but for a logarithm, so the check allows t^−0.6.

    As in one-step.
    """
    cases = _simulate_cases(lab)
    T = list_decades(10, lab.scale.steps)
    worst = np.array([case.run.accumulated.peaks.max(axis=0) for case in cases.values()])

    vce.plot_trajectories(cases[_ADAPTED].run, ax=left)
    right.loglog(T, worst.T, "o-", label=list(cases))
    right.set(xlabel="end of the decade", ylabel="largest squared error of any path")
    right.legend()

    stalled = Rival("a floor, as with a constant step", worst[:, 1])
    return [TendsTo("the worst path", worst, 0, horizons=T, rate=0.6, rival=stalled)]


@claim(
    "A slower error sets the rate",
    r"\mathrm{E}\Vert b_t\Vert^2 \leq B\,t^{-\beta} \;\Rightarrow\;"
    r" \mathrm{E}\Vert\theta_t - \theta^*\Vert^2 = O(t^{-\alpha} + t^{-\beta})",
)
def check_slow_error(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """For β < 1, the bound's last term becomes 12B/μ² · t^−β. A deterministic error attains that
    order: θ follows −δ/H, so for β < α the MSE is t^−β in the limit. It lags a little, so the
    constant cannot be 1.

    H = D = 1, S = 0.01, α = 0.6, θ₁ = θ*, and b = δ = t^(−β/2) with β = 0.1, 0.2 and 0.3.
    """
    betas, T = np.array([0.1, 0.2, 0.3]), lab.horizons

    def solve(beta: float) -> tuple[Array, Array, Array]:
        error = vce.NoError(remainder=vce.Smooth(Partial(_decay, beta / 2)))
        problem = build_problem(error, noise=vce.GaussianNoise(0.01))
        return (
            vce.exact_moments(problem, T).mse_last,
            vce.mse_bound(problem, T, B=1.0, beta=beta),
            vce.mse_bound(problem, T, B=1.0, beta=1.0),
        )

    mse, bound, usual_bound = np.stack([np.array(solve(beta)) for beta in betas], axis=1)
    scaled = mse * T ** betas[:, None]

    left.loglog(T, mse.T, "o-", label=[f"β = {beta}" for beta in betas])
    left.set_prop_cycle(None)
    left.loglog(T, bound.T, "--")
    left.set(xlabel="t", ylabel="exact MSE, and its bound (dashed)")
    left.legend()
    right.semilogx(T, scaled.T, "o-")
    right.axhline(1, **REFERENCE)
    right.set(xlabel="t", ylabel=r"$t^\beta$ × exact MSE")

    rates = np.minimum(UNIT_ALPHA - betas, 1 - UNIT_ALPHA)
    unchanged = Rival("the bound for β = 1", usual_bound)
    faster = Rival("a rate faster than t^−β", 0)
    tight = Rival("a tight bound", 1)
    return [
        AtMost("exact MSE against its bound", mse, bound, rival=unchanged),
        TendsTo("exact t^β MSE", scaled, 1, horizons=T, rate=rates, rival=faster),
        TendsTo("the slack", bound / mse, 12, horizons=T, rate=rates, rival=tight),
    ]
