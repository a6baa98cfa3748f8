"""Outside results: other people's experiments, repeated through the public names."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from scipy import stats

import sgd_vce as vce

from ..checks import Check, Equal, Rival
from ..lab import Lab, claim, mean_and_se
from ..published import DISCOUNT, Garnet, published

_THEIR_PATHS = 1000


def _beside(ax: Axes, check: Equal, labels: list[Any]) -> Equal:
    """Draw a check, with two standard errors of the difference."""
    places = np.arange(len(labels))
    ax.errorbar(places, check.measured, 2 * np.asarray(check.se), fmt="o", label="ours")
    ax.plot(places, check.predicted, "x", markersize=8, label="theirs")
    ax.set_xticks(places, list(map(str, labels)))
    ax.set(ylabel=check.name, xlim=(-0.5, len(labels) - 0.5))
    ax.legend()
    return check


def _with_theirs(se: Any, paths: Any, theirs: int = _THEIR_PATHS) -> np.ndarray:
    """The standard error of a difference from a figure that rests on `theirs` paths."""
    return np.asarray(se) * np.sqrt(1 + np.asarray(paths) / theirs)


def _first(run: vce.Run, name: str, i: int) -> list[float]:
    return [getattr(run, x)[name][i] for x in ("coverage", "coverage_se", "length", "length_se")]


@claim("Outside result: intervals for regression", r"\eta_t = 0.05, \qquad \theta^*_i = i / 5")
def outside_regression(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The coverage and length of random scaling and of batch means are those of bangoz/sa-inference
    (at f42c49b, 1000 replications).

    Five standard Gaussian features, 40,000 fresh rows, θ₁ = 0, 200 batches, and the first
    coefficient's 95% interval. Their batch means have a normal quantile, so ours are converted.
    """
    cases, theta = published("regression")["results"], np.arange(1, 6) / 5
    pairs = (vce.LeastSquares(), vce.LinearRows(theta)), (vce.Logistic(), vce.LogisticRows(theta))
    paths, names, found = lab.scale.paths // 16, ["random_scaling", "batch_means"], []
    for model, rows in pairs:
        problem = vce.DataProblem(model, rows, vce.StepSize(0.05, 0))
        run = lab.simulate(problem, steps=40_000, paths=paths, intervals=names, batch_size=200)
        found += [_first(run, name, 0) for name in names]
    coverage, coverage_se, length, length_se = np.transpose(found)
    length[1::2] *= stats.norm.ppf(0.975) / stats.t.ppf(0.975, 199)
    labels = [f"{case['model']},\n{case['method']}" for case in cases]
    coverages, lengths = ([case[name] for case in cases] for name in ("coverage", "length"))
    nominal = Rival("the nominal level", 0.95)
    covers = Equal(
        "coverage", coverage, coverages, se=_with_theirs(coverage_se, paths), rival=nominal
    )
    is_long = Equal("length", length, lengths, se=_with_theirs(length_se, paths))
    return [_beside(left, covers, labels), _beside(right, is_long, labels)]


