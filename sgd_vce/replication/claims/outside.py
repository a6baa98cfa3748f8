"""Outside results: other people's experiments, repeated."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from scipy import stats

import sgd_vce as vce

from ..checks import Approximation, Check, Equal, Rival
from ..lab import Array, Lab, claim, estimate_mean
from ..published import DISCOUNT, Garnet, published

_NOMINAL = Rival("the nominal level", 0.95)
_NORMAL_QUANTILE = stats.norm.ppf(0.975)


def _plot_beside(ax: Axes, check: Equal, labels: list[str]) -> None:
    """Plot our figures and theirs, with two standard errors of the difference."""
    places = np.arange(len(labels))
    ax.errorbar(places, check.measured, 2 * np.asarray(check.se), fmt="o", label="ours")
    ax.plot(places, check.predicted, "x", markersize=8, label="theirs")
    ax.set_xticks(places, labels)
    ax.set(ylabel=check.name, xlim=(-0.5, len(labels) - 0.5))
    ax.legend()


def _add_their_error(se: Array, our_paths: Array, their_paths: int = 1000) -> np.ndarray:
    """The standard error of the difference between our figure and theirs."""
    return np.asarray(se) * np.sqrt(1 + np.asarray(our_paths) / their_paths)


def _read_interval(run: vce.Run, name: str, i: int) -> list[float]:
    """The coverage of one coordinate's interval, its standard error, and the same for length."""
    estimates = run.coverage, run.coverage_se, run.length, run.length_se
    return [estimate[name][i] for estimate in estimates]


