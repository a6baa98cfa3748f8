import re

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import sgd_vce as vce
from sgd_vce.report import sweep as report
from sgd_vce.sweeps.dataset import iterate_cells

from .study import INTERVALS, RESULTS, STUDY
from .support import KEY, assert_close, unit_problem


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
    with pytest.raises(ValueError, match="needs two axes"):
        vce.plot_heat_map(RESULTS.isel(error=0), ax=ax)


def test_cells_with_a_shorter_horizon_are_marked():
    mixed = RESULTS.assign_coords(steps=(RESULTS.p.dims, [[100, 300], [300, 300]]))
    for results, stars in (RESULTS, 0), (mixed, 1):
        line = vce.plot_axis(results, "error", ax=Figure().subplots())
        for ax in line, vce.plot_heat_map(results, ax=Figure().subplots()):
            assert [text.get_text() for text in ax.texts].count("*") == stars
            assert ax.get_xlabel().count("* at T = 100; the others at T = 300") == stars
    assert line.texts[0].xy == (0, RESULTS.mse_average.sel(t=100)[0, 0])
    rows = report._tabulate_cells(mixed, list(iterate_cells(mixed))).table.rows
    assert [row[2] for row in rows] == ["100", "300", "300", "300"]


def curves_of(ax):
    """Return the estimates' lines by label, once it is checked that each has its own colour."""
    curves = [line for line in ax.lines if line.get_marker() == "o"]
    assert len({to_hex(line.get_color()) for line in curves}) == len(curves)
    return {line.get_label(): line for line in curves}


def test_many_curves_go_into_panels(ax):
    results = STUDY.sel({"step_size.D": 5, "steps": 300})
    assert vce.plot_history(results, "coverage", entry=1, ax=ax) is ax
    panels = ax.figure.axes
    assert [panel.get_title() for panel in panels] == ["running_mean", "harmonic(c=2)"] * 2
    assert [len(curves_of(panel)) for panel in panels] == [5] * 4
    assert [panel.get_legend() is not None for panel in panels] == [False, True] * 2
    assert legend_of(panels[3])[:5] == ["oracle", "bootstrap", "t-statistic", "HulC", "my_own"]
    assert [curves_of(panel)["HulC"].get_ydata()[-1] for panel in panels[2:]] == [0.95, 0.002]
    ax.set_ylim(0, 2)
    assert panels[3].get_ylim() == (0, 2)


def test_col_and_row(ax):
    results = STUDY.sel(interval=["sandwich", "hulc"], error="harmonic(c=2)")
    vce.plot_axis(results, "step_size.D", "coverage", row="steps", col="contrast", ax=ax)
    places = {panel.get_title(): panel.get_subplotspec() for panel in ax.figure.axes}
    assert {title: (x.rowspan[0], x.colspan[0]) for title, x in places.items()} == {
        f"T = {T}, contrast {k}": (row, k) for row, T in enumerate([200, 300]) for k in (0, 1)
    }
    fifth = [curves_of(panel)["HulC"].get_ydata()[4] for panel in ax.figure.axes]
    assert fifth == [0.95, 0.5, 0.95, 0.002]


def test_heat_maps_share_their_colours(ax):
    results = STUDY.sel(interval="hulc")
    vce.plot_heat_map(results, "coverage", entry=1, col="error", ax=ax)
    left, right, _ = ax.figure.axes  # The last is the colour bar.
    assert right.images[0].get_array()[4].tolist() == [0.5, 0.002]
    assert left.images[0].get_clim() == (0.002, 0.95)


def test_axes_that_are_drawn_on_again_repeat_no_colour(ax):
    results = STUDY.sel(steps=300, error="running_mean")
    for label in "ab":
        vce.plot_history(results, label=label, ax=ax)
    assert (len(curves_of(ax)), ax.figure.axes) == (16, [ax])
    with pytest.raises(ValueError, match="cannot be divided into 8 panels"):
        vce.plot_history(results, col="step_size.D", ax=ax)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"col": "D"}, "col is 'D'; give one of error, step_size.D, steps, interval, contrast"),
        ({"col": "error", "row": "error"}, "both error"),
        ({"entry": 2}, "entry is 2; give a whole number from -2 to 1"),
        ({"col": "interval", "row": "step_size.D", "results": STUDY.isel(steps=[0] * 4)}, "panels"),
    ],
)
def test_bad_facets(options, message):
    with pytest.raises(ValueError, match=message):
        vce.plot_history(**{"results": STUDY, "name": "coverage"} | options)


def test_the_report_opens_with_the_best_the_worst_and_what_diverged(monkeypatch):
    counts = []

    def count_curves(figure, _):
        counts.extend(len(curves_of(ax)) for ax in figure.axes)
        return b""

    monkeypatch.setattr(report, "export_figure", count_curves)  # Drawing takes most of the time.
    page = report.render_sweep_page(STUDY.sel(steps=[300], error=["harmonic(c=2)"]))
    sections = [" ".join(re.sub("<.*?>", " ", x).split()) for x in page.split("<h2>")[1:]]
    best, worst, diverged = sections[:3]
    assert best.startswith("The best cells 8 cells, each with 64 paths of 300 steps, burn-in 150")
    assert re.findall(r"harmonic\(c=2\) (\d)", best) == ["3", "2", "4", "1", "5"]
    assert "contrast too low in sandwich 0.9500 ± 0.0010" in worst
    assert "hulc 0.0020 ± 0.0010 harmonic(c=2) 5 300 1 1 of 7" in worst
    assert "1 of 8 cells" in diverged and "harmonic(c=2) 8 300 64 of 64 paths diverged" in diverged
    assert page.count("it is learned") == 1
    assert set(counts) == {5, 6}
    assert all(name in page for name in INTERVALS)
