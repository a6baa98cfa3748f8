import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import sgd_vce as vce
from benchmarks.populations import centring, real

from .support import KEY, assert_close, assert_within_error

STEP = vce.StepSize(0.2, 0.6)


def test_the_matrices_give_the_offline_sandwich():
    population = real("fair")
    X, y = population.draw(np.random.default_rng(0), 3000)
    found, offline = (
        vce.linearise(population.model, (X, y)),
        sm.Logit(y, X).fit(disp=0, cov_type="HC0"),
    )
    assert_close((found.theta, found.nu), (offline.params, X.T @ y / 3000), 1e-7)
    assert_close((found.H, found.M), (-offline.model.hessian(offline.params) / 3000, -np.eye(4)))
    best = found.problem(error=vce.PowerGain(1, 0.6))
    assert_close(vce.limit_covariance(best) / 3000, offline.cov_params())


def test_a_loss_and_a_statistic_that_is_a_pytree():
    rng = np.random.default_rng(0)
    x = rng.gamma(2, size=2000)
    model = vce.PlugInModel(
        loss=lambda theta, nu, x: (theta[0] - (x - nu["mean"]) ** 2 * nu["weights"][1]) ** 2 / 2,
        statistic=lambda x: {"mean": x, "weights": jnp.array([x**2, 2.0])},
    )
    found = vce.linearise(model, x, 0.0)
    xi = 2 * x.var() - 2 * (x - x.mean()) ** 2
    joint = np.cov([xi, x, x**2, 0 * x], ddof=0)
    assert_close((found.theta, found.H, found.M), ([2 * x.var()], [[1]], [[0, 0, -x.var()]]), 1e-9)
    assert_close((found.S, found.Q, found.C0), (joint[:1, :1], joint[1:, 1:], joint[:1, 1:]), 1e-9)


@pytest.mark.parametrize("gain", [vce.RunningMean(), vce.HarmonicGain(1.5, initial=2.0)])
def test_the_engine_takes_the_models_own_steps(gain, x64):
    """The rows are recovered from ε = x − ν*, and replayed in plain NumPy."""
    x = np.random.default_rng(0).normal(3, size=500)
    found = vce.linearise(vce.CentredRegression(), (x, np.sin(x)), [1.0, 2.0])
    record = vce.Accumulator(
        np.zeros(40), lambda rows, step: rows.at[step.t.astype(int) - 1].set(step.eps[0])
    )
    run = vce.simulate(found.problem(STEP, gain, linear=False), KEY, 40, 3, accumulator=record)
    for drawn, last in zip(np.array(run.accumulated) + x.mean(), run.last, strict=True):
        assert abs(drawn[:, None] - x).min(axis=1).max() < 1e-12
        theta, c = np.array([1.0, 2.0]), getattr(gain, "c", 1)
        nu = 2 + c * (drawn[0] - 2)
        for t, row in enumerate(drawn[1:], 1):
            features = np.array([1, row - nu])
            theta = theta - 0.2 * t**-0.6 * features * (features @ theta - np.sin(row))
            nu += c / (t + 1) * (row - nu)
        assert_close(last, theta, 1e-10)


@pytest.mark.slow
def test_a_sampled_model_that_is_linear_has_the_exact_moments():
    def sampler(key):
        noise, control, fresh = jax.random.normal(key, (3,))
        return 2 + control + noise, 5 + control, 5 + 0.6 * fresh + 0.8 * noise

    found = vce.linearise(vce.ControlVariateMean(), sampler)
    problem = found.problem(STEP, linear=False)
    run, exact = vce.simulate(problem, KEY, 300, 4096), vce.exact_moments(problem, 300)
    assert exact.linearised
    assert_within_error(run.scaled_cov, run.scaled_cov_se, exact.scaled_cov)
    assert_within_error(found.C0, np.sqrt(1.64 / 2**18), -0.8)


@pytest.mark.slow
def test_checks_tuning_and_sweeps_apply(tmp_path):
    population = centring(2)
    found = vce.linearise(population.model, population.draw(np.random.default_rng(0), 2000))
    linear, itself = (found.problem(STEP, vce.PowerGain(1, 0.9), linear=x) for x in (True, False))
    assert vce.check_assumptions(linear).theorem2 == "holds"
    assert vce.check_assumptions(itself).theorem2 == "suspect"
    tuned = vce.tune(linear, 1000, over=["error.a", "error.rho"]).problem
    assert vce.exact_moments(tuned, 1000).mse_average < vce.exact_moments(linear, 1000).mse_average

    for _ in range(2):  # The second call reads the folder.
        swept = vce.sweep(
            itself, KEY, {"error.a": [0.5, 1]}, steps=200, paths=64, out=tmp_path, progress=False
        )
    alone = vce.simulate(itself, KEY, 200, 64, tuned_for="accelerator")
    assert_close(swept.mse_last.values[1, -1], alone.mse_last, 1e-4)
