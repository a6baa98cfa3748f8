"""Models on rows, intervals and a user's statistic in sweeps, files, folders and reports."""

import csv
import json
import runpy
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import sgd_vce as vce
from sgd_vce.cli import main

from .support import KEY, ROOT, assert_close, unit_problem

STEP, NAMES = vce.StepSize(0.2, 0.6), ["sandwich", "random_scaling", "effective"]
CENTRING = vce.DataProblem(
    vce.CentredRegression(), vce.LinearRows([2.0]), STEP, error=vce.HarmonicGain(2)
)
FILE = """
steps = 600
paths = 16
intervals = ["Sandwich", "random-scaling", "effective"]
level = 0.8
theory = false
model = { kind = "centred_regression" }
rows = { kind = "linear", theta = [2.0] }
step_size = { D = 0.2, alpha = 0.6 }
error = { kind = "harmonic", c = 2 }

[sweep]
error.c = [1, 2]
"""


@pytest.mark.slow
def test_a_study_from_a_file_is_shown_stored_extended_and_drawn(tmp_path, capsys):
    file, out = tmp_path / "study.toml", tmp_path / "out"
    file.write_text(FILE.replace("600", "300"))
    assert main(["run", str(file), "--out", str(out)]) == 0
    assert "random_scaling" in capsys.readouterr().out
    file.write_text(FILE)
    assert main(["run", str(file), "--out", str(out), "--json"]) == 0
    cell = json.loads(capsys.readouterr().out)["cells"][1]

    results = vce.open_results(out)
    assert results.coverage_se.dims == ("error.c", "t", "interval", "i")
    run = vce.simulate(CENTRING, KEY, 600, 16, intervals=NAMES, level=0.8)
    with open(out / "summary.csv", encoding="utf-8-sig", newline="") as table:
        row = list(csv.DictReader(table))[1]
    for name in NAMES:
        stored = results.sel({"error.c": 2, "t": 600, "interval": name})
        for result in "coverage", "length", "length_se":
            expected = np.asarray(getattr(run, result)[name])
            assert_close(stored[result].values, expected, 1e-4)
            assert_close(np.array(cell[result][name]), expected, 1e-4)
            assert_close(float(row[f"{result}[{name}, 1]"]), expected[1], 1e-4)

    assert main(["report", str(out)]) == 0
    assert "the nominal level, 0.8" in (out / "report.html").read_text()
    for drawn in run, results.isel({"error.c": 1}):
        lines = vce.plot_history(drawn, "coverage").get_lines()
        assert_close(lines[0].get_ydata()[-1], run.coverage["sandwich"][0])
        (nominal,) = (line for line in lines if line.get_label() == "nominal level, 0.8")
        assert_close(nominal.get_ydata()[0], 0.8)
    file.write_text(FILE.replace("0.8", "0.9"))
    assert main(["run", str(file), "--out", str(out)]) != 0
    assert "level was 0.8 and is now 0.9" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"effective"', '"efective"', "did you mean effective?"),
        ("theory =", "noise = {}\ntheory =", "noise does not go with rows"),
        ("theta = [2.0]", "theta = [2.0], cov = [[1, 0], [0, 1]]", "rows.cov has shape (2, 2)"),
        ('rows = { kind = "linear", theta = [2.0] }', "", "rows is missing"),
        ("[sweep]", "truth = [0, 2]\n[sweep]\nrows.theta = [2, 3]", "rows.theta moves θ*"),
    ],
)
def test_a_bad_file_gets_one_line(old, new, message, tmp_path, capsys, compilations):
    file = tmp_path / "study.toml"
    file.write_text(FILE.replace(old, new))
    assert main(["run", str(file)]) != 0
    assert message in capsys.readouterr().err
    assert not compilations


@pytest.mark.slow
def test_a_statistic_and_an_accumulator_in_a_sweep(tmp_path):
    def options(power=2):
        return {
            "accumulator": vce.Accumulator(0.0, lambda top, step: jnp.maximum(top, step.theta[0])),
            "statistic": lambda path: {
                "top": path.accumulated,
                "powers": path.average[0] ** (power * jnp.arange(3)),
                "last": path.theta,
            },
        }

    def sweep(**given):
        axes = {"step_size.D": [0.5, 1]}
        return vce.sweep(unit_problem(), KEY, axes, steps=40, paths=50, theory=False, **given)

    results = sweep(out=tmp_path, **options())
    run = vce.simulate(unit_problem(), KEY, 40, 50, **options())
    assert results.statistic_last.dims == ("step_size.D", "t", "i")
    for name, expected in run.history.statistic_se.items():
        assert_close(results[f"statistic_{name}_se"].values[1], expected)
        assert_close(results[f"statistic_{name}"].values[1], run.history.statistic[name])
    xr.testing.assert_equal(sweep(out=tmp_path, **options()), results)
    with pytest.raises(ValueError, match="statistic has a function that"):
        sweep(out=tmp_path, **options(power=3))


