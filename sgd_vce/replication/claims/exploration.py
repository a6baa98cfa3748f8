"""Past the theorems: measurements with no predictions, and so with no verdicts."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import sgd_vce as vce

from ...report.plots.style import REFERENCE, band
from ..checks import Check
from ..lab import Lab, claim, mean_and_se, unit_problem
from ..published import DISCOUNT, Garnet

_GAINS = {
    "running mean": vce.HarmonicGain(1.0),
    "c = 0.6": vce.HarmonicGain(0.6),
    "c = 4": vce.HarmonicGain(4.0),
    "a = 1, ρ = 0.55": vce.PowerGain(1.0, 0.55),
    "a = 0.2, ρ = 0.9": vce.PowerGain(0.2, 0.9),
}


@claim("Which gain wins at which horizon")
def gains_by_horizon(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Both power gains have the best limit, 2. One is near it after a thousand steps, and the other
    is the worst of all at any horizon that one would run. For the last iterate, the order differs.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*. Dots are simulated, and lines are exact.
    """
    results = lab.sweep(
        "gains", unit_problem(vce.NoError()), {"error": _GAINS}, paths=lab.scale.paths // 4
    )
    T, results = (
        np.unique(np.geomspace(10, lab.scale.exact_steps, 41).round()),
        results.sel(t=slice(10, None)),
    )
    for name, gain in _GAINS.items():
        cell, exact, t = (
            results.sel(error=name),
            vce.exact_moments(unit_problem(gain), T),
            results.t,
        )
        for ax, estimate, power in (left, "mse_average", 1), (right, "mse_last", 0.6):
            value, se = (cell[x] * t**power for x in (estimate, f"{estimate}_se"))
            colour = band(ax, t, value, se, name, line=[])
            ax.loglog(T, getattr(exact, estimate) * T**power, color=colour, linewidth=1)
    left.axhline(2, **REFERENCE)
    left.set(xlabel="T", ylabel="T × MSE of the average")
    right.set(xlabel="T", ylabel=r"$T^\alpha$ × MSE of the last iterate")
    right.legend()
    return []


