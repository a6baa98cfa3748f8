"""The engine's parts can be exchanged, with no edit anywhere else."""

import csv
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce
from sgd_vce.cli import main
from sgd_vce.cli.documents import dump_results
from sgd_vce.sweeps.grid import build_grid

from . import plain
from .support import KEY, approx, assert_close, unit_problem


class Excursion(vce.Statistic):
    @property
    def results(self):
        return {"farthest": vce.Result("largest ‖θ‖"), "highest": vce.Result("largest θ_i", ("i",))}

    def init(self, theta):
        return {"farthest": 0.0, "highest": theta}

    def update(self, online, step):
        now = {"farthest": jnp.linalg.norm(step.theta), "highest": step.theta}
        return {name: jnp.maximum(online[name], now[name]) for name in now}

    def measure(self, online, path):
        return online


def plain_iterates(steps, paths):
    (xi, eps), t = plain.innovations(0, np.eye(2), 1, steps, paths), np.arange(1, steps + 1)
    return plain.iterates(lambda x: x, 0.0, 1, 0.6, xi, eps.cumsum(0) / t[:, None, None])


@pytest.mark.slow
def test_a_new_statistic_reaches_the_dataset_the_csv_the_json_and_the_report(tmp_path):
    options = {"steps": 40, "paths": 50, "save_at": [], "theory": False, "out": tmp_path}
    vce.sweep(unit_problem(), KEY, {}, statistic=Excursion(), **options)
    results, thetas = vce.open_results(tmp_path), plain_iterates(40, 50)
    farthest, highest = abs(thetas).max(0).mean(), thetas.max(0).mean()

    assert results.highest_se.dims == ("t", "i")
    assert_close([results.farthest.values[-1], results.highest.values[-1, 0]], [farthest, highest])
    with open(tmp_path / "summary.csv", encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert [float(row["farthest"]), float(row["highest[0]"])] == approx([farthest, highest], 1e-5)
    grid = build_grid({}, lambda _: unit_problem(), 40, 0)  # No file can name a Statistic.
    (cell,) = json.loads(dump_results(results, grid, None))["cells"]
    assert cell["highest"] == cell["history"]["highest"][-1] == approx([highest], 1e-5)
    assert main(["report", str(tmp_path)]) == 0
    assert "largest θ_i" in (tmp_path / "report.html").read_text(encoding="utf-8")


class Doubled(vce.Method):
    def direction(self, gradient, state, theta):
        return 2 * gradient, state


def test_the_step_takes_another_method():
    state = vce.init(unit_problem(step_size=vce.StepSize(0.5, 0.6), method=Doubled()), KEY, 50)
    assert_close(vce.advance(state, 40).last, plain_iterates(40, 50)[-1])


def test_a_run_lists_its_results_and_names_one_that_it_lacks():
    run = vce.simulate(unit_problem(), KEY, 40, 50)
    assert {"mse_last", "scaled_cov_se"} <= set(dir(run)) & set(dir(run.history))
    with pytest.raises(AttributeError, match="mse_lost"):
        _ = run.mse_lost


def test_a_parts_method_keeps_its_numbers_as_leaves():
    error = vce.CustomGain(vce.HarmonicGain(2.5).gain_at)
    assert 2.5 in jax.tree.leaves(error)
    assert error.gain_at(jnp.float32(5)) == 0.5
    results = vce.sweep(unit_problem(error=error), KEY, {}, steps=40, paths=50, theory=False)
    assert json.loads(results.spec)["problem"]["error.gain"] == "BoundMethod", "as 0.2.0 stored it"
