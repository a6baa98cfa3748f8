import itertools
import json
import threading
from dataclasses import replace
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import sgd_vce as vce
from sgd_vce.cli import main
from sgd_vce.core.stack import Stack
from sgd_vce.engine.plan import measure_footprint
from sgd_vce.engine.results import SaveAt
from sgd_vce.engine.state import Dynamics
from sgd_vce.sweeps import predictions
from sgd_vce.sweeps.batches import Limits
from sgd_vce.sweeps.checkpoints import BatchRunner
from sgd_vce.sweeps.grid import build_grid
from sgd_vce.sweeps.spec import Spec

from .support import KEY, RESULTS, approx, assert_close, unit_problem
from .test_experiment_file import write

ESTIMATES = [name + se for name in (*RESULTS, "mse_error", "error_sum_cov") for se in ("", "_se")]
HARMONIC = unit_problem(error=vce.HarmonicGain(2.0), theta1=1.0)


def assert_as_alone(cell, problem, paths, **options):
    steps, p = int(cell.steps), problem.p
    cell = cell.sel(t=slice(steps), i=slice(p - 1), j=slice(p - 1))
    run = vce.simulate(
        problem, KEY, steps, paths, int(cell.burn_in), save_at=cell.t.values, **options
    )
    for name in ESTIMATES:
        assert_close(cell[name].values, getattr(run.history, name), 2e-4)


def test_each_cell_equals_its_experiment_alone(monkeypatch):
    # Three blocks of paths, and two batches, of which one is filled up with a repeat.
    monkeypatch.setattr(Limits, "from_placement", lambda backend: Limits(2, 2**15))
    axes = {"error.c": [0.3, 1, 2], "steps": [300, 777], "burn_in": [0, 100]}
    results = vce.sweep(HARMONIC, KEY, axes, paths=1001, save_at=[1, 50])
    assert results.mse_last.dims == (*axes, "t")
    assert results.mse_last.sel(steps=300, t=777).isnull().all()
    for point in product(*axes.values()):
        cell = results.sel(dict(zip(axes, point, strict=True)))
        problem, (_, steps, burn_in) = replace(HARMONIC, error=vce.HarmonicGain(point[0])), point
        assert_as_alone(cell, problem, 1001)
        exact = vce.exact_moments(problem, steps, burn_in).scaled_cov
        assert_close(cell.exact_scaled_cov.sel(t=steps).values, exact)
    final = results.sel({"steps": 777, "t": 777, "burn_in": 0, "i": 0, "j": 0})
    assert_close(final.limit_covariance.values, np.array([np.nan, 3, 7 / 3]))
    assert "c > 1/2" in final.limit_note.values[0]
    assert final.theorem1_bound[2] == approx(vce.mse_bound(HARMONIC, 777))
    assert final.recursive_bound[2] == approx(vce.recursive_bound(HARMONIC, 777))


@pytest.mark.slow
def test_whole_components_with_other_sizes_and_a_cell_that_diverges():
    errors = [vce.PowerGain(1, 0.6), vce.Weights(lambda t, s: 1 / t)]
    objectives = {
        "line": vce.Quadratic(1.0),
        "steep": vce.Quadratic(1e3),
        "plane": vce.Quadratic(np.eye(2)),
    }
    with pytest.warns(vce.DivergenceWarning, match="2 of 6 cells"):
        results = vce.sweep(
            HARMONIC,
            KEY,
            {"error": errors, "objective": objectives},
            steps=40,
            paths=32,
            theory=False,
        )
    assert list(results.error.values) == ["PowerGain(a=1, rho=0.6)", "Weights(W=<lambda>)"]
    steep = results.sel(objective="steep", t=40)
    assert list(steep.diverged) == [32, 32]
    assert steep.mse_last.isnull().all()
    assert "step_size.D" in steep.divergence_note.values[0]
    assert results.bias_average.sel(objective="line", i=1).isnull().all()
    for k, name in (0, "plane"), (1, "line"):
        problem = replace(HARMONIC, error=errors[k], objective=objectives[name])
        assert_as_alone(results.isel(error=k).sel(objective=name), problem, 32)


@pytest.mark.slow
def test_a_function_builds_the_cells_and_one_structure_compiles_once(compilations, monkeypatch):
    monkeypatch.setattr(Limits, "from_placement", lambda backend: Limits(3, 2**20))

    def on_the_line(alpha, delta):
        gain = vce.PowerGain(1.0, 2 * alpha - 1 + delta)
        return unit_problem(error=gain, step_size=vce.StepSize(1.0, alpha))

    axes = {"alpha": np.array([0.75, 0.8]), "delta": [0.05, 0.1, 0.2, 0.25], "steps": [20, 70]}
    results = vce.sweep(on_the_line, KEY, axes, paths=48, theory=False)
    assert sum("run_until" in each["fun_name"] for each in compilations) == 1
    assert_as_alone(results.sel(alpha=0.8, delta=0.25, steps=70), on_the_line(0.8, 0.25), 48)


