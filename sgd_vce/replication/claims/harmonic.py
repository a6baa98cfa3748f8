"""The gain c/t."""

from math import gamma

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import sgd_vce as vce

from ...report.plots.style import PALETTE, REFERENCE
from ..checks import AtMost, Check, Equal, Rival, TendsTo
from ..lab import Lab, claim, shared, unit_problem, variance_checks

GAINS = np.array([0.75, 1.0, 1.5, 2.0, 4.0])
# The terms left over are of order T^(1−2c) and 1/T; at c = 1 a logarithm costs a little.
RATES = np.minimum(2 * GAINS - 1, 0.9)
START = 10.0


def _problem(c: float, start: float = 0.0) -> vce.Problem:
    return unit_problem(vce.HarmonicGain(c, initial=start))


@shared
def _sweep(lab: Lab) -> xr.Dataset:
    return lab.sweep("harmonic", _problem, {"c": GAINS, "start": [0, START]}, theory=True)


@shared
def _summaries(lab: Lab) -> dict[str, np.ndarray]:
    """For each gain and horizon."""
    rows = [vce.weight_summary(_problem(c), lab.horizons)._asdict() for c in GAINS]
    return {
        name: np.array([row[name][:, 0, 0] for row in rows]) for name in ("Gamma", "K", "error_cov")
    }


