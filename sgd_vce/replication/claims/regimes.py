"""What the size of the error, B t^−β, does and does not say about its sum."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from matplotlib.axes import Axes

import sgd_vce as vce

from ...core.arrays import Array
from ..checks import AtMost, Check, Equal, Rival, TendsTo
from ..lab import Lab, claim, unit_problem


class Witness(NamedTuple):
    """The gain a t^−ρ after a first gain of 1, and the scale t^growth (level + wave sin log t)."""

    a: float
    rho: float
    growth: float = 0.0
    level: float = 1.0
    wave: float = 0.0

    def gain(self, t: Array) -> Array:
        return jnp.where(t == 1, 1, self.a * t**-self.rho)

    def scale(self, t: Array) -> Array:
        return t**self.growth * (self.level + self.wave * jnp.sin(jnp.log(t)))

    def size(self, T: np.ndarray) -> np.ndarray:
        """E b_T² · T^β in the limit."""
        tracking = self.a / 2 if 0 < self.rho < 1 else 1
        return tracking * (self.level + self.wave * np.sin(np.log(T))) ** 2

    def error(self) -> vce.CustomGain:
        return vce.CustomGain(Partial(Witness.gain, self), Partial(Witness.scale, self))


def _oscillation(T: np.ndarray) -> np.ndarray:
    """The integral of (2 + sin log xT)² over 0 < x < 1."""
    L = np.log(T)
    return 4.5 + 2 * (np.sin(L) - np.cos(L)) - (np.cos(2 * L) + 2 * np.sin(2 * L)) / 10


BOUNDED = Witness(0.0, 0.0, growth=-0.5)
_BETAS = np.array([1.5, 1, 0.75, 0.75, 0.75, 0.75])
# Each with the form of Γ_T that has a limit, that limit, and the rate.
_WITNESSES: dict[str, tuple[Witness, str, Callable, float, float]] = {
    "β = 1.5, negligible": (Witness(1.0, 1.0, growth=-0.25), "Γ_T", lambda G, T: G, 0, 0.5),
    "β = 1, bounded": (BOUNDED, "Γ_T", lambda G, T: G, 4, 0.5),
    "β = 0.75, zero": (Witness(1.0, 0.0, growth=-0.375), "Γ_T", lambda G, T: G, 0, 0.75),
    "β = 0.75, finite": (Witness(1.0, 0.75), "Γ_T", lambda G, T: G, 1, 0.25),
    "β = 0.75, divergent": (
        Witness(1.0, 1.0, growth=0.125),
        "Γ_T / T^0.25",
        lambda G, T: G / T**0.25,
        64 / 45,
        0.75,
    ),
    "β = 0.75, oscillating": (
        Witness(1.0, 0.75, level=2.0, wave=1.0),
        "Γ_T / its wave",
        lambda G, T: G / _oscillation(T),
        1,
        0.25,
    ),
}


@claim(
    "The size of the error decides its sum only for β > 1",
    r"\mathrm{E}\left\Vert \frac{1}{\sqrt{T}} \sum_{t \leq T} b_t \right\Vert^2"
    r" \leq \frac{1}{T} \left(\sum_{t \leq T} \sqrt{\mathrm{E}\Vert b_t\Vert^2}\right)^2"
    r" \leq \frac{B}{T} \left(\sum_{t \leq T} t^{-\beta/2}\right)^2",
)
def regimes(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """By Minkowski's inequality the sum is negligible for β > 1, and bounded by 4B for β = 1. For
    β < 1 anything can happen: four errors with one β have sums that vanish, settle, diverge and
    oscillate.

    H = S = Q = D = 1 and α = 0.6. The gains and scales are 1/t and t^−0.25; only a first gain, and
    t^−0.5; 1 and t^−0.375; t^−0.75 and 1; 1/t and t^0.125; and t^−0.75 and 2 + sin log t.
    """
    errors = {name: witness.error() for name, (witness, *_) in _WITNESSES.items()}
    results = lab.sweep("regimes", unit_problem(vce.NoError()), {"error": errors})
    final, T = results.isel(t=-1, i=0, j=0), lab.near_horizons
    problems = [unit_problem(error) for error in errors.values()]
    summaries = [vce.weight_summary(problem, T) for problem in problems]
    Gamma = np.array([summary.Gamma[:, 0, 0] for summary in summaries])
    bounds = np.array([vce.cumulative_error_bound(problem, T) for problem in problems])
    vce.plot_history(results, "error_sum_cov", ax=left).set_yscale("log")
    left.get_legend().remove()  # type: ignore[union-attr]
    for name, exact, bound in zip(errors, Gamma, bounds, strict=True):
        right.loglog(
            T,
            bound,
            ":",
            color=right.loglog(T, exact, "o-", markersize=3, label=name)[0].get_color(),
        )
    right.set(xlabel="T", ylabel="the same, exact, and its bound (dotted)")
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    rows = np.array([summary.error_cov[:, 0, 0] for summary in summaries])
    independent = Rival("T times the last error's variance", rows * T)
    at_end = Gamma[:, np.searchsorted(T, lab.scale.steps)]
    sizes = rows * T ** _BETAS[:, None] / [witness.size(T) for witness, *_ in _WITNESSES.values()]
    by_beta = [(np.arange(1, T[0] + 1) ** (-beta / 2)).sum() ** 2 / T[0] for beta in _BETAS[:3]]
    downstream, usual = vce.exact_moments(problems[0], T).scaled_cov[:, 0, 0], Rival("S + Q", 2)
    return [
        TendsTo("T^β E[b²] over its constant", sizes, np.ones(len(sizes)), horizons=T, rate=0.25),
        Equal("the bound at T = 100, where E[b²] is t^−β", bounds[:3, 0], by_beta),
        TendsTo("β = 1.5: T Var of the average", downstream, 1, horizons=T, rate=0.4, rival=usual),
        Equal("simulated Γ_T", final.error_sum_cov, at_end, se=final.error_sum_cov_se),
        AtMost("Γ_T against Minkowski's bound", Gamma, bounds, rival=independent),
        AtMost("the bound for β = 1, against 4B", bounds[1], 4),
        *(
            TendsTo(f"{name}: {form}", shape(exact, T), limit, horizons=T, rate=rate)
            for exact, (name, (_, form, shape, limit, rate)) in zip(
                Gamma, _WITNESSES.items(), strict=True
            )
        ),
    ]
