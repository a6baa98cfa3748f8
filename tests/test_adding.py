"""Intervals and trajectories join a folder, and a share as burn-in follows the horizon."""

import shutil
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sgd_vce as vce
from sgd_vce.core.inputs import as_burn_in
from sgd_vce.store import fingerprint
from sgd_vce.sweeps.dataset import DIFFERENCES, read_burn_in

from .support import KEY, ROOT, assert_close, unit_problem
from .test_extending import C, assert_holds, assert_same, work  # noqa: F401
from .test_storage import PROBLEM, contents, run, two_ranges  # noqa: F401


def make_interval(power=0.5, factor=2.0):
    class Counted(vce.Interval):
        name = "counted"
        factor: float

        def init(self, theta):
            return 0.0

        def update(self, state, step):
            return state + 1

        def bounds(self, state, path, level):
            radius = self.factor / state**power
            return path.average - radius, path.average + radius

    return Counted(factor)


@pytest.mark.slow
def test_an_interval_joins_a_folder_and_the_others_stay(tmp_path, work, monkeypatch):  # noqa: F811
    contrast, own = [[2.0], [-1.0]], [make_interval(), vce.TStatistic(2)]

    def sweep(intervals, **options):
        sizes = {"steps": 300, "paths": 16, "contrast": contrast}
        return run(tmp_path, intervals=intervals, **sizes | options)

    first, _ = sweep("oracle"), work()
    second = sweep(own)
    assert work() == 2 * 16 * 299
    assert second.coverage.dims == (C, "t", "interval", "contrast")
    assert_close(second.length.values[0, :, 0, 0], 4 / np.sqrt(second.t.values))
    whole, before = vce.open_results(tmp_path), contents(tmp_path)
    assert whole.interval.values.tolist() == ["oracle", "counted", "t_statistic"]
    assert (whole.level, whole.length.long_name) == (0.95, "length of the interval")
    assert "length[t_statistic, 1]" in pd.read_csv(tmp_path / "summary.csv")
    xr.testing.assert_equal(sweep("oracle"), first)
    xr.testing.assert_equal(sweep(own), second)
    xr.testing.assert_equal(sweep([*own, "oracle"]), whole.isel(interval=[1, 2, 0]))
    assert "coverage" not in sweep(None, contrast=None)
    for changed, message in (
        ({"intervals": make_interval(factor=3.0)}, "counted.factor was 2.0 and is now 3.0"),
        ({"intervals": make_interval(power=0.6)}, 'the interval "counted" has a function that'),
        ({"intervals": "t_statistic"}, "t_statistic.runs was 2 and is now 6"),
        ({"intervals": "sandwich", "contrast": None}, "contrast was"),
    ):
        with pytest.raises(ValueError, match=message):
            sweep(**changed)
    assert (work(), contents(tmp_path)) == (0, before)

    # Each list of intervals goes on from its own states.
    longer = sweep(own, steps=400, paths=8)
    assert work() == 2 * 8 * 399
    longest = sweep(own, steps=500)
    assert work() == 2 * 16 * 200
    assert_holds(tmp_path, longest)
    counts = vce.open_results(tmp_path).interval_path_count[0]
    assert counts.sel(t=[300, 500]).values.tolist() == [[16, 16, 16], [0, 16, 16]]
    xr.testing.assert_equal(sweep("oracle"), first)
    alone = vce.simulate(PROBLEM, KEY, 400, 8, intervals=own, contrast=contrast)
    for name in "coverage", "length":
        assert_close(longer[name].values[1, -1, 1], getattr(alone, name)["t_statistic"], 1e-4)

    monkeypatch.setattr(fingerprint, "tracer", lambda: "jax 9")
    with pytest.warns(vce.ProbedFunctionWarning):
        sweep(own)
    with pytest.raises(ValueError, match='the interval "counted" gives other values'):
        sweep(make_interval(power=0.6))


@pytest.mark.filterwarnings("ignore::sgd_vce.DivergenceWarning")
@pytest.mark.parametrize("name", ["format-1", "format-2"])
@pytest.mark.slow
def test_an_old_folder_gains_an_interval(tmp_path, work, name):  # noqa: F811
    folder = shutil.copytree(ROOT / "tests/data" / name, tmp_path / "stored")
    old = vce.open_results(folder)
    gains = {"running_mean": vce.RunningMean(), "harmonic(c=2)": vce.HarmonicGain(2)}
    axes, key = {"error": gains, "step_size.D": [1, 1000]}, np.uint32([0, 7])

    def sweep(intervals):
        return run(folder, axes=axes, key=key, steps=300, paths=64, intervals=intervals)

    added = sweep("corrected")  # Only a stored one would be outdated.
    assert work() == 4 * 64 * 299
    xr.testing.assert_equal(sweep("corrected"), added)
    xr.testing.assert_equal(sweep(None).mse_average, old.mse_average)
    whole = vce.open_results(folder)
    xr.testing.assert_equal(whole[list(old)].drop_vars("level"), old)
    assert whole.coverage.sel({"step_size.D": 1, "t": 300}).notnull().all()
    assert (work(), list(folder.glob("results.*.nc"))) == (0, [])


