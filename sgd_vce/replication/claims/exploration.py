"""Past the theorems: measurements with no predictions, and so with no verdicts."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

import sgd_vce as vce

from ...report.plots import PALETTE, REFERENCE, draw_band
from ..checks import Check
from ..lab import UNIT_ALPHA, Lab, build_problem, claim, estimate_mean
from ..published import DISCOUNT, Garnet

_GAINS = {
    "running mean": vce.HarmonicGain(1.0),
    "c = 0.6": vce.HarmonicGain(0.6),
    "c = 4": vce.HarmonicGain(4.0),
    "a = 1, ρ = 0.55": vce.PowerGain(1.0, 0.55),
    "a = 0.2, ρ = 0.9": vce.PowerGain(0.2, 0.9),
}


@claim("Which gain wins at which horizon")
def explore_gains_by_horizon(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Both power gains have the best limit, 2. One is near it after a thousand steps, and the other
    is the worst of all at any horizon that one would run. For the last iterate, the order differs.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*. All values are exact.
    """
    T = np.unique(np.geomspace(10, lab.scale.exact_steps, 41).round())
    for name, gain in _GAINS.items():
        exact = vce.exact_moments(build_problem(gain), T)
        left.loglog(T, T * exact.mse_average)
        right.loglog(T, T**UNIT_ALPHA * exact.mse_last, label=name)
    left.axhline(2, **REFERENCE)
    left.set(xlabel="T", ylabel="T × MSE of the average")
    right.set(xlabel="T", ylabel=r"$T^\alpha$ × MSE of the last iterate")
    right.legend()
    return []


