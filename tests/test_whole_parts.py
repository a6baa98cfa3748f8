"""An axis of whole parts keeps the rest of the model, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce
from sgd_vce.config.experiment import read_experiment
from sgd_vce.sweeps.spec import keep_error_settings

from .support import KEY, assert_close, unit_problem

FILE = """
steps = 10
paths = 4
theta1 = 1.0
objective = { kind = "quadratic", H = 1.0 }
step_size = { D = 1.0, alpha = 0.6 }
noise = { S = 2 }
error = { Loading = 3, initial = 5 }
"""


def fading(t):
    return 1 / t


def test_a_swept_error_keeps_what_it_does_not_give():
    kept = {"loading": 3.0, "remainder": fading, "initial": 5.0}
    problem = unit_problem(error=vce.HarmonicGain(1.0, **kept))
    axes = {"error": [vce.HarmonicGain(0.75), vce.HarmonicGain(1.5, loading=1.0)]}
    results = vce.sweep(problem, KEY, axes, steps=10, paths=4, theory=False)
    meant = vce.HarmonicGain(0.75, **kept), vce.HarmonicGain(1.5, **kept | {"loading": 1.0})
    alone = [vce.simulate(unit_problem(error=error), KEY, 10, 4).mse_last for error in meant]
    assert_close(results.mse_last.sel(t=10).values, np.array(alone))


def test_every_kind_of_error_keeps_the_loading():
    class Twice(vce.HarmonicGain):
        def __init__(self):
            self.c = np.array(2.0)

    own = unit_problem(error=vce.RunningMean(loading=3.0, remainder=fading)).error
    reused = unit_problem(error=vce.CustomGain(fading)).error, unit_problem().error
    for error in Twice(), vce.CustomGain(fading), vce.Weights(lambda t, s: 1 / t), *reused:
        swept = unit_problem(error=keep_error_settings(own, error)).error
        assert (swept.loading, swept.remainder_at(np.float32(4), 1)) == (3, 0.25)


@pytest.mark.parametrize(
    ("own", "values", "name"),
    [
        (vce.GaussianNoise(C0=0.5), [vce.GaussianNoise(2), vce.RademacherNoise()], "noise.C0"),
        (vce.Quadratic(1.0, 3.0), {"a": vce.LogCosh(1.0)}, "objective.minimizer"),
    ],
)
def test_an_axis_that_would_lose_the_problems_value_is_refused(own, values, name):
    part = name.partition(".")[0]
    with pytest.raises(ValueError, match=f"would reset {name}"):
        vce.sweep(unit_problem(**{part: own}), KEY, {part: values}, steps=10, paths=4)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("model.tau", [0.5, 0.9]),
        ("model", [vce.Quantile(0.5), vce.Quantile(0.9)]),
        ("rows", [vce.LinearRows([x], intercept=True) for x in (1.0, 1.01)]),
        ("rows", [vce.Resampled((np.ones(3), np.arange(3.0) * x)) for x in (1, 2)]),
    ],
)
def test_an_axis_that_would_outdate_a_given_truth_is_refused(name, values):
    rows = vce.LinearRows([1.0], intercept=True)
    problem = vce.DataProblem(vce.Quantile(0.5), rows, vce.StepSize(1.0, 0.6), truth=1.0)
    with pytest.raises(ValueError, match=rf"{name} moves θ\*"):
        vce.sweep(problem, KEY, {name: values}, steps=10, paths=4)


@pytest.mark.parametrize(("tau", "is_refused"), [(0.5, False), (0.9, True)])
def test_the_rows_noise_may_be_swept_only_where_it_leaves_the_truth(tau, is_refused):
    rows = vce.LinearRows([1.0], intercept=True)
    problem = vce.DataProblem(vce.Quantile(tau), rows, vce.StepSize(1.0, 0.6), truth=1.2)
    with pytest.raises(ValueError, match="moves θ" if is_refused else "paths is -1"):
        vce.sweep(problem, KEY, {"rows.noise": [1, 2]}, steps=10, paths=-1)


def test_a_file_follows_the_same_rules(tmp_path):
    path = tmp_path / "experiment.toml"
    errors = (
        'sweep.error = [{ kind = "running_mean" }, { kind = "harmonic", c = 2, LOADING = 1 }]\n'
    )
    path.write_text(FILE + errors)
    grid = read_experiment(path).grid
    found = [jax.tree.leaves(grid.problem(cell).error) for cell in range(grid.count)]
    assert found == [[3], [1, 2, 5]]
    path.write_text(FILE + errors + 'sweep.noise = [{ kind = "rademacher" }]')
    with pytest.raises(ValueError, match=r"would reset noise\.S"):
        read_experiment(path)


@pytest.mark.parametrize(("centre", "is_refused"), [(2.0, False), (3.0, True)])
def test_a_truth_that_cannot_be_solved_for_is_tried_as_a_root(centre, is_refused):
    model = vce.PlugInModel(lambda theta, nu, x: jnp.sign(theta - x))
    first, second = (vce.Resampled(x + np.arange(-2.0, 3)) for x in (2.0, centre))
    problem = vce.DataProblem(model, first, vce.StepSize(1.0, 0.6), truth=2.0)
    with pytest.raises(ValueError, match="moves θ" if is_refused else "paths is -1"):
        vce.sweep(problem, KEY, {"rows": [first, second]}, steps=10, paths=-1)