@pytest.mark.slow
def test_trajectories_are_those_of_simulate_and_grow_in_every_way(tmp_path, work):  # noqa: F811
    problem = replace(PROBLEM, objective=vce.Quadratic(1.0, 0.5))
    options = {"burn_in": 10, "save_at": [5, 300]}
    alone = vce.simulate(problem, KEY, 400, 600, trajectories=600, **options).trajectories
    sizes = {"steps": 300, "paths": 550, "axes": {C: [2, 1]}}
    # The paths run in ranges of 512, and only those that lack trajectories run again.
    for change, lacking in (
        ({}, 2 * 550 * 299),
        ({"trajectories": 5}, 2 * 512 * 299),
        ({"paths": 600, "trajectories": 520}, 2 * 600 * 299),
        ({"trajectories": 3, "steps": 400}, 2 * 600 * 100),
        ({"trajectories": 520}, 2 * 600 * 100),
        ({"baseline": {C: 1}}, 2 * 88 * 399),
        ({"axes": {C: [2, 3]}, "baseline": None, "trajectories": 5}, 600 * 399),
        ({"axes": {C: [2, 1]}, "trajectories": 520}, 0),
    ):
        sizes |= change
        work()
        results = run(tmp_path, problem, **options, **sizes)
        assert work() == lacking, change
        if "trajectories" in sizes:
            assert results.last.dims == (C, "t", "path", "i")
            for name, paths in alone._asdict().items():
                expected = paths[: sizes["trajectories"], : len(results.t)].swapaxes(0, 1)
                assert_close(results[name].values[0], expected)
            assert_holds(tmp_path, results.drop_vars(DIFFERENCES, errors="ignore"))
    kept = vce.open_results(tmp_path).trajectory_count.sel({C: [2, 3], "t": 400})
    assert kept.values.tolist() == [520, 5]


def test_a_share_follows_each_cells_horizon_and_a_folder_never_mixes_two(tmp_path, work):  # noqa: F811
    def sweep(out, steps, axes=None):
        return run(out, axes=axes, steps=steps, burn_in=0.29)

    both = sweep(None, None, {C: [1, 2], "steps": [100, 200]})
    assert both.burn_in.values.tolist() == [29, 58]
    assert_same(both.sel(steps=100, t=100), run(None, steps=100, burn_in=29).sel(t=100))
    assert vce.simulate(PROBLEM, KEY, 100, 64, 0.29).state.burn_in == 29
    assert_close(*(vce.exact_moments(PROBLEM, 300, x).mse_average for x in (0.29, 87)), 0)

    short, _ = sweep(tmp_path, 100), work()
    long = sweep(tmp_path, 200)
    assert work() == 2 * 600 * 199
    assert_same(long, both.sel(steps=200))
    xr.testing.assert_equal(vce.open_results(tmp_path / "results.outdated-1.nc"), short)
    xr.testing.assert_equal(sweep(tmp_path, 100), short)
    xr.testing.assert_equal(vce.open_results(tmp_path), long)
    assert_same(sweep(tmp_path, None, {C: [1, 2], "steps": [100, 200]}), both)
    assert work() == 0
    axes = {C: [1, 2], "steps": [100], "burn_in": [0.29, 20]}
    results = sweep(tmp_path, None, axes)
    assert (work(), results.burn_in.values.tolist()) == (2 * 600 * 99, [0.29, 20])
    assert read_burn_in(results).values.tolist() == [[29], [20]]
    assert_same(
        results.mse_average[:, 0, 0].drop_vars("burn_in"), short.mse_average.drop_vars("burn_in")
    )


def test_a_share_is_rounded_down_as_it_was_written():
    for steps in 100, 999, 10**15:
        for percent in range(1, 100):
            for share in percent / 100, np.float32(percent / 100):
                assert as_burn_in(share, steps) == percent * steps // 100
    assert (as_burn_in(1 / 3, 300), as_burn_in(1 - 1e-16, 10), as_burn_in(1.0, 10)) == (100, 9, 1)
    with pytest.raises(ValueError, match="init has no horizon"):
        vce.init(PROBLEM, KEY, 4, 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"burn_in": 1.5}, "burn_in is 1.5; .* or a share of the horizon"),
        ({"axes": {"burn_in": [0.5, -0.5]}}, "burn_in is -0.5"),
        ({"trajectories": 601}, "trajectories is 601"),
        ({"paths": 10**9, "trajectories": 10**9}, "1000000000 trajectories are kept at 10 times"),
        ({"intervals": "hulc", "contrast": jnp.eye(2)}, r"contrast has shape \(2, 2\)"),
        ({"problem": lambda path: unit_problem(), "axes": {"path": [1]}}, "the axis path has"),
        ({"problem": lambda contrast: unit_problem(), "axes": {"contrast": [1]}}, "the axis contr"),
    ],
)
def test_a_bad_option_is_refused_at_once(tmp_path, compilations, options, message):
    with pytest.raises(ValueError, match=message):
        run(tmp_path / "new", key=np.zeros(2, np.uint32), **options)
    assert (compilations, list(tmp_path.iterdir())) == ([], [])
