import numpy as np
import pytest
from matplotlib.figure import Figure

import sgd_vce as vce
from sgd_vce.report.sweep import _tabulate_cells

from .support import KEY, ROOT, assert_close, unit_problem

RESULTS = vce.open_results(ROOT / "tests/data/format-1")


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_runs_history_with_its_band(ax):
    run = vce.simulate(unit_problem(theta1=1.0), KEY, 1000, 64, burn_in=10, trajectories=3)
    assert vce.plot_history(run, power=1, ax=ax) is ax
    assert_close(ax.lines[0].get_ydata()[-1], 990 * run.mse_average)
    heights = [y for x, y in ax.collections[0].get_paths()[0].vertices if x == 1000]
    assert_close(np.ptp(heights), 4 * 990 * run.mse_average_se)
    assert len(vce.plot_trajectories(run, ax=Figure().subplots()).lines) == 1 + 3


def test_a_sweeps_cells_with_exact_values_and_limits(ax):
    results = RESULTS.sel({"step_size.D": 1})
    dots, exact, limit = vce.plot_history(results, "scaled_cov", ax=ax).lines[3:]
    assert dots.get_label() == "harmonic(c=2)"
    assert_close(exact.get_ydata(), results.exact_scaled_cov[1, :, 0, 0].values)
    assert_close(limit.get_ydata()[0], 7 / 3)


@pytest.mark.parametrize("times", [100, slice(0, 100)])
def test_selections_of_times_and_entries(times, ax):
    selected, expected = RESULTS.sel(t=times, i=0, j=0), RESULTS.mse_last.sel(t=100).values
    assert_close(
        vce.plot_heat_map(selected, "mse_last", ax=ax).images[0].get_array().data, expected
    )
    line = vce.plot_axis(selected, "error", "mse_last", ax=Figure().subplots()).lines[0]
    assert_close(line.get_ydata(), expected[:, 0])
    line = vce.plot_history(selected, power=1, ax=Figure().subplots()).lines[0]
    assert_close(
        line.get_ydata()[-1], RESULTS.mse_average.sel(t=100)[0, 0] * (100 - RESULTS.burn_in)
    )


@pytest.mark.compat
def test_an_axis_and_a_heat_map_show_the_horizon(ax):
    final = RESULTS.mse_last.sel(t=300).values
    assert_close(
        vce.plot_axis(RESULTS, "error", "mse_last", ax=ax).lines[0].get_ydata(), final[:, 0]
    )
    image = vce.plot_heat_map(RESULTS, "mse_last", ax=Figure().subplots()).images[0]
    assert_close(image.get_array().filled(np.nan), final)


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_bounds_and_limits_with_a_legend_that_covers_nothing(ax):
    results = RESULTS.sel({"error": "running_mean", "step_size.D": [1]})
    *_, theorem1, recursive = vce.plot_history(results, "mse_last", bounds=True, ax=ax).lines
    np.testing.assert_array_equal(theorem1.get_ydata(), results.theorem1_bound[0])
    assert_close(recursive.get_ydata(), results.recursive_bound[0].values)
    words = ["D = 1", "estimate ± 2 s.e.", "exact", "Theorem 1's bound", "recursive bound"]
    assert legend_of(ax) == words
    ax.figure.draw_without_rendering()
    box = ax.get_legend().get_window_extent()
    assert ax.get_window_extent().x1 < box.x0 < box.x1 < ax.figure.bbox.x1
    limit = vce.plot_history(results, ax=Figure().subplots()).lines[-1]
    assert_close(limit.get_ydata(), 3 / results.t.values)
    along = vce.plot_axis(
        RESULTS.isel({"step_size.D": 0}), "error", power=1, ax=Figure().subplots()
    )
    assert_close(along.lines[-1].get_ydata(), np.array([3, 7 / 3]))
    with pytest.raises(ValueError, match="the bounds are on a sweep's mse_last"):
        vce.plot_history(results, bounds=True, ax=ax)


def test_coverage_is_drawn_against_its_level(ax):
    shares = RESULTS.mse_last.expand_dims(interval=["sandwich"], axis=3).clip(max=1)
    results = RESULTS.assign(coverage=shares, coverage_se=shares / 9).assign_coords(level=0.9)
    vce.plot_axis(results.isel({"step_size.D": 0}), "error", "coverage", ax=ax)
    assert legend_of(ax) == ["sandwich", "nominal level, 0.9", "estimate ± 2 s.e."]
    assert ax.lines[-1].get_ydata()[0] == 0.9


def test_a_kernel_and_a_density(ax):
    x, k = vce.plot_kernel(vce.HarmonicGain(2.0), 10**6, ax=ax).lines[0].get_data()
    assert_close(k, 2 * (1 - x))
    scores = np.random.default_rng(0).normal(size=10**6)
    normal, measured = vce.plot_normality(scores, ax=Figure().subplots()).lines
    assert_close(measured.get_ydata(), normal.get_ydata(), 0.015)


def test_bad_requests(ax):
    with pytest.raises(ValueError, match="give one of mse_last"):
        vce.plot_history(RESULTS, "mse", ax=ax)
    with pytest.raises(ValueError, match=r"give one of error, step_size\.D"):
        vce.plot_axis(RESULTS, "D", ax=ax)
    with pytest.raises(ValueError, match="until two are left"):
        vce.plot_heat_map(RESULTS.isel(error=0), ax=ax)


def test_cells_with_a_shorter_horizon_are_marked():
    mixed = RESULTS.assign_coords(steps=(RESULTS.p.dims, [[100, 300], [300, 300]]))
    for results, stars in (RESULTS, 0), (mixed, 1):
        line = vce.plot_axis(results, "error", ax=Figure().subplots())
        for ax in line, vce.plot_heat_map(results, ax=Figure().subplots()):
            assert [text.get_text() for text in ax.texts].count("*") == stars
            assert ax.get_xlabel().count("* at T = 100; the others at T = 300") == stars
    assert line.texts[0].xy == (0, RESULTS.mse_average.sel(t=100)[0, 0])
    assert [row[2] for row in _tabulate_cells(mixed).table.rows] == ["100", "300", "300", "300"]
