"""What a run returns: shapes, estimates, and what the user asked to record."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import sgd_vce as vce

from . import plain
from .support import KEY, assert_close, unit_problem

PROBLEM = unit_problem(objective=vce.Quadratic(1.0, [1, 2, 3]))


@pytest.fixture(scope="module")
def run():
    return vce.simulate(PROBLEM, KEY, 3e2, 101, burn_in=20, trajectories=2)


def test_shapes(run):
    chex.assert_shape([run.last, run.average], (101, 3))
    chex.assert_shape(run.diverged, (101,))
    chex.assert_shape([run.mse_last, run.mse_average_se, run.mse_error], ())
    chex.assert_shape([run.bias_average, run.bias_average_se], (3,))
    chex.assert_shape([run.scaled_cov, run.scaled_cov_se, run.error_sum_cov], (3, 3))
    chex.assert_tree_shape_prefix(run.history, (9,))
    chex.assert_shape(list(run.trajectories), (2, 9, 3))
    chex.assert_type([run.last, run.mse_last, run.history.scaled_cov], jnp.float32)
    assert run.history.t.tolist() == [1, 2, 5, 10, 20, 50, 100, 200, 300]


def test_estimates_are_those_of_the_returned_paths(run):
    last, average = (np.asarray(x, float) - [1, 2, 3] for x in (run.last, run.average))
    for name, sample in [
        ("mse_last", (last**2).sum(1)),
        ("mse_average", (average**2).sum(1)),
        ("bias_average", average),
    ]:
        assert_close(getattr(run, name), sample.mean(0), 1e-4)
        assert_close(getattr(run, f"{name}_se"), stats.sem(sample), 1e-4)
    assert_close(run.scaled_cov, 280 * np.cov(average.T), 1e-4)


def test_the_average_is_undefined_during_the_burn_in(run):
    np.testing.assert_array_equal(np.isnan(run.history.mse_average), run.history.t <= 20)
    np.testing.assert_array_equal(np.isnan(run.trajectories.average[0, :, 0]), run.history.t <= 20)
    assert np.isfinite(run.history.mse_last).all()


def test_one_path_has_estimates_but_no_standard_errors():
    run = vce.simulate(PROBLEM, KEY, 10, 1)
    assert np.isfinite(run.mse_last)
    assert np.isnan(run.mse_last_se)
    assert np.isnan(run.scaled_cov).all()


def test_a_statistic_and_an_accumulator():
    def update(total, step):
        largest = jnp.maximum(total["largest"], abs(step.theta[0]))
        return {"largest": largest, "noise": total["noise"] + step.t * step.xi * step.eps}

    def statistic(path):
        return {"inside": path.average[0] < 0, "mixed": path.t * path.accumulated["noise"] + path.b}

    accumulator = vce.Accumulator({"largest": 0, "noise": np.zeros(1)}, update)
    run = vce.simulate(unit_problem(), KEY, 270, 50, statistic=statistic, accumulator=accumulator)

    (xi, eps), t = plain.innovations(0, np.eye(2), 1, 270, 50), np.arange(1, 271)[:, None, None]
    thetas = plain.iterates(lambda x: x, 0.0, 1, 0.6, xi, eps.cumsum(0) / t)
    noise = (t * xi * eps).sum(0)
    assert_close(run.accumulated, {"largest": abs(thetas).max(0)[:, 0], "noise": noise})
    samples = {"inside": 1.0 * (thetas.mean(0)[:, 0] < 0), "mixed": 270 * noise + eps.mean(0)}
    assert_close(run.statistic, jax.tree.map(lambda x: x.mean(0), samples), 1e-4)
    assert_close(run.statistic_se, jax.tree.map(stats.sem, samples), 1e-4)


def test_an_accumulator_alone_is_averaged_at_each_save_time():
    count = vce.Accumulator(0, lambda total, step: total + step.t)
    history = vce.simulate(unit_problem(), KEY, 20, 3, accumulator=count).history
    assert history.statistic.tolist() == [1, 3, 15, 55, 210]


def test_progress_counts_up_to_all_the_path_steps():
    reports = []
    vce.simulate(PROBLEM, KEY, 300, 101, progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, 299 * 101), (299 * 101, 299 * 101))


def test_an_interrupt_stops_a_long_run():
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        vce.simulate(PROBLEM, KEY, 2**31, 101, progress=interrupt)
    assert np.isfinite(vce.simulate(PROBLEM, KEY, 300, 101).mse_last)