@claim("Outside result: intervals for regression", r"\eta_t = 0.05, \qquad \theta^*_i = i / 5")
def check_outside_regression(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The coverage and length of random scaling and of batch means are those of bangoz/sa-inference
    (at f42c49b, 1000 replications).

    Five standard Gaussian features, 40,000 fresh rows, θ₁ = 0, 200 batches, and the first
    coefficient's 95% interval. Their batch means have a normal quantile, so ours are converted.
    """
    theta = np.arange(1, 6) / 5
    paths = lab.scale.paths // 16
    names = ["random_scaling", "batch_means"]
    linear = vce.LeastSquares(), vce.LinearRows(theta)
    logistic = vce.Logistic(), vce.LogisticRows(theta)
    intervals = []
    for model, rows in linear, logistic:
        problem = vce.DataProblem(model, rows, vce.StepSize(0.05, 0))
        run = lab.simulate(problem, steps=40_000, paths=paths, intervals=names, batch_size=200)
        intervals += [_read_interval(run, name, 0) for name in names]
    coverage, coverage_se, length, length_se = np.transpose(intervals)
    length[1::2] *= _NORMAL_QUANTILE / stats.t.ppf(0.975, 199)

    cases = published("regression")["results"]
    coverages = [case["coverage"] for case in cases]
    lengths = np.array([case["length"] for case in cases])
    one_length = Rival("random scaling is as short as batch means", lengths[1::2].repeat(2))
    coverage_se = _add_their_error(coverage_se, paths)
    length_se = _add_their_error(length_se, paths)
    checks = [
        Equal("coverage", coverage, coverages, se=coverage_se, rival=_NOMINAL),
        Equal("length", length, lengths, se=length_se, rival=one_length),
    ]
    labels = [f"{case['model']},\n{case['method']}" for case in cases]
    _plot_beside(left, checks[0], labels)
    _plot_beside(right, checks[1], labels)
    return checks


@claim(
    "Outside result: how normal averaged TD is", r"\sqrt{n/2}\; u^\top A (\bar\theta - \theta^*)"
)
def check_outside_td(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The Kolmogorov distance of this statistic from its limit is that of svsamsonov/BootstrapLSA
    (at 9aa72eb, 819,200 paths).

    Tabular TD(0) on their process of 10 states, with discount 0.9, states drawn afresh, θ₁ = 5 and
    η_t = 4/√t. The second half of n updates is averaged. The standard error is the largest that an
    empirical distribution function has at any point.
    """
    garnet, given = Garnet.read(), published("td")
    horizons, theirs = given["results"].values()
    u = np.array(given["u"])
    spread = np.sqrt(u**2 @ garnet.variances())
    step_size = vce.StepSize(4, 0.5)
    problem = vce.DataProblem(vce.TD(DISCOUNT), garnet.rows(), step_size, 5.0, truth=garnet.values)
    counts = lab.scale.paths * np.array([4, 4, 1])
    distances = []
    for n, paths in zip(horizons, counts.tolist(), strict=True):
        run = lab.simulate(problem, steps=n + 1, burn_in=n // 2 + 1, paths=paths, save_at=[])
        scores = np.sqrt(n / 2) * (run.average - garnet.values) @ garnet.A.T @ u / spread
        distances.append(stats.kstest(scores, "norm").statistic)
        if n == horizons[0]:
            vce.plot_normality(scores, ax=right)

    se = _add_their_error(0.5 / np.sqrt(counts), counts, their_paths=819_200)
    check = Equal("Kolmogorov distance", distances, theirs, se=se, rival=Rival("a normal law", 0))
    _plot_beside(left, check, [f"n = {n}" for n in horizons])
    return [check]


@claim("Outside result: averaged momentum", r"m \leftarrow \beta m + (1 - \beta) g")
def check_outside_momentum(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The coverage of the limit's interval, long before that limit arrives, is that of
    kejie-tang/sgdm-averaging (at 09c3fec, 1000 trials).

    Their quadratic in 10 dimensions, with Gaussian noise of their minibatches' covariance and
    η_t = 1/256. Updates 201 to 500 are averaged, along a direction drawn from the unit cube.
    """
    given = published("momentum")
    H, S = np.array(given["H"]), np.array(given["S"])
    betas, theirs = given["results"].values()
    paths = lab.scale.paths // 4
    directions = np.random.default_rng(lab.seed).random((paths, len(H)))
    pulled = np.linalg.solve(H, directions.T).T
    limit_se = np.sqrt((pulled @ S * pulled).sum(axis=1) / 300)
    estimates = []
    for beta in betas:
        problem = vce.Problem(
            vce.Quadratic(H),
            vce.GaussianNoise(S),
            vce.NoError(),
            vce.StepSize(2**-8, 0),
            theta1=given["start"],
            method=vce.Momentum(beta),
        )
        run = lab.simulate(problem, steps=501, burn_in=201, paths=paths, save_at=[])
        scores = (run.average * directions).sum(axis=1) / limit_se
        estimates.append(estimate_mean(abs(scores) < _NORMAL_QUANTILE))
        right.hist(scores, 60, density=True, histtype="step", label=f"β = {beta}")
    right.set(xlabel="error / standard error")
    right.legend()

    coverage, se = np.transpose(estimates)
    check = Equal("coverage", coverage, theirs, se=_add_their_error(se, paths), rival=_NOMINAL)
    _plot_beside(left, check, [f"β = {beta}" for beta in betas])
    return [check]


@claim("Outside result: median regression", r"y = 1 + \sum_i x_i + N(0, 1)")
def check_outside_quantile(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The coverage and length of random scaling are those of SGDinference-Lab/replication_qr_sgd
    (at 1c92511, 1000 replications).

    The 95% interval of the first slope, with η_t = t^−0.501. They start from a fit to 5% of the
    rows, and we from a Gaussian with that fit's variance.
    """
    sizes, horizons, coverages, lengths = published("quantile")["results"].values()
    counts = [lab.scale.paths // 128, lab.scale.paths // 32]
    intervals = []
    for p, n, paths in zip(sizes, horizons, counts, strict=True):
        rows = vce.LinearRows(np.ones(p + 1), intercept=True)
        start = vce.GaussianStart(1.0, np.pi / 2 / (0.05 * n))
        problem = vce.DataProblem(vce.Quantile(0.5), rows, vce.StepSize(1.0, 0.501), start)
        run = lab.simulate(problem, steps=n, paths=paths, intervals="random_scaling", save_at=[])
        intervals.append(_read_interval(run, "random_scaling", 1))
    coverage, _, length, length_se = np.transpose(intervals)
    # On so few paths, our own coverage would give too rough a standard error.
    coverages = np.array(coverages)
    coverage_se = np.sqrt(coverages * (1 - coverages) / counts)

    sandwich = 2 * _NORMAL_QUANTILE * np.sqrt(np.pi / 2 / np.array(horizons))
    checks = [
        Equal(
            "coverage",
            coverage,
            coverages,
            se=_add_their_error(coverage_se, counts),
            rival=Rival("an 80% interval", 0.8),
        ),
        Equal(
            "length",
            length,
            lengths,
            se=_add_their_error(length_se, counts),
            approximation=Approximation("their rounding", 5e-5),
            rival=Rival("the sandwich's length", sandwich),
        ),
    ]
    labels = [f"p = {p}, n = {n:,}" for p, n in zip(sizes, horizons, strict=True)]
    _plot_beside(left, checks[0], labels)
    _plot_beside(right, checks[1], labels)
    return checks


@claim(
    "Outside result: Richardson–Romberg", r"|2\,\bar\theta_{\eta} - \bar\theta_{2\eta} - \theta^*|"
)
def check_outside_romberg(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The mean of this error is that of svsamsonov/richardson_romberg_example (at 97d275c, 320
    paths).

    F = θ² + cos θ, with unit noise and θ₁ = 5. The constant steps η = 1/√n and 2η share their
    noise, and the second half of n updates is averaged.
    """
    horizons, their_errors = published("richardson_romberg")["results"].values()
    objective = vce.Objective(lambda theta: (theta**2 + jnp.cos(theta)).sum())
    paths = lab.scale.paths // 16

    def average(n: int, step: float) -> Any:
        step_size = vce.StepSize(step, 0)
        problem = vce.Problem(objective, vce.GaussianNoise(), vce.NoError(), step_size, 5.0)
        run = lab.simulate(problem, steps=n + 1, burn_in=n // 2 + 1, paths=paths, save_at=[])
        return run.average

    checks = []
    for ax, n, theirs in zip((left, right), horizons, their_errors, strict=True):
        extrapolated = 2 * average(n, n**-0.5) - average(n, 2 * n**-0.5)
        mean, se = estimate_mean(abs(extrapolated))
        se = _add_their_error(se, paths, their_paths=320)
        # Independent averages of variance 2/n would give 2² + 1 times that variance.
        apart = Rival("steps with noise of their own", np.sqrt(2 / np.pi * 5 * 2 / n))
        check = Equal(f"mean error at n = {n:,}", mean, [theirs], se=se, rival=apart)
        _plot_beside(ax, check, [f"n = {n:,}"])
        checks.append(check)
    return checks
