"""The gain c/t, of which the running mean is the case c = 1."""

from math import gamma

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import sgd_vce as vce

from ...report.plots import PALETTE, REFERENCE, draw_band
from ..checks import Approximation, AtMost, Check, Equal, Rival, TendsTo
from ..lab import (
    UNIT_ALPHA,
    Array,
    Lab,
    build_problem,
    claim,
    compare_variances,
    compute_variances,
    list_decades,
    share,
    sum_reciprocals,
    summarise_weights,
)

GAINS = np.array([0.75, 1.0, 1.5, 2.0, 4.0])
LABELS = [f"c = {c:g}" for c in GAINS]
# The terms left over are of order T^(1−2c) and 1/T; at c = 1 a logarithm costs a little.
RATES = np.minimum(2 * GAINS - 1, 0.9)
START = 10.0
_WRONG_START = "c = 0.75, z₀ = 10"


def _build(c: float, start: float = 0.0) -> vce.Problem:
    return build_problem(vce.HarmonicGain(c, initial=start))


def _predict_size(c: Array) -> Array:
    """The limit of t E[b²] / Q."""
    return c**2 / (2 * c - 1)


def _predict_cost(c: Array) -> Array:
    """Γ / Q."""
    return 2 * c / (2 * c - 1)


@share
def _sweep_gains(lab: Lab) -> xr.Dataset:
    """Each gain from z₀ = 0, and the first also from a wrong start. The statistic is E b."""
    errors = {label: _build(c).error for label, c in zip(LABELS, GAINS, strict=True)}
    errors[_WRONG_START] = _build(GAINS[0], START).error
    return lab.sweep("harmonic", _build(1.0), {"error": errors}, statistic=lambda path: path.b[0])


@share
def _summarise_gains(lab: Lab) -> vce.WeightSummary:
    return summarise_weights(map(_build, GAINS), lab.horizons)