@pytest.mark.slow
def test_a_users_number_is_an_axis_with_a_control_variate():
    def objective(shift, theta):
        return theta @ theta / 2 + jnp.logaddexp(theta - shift, 0).sum()

    def build(shift):
        return unit_problem(objective=vce.Objective(jax.tree_util.Partial(objective, shift)))

    options = {"control_variate": True, "dtype": "float64"}
    results = vce.sweep(build, KEY, {"shift": [0, 3]}, steps=200, paths=40, **options)
    assert results.linearised.all()
    assert "not proved" in results.theorem1_note.values[0]
    assert_as_alone(results.sel(shift=3), build(3.0), 40, **options)


@pytest.mark.slow
def test_a_users_process_and_an_objective_with_no_hessian():
    class Counting(vce.ErrorProcess):
        power: int

        def init(self, eps, theta, key):
            return 0

        def step(self, state, t, eps, theta, key):
            return state + eps**2, eps / t**self.power

    cubic = vce.Objective(lambda x: jnp.linalg.norm(x) ** 3 + x @ x / 2, minimizer=0.0)
    cubic = replace(cubic, gradient=lambda x: (3 * jnp.linalg.norm(x) + 1) * x)
    problem = unit_problem(objective=cubic, error=Counting(1), theta1=np.ones(3))
    axes = {"step_size.D": [0.01, 5], "error.power": [1, 2]}
    with pytest.warns(vce.DivergenceWarning, match="2 of 4 cells"):
        results = vce.sweep(problem, KEY, axes, steps=50, paths=16, theory=False)
    assert (results.mse_last[0, :, -1] < 3).all()


def test_a_jitted_gradients_scratch_is_counted():
    X = np.ones((5000, 2))
    objective = vce.Objective(jnp.sum, jax.jit(lambda theta: jnp.tanh(X @ theta) @ X))
    problem = unit_problem(objective=objective, theta1=[0, 0])
    dynamics = Dynamics.blank(problem, np.zeros(2, np.uint32), np.dtype("f4"), ())
    assert measure_footprint(Stack(dynamics), SaveAt(np.ones(1), 0, 0), 1).scratch >= 4 * len(X)


def test_the_cells_hold_one_copy_of_a_data_set():
    X, y = np.random.default_rng(0).normal(size=(50, 2)), np.arange(50) % 2

    def problem_at(values):
        return unit_problem(objective=vce.RidgeLogistic(X, y, **values))

    first, last = map(build_grid({"ridge": [1, 2, 3]}, problem_at, 10, 0).problem, (0, 2))
    assert first.objective.X is last.objective.X
    assert last.objective.ridge == 3


@pytest.mark.slow
def test_a_files_sweep_as_people_type_it(tmp_path, capsys):
    sweep = """0.6
        [Sweep]
        Error = [{kind = "running-mean"}, {Kind = "harmonic", c = 1, label = "c/t"}]
        Step-Size.d = [1, 100]
        burn_in = [5]
    """
    assert main(["run", str(write(tmp_path, "0.6", sweep)), "--json"]) == 0
    output, errors = capsys.readouterr()
    cells = json.loads(output, parse_constant=pytest.fail)["cells"]
    assert cells[3]["params"] == {
        "error": {"Kind": "harmonic", "c": 1},
        "step_size.D": 100,
        "burn_in": 5,
    }
    assert [cell["diverged"] for cell in cells] == [0, 64, 0, 64]
    assert cells[0]["mse_last"] == approx(cells[2]["mse_last"]), "the cells share their noise"
    assert "No estimates at error = c/t, step_size.D = 100" in errors
    main(["run", str(tmp_path / "experiment.toml")])
    assert "running-mean 100 5 n/a n/a" in " ".join(capsys.readouterr().out.split())
    assert main(["check", str(tmp_path / "experiment.toml")]) == 2