@pytest.mark.slow
def test_a_sweep_of_a_models_numbers_on_a_users_rows(tmp_path):
    def build(shift):
        def sampler(rng):
            return jnp.ones(1), rng.normal() + shift, jnp.ones(1)

        return vce.DataProblem(vce.TD(0.5, centred=True), vce.SampledRows(sampler), STEP, 1.0)

    def sweep(shift):
        axes, options = {"model.discount": [0.0, 0.5], "batch": [2]}, {"intervals": "oracle"}
        return vce.sweep(build(shift), KEY, axes, steps=100, paths=16, out=tmp_path, **options)

    results = sweep(1.0).isel(batch=0, t=-1)
    assert results.linearised.all()
    assert_close(results.limit_covariance.values.ravel(), np.array([1, 4]) / 2, 0.02)
    assert_close(results.length.values.ravel(), 3.92 * np.sqrt(np.array([1, 4]) / 200), 0.01)
    run = vce.simulate(replace(build(1.0), batch=2), KEY, 100, 16)
    assert_close(results.mse_average.values[1], run.mse_average, 1e-4)
    with pytest.raises(ValueError, match="holds another experiment"):
        sweep(2.0)


def models_of_release_0_1(name, shift=0):
    def sampler(key):
        noise, control = jax.random.normal(key, (2,), "float32")
        return 2 + control + noise, 5 + shift + control

    if name == "sampled":
        found = vce.linearise(vce.ControlVariateMean(), sampler, draws=1024)
        return found.problem(STEP, linear=False)
    x = 3 + np.sin(np.arange(40.0) ** 2)
    found = vce.linearise(vce.CentredRegression(), (x, np.cos(3 * x) + shift), [1.0, 2.0])
    return found.problem(STEP, vce.HarmonicGain(1.5, initial=2.0), linear=False)


@pytest.mark.compat
@pytest.mark.filterwarnings("ignore::sgd_vce.ProbedFunctionWarning")
@pytest.mark.parametrize("name", ["resampled", pytest.param("sampled", marks=pytest.mark.slow)])
def test_a_models_folder_of_format_1_resumes_on_the_same_draws(name, tmp_path, capsys):
    stored = ROOT / "tests/data/format-1-models"
    folder = shutil.copytree(stored / name, tmp_path / "stored")

    def sweep(shift=0, Ds=(0.2, 0.4), steps=600):
        problem, axes = models_of_release_0_1(name, shift), {"step_size.D": Ds}
        return vce.sweep(problem, KEY, axes, steps=steps, paths=8, theory=False, out=folder)

    results = sweep()
    assert "Reusing 4,080 of 9,584 path-steps" in "".join(capsys.readouterr())
    for result, expected in json.loads((stored / "finished.json").read_text())[name].items():
        assert_close(results[result].values[:, -1], np.array(expected), 1e-4)
    xr.testing.assert_equal(sweep(), results)
    longer = sweep(Ds=(0.2, 0.4, 0.1, 0.3), steps=1000)
    assert "Reusing 9,584 of 31,968 path-steps" in "".join(capsys.readouterr())
    assert_close(longer.mse_last.sel(t=500).values[:2], results.mse_last.sel(t=500).values)
    with pytest.raises(ValueError, match="holds another experiment"):
        sweep(shift=1)


@pytest.mark.compat
@pytest.mark.filterwarnings("ignore::sgd_vce.ProbedFunctionWarning")
def test_a_models_folder_of_format_2_is_extended_on_its_own_draws(tmp_path, capsys):
    """`extended.json` has what release 0.2.0 gave for the larger sweep, with no folder."""
    stored = ROOT / "tests/data/format-2-resampled"
    folder = shutil.copytree(stored / "folder", tmp_path / "stored")
    expected = json.loads((stored / "extended.json").read_text())

    def sweep(out, Ds=(0.1, 0.2), steps=80, paths=6, shift=0):
        problem, axes = models_of_release_0_1("resampled", shift), {"step_size.D": Ds}
        options = {"steps": steps, "paths": paths, "save_at": [], "theory": False}
        return vce.sweep(problem, KEY, axes, out=out, **options)

    assert_close(
        sweep(folder, [0.2], 40, 4).mse_last.values, vce.open_results(folder).mse_last.values
    )
    assert "Reusing 156 of 156 path-steps" in "".join(capsys.readouterr())
    for reused in 156, 948:  # The second time, the folder has format 3.
        extended = sweep(folder)
        assert f"Reusing {reused} of 948 path-steps" in "".join(capsys.readouterr())
        for name, values in expected.items():
            assert_close(extended[name].values[:, -1], np.array(values), 1e-4)
    with pytest.raises(ValueError, match="holds another experiment"):
        sweep(folder, shift=1)

    fresh = sweep(tmp_path / "new")
    assert json.loads(fresh.spec)["problem"]["rows"] == "Resampled"
    assert not np.allclose(fresh.mse_last.values[:, -1], expected["mse_last"], rtol=1e-2)


