"""The two identities behind Theorem 2, on simulated paths."""

from typing import Any

import jax.numpy as jnp
from matplotlib.axes import Axes

import sgd_vce as vce

from ...report.plots.style import REFERENCE, band
from ..checks import Check, Equal, Rival, TendsTo
from ..lab import Lab, claim, shared, unit_problem

ALPHA, D, CURVATURE, GAIN = 0.75, 0.5, 2.0, vce.HarmonicGain(2.0)


@shared
def _run(lab: Lab) -> vce.Run:
    """At time t the sums have reached T = t − 1, as the decomposition needs θ_{T+1}."""
    steps = lab.scale.steps
    objective = vce.Objective(
        lambda theta: (theta**2 + (jnp.sin(theta) - theta) / 2).sum(), minimizer=0.0
    )
    k = jnp.asarray(vce.column_sums(GAIN, steps))

    def update(sums: dict, step: vce.Step) -> dict:
        t, e, moved = step.t, step.theta[0], step.t > 1
        inverse = jnp.stack([t - 1, jnp.maximum(t - 2, 0)]) ** ALPHA / D  # 1/η at T, and at T − 1
        bend = objective.grad(sums["e"][None])[0] - CURVATURE * sums["e"]
        middle = sums["middle"] + moved * (inverse[0] - inverse[1]) * sums["e"]
        return {
            "e": e,
            "b": step.b[0],
            "xi": step.xi[0],
            "total": sums["total"] + sums["e"],
            "middle": middle,
            "edges": middle - inverse[0] * e,
            "noise": sums["noise"] + moved * step.xi[0] + sums["b"],
            "mispaired": sums["mispaired"] + sums["xi"] + sums["b"],
            "bend": sums["bend"] + bend,
            "errors": sums["errors"] + step.b[0],
            "weighted": sums["weighted"] + k[t.astype(int) - 1] * step.eps[0],
            "innovations": sums["innovations"] + step.eps[0],
        }

    def sizes(path: vce.Snapshot) -> dict:
        sums = path.accumulated
        return {name: sums[name] ** 2 / path.t for name in ("edges", "bend", "noise")}

    names = "e b xi total middle edges noise mispaired bend errors weighted innovations"
    problem = unit_problem(GAIN, objective=objective, step_size=vce.StepSize(D, ALPHA), theta1=1.0)
    options = {"accumulator": vce.Accumulator(dict.fromkeys(names.split(), 0.0), update)}
    return lab.simulate(
        problem, paths=lab.scale.paths // 16, dtype="float64", statistic=sizes, **options
    )


def against(ax: Axes, x: Any, sides: dict[str, Any], xlabel: str) -> None:
    """The two sides of an identity, and of a false one, with a dot for each of some paths."""
    for name, y in sides.items():
        ax.plot(
            x[:200], y[:200], "o", markersize=3, alpha=0.7, label=name, zorder=3 - len(ax.lines)
        )
    ax.set(xlabel=xlabel, ylabel="the other side, on the same path")
    ax.legend()


@claim(
    "The swap of sums",
    r"\sum_{t \leq T} b_t = \sum_{s \leq T} K_{T,s}\,\varepsilon_s, \qquad K_{T,s}"
    r" = \sum_{t=s}^{T} W_{t,s}",
)
def swap_of_sums(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The total error is a weighted sum of independent innovations. Its variance is set by the
    column sums K, and not by how small each error is.

    The gain 2/t, with Q = 1.
    """
    sums = _run(lab).accumulated
    sides = {"weighted by K": sums["weighted"], "each counted once": sums["innovations"]}
    against(left, sums["errors"], sides, "sum of the errors")
    vce.plot_kernel(GAIN, lab.scale.steps, ax=right).axhline(1, **REFERENCE)
    once = Rival("each innovation counted once", sums["innovations"])
    return [Equal("the sum, on each path", sums["errors"], sums["weighted"], rival=once)]


@claim(
    "The exact decomposition",
    r"\frac{H}{\sqrt{T}} \sum_{t \leq T} e_t = A_T"
    r" - \frac{1}{\sqrt{T}} \sum_{t \leq T} (\xi_{t+1} + b_t)"
    r" - \frac{1}{\sqrt{T}} \sum_{t \leq T} r_t",
    r"A_T = \frac{1}{\sqrt{T}} \left[\frac{e_1}{\eta_1} - \frac{e_{T+1}}{\eta_T}"
    r" + \sum_{t=2}^{T} \left(\frac{1}{\eta_t} - \frac{1}{\eta_{t-1}}\right) e_t\right],"
    r" \qquad r_t = \nabla F(\theta_t) - H e_t",
)
def decomposition(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Summation by parts splits the average into edge terms, the noise with the error, and a
    Taylor remainder. The first vanishes like T^((α−1)/2) and the last like T^(1/2−α), which leaves
    the middle one.

    F = θ² + (sin θ − θ)/2, so H = 2; S = Q = 1, the gain 2/t, D = 0.5, α = 0.75, θ₁ = 1.
    """
    run = _run(lab)
    sums, history = run.accumulated, run.history
    total, rest = CURVATURE * sums["total"], sums["edges"] - sums["bend"]
    sides = {"all three terms": rest - sums["noise"], "the middle term alone": -sums["noise"]}
    against(left, total, sides, "H × sum of the deviations")
    for name, label in {"noise": "noise and error", "edges": "$A_T$", "bend": "remainder"}.items():
        band(
            right, history.t[1:], history.statistic[name][1:], history.statistic_se[name][1:], label
        )
    right.set(xscale="log", yscale="log", xlabel="T", ylabel="mean square of the term")
    right.legend()

    def vanishes(name: str, label: str, rate: float) -> Check:
        size, se, late = history.statistic[name], history.statistic_se[name], history.t >= 5
        stays = Rival("it is as large as the noise", history.statistic["noise"][-1])
        return TendsTo(
            label, size[late], 0, se=se[late], horizons=history.t[late], rate=rate, rival=stays
        )

    mispaired = Rival("ξ_t in place of ξ_{t+1}", rest - sums["mispaired"])
    return [
        Equal("the identity, on each path", total, rest - sums["noise"], rival=mispaired),
        vanishes("edges", "the mean square of A_T", 1 - ALPHA),
        vanishes("bend", "the mean square of the remainder", 2 * ALPHA - 1),
    ]
