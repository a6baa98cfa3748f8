"""Each cell's difference from a baseline, with its paired standard error."""

import json
from dataclasses import replace

import numpy as np
import pytest

import sgd_vce as vce
from sgd_vce.cli import main

from . import plain
from .support import KEY, approx, assert_close, unit_problem
from .test_experiment_file import write
from .test_extending import assert_same, work  # noqa: F401
from .test_storage import PROBLEM, run, two_ranges  # noqa: F401

D = "step_size.D"


def test_against_a_plain_loop_on_the_same_draws():
    problem, (steps, paths) = unit_problem(), (40, 600)
    results = run(None, problem, {D: [0.5, 0.6]}, steps=steps, baseline={D: 0.6})
    (xi, eps), t = plain.innovations(0, np.eye(2), 1, steps, paths), np.arange(1, steps + 1)
    b = eps.cumsum(0) / t[:, None, None]
    thetas = [plain.iterates(lambda x: x, 0.0, size, 0.6, xi, b)[..., 0] for size in (0.5, 0.6)]
    for name, pick in ("mse_last", lambda x: x[-1]), ("mse_average", lambda x: x.mean(0)):
        gaps = pick(thetas[0]) ** 2 - pick(thetas[1]) ** 2
        value, se = (results[f"{name}_difference{x}"].sel(t=steps).values for x in ("", "_se"))
        assert_close(value, np.array([gaps.mean(), 0]), 1e-3)
        assert_close(se, np.array([gaps.std(ddof=1) / paths**0.5, 0]), 1e-3)
        assert se[0] < results[f"{name}_se"][0, -1] / 3


@pytest.mark.slow
@pytest.mark.optimized
def test_a_folder_gains_keeps_and_changes_its_baseline(tmp_path, work):  # noqa: F811
    def both(values, **options):
        straight, _ = run(None, axes={"error.c": values}, **options), work()
        assert_same(run(tmp_path, axes={"error.c": values}, **options), straight)
        return work()

    first, second = ({"baseline": {"error.c": c}} for c in (1, 2))
    assert both([1, 2]) == both([1, 2], **first) == 2 * 600 * 999
    assert len(list(tmp_path.glob("blocks/*"))) == 2
    assert both([1, 2, 3, 4], **first) == 2 * 600 * 999
    assert (both([1, 2, 3, 4], **second), both([1, 2])) == (0, 0)
    assert both([1, 2], steps=2000, **second) == 2 * 600 * 1000
    assert both([3, 4], paths=700) == 2 * 100 * 999
    whole = vce.open_results(tmp_path)
    assert json.loads(whole.baseline) == {"error.c": 2}
    assert whole.mse_last_difference.sel(t=1000).isnull().values.tolist() == [0, 0, 1, 1]


@pytest.mark.slow
def test_with_a_control_variate_the_pairs_are_corrected_too():
    """The quadratic is its own twin, so all the error of a difference is the other cell's."""
    objectives = [vce.Quadratic(1.0, 3.0), vce.LogCosh(1.0, 3.0)]
    options = {"steps": 50, "paths": 64, "control_variate": True, "theory": True}
    problem, baseline = replace(PROBLEM, theta1=3.5), {"objective": objectives[0]}
    results = run(None, problem, {"objective": objectives}, baseline=baseline, **options)
    last = results.isel(objective=1, t=-1)
    assert last.mse_last_difference_se == approx(last.mse_last_se, 1e-3)


@pytest.mark.slow
def test_from_a_file_and_with_a_cell_that_diverges(tmp_path, capsys):
    file = write(
        tmp_path, "0.6", "0.6\n[sweep]\nstep_size.D = [1, 0.9, 100]\n[baseline]\nStep-Size.d = 1"
    )
    assert main(["run", str(file), "--json"]) == 0
    first, second, third = json.loads(capsys.readouterr().out)["cells"]
    assert second["mse_last_difference"] == approx(second["mse_last"] - first["mse_last"])
    assert (third["mse_last_difference"], third["mse_last_difference_se"]) == (None, None)
    main(["run", str(file)])
    assert "n × difference" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("baseline", "message"),
    [
        (1, "give a dict"),
        ({"c": 1}, "baseline names 'c'; give one of error.c"),
        ({"steps": 10}, "baseline names 'steps'"),
        ({"error.c": 3}, "the axis error.c has no 3"),
    ],
)
def test_a_bad_baseline(baseline, message):
    with pytest.raises(ValueError, match=message):
        vce.sweep(PROBLEM, KEY, {"error.c": [1, 2], "steps": [10]}, paths=2, baseline=baseline)