@claim(
    "A running mean counts its noise twice",
    r"\mathrm{Cov}(b_t) = \frac{Q}{t}, \qquad \Gamma_T = \left(2 - \frac{h_T}{T}\right) Q,"
    r" \qquad T\,\mathrm{Cov}(\bar\theta_T) \to H^{-1}(S + 2Q)H^{-\top}",
)
def check_running_mean(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """At each step it is the best estimate there is. But it reuses early innovations at every later
    step, so the average pays 2Q for it, and not Q. Here h is the harmonic number.

    H = S = Q = D = 1, C0 = 0, α = 0.6, θ₁ = θ*.
    """
    problem = build_problem(vce.RunningMean())
    cell = _sweep_gains(lab).sel(error="c = 1").isel(i=0, j=0)
    t = cell.t.values
    size, size_se = t * cell.mse_error, t * cell.mse_error_se
    cost, cost_se = cell.error_sum_cov, cell.error_sum_cov_se
    formula = 2 - sum_reciprocals(t) / t
    summed = vce.weight_summary(problem, t).Gamma[:, 0, 0]
    (exact,) = compute_variances([problem], lab.horizons)

    draw_band(left, t, size, size_se, "t × variance of one error", line=np.ones(len(t)))
    draw_band(left, t, cost, cost_se, "variance of their sum / t", line=formula)
    left.set(xscale="log", xlabel="t", ylabel="multiples of Q")
    left.legend()
    colour = draw_band(
        right, t, cell.scaled_cov, cell.scaled_cov_se, "simulated, exact, and S + 2Q"
    )
    right.plot(lab.horizons, exact, "--", color=colour, linewidth=1)
    right.axhline(3, color=colour, linestyle=":")
    right.axhline(2, label="S + Q", **REFERENCE)
    right.set(xscale="log", xlabel="T", ylabel="T × variance of the average")
    right.legend()

    at_once = Rival("exactly 2", 2)
    return [
        Equal("t E[b²]", size, 1, se=size_se, rival=Rival("Γ_T", formula)),
        Equal("Γ_T from the weights", summed, formula, rival=at_once),
        Equal("simulated Γ_T", cost, formula, se=cost_se, rival=at_once),
        *compare_variances(lab, cell.isel(t=-1), exact, 3, 1 - UNIT_ALPHA, Rival("S + Q", 2)),
    ]


@claim(
    "The weights follow a power law",
    r"w_{t,s} = \frac{c}{s} \prod_{j=s+1}^{t} \left(1 - \frac{c}{j}\right)"
    r" \asymp c\,s^{c-1}\,t^{-c}",
)
def check_weight_order(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """Past the first few s, where a weight may be zero or negative, the ratio of the two sides lies
    between two constants that do not depend on t. It tends to 1 as s grows.

    c = 0.75, 1, 1.5, 2 and 4, for 10 ≤ s ≤ t, at t = 1000 and at t = 1e8.
    """
    c = GAINS[:, None]
    checks: list[Check] = []
    for ax, t in (left, 10**3), (right, 10**8):
        s = np.geomspace(10, t, 15).round()
        weights = np.array([vce.weights(vce.HarmonicGain(gain), t, s) for gain in GAINS])
        ratios = weights / (c * s ** (c - 1) * float(t) ** -c)

        ax.semilogx(s, ratios.T, "o-", label=LABELS)
        ax.set(xlabel="s", ylabel="weight / power law", title=f"t = {t:,}", ylim=(0.45, 1.1))
        # An exponent that is wrong by 1 changes the ratio by the factor t/s.
        checks += [
            AtMost(f"the ratio, at t = {t:,}", ratios, 2, rival=Rival("c s^c t^−(c+1)", 2 * s / t)),
            AtMost(
                f"its inverse, at t = {t:,}",
                1 / ratios,
                2,
                rival=Rival("c s^(c−2) t^(1−c)", 2 * s / t),
            ),
        ]
    left.legend()

    # At s = t the ratio is 1 by definition, so the limit is read well before that.
    inside = s <= t / 100
    no_factor = Rival("no factor c", GAINS)
    limit = TendsTo("the ratio", ratios[:, inside], 1, horizons=s[inside], rate=1, rival=no_factor)
    return [*checks, limit]


@claim(
    "The column sums tend to a kernel",
    r"k_{T,\,xT} \to k_c(x) = \frac{c}{c-1}\,(1 - x^{c-1}), \qquad \int_0^1 k_c = 1,"
    r" \qquad \int_0^1 k_c^2 = \frac{2c}{2c-1}",
)
def check_kernel(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """An innovation's total weight depends, in the limit, only on the share x of the run at which
    it came. At c = 1 the kernel is log(1/x). Its two integrals are the limits K and Γ/Q.

    c = 0.75, 1, 1.5, 2 and 4.
    """
    T, summary, costs = lab.horizons, _summarise_gains(lab), _predict_cost(GAINS)
    x = np.array([0.1, 0.3, 0.5, 0.9])
    near = lab.near_horizons[::2]  # Each compiles a program.

    def sum_columns(c: float) -> np.ndarray:
        gain = vce.HarmonicGain(c)
        return np.transpose([vce.column_sums(gain, steps, np.round(x * steps)) for steps in near])

    # Gauss–Legendre in u = x^(1/8), which smooths the singularity at 0.
    nodes, node_weights = np.polynomial.legendre.leggauss(200)
    u = (nodes + 1) / 2
    widths = 4 * node_weights * u**7
    kernels = np.array([vce.limit_kernel(c, u**8) for c in GAINS])

    for row, c in enumerate(GAINS):
        vce.plot_kernel(vce.HarmonicGain(c), 100, label=LABELS[row], ax=left)
        left.plot(u**8, kernels[row], ":", color=PALETTE[row])
    left.set(title="T = 100, and the limit (dotted)", ylim=(0, 5))
    right.loglog(T, abs(summary.Gamma.T - costs[None]), "o-")
    right.set(xlabel="T", ylabel=r"gap from $\Gamma_T$ to the integral")

    sums = [sum_columns(c) for c in GAINS]
    limits = [vce.limit_kernel(c, x) for c in GAINS]
    logarithm = Rival("log(1/x) for every c", -np.log(x))
    grows = Rival("c", GAINS)
    always_two = Rival("2 for every c", 2)
    return [
        TendsTo("the column sums", sums, limits, horizons=near, rate=1, rival=logarithm),
        Equal("the integral of k", kernels @ widths, 1, rival=grows),
        Equal("the integral of k²", kernels**2 @ widths, costs, rival=always_two),
        TendsTo("K_T", summary.K, 1, horizons=T, rate=np.minimum(GAINS, 1), rival=grows),
        TendsTo("Γ_T", summary.Gamma, costs, horizons=T, rate=RATES, rival=always_two),
    ]


@claim(
    "The start is forgotten",
    r"\mathrm{E}\,b_t = z_0 \prod_{j \leq t} \left(1"
    r" - \frac{c}{j}\right) \sim \frac{z_0\,t^{-c}}{\Gamma(1-c)},"
    r" \qquad \sqrt{T}\;\mathrm{E}[\bar\theta_T - \theta^*] \to 0",
)
def check_start_forgotten(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """A wrong first value z₀ decays like t^−c. For c > 1/2 its sum is o(√T), so it leaves the limit
    alone, though near c = 1/2 that takes long.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, c = 0.75 and z₀ = 10.
    """
    c, T = GAINS[0], lab.horizons
    results = _sweep_gains(lab).sel(error=[LABELS[0], _WRONG_START])
    # The two cells share their noise, so their errors differ by just what is left of z₀.
    t = list_decades(10, lab.scale.steps)
    from_zero, from_start = results.statistic.sel(t=t).values
    left_over = (from_start - from_zero) / START
    final = results.sel(error=_WRONG_START).isel(t=-1, i=0)
    bias = np.asarray(vce.exact_moments(_build(c, START), T).bias_average[:, 0])
    scaled = bias * np.sqrt(T)

    vce.plot_history(results, "bias_average", power=0.5, ax=left)
    right.loglog(T, -scaled, "o-", label="exact")
    right.loglog(T, -scaled[-1] * (T / T[-1]) ** (0.5 - c), label="$T^{1/2-c}$", **REFERENCE)
    right.set(xlabel="T", ylabel="√T × size of the bias")
    right.legend()

    at_once = Rival("z₀ is forgotten at once", 0)
    lasting = Rival("a lasting bias", scaled[0])
    return [
        TendsTo(
            "simulated t^c × what is left of z₀",
            left_over * t**c,
            1 / gamma(1 - c),
            horizons=t,
            rate=1,
            approximation=Approximation("float32", 1e-4),
            rival=at_once,
        ),
        Equal(
            "simulated bias",
            final.bias_average,
            bias[lab.end],
            se=final.bias_average_se,
            rival=at_once,
        ),
        TendsTo("exact √T bias", scaled, 0, horizons=T, rate=c - 0.5, rival=lasting),
    ]


@claim(
    "The best estimate is not the best gain",
    r"t\,\mathrm{E}[b_t b_t^\top] \to \frac{c^2}{2c-1}\,Q, \qquad \Gamma = \frac{2c}{2c-1}\,Q",
)
def check_trade_off(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The error itself is smallest at c = 1. What it costs the average keeps falling with c,
    towards Q.

    H = S = Q = D = 1, α = 0.6, θ₁ = θ*, and c from 0.75 to 4.
    """
    T, steps, summary = lab.horizons, lab.scale.steps, _summarise_gains(lab)
    results = _sweep_gains(lab).sel(error=LABELS)
    final = results.isel(t=-1, i=0, j=0)
    size, size_se = steps * final.mse_error, steps * final.mse_error_se
    cost, cost_se = final.error_sum_cov, final.error_sum_cov_se
    exact_sizes, exact_costs = summary.error_cov * T[None], summary.Gamma
    sizes, costs = _predict_size(GAINS), _predict_cost(GAINS)

    fine = np.linspace(0.7, 4.2, 200)
    for label, value, se, limit in (
        ("the error: t × its variance", size, size_se, _predict_size(fine)),
        ("its cost: variance of its sum / t", cost, cost_se, _predict_cost(fine)),
    ):
        points = left.errorbar(GAINS, value, 2 * se, fmt="o", markersize=4, label=label)
        left.plot(fine, limit, color=points[0].get_color(), linewidth=1)
    left.set(xlabel="c", ylabel="multiples of Q; lines are limits")
    left.legend()
    vce.plot_history(results.sel(t=slice(10, None)), "scaled_cov", ax=right)

    same = "the error's size is its cost"
    as_costs, as_sizes = Rival(same, costs), Rival(same, sizes)
    variances = compute_variances(map(_build, GAINS), T)
    rates = np.minimum(RATES, 1 - UNIT_ALPHA)
    smallest = GAINS[exact_sizes[:, -1].argmin()]
    cheapest = Rival("the c that costs least", GAINS[exact_costs[:, -1].argmin()])
    return [
        Equal("simulated t E[b²]", size, exact_sizes[:, lab.end], se=size_se, rival=as_costs),
        Equal("simulated Γ_T", cost, exact_costs[:, lab.end], se=cost_se, rival=as_sizes),
        TendsTo("exact t E[b²]", exact_sizes, sizes, horizons=T, rate=RATES, rival=as_costs),
        TendsTo("exact Γ_T", exact_costs, costs, horizons=T, rate=RATES, rival=as_sizes),
        *compare_variances(lab, final, variances, 1 + costs, rates, Rival(same, 1 + sizes)),
        Equal("the c with the smallest error", smallest, 1, rival=cheapest),
        AtMost(
            "Γ_T, against that of the next smaller c",
            exact_costs[1:, -1],
            exact_costs[:-1, -1],
            rival=Rival("a cost that falls below Q", 1),
        ),
    ]