@pytest.mark.parametrize(
    ("problem", "axes", "message"),
    [
        (HARMONIC, {"error.rho": [1]}, "not a part of HarmonicGain; sweep one of .*error.c"),
        (HARMONIC, {"paths": [1]}, "paths is not a part of Problem"),
        (HARMONIC, {"error.c": [1, -1]}, "in the cell error.c = -1: c is -1"),
        (HARMONIC, {"error.c": range(400), "noise.S": range(400)}, "160,000 cells"),
        (HARMONIC, [1, 2], "give a dict"),
        (lambda alpha: HARMONIC, {"aplha": [1]}, "missing a required argument: 'alpha'"),
        (lambda t: HARMONIC, {"t": [1]}, "the axis t has the name of a result"),
        (lambda result: HARMONIC, {"result": [1]}, "the axis result has the name"),
        (lambda interval: HARMONIC, {"interval": [1]}, "the axis interval has the name"),
        (lambda x: None, {"x": [1]}, "problem gives None"),
    ],
)
def test_a_bad_grid_is_refused_before_compiling(problem, axes, message, compilations):
    with pytest.raises(ValueError, match=message):
        vce.sweep(problem, np.zeros(2, np.uint32), axes, steps=10, paths=8)
    assert compilations == []


@pytest.mark.parametrize(
    "values", [range(10**12), np.broadcast_to(1.0, 10**12), itertools.count(), [1.0] * 100_001]
)
def test_an_oversized_axis_is_refused_before_its_values_are_read(values):
    with pytest.raises(ValueError, match="100,000"):
        vce.sweep(unit_problem(), KEY, {"theta1": values}, steps=10, paths=2)


@pytest.mark.slow
def test_cells_that_are_predicted_together_get_what_each_gets_alone(monkeypatch):
    def problem_at(values):
        return unit_problem(step_size=vce.StepSize(values["D"], values["alpha"]), theta1=1.0)

    grid = build_grid({"D": [0.1, 1, 2, 5, 22], "alpha": [0.4, 0.6, 0.7, 0.9]}, problem_at, 1000, 0)
    spec = Spec.from_options(grid, KEY, 8, None, None, False, True)
    stacker = predictions.stack_linearised(grid)
    (question,) = predictions.plan_questions(stacker, np.arange(grid.count), {})
    alone = [values for _, values in predictions.predict(spec, stacker, question._replace(size=1))]
    monkeypatch.delattr(predictions, "_answer_alone")
    ((cells, ours),) = predictions.predict(spec, stacker, question)
    for k, expected in zip(cells, alone, strict=True):
        assert ours.keys() == expected.keys()
        for name, (value,) in expected.items():
            if name.endswith("note"):
                assert ours[name][k] == value
            else:
                np.testing.assert_allclose(ours[name][k], value, 1e-5, err_msg=name)
    assert "it needs 1/2 < alpha < 1" in alone[0]["limit_note"][0]
    assert "overshoot" in alone[-3]["exact_note"][0]


def test_the_theory_is_computed_while_the_paths_are_simulated(monkeypatch):
    began, run = threading.Event(), BatchRunner.run

    def predict(spec, stacker, question):
        began.set()
        yield [0], {"exact_note": ["seen"]}
        raise ValueError("from the thread")

    def waiting(*arguments):
        assert began.wait(60)
        return run(*arguments)

    monkeypatch.setattr("sgd_vce.sweeps.work.predict", predict)
    monkeypatch.setattr(BatchRunner, "run", waiting)
    with pytest.raises(ValueError, match="from the thread"):
        vce.sweep(unit_problem(), KEY, {"noise.S": [1, 2]}, steps=50, paths=16)


@pytest.mark.slow
def test_no_paths_give_the_theory_alone(tmp_path):
    def swept(steps, paths):
        axes = {"step_size.D": [1, 2]}
        return vce.sweep(unit_problem(), KEY, axes, steps=steps, paths=paths, out=tmp_path)

    alone = swept(10**12, 0)
    assert np.isnan(alone.mse_last).all()
    assert_close(1e12 * alone.exact_mse_average.sel(t=10**12).values, np.full(2, 3.0), 1e-4)
    assert (alone.recursive_bound >= alone.exact_mse_last).all()
    xr.testing.assert_equal(vce.open_results(tmp_path), alone)

    simulated = swept(50, 16)
    assert_close(simulated.exact_mse_last.values, alone.exact_mse_last.sel(t=simulated.t).values)
    swept(10**12, 0)
    stored = vce.open_results(tmp_path)
    np.testing.assert_array_equal(*(x.exact_mse_last.sel(t=10**12) for x in (stored, alone)))
    assert stored.steps == 50, "a cell's horizon is that of its paths"
    np.testing.assert_array_equal(stored.mse_last.sel(t=simulated.t), simulated.mse_last)
    with pytest.raises(ValueError, match="steps is 1000000000000; give a whole number from 1 to 2"):
        swept(10**12, 16)
    with pytest.raises(ValueError, match="paths is 0, for the theory alone"):
        vce.sweep(unit_problem(), KEY, {}, steps=10, paths=0, theory=False)
