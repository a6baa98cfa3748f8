"""The running mean."""

import numpy as np
from matplotlib.axes import Axes

import sgd_vce as vce

from ...report.plots.style import REFERENCE, band
from ..checks import Check, Equal, Rival, TendsTo
from ..lab import Lab, claim, harmonic_number, unit_problem
from .theorem2 import CORRELATIONS, correlated


@claim(
    "A running mean counts its noise twice",
    r"\mathrm{Cov}(b_t) = \frac{Q}{t}, \qquad \Gamma_T = \left(2 - \frac{h_T}{T}\right) Q,"
    r" \qquad T\,\mathrm{Cov}(\bar\theta_T) \to H^{-1}(S + 2Q)H^{-\top}",
)
def running_mean(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """At each step it is the best estimate there is. But it reuses early innovations at every later
    step, so the average pays 2Q for it, and not Q. Here h is the harmonic number.

    H = S = Q = D = 1, C0 = 0, α = 0.6, θ₁ = θ*.
    """
    results, exact = correlated(lab)
    cell, exact = results.sel(C0=0, i=0, j=0), exact[CORRELATIONS == 0][0]
    t, final = cell.t.values, cell.isel(t=-1)
    formula = 2 - harmonic_number(t) / t
    summed = vce.weight_summary(unit_problem(vce.RunningMean()), t).Gamma[:, 0, 0]
    band(left, t, t * cell.mse_error, t * cell.mse_error_se, "t × variance of one error", 1 + 0 * t)
    band(left, t, cell.error_sum_cov, cell.error_sum_cov_se, "variance of their sum / t", formula)
    left.set(xscale="log", xlabel="t", ylabel="multiples of Q")
    left.legend()
    vce.plot_history(
        results.sel(C0=0), "scaled_cov", label="simulated, exact, and S + 2Q", ax=right
    )
    right.axhline(2, label="S + Q", **REFERENCE)
    right.legend()
    once = Rival("S + Q", 2)
    return [
        Equal("t E[b²]", t * cell.mse_error, 1, se=t * cell.mse_error_se),
        Equal(
            "Γ_T from the weights", summed, formula, rival=Rival("exactly 2", np.full(len(t), 2))
        ),
        Equal("simulated Γ_T", cell.error_sum_cov, formula, se=cell.error_sum_cov_se),
        Equal(
            "simulated T Var",
            final.scaled_cov,
            final.exact_scaled_cov,
            se=final.scaled_cov_se,
            rival=once,
        ),
        TendsTo("exact T Var", exact, 3, horizons=lab.horizons, rate=0.4, rival=once),
    ]
