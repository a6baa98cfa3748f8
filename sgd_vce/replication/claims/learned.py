"""Beyond the theorems: a nuisance that is learned by its own SGD, and that θ feeds back into."""

from itertools import product

import numpy as np
from matplotlib.axes import Axes

import sgd_vce as vce

from ..checks import AtMost, Check, Equal, Rival
from ..lab import UNIT_ALPHA, Array, Lab, claim, compare_variances, compute_variances

_FEEDBACK = 0.5  # B
_CURVATURE = 1 - _FEEDBACK  # A − B H⁻¹ M
_GAINS = np.array([1.5, 2.0, 3.0, 4.0, 8.0])
# The variance of (ε + B ξ) / curvature, which ν tracks, and its covariance with ξ.
_Q, _C0 = (1 + _FEEDBACK**2) / _CURVATURE**2, _FEEDBACK / _CURVATURE


def _build(c: float) -> vce.DataProblem:
    model = vce.PlugInModel(
        lambda theta, nu, row: theta + nu + row[0],
        nuisance_gradient=lambda theta, nu, row: _FEEDBACK * theta + nu - row[1],
        initial_nuisance=0.0,
    )
    signs = vce.Resampled(np.array(list(product((-1.0, 1.0), repeat=2))))
    # The offset keeps the first, large gains from throwing θ far off.
    step_size = vce.StepSize(1.0, UNIT_ALPHA, offset=10)
    return vce.DataProblem(model, signs, step_size, error=vce.HarmonicGain(c), truth=0.0)


def _predict_size(rate: Array) -> Array:
    """The limit of t E[b²]."""
    return rate**2 / (2 * rate - 1) * _Q


def _predict_variance(rate: Array) -> Array:
    """The limit of T Var(θ̄)."""
    return 1 + 2 * _C0 + 2 * rate / (2 * rate - 1) * _Q


@claim(
    "The trade-off survives a learned nuisance",
    r"\kappa = c\,(A - B H^{-1} M), \qquad t\,\mathrm{E}[b_t^2] \to \frac{\kappa^2}{2\kappa-1}\,Q,"
    r" \qquad T\,\mathrm{Var}(\bar\theta_T) \to S + 2 C_0 + \frac{2\kappa}{2\kappa-1}\,Q",
)
def check_learned_nuisance(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """It does, with κ in the place of c. The nuisance is most accurate at κ = 1, and the average
    keeps improving past that. Here Q and C0 are those of the noise that ν follows once θ has caught
    up with it. The theorems do not cover this case.

    g = θ + ν + ξ and h = θ/2 + ν − ε, with ξ and ε independent signs, so that κ = c/2, Q = 5 and
    C0 = 1. The step size is (t + 10)^−0.6, and both start at the truth.
    """
    rates, steps = _CURVATURE * _GAINS, lab.scale.steps
    results = lab.sweep("learned", _build(2.0), {"error.c": _GAINS}, save_at=[])
    final = results.isel(t=-1, i=0, j=0)
    size, size_se = steps * final.mse_error.values, steps * final.mse_error_se.values
    variances = compute_variances(map(_build, _GAINS), lab.horizons)

    fine = np.linspace(1.4, 8.4, 200)
    for ax, label, value, se, predict in (
        (left, "t × variance of the nuisance", size, size_se, _predict_size),
        (
            right,
            "T × variance of the average",
            final.scaled_cov,
            final.scaled_cov_se,
            _predict_variance,
        ),
    ):
        points = ax.errorbar(_GAINS, value, 2 * se, fmt="o", markersize=4, label="simulated")
        ax.plot(fine, predict(_CURVATURE * fine), color=points[0].get_color(), lw=1, label="limit")
        ax.set(xlabel="c", ylabel=label)
        ax.legend()

    as_a_mean = Rival("κ = c, as for a running statistic", _predict_variance(_GAINS))
    convergence = np.minimum(2 * rates - 1, 1 - UNIT_ALPHA)
    cheapest = Rival("the c that costs least", _GAINS[variances[:, -1].argmin()])
    return [
        *compare_variances(lab, final, variances, _predict_variance(rates), convergence, as_a_mean),
        Equal(
            "the c with the smallest error", _GAINS[size.argmin()], 1 / _CURVATURE, rival=cheapest
        ),
        AtMost(
            "T Var of the average, against that of the next smaller c",
            variances[1:, -1],
            variances[:-1, -1],
            rival=Rival("a variance that falls below the efficient one", 1 + 2 * _C0 + _Q),
        ),
    ]