@claim(
    "Outside result: how normal averaged TD is", r"\sqrt{n/2}\; u^\top A (\bar\theta - \theta^*)"
)
def outside_td(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The Kolmogorov distance of this statistic from its limit is that of svsamsonov/BootstrapLSA
    (at 9aa72eb, 819,200 paths).

    Tabular TD(0) on their process of 10 states, with discount 0.9, states drawn afresh, θ₁ = 5 and
    η_t = 4/√t. The second half of n updates is averaged. The tolerance is the
    Dvoretzky–Kiefer–Wolfowitz bound.
    """
    garnet, (horizons, distances) = Garnet.read(), published("td")["results"].values()
    u, sizes, found = np.array(published("td")["u"]), lab.scale.paths * np.array([4, 4, 1]), []
    step, spread = vce.StepSize(4, 0.5), np.sqrt(u**2 @ garnet.variances())
    problem = vce.DataProblem(vce.TD(DISCOUNT), garnet.rows(), step, 5.0, truth=garnet.values)
    for n, paths in zip(horizons, sizes.tolist(), strict=True):
        run = lab.simulate(problem, steps=n + 1, burn_in=n // 2 + 1, paths=paths, save_at=[])
        scores = np.sqrt(n / 2) * (run.average - garnet.values) @ garnet.A.T @ u / spread
        found.append(stats.kstest(scores, "norm").statistic)
        if n == horizons[0]:
            vce.plot_normality(scores, ax=right)
    se, normal = 0.5 * np.sqrt(1 / sizes + 1 / 819_200), Rival("a normal law", 0.0)
    check = Equal("Kolmogorov distance", found, distances, se=se, rival=normal)
    return [_beside(left, check, [f"n = {n}" for n in horizons])]


@claim("Outside result: averaged momentum", r"m \leftarrow \beta m + (1 - \beta) g")
def outside_momentum(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The coverage of the limit's interval, long before that limit arrives, is that of
    kejie-tang/sgdm-averaging (at 09c3fec, 1000 trials).

    Their quadratic in 10 dimensions, with Gaussian noise of their minibatches' covariance and
    η_t = 1/256. Updates 201 to 500 are averaged, along a direction drawn from the unit cube.
    """
    given, found = published("momentum"), []
    (H, S), (betas, theirs) = (np.array(given[x]) for x in "HS"), given["results"].values()
    directions = np.random.default_rng(lab.seed).random((paths := lab.scale.paths // 4, len(H)))
    pulled = np.linalg.solve(H, directions.T).T
    errors = np.sqrt((pulled @ S * pulled).sum(axis=1) / 300)
    parts: Any = vce.Quadratic(H), vce.GaussianNoise(S), vce.NoError(), vce.StepSize(2**-8, 0)
    for beta in betas:
        problem = vce.Problem(*parts, theta1=given["start"], method=vce.Momentum(beta))  # type: ignore[misc]
        run = lab.simulate(problem, steps=501, burn_in=201, paths=paths, save_at=[])
        scores = (run.average * directions).sum(axis=1) / errors
        found.append(mean_and_se(abs(scores) < stats.norm.ppf(0.975)))
        right.hist(scores, 60, density=True, histtype="step", label=f"β = {beta}")
    right.set(xlabel="error / standard error")
    right.legend()
    (coverage, se), nominal = np.transpose(found), Rival("the nominal level", 0.95)
    check = Equal("coverage", coverage, theirs, se=_with_theirs(se, paths), rival=nominal)
    return [_beside(left, check, [f"β = {beta}" for beta in betas])]


@claim("Outside result: median regression", r"y = 1 + \sum_i x_i + N(0, 1)")
def outside_quantile(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The coverage and length of random scaling are those of SGDinference-Lab/replication_qr_sgd
    (at 1c92511, 1000 replications).

    The 95% interval of the first slope, with η_t = t^−0.501. They start from a fit to 5% of the
    rows, and we from a Gaussian with that fit's variance.
    """
    sizes, horizons, coverages, lengths = published("quantile")["results"].values()
    paths, found = np.array([lab.scale.paths // 128, lab.scale.paths // 32]), []
    for p, n, count in zip(sizes, horizons, paths.tolist(), strict=True):
        rows = vce.LinearRows(np.ones(p + 1), intercept=True)
        start = vce.GaussianStart(1.0, np.pi / 2 / (0.05 * n))
        problem = vce.DataProblem(vce.Quantile(0.5), rows, vce.StepSize(1.0, 0.501), start)
        run = lab.simulate(problem, steps=n, paths=count, intervals="random_scaling", save_at=[])
        found.append(_first(run, "random_scaling", 1))
    coverage, _, length, length_se = np.transpose(found)
    se = np.sqrt(np.multiply(coverages, np.subtract(1, coverages)) / paths)
    normal = Rival("the sandwich's length", 3.92 * np.sqrt(np.pi / 2 / np.array(horizons)))
    how: Any = {"approximation": ("their rounding", 5e-5), "rival": normal}
    covers = Equal("coverage", coverage, coverages, se=_with_theirs(se, paths))
    is_long = Equal("length", length, lengths, se=_with_theirs(length_se, paths), **how)
    labels = [f"p = {p}, n = {n:,}" for p, n in zip(sizes, horizons, strict=True)]
    return [_beside(left, covers, labels), _beside(right, is_long, labels)]


@claim(
    "Outside result: Richardson–Romberg", r"|2\,\bar\theta_{\eta} - \bar\theta_{2\eta} - \theta^*|"
)
def outside_romberg(lab: Lab, left: Axes, right: Axes) -> list[Check]:
    """The mean of this error is that of svsamsonov/richardson_romberg_example (at 97d275c, 320
    paths).

    F = θ² + cos θ, with unit noise and θ₁ = 5. The constant steps η = 1/√n and 2η share their
    noise, and the second half of n updates is averaged.
    """
    horizons, theirs = published("richardson_romberg")["results"].values()
    objective = vce.Objective(lambda theta: (theta**2 + jnp.cos(theta)).sum())
    paths, checks = lab.scale.paths // 16, []
    for ax, n, error in zip((left, right), horizons, theirs, strict=True):
        averages = []
        for step in vce.StepSize(n**-0.5, 0), vce.StepSize(2 * n**-0.5, 0):
            problem = vce.Problem(objective, vce.GaussianNoise(), vce.NoError(), step, 5.0)
            sizes: Any = {"steps": n + 1, "burn_in": n // 2 + 1, "paths": paths, "save_at": []}
            averages.append(lab.simulate(problem, **sizes).average)
        mean, se = mean_and_se(abs(2 * averages[0] - averages[1]))
        apart = Rival("steps with noise of their own", [np.sqrt(5 * 4 / (np.pi * n))])
        name, se = f"mean error at n = {n:,}", _with_theirs(se, paths, 320)
        checks.append(_beside(ax, Equal(name, mean, [error], se=se, rival=apart), [f"n = {n:,}"]))
    return checks