@claim("When the limit arrives")
def explore_horizons(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """From this T on, T × MSE of the average stays within 10% of its limit. The power gains all
    have the best limit, and take from hundreds of steps to reach it to more than 1e15, which is
    shown blank. The gain c/t is slowest near c = 1/2, where its limit grows without bound.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*. All values are exact.
    """

    def find_horizon(gain: vce.ErrorProcess) -> float:
        return vce.horizon(build_problem(gain))

    sizes, exponents = [0.05, 0.2, 1], [0.55, 0.7, 0.9]
    logs = np.log10([[find_horizon(vce.PowerGain(a, rho)) for rho in exponents] for a in sizes])
    image = left.imshow(logs, origin="lower", aspect="auto", vmin=2, vmax=15)
    for (row, column), log in np.ndenumerate(logs):
        if np.isfinite(log):
            left.text(column, row, f"{log:.1f}", ha="center", color="white" if log < 9 else "black")
    left.set_xticks(range(len(exponents)), map(str, exponents))
    left.set_yticks(range(len(sizes)), map(str, sizes))
    left.set(xlabel="ρ", ylabel="a")
    left.grid(False)
    left.figure.colorbar(image, ax=left, label="log₁₀ of the horizon")

    gains = [0.55, 0.6, 0.75, 1, 2, 4]
    right.semilogy(gains, [find_horizon(vce.HarmonicGain(c)) for c in gains], "o-")
    right.set(xlabel="c", ylabel="horizon of the gain c/t")
    return []


@claim("Across the line ρ = 2α − 1")
def explore_across_the_line(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Theorem 2 covers the cells above the line, where T × MSE tends to 2. At this horizon nothing
    changes abruptly on crossing it. What costs is an exponent near 1, on either side.

    H = S = Q = D = 1, θ₁ = θ*, and the power gain with a = 1.
    """
    first, spacing = 0.55, 0.05
    values = (first + spacing * np.arange(9)).round(2)
    axes = {"error.rho": values, "step_size.alpha": values}
    problem = build_problem(vce.PowerGain(1.0, 0.6))
    results = lab.sweep("line", problem, axes, paths=lab.scale.paths // 16)

    vce.plot_heat_map(results, "mse_average", power=1, ax=left)
    # The heat map's coordinates count its cells.
    alpha = np.array([0.75, 1.0])
    x, y = (alpha - first) / spacing, (2 * alpha - 1 - first) / spacing
    left.autoscale(False)
    left.plot(x, y, color=PALETTE[1], linewidth=2, label="ρ = 2α − 1")
    left.set(xlabel="α", ylabel="ρ")
    left.legend(loc="lower left")

    every_other = results.isel({"step_size.alpha": slice(None, None, 2)})
    vce.plot_axis(every_other, "error.rho", "mse_average", power=1, ax=right)
    right.axhline(2, **REFERENCE)
    right.set(xlabel="ρ")
    return []


@claim("How often the usual intervals cover")
def explore_coverage(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The textbook interval ignores the error, and S + Q counts it once, which is right for the
    power gain and too little for the running mean. Those use the true variances. Random scaling
    estimates its own, and assumes partial sums that are Brownian, as a running mean's are not.

    H = S = D = 1, α = 0.6, θ₁ = θ*, with a running mean and with the gain t^−0.6.
    """
    sizes = np.array([0.01, 0.1, 0.3, 1, 3, 10])
    scaling = vce.Accumulator(vce.RandomScaling.empty(1), lambda sums, step: sums.add(step.theta))

    def plot_coverage(ax: Axes, rho: float, multiples: dict[str, int]) -> None:
        """For random scaling, and for the variances S + multiple × Q."""
        runs = []
        for Q in sizes:
            problem = build_problem(vce.PowerGain(1.0, rho), noise=vce.GaussianNoise(1.0, Q))
            runs.append(lab.simulate(problem, paths=lab.scale.paths // 4, accumulator=scaling))
        intervals = np.hstack([run.accumulated.conf_int() for run in runs])
        covered = (intervals[..., 0] < 0) & (intervals[..., 1] > 0)
        draw_band(ax, sizes, *estimate_mean(covered), "random scaling")
        averages = np.hstack([run.average for run in runs])
        for name, multiple in multiples.items():
            reach = 1.96 * np.sqrt((1 + multiple * sizes) / lab.scale.steps)
            draw_band(ax, sizes, *estimate_mean(abs(averages) <= reach), name)
        ax.axhline(0.95, **REFERENCE)
        ax.set(xscale="log", xlabel="Q / S", ylabel="coverage of a 95% interval", ylim=(0.25, 1))
        ax.legend()

    # As the power gain with ρ = 1, the running mean shares the other's program.
    plot_coverage(left, 1.0, {"textbook, S": 0, "S + Q": 1, "S + 2Q": 2})
    left.set(title="running mean")
    plot_coverage(right, 0.6, {"textbook, S": 0, "S + Q": 1})
    right.set(title="power gain")
    return []


@claim("Intervals from copies of the iteration")
def explore_copies(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Each copy has its own running mean, so these intervals allow for the error without knowing of
    it. The bootstrap is as short as the oracle's interval, and steps 100 copies for that. The t
    statistic and HulC share the rows among six runs, and are longer.

    H = S = D = 1, α = 0.6, θ₁ = θ*, and a running mean.
    """
    intervals = ["sandwich", "bootstrap", "t_statistic", "hulc", "oracle"]
    problem, axes = build_problem(vce.RunningMean()), {"noise.Q": [0.1, 1, 3, 10]}
    paths = lab.scale.paths // 32
    results = lab.sweep("copies", problem, axes, paths=paths, intervals=intervals, save_at=[])
    for ax, name in (left, "coverage"), (right, "length"):
        vce.plot_axis(results, "noise.Q", name, ax=ax)
    left.axhline(0.95, **REFERENCE)
    return []


@claim("Momentum, and TD with centred rewards")
def explore_other_methods(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Both show the same effect. With a running mean plugged in, the intervals that ignore it
    fall short, and the corrected one stays near its level. Momentum changes nothing. TD converges
    so slowly that the limit's "effective" interval falls short too.

    Left: the intercept of a regression on a feature that a running mean centres, with slope 2 and
    η_t = 0.5 t^−0.6. Right: the first value of tabular TD(0) with centred rewards, on the process
    of the outside TD result, with η_t = 4 t^−0.55. Both start at θ*.
    """

    def plot_coverage(ax: Axes, name: str, problem: Any, axis: str, values: list[float]) -> None:
        intervals = ["sandwich", "random_scaling", "effective", "corrected"]
        paths = lab.scale.paths // 32
        axes = {axis: values}
        results = lab.sweep(name, problem, axes, paths=paths, intervals=intervals, save_at=[])
        vce.plot_axis(results, axis, "coverage", ax=ax)
        ax.axhline(0.95, **REFERENCE)

    regression = vce.DataProblem(
        vce.CentredRegression(),
        vce.LinearRows([2.0]),
        vce.StepSize(0.5, 0.6),
        theta1=[0, 2],
        method=vce.Momentum(0.0),
    )
    plot_coverage(left, "momentum", regression, "method.beta", [0, 0.5, 0.9, 0.97])

    garnet = Garnet.read()
    mean_reward = (garnet.joint.sum(axis=2) * garnet.rewards).sum()
    values = garnet.values - mean_reward / (1 - DISCOUNT)
    td = vce.DataProblem(
        vce.TD(DISCOUNT, centred=True),
        garnet.rows(),
        vce.StepSize(4, 0.55),
        theta1=values,
        error=vce.HarmonicGain(1.0),
        truth=values,
    )
    plot_coverage(right, "td", td, "error.c", [1, 2, 4])
    return []