@claim("When the limit arrives")
def horizons(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """From this T on, T × MSE of the average stays within 10% of its limit. The power gains all
    have the best limit, and take from hundreds of steps to reach it to more than 1e15, which is
    shown blank. The gain c/t is slowest near c = 1/2, where its limit grows without bound.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*. All values are exact.
    """
    sizes, exponents = [0.05, 0.2, 0.5, 1], [0.55, 0.7, 0.8, 0.9]
    found = [[vce.horizon(unit_problem(vce.PowerGain(a, rho))) for rho in exponents] for a in sizes]
    image = left.imshow(logs := np.log10(found), origin="lower", aspect="auto", vmin=2, vmax=15)
    for (row, column), log in np.ndenumerate(logs):
        colour = "white" if log < 9 else "black"
        left.text(column, row, f"{log:.1f}" * (log < np.inf).item(), ha="center", color=colour)
    left.set_xticks(range(len(exponents)), map(str, exponents))
    left.set_yticks(range(len(sizes)), map(str, sizes))
    left.set(xlabel="ρ", ylabel="a")
    left.grid(False)
    left.figure.colorbar(image, ax=left, label="log₁₀ of the horizon")
    rates = [0.55, 0.6, 0.75, 1, 2, 4]
    right.semilogy(rates, [vce.horizon(unit_problem(vce.HarmonicGain(c))) for c in rates], "o-")
    right.set(xlabel="c", ylabel="horizon of the gain c/t")
    return []


@claim("Across the line ρ = 2α − 1")
def across_the_line(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Theorem 2 covers the cells above the line, where T × MSE tends to 2. At this horizon nothing
    changes abruptly on crossing it. What costs is an exponent near 1, on either side.

    H = S = Q = D = 1, θ₁ = θ*, and the power gain with a = 1.
    """
    values = np.linspace(0.55, 0.95, 9).round(2)
    axes = {"error.rho": values, "step_size.alpha": values}
    results = lab.sweep(
        "line", unit_problem(vce.PowerGain(1.0, 0.6)), axes, paths=lab.scale.paths // 4
    )
    vce.plot_heat_map(results, "mse_average", power=1, ax=left)
    ends = np.array([0.75, 1.0])
    left.autoscale(False)
    left.plot(
        (ends - 0.55) / 0.05,
        (2 * ends - 1 - 0.55) / 0.05,
        color="#D55E00",
        lw=2,
        label="ρ = 2α − 1",
    )
    left.set(xlabel="α", ylabel="ρ")
    left.legend(loc="lower left")
    some = results.isel({"step_size.alpha": slice(None, None, 2)})
    vce.plot_axis(some, "error.rho", "mse_average", power=1, ax=right).axhline(2, **REFERENCE)
    right.set(xlabel="ρ")
    return []


@claim("How often the usual intervals cover")
def coverage(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The textbook interval ignores the error, and S + Q counts it once, which is right for the
    power gain and too little for the running mean. Those use the true variances. Random scaling
    estimates its own, and assumes partial sums that are Brownian, as a running mean's are not.

    H = S = D = 1, α = 0.6, θ₁ = θ*, with a running mean and with the gain t^−0.6.
    """
    sizes = np.array([0.01, 0.1, 0.3, 1, 3, 10])
    scaling = vce.Accumulator(vce.RandomScaling.empty(1), lambda sums, step: sums.add(step.theta))
    for ax, error, title in (
        (left, vce.RunningMean(), "running mean"),
        (right, vce.PowerGain(1.0, 0.6), "power gain"),
    ):
        problems = [unit_problem(error, noise=vce.GaussianNoise(1.0, Q)) for Q in sizes]
        runs = [lab.simulate(x, paths=lab.scale.paths // 4, accumulator=scaling) for x in problems]
        averages = np.hstack([run.average for run in runs])
        intervals = np.hstack([run.accumulated.conf_int() for run in runs])
        band(ax, sizes, *mean_and_se(intervals.prod(axis=-1) < 0), "random scaling")
        variances = {"textbook, S": np.ones(len(sizes)), "S + Q": 1 + sizes}
        if title == "running mean":
            variances["S + 2Q"] = 1 + 2 * sizes
        for name, variance in variances.items():
            band(
                ax,
                sizes,
                *mean_and_se(abs(averages) <= 1.96 * np.sqrt(variance / lab.scale.steps)),
                name,
            )
        ax.axhline(0.95, **REFERENCE)
        ax.set(
            xscale="log",
            xlabel="Q / S",
            ylabel="coverage of a 95% interval",
            title=title,
            ylim=(0.25, 1),
        )
        ax.legend()
    return []


@claim("Momentum, and TD with centred rewards")
def other_methods(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Both show the same effect. With a running mean plugged in, the intervals that ignore it
    fall short, and the corrected one stays near its level. Momentum changes nothing. TD converges
    so slowly that the limit's "effective" interval falls short too.

    Left: the intercept of a regression on a feature that a running mean centres, with slope 2 and
    η_t = 0.5 t^−0.6. Right: the first value of tabular TD(0) with centred rewards, on the process
    of the outside TD result, with η_t = 4 t^−0.55. Both start at θ*.
    """
    garnet, names = Garnet.read(), ["sandwich", "random_scaling", "effective", "corrected"]
    values = garnet.values - (garnet.joint.sum(axis=2) * garnet.rewards).sum() / (1 - DISCOUNT)
    model, rows, step = vce.CentredRegression(), vce.LinearRows([2.0]), vce.StepSize(0.5, 0.6)
    centring = vce.DataProblem(model, rows, step, [0, 2], method=vce.Momentum(0.0))
    td, step = vce.TD(DISCOUNT, centred=True), vce.StepSize(4, 0.55)
    on_garnet = vce.DataProblem(td, garnet.rows(), step, values, truth=values)
    for ax, name, problem, axis, points in (
        (left, "momentum", centring, "method.beta", [0, 0.5, 0.9, 0.97]),
        (right, "td", replace(on_garnet, error=vce.HarmonicGain(1.0)), "error.c", [1, 2, 4]),
    ):
        how: Any = {"paths": lab.scale.paths // 32, "intervals": names, "save_at": []}
        results = lab.sweep(name, problem, {axis: points}, **how)
        vce.plot_axis(results, axis, "coverage", ax=ax).axhline(0.95, **REFERENCE)
    return []
