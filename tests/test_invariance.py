"""Seeded property tests: what must not change a path, and what must change it predictably."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import sgd_vce as vce
from sgd_vce.statistics.moments import Moments

from .support import KEY, assert_close, blocks, random_covariance, unit_problem

PATHS = 37


def random_problem(rng, scale=1.0, shift=0.0):
    return vce.Problem(
        vce.Quadratic(random_covariance(rng, 3), minimizer=shift + scale * rng.normal(size=3)),
        vce.GaussianNoise(*blocks(scale**2 * random_covariance(rng, 5, rng.integers(1, 6)), 3)),
        vce.HarmonicGain(rng.uniform(0.6, 3), loading=rng.normal(size=(3, 2))),
        vce.StepSize(rng.uniform(0.2, 0.6), rng.uniform(0.55, 0.9)),
        vce.GaussianStart(shift + scale * rng.normal(size=3), scale**2),
    )


def random_runs(count=8):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        steps = int(rng.integers(501, 1000))
        yield rng, random_problem(rng), jax.random.key(seed), steps, int(rng.integers(steps))


def outcome(run):
    return run.last, run.average, run.mse_last, run.mse_average_se, run.scaled_cov_se


@pytest.mark.parametrize("options", [{"tile": 1}, {"tile": 7, "threads": 3}, {"threads": 1}])
@pytest.mark.optimized
@pytest.mark.slow
def test_tiles_and_threads_change_nothing(options):
    for _, problem, key, steps, burn_in in random_runs():
        run, other = (
            vce.simulate(problem, key, steps, PATHS, burn_in, trajectories=9, **chosen)
            for chosen in ({}, options)
        )
        assert_close(outcome(other), outcome(run))
        assert_close((other.history, other.trajectories), (run.history, run.trajectories), 1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_path_does_not_depend_on_the_path_count():
    for _, problem, key, steps, burn_in in random_runs():
        one, some, many = (vce.simulate(problem, key, steps, n, burn_in) for n in (1, PATHS, 1501))
        assert_close((one.last, some.average), (many.last[:1], many.average[:PATHS]))


def test_a_continued_run_equals_a_straight_one():
    for rng, problem, key, steps, burn_in in random_runs():
        state = vce.init(problem, key, PATHS, burn_in)
        for stop in [1, *sorted(rng.integers(1, steps, size=3)), steps, steps]:
            run = vce.advance(state, stop, save_at=[])
            state = run.state
        straight = vce.simulate(problem, key, steps, PATHS, burn_in, save_at=[])
        assert_close(outcome(run), outcome(straight))


@pytest.mark.slow
def test_stored_weights_continue_too():
    problem = unit_problem(error=vce.Weights(lambda t, s: 1 / t))
    run = vce.advance(vce.simulate(problem, KEY, 13, 4).state, 30)
    assert_close(outcome(run), outcome(vce.simulate(unit_problem(), KEY, 30, 4)))


def test_a_save_time_holds_the_results_of_a_shorter_run():
    for rng, problem, key, steps, _ in random_runs():
        t = int(rng.integers(2, steps))
        long = vce.simulate(problem, key, steps, PATHS, save_at=[t]).history
        short = vce.simulate(problem, key, t, PATHS, save_at=[1]).history
        assert_close(jax.tree.map(lambda x: x[0], long), jax.tree.map(lambda x: x[1], short), 1e-4)


@pytest.mark.slow
def test_jit_and_vmap_give_the_plain_results():
    def simulate(problem, key):
        return vce.simulate(problem, key, 531, PATHS, burn_in=259, trajectories=20, tile=16)

    problems, keys = zip(*((problem, key) for _, problem, key, *_ in random_runs(3)), strict=True)
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *problems)
    batch = jax.jit(jax.vmap(simulate))(stacked, jax.numpy.stack(keys))
    for i, run in enumerate(map(simulate, problems, keys)):
        picked = jax.tree.map(
            lambda x, i=i: x[i], (outcome(batch), batch.history, batch.trajectories)
        )
        assert_close(picked, (outcome(run), run.history, run.trajectories), 1e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0.0), (1e9, 0.0), (1.0, 1e3)])
@pytest.mark.optimized
def test_units_and_origin_carry_through(scale, shift):
    for seed in range(4):
        base, moved = (
            vce.simulate(random_problem(np.random.default_rng(seed), *change), KEY, 600, PATHS)
            for change in ((), (scale, shift))
        )
        assert_close(moved.bias_average, scale * base.bias_average, 1e-3)
        for name in ("mse_last", "mse_average_se", "scaled_cov", "scaled_cov_se"):
            assert_close(getattr(moved, name), scale**2 * getattr(base, name), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("as_matrices", ["S", "Q", "C0", "S Q C0"])
def test_a_scalar_is_that_multiple_of_the_identity(as_matrices):
    scalars = {"S": 2.0, "Q": 0.5, "C0": -0.7}
    matrices = scalars | {name: scalars[name] * np.eye(2) for name in as_matrices.split()}
    problem = unit_problem(noise=vce.GaussianNoise(**scalars), theta1=[1, 2])
    spelt_out = replace(problem, noise=vce.GaussianNoise(**matrices))
    assert_close(*(vce.simulate(each, KEY, 50, 4).last for each in (problem, spelt_out)))


def test_keys_give_different_paths_in_either_style():
    def last(key):
        return vce.simulate(unit_problem(), key, 10, 8).last

    np.testing.assert_array_equal(last(jax.random.PRNGKey(3)), last(jax.random.key(3)))
    keys = KEY, *jax.random.split(KEY), jax.random.key(1), jax.random.key(0, impl="rbg")
    assert len(np.unique([last(key) for key in keys])) == 8 * len(keys)


def test_merged_moments_are_those_of_the_whole(x64):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x, cut = 1e6 + rng.exponential(size=(3, 20)), (1, 8)[seed % 2]
        left, right = (
            Moments.from_sample(part, np.ones(part.shape[1], bool), joint=True)
            for part in np.hsplit(x, [cut])
        )
        merged, whole = (
            left.merge(cut, right, 20 - cut),
            Moments.from_sample(x, np.ones(20, bool), True),
        )
        assert_close(tuple(merged.estimate_mean(20)), (x.mean(1), x.std(1, ddof=1) / 20**0.5), 1e-8)
        assert_close(merged.estimate_covariance(20).value, np.cov(x), 1e-8)
        assert_close(merged.estimate_covariance(20), whole.estimate_covariance(20), 1e-8)