OWN_CODE = """
import sgd_vce as vce

class Ahead(vce.Method):
    reach: float

    def step(self, state, now):
        return now.gradient_at(now.theta - self.reach * now.step_size * now.gradient), state

class Fixed(vce.Interval):
    name = "fixed"
    radius: float = 1.0

    def bounds(self, state, path, level):
        return path.average - self.radius, path.average + self.radius

def gradient(theta, nuisance, row):
    return theta - nuisance * row[1]

def nuisance_gradient(theta, nuisance, row):
    return 2 * nuisance - row[1] ** 2
"""
OWN_FILE = """
steps = 40
paths = 4
burn_in = 0.25
theory = false
trajectories = 2
contrast = [2.0]
intervals = [
    { kind = "Bootstrap", copies = 4, name = "few" },
    { kind = "python", target = "own.py:Fixed", Radius = 0.5 },
]
method = { kind = "python", target = "own.py:Ahead" }
rows = { kind = "linear", theta = [1.0] }
step_size = { D = 0.5, alpha = 0.6 }
error = { kind = "harmonic" }

[model]
kind = "python"
gradient = "own.py:gradient"
nuisance_gradient = "own.py:nuisance_gradient"

[sweep]
method.reach = [0.5, 1]
model.initial_nuisance = [0, 3]
error.c = [0.4, 0.7]
"""


def write_own(folder, old="", new=""):
    assert old in OWN_CODE + OWN_FILE
    (folder / "own.py").write_text(OWN_CODE.replace(old, new))
    (folder / "own.toml").write_text(OWN_FILE.replace(old, new))
    return ["run", str(folder / "own.toml"), "--out", str(folder / "out")]


@pytest.mark.slow
def test_a_file_takes_a_users_method_interval_and_learned_nuisance(tmp_path, capsys):
    assert main(write_own(tmp_path)) == 0
    results, own = vce.open_results(tmp_path / "out"), runpy.run_path(tmp_path / "own.py")
    model = vce.PlugInModel(
        own["gradient"], nuisance_gradient=own["nuisance_gradient"], initial_nuisance=3.0
    )
    parts = vce.LinearRows([1.0]), vce.StepSize(0.5, 0.6), 0.0, vce.HarmonicGain(0.7)
    problem = vce.DataProblem(model, *parts, method=own["Ahead"](1.0))
    intervals = [vce.Bootstrap(4, name="few"), own["Fixed"](0.5)]
    options = {"intervals": intervals, "contrast": [2.0], "trajectories": 2}
    run = vce.simulate(problem, KEY, 40, 4, 10, **options)
    assert_close(results.last.values[1, 1, 1], run.trajectories.last.swapaxes(0, 1))
    assert_close(results.length.values[1, 1, 1, -1], np.array([run.length["few"], [1]]), 1e-4)
    assert len(np.unique(results.mse_average[..., -1])) == 8

    # The same sweep from Python finds all its work in the folder.
    axes = {name: results[name].values for name in results.p.dims}
    options |= {"steps": 40, "paths": 4, "burn_in": 0.25, "theory": False, "out": tmp_path / "out"}
    xr.testing.assert_equal(vce.sweep(problem, KEY, axes, **options), results)
    assert "Reusing 1,248 of 1,248" in capsys.readouterr().err
    assert main(write_own(tmp_path, "now.theta -", "now.theta +")) == 2
    assert "the method gives other values" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("method.reach", "method.raech", "method.raech is not a known key; did you mean reach?"),
        ("method.reach = [0.5, 1]", "", "method.reach is missing"),
        ("self.reach *", "self.raech *", "method raised AttributeError"),
        ("- self.radius", "- radius", "intervals raised NameError: name 'radius' is not defined"),
        ("copies = 4", "copies = 1", "intervals.copies is 1"),
        ("copies = 4", "runs = 4", "intervals.runs is not a known key"),
        ("intervals = [", "intervals = ['own.py:Ahead',", "intervals.reach is missing"),
        ("contrast = [2.0]", "contrast = [2, 1]", "contrast has shape (1, 2)"),
        ("model.initial_nuisance = [0, 3]", "", "initial_nuisance go together"),
    ],
)
def test_a_mistake_in_a_users_class_gets_one_line(tmp_path, capsys, old, new, message):
    assert main(write_own(tmp_path, old, new)) == 2
    errors = capsys.readouterr().err
    assert (message in errors, errors.count("\n")) == (True, 1), errors