@claim(
    "The column sums tend to a kernel",
    r"k_{T,\,xT} \to k_c(x) = \frac{c}{c-1}\,(1 - x^{c-1}), \qquad \int_0^1 k_c = 1,"
    r" \qquad \int_0^1 k_c^2 = \frac{2c}{2c-1}",
)
def kernel(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """An innovation's total weight depends, in the limit, only on the share x of the run at which
    it came. At c = 1 the kernel is log(1/x). Its two integrals are the limits K and Γ/Q.

    c = 0.75, 1, 1.5, 2 and 4.
    """
    T, x, squares = lab.horizons, np.array([0.1, 0.3, 0.5, 0.9]), 2 * GAINS / (2 * GAINS - 1)
    near = lab.near_horizons
    sums = [[vce.column_sums(vce.HarmonicGain(c), n, np.round(x * n)) for n in near] for c in GAINS]
    limits = np.array([vce.limit_kernel(c, x) for c in GAINS])
    # Gauss–Legendre in u = x^(1/8), which smooths the singularity at 0.
    nodes, weights = np.polynomial.legendre.leggauss(200)
    u, fine = (nodes + 1) / 2, np.linspace(0.005, 1, 200)
    kernels, weights = np.array([vce.limit_kernel(c, u**8) for c in GAINS]), 4 * weights * u**7
    for c, colour, gaps in zip(
        GAINS, PALETTE, squares[:, None] - _summaries(lab)["Gamma"], strict=False
    ):
        vce.plot_kernel(vce.HarmonicGain(c), 100, label=f"c = {c:g}", ax=left)
        left.plot(fine, vce.limit_kernel(c, fine), ":", color=colour)
        right.loglog(T, abs(gaps), "o-")
    left.set(title="T = 100, and the limit (dotted)", ylim=(0, 5))
    right.set(xlabel="T", ylabel=r"gap from $\Gamma_T$ to the integral")
    logarithm = Rival("log(1/x) for every c", np.tile(-np.log(x), (len(GAINS), 1)))
    return [
        TendsTo(
            "the column sums",
            np.swapaxes(sums, 1, 2),
            limits,
            horizons=near,
            rate=1,
            rival=logarithm,
        ),
        Equal("the integral of k", kernels @ weights, 1),
        Equal("the integral of k²", kernels**2 @ weights, squares, rival=Rival("2 for every c", 2)),
        TendsTo(
            "K_T", _summaries(lab)["K"], np.ones(len(GAINS)), horizons=T, rate=np.minimum(GAINS, 1)
        ),
        TendsTo("Γ_T", _summaries(lab)["Gamma"], squares, horizons=T, rate=RATES),
    ]


@claim(
    "The start is forgotten",
    r"\mathrm{E}\,b_t = z_0 \prod_{j \leq t} \left(1"
    r" - \frac{c}{j}\right) \sim \frac{z_0\,t^{-c}}{\Gamma(1-c)},"
    r" \qquad \sqrt{T}\;\mathrm{E}[\bar\theta_T - \theta^*] \to 0",
)
def start_forgotten(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """A wrong first value z₀ decays like t^−c. For c > 1/2 its sum is o(√T), so it leaves the limit
    alone, though near c = 1/2 that takes long.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, c = 0.75 and z₀ = 10.
    """
    c, T, results = GAINS[0], lab.horizons, _sweep(lab).sel(c=GAINS[0])
    final = results.sel(start=START).isel(t=-1, i=0)
    near = lab.near_horizons
    cached = np.cumprod(1 - c / np.arange(1, near[-1] + 1))[near - 1] * near**c
    bias = vce.exact_moments(_problem(c, START), T).bias_average[:, 0] * np.sqrt(T)
    vce.plot_history(results, "bias_average", power=0.5, ax=left)
    right.loglog(T, -bias, "o-", label="exact")
    right.loglog(T, -bias[-1] * (T / T[-1]) ** (0.5 - c), label="$T^{1/2-c}$", **REFERENCE)
    right.set(xlabel="T", ylabel="√T × size of the bias")
    right.legend()
    at_once = Rival("z₀ is forgotten at once", 0)
    return [
        TendsTo("t^c × what is left of z₀", cached, 1 / gamma(1 - c), horizons=near, rate=1),
        Equal(
            "simulated bias",
            final.bias_average,
            final.exact_bias_average,
            se=final.bias_average_se,
            rival=at_once,
        ),
        TendsTo(
            "exact √T bias",
            bias,
            0,
            horizons=T,
            rate=c - 0.5,
            rival=Rival("a lasting bias", bias[0]),
        ),
    ]


@claim(
    "The best estimate is not the best gain",
    r"t\,\mathrm{E}[b_t b_t^\top] \to \frac{c^2}{2c-1}\,Q, \qquad \Gamma = \frac{2c}{2c-1}\,Q",
)
def trade_off(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The error itself is smallest at c = 1. What it costs the average keeps falling with c,
    towards Q.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, and c from 0.75 to 4.
    """
    results, T, steps = _sweep(lab).sel(start=0), lab.horizons, lab.scale.steps
    final, row = results.isel(t=-1, i=0, j=0), np.searchsorted(T, steps)
    one_step, gamma_T = _summaries(lab)["error_cov"] * T, _summaries(lab)["Gamma"]
    sizes, costs = (lambda c: c**2 / (2 * c - 1)), (lambda c: 2 * c / (2 * c - 1))
    fine, size, size_se = (
        np.linspace(0.7, 4.2, 200),
        steps * final.mse_error,
        steps * final.mse_error_se,
    )
    for label, value, se, limit in (
        ("the error: t × its variance", size, size_se, sizes),
        ("its cost: variance of its sum / t", final.error_sum_cov, final.error_sum_cov_se, costs),
    ):
        points = left.errorbar(GAINS, value, 2 * se, fmt="o", markersize=4, label=label)
        left.plot(fine, limit(fine), color=points[0].get_color(), linewidth=1)
    left.set(xlabel="c", ylabel="multiples of Q; lines are limits")
    left.legend()
    vce.plot_history(results.sel(t=slice(10, None)), "scaled_cov", ax=right)
    problems = (unit_problem(vce.HarmonicGain(c)) for c in GAINS)
    follows = Rival("the cost follows the error's size", sizes(GAINS))
    return [
        Equal("simulated t E[b²]", size, one_step[:, row], se=size_se),
        Equal(
            "simulated Γ_T",
            final.error_sum_cov,
            gamma_T[:, row],
            se=final.error_sum_cov_se,
            rival=follows,
        ),
        TendsTo("exact t E[b²]", one_step, sizes(GAINS), horizons=T, rate=RATES),
        TendsTo("exact Γ_T", gamma_T, costs(GAINS), horizons=T, rate=RATES, rival=follows),
        *variance_checks(lab, problems, final, 1 + costs(GAINS), np.minimum(RATES, 0.4)),
        Equal("the c with the smallest error", GAINS[one_step[:, -1].argmin()], 1),
        AtMost("the change in Γ_T as c grows", np.diff(gamma_T[:, -1]), 0),
    ]
