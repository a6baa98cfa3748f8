"""`simulate` and `sweep` are one pipeline, which takes a whole stack of cells at each stage."""

import errno
import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sgd_vce as vce
from sgd_vce.cli import main
from sgd_vce.core.stack import Stack, group_equal, stack_leaves
from sgd_vce.engine.options import Placement
from sgd_vce.engine.plan import Footprint, choose_layout, plan_one_cell
from sgd_vce.engine.results import SaveAt
from sgd_vce.engine.state import Dynamics
from sgd_vce.store.folder import Folder
from sgd_vce.sweeps.team import share_cards

from .support import KEY, ROOT, approx, assert_close, unit_problem
from .test_resolution import at
from .test_storage import contents

HARMONIC = unit_problem(error=vce.HarmonicGain(2.0), theta1=1.0)
SMALL = {"steps": 30, "paths": 16, "theory": False}


def test_a_stack_gives_back_each_cell():
    rng = np.random.default_rng(0)
    for _ in range(20):
        pool = [rng.normal(size=2) for _ in range(3)]
        trees = [{name: pool[rng.integers(3)] for name in "abc"} for _ in range(rng.integers(1, 4))]
        choices = rng.integers(len(trees), size=7)
        stack = stack_leaves(trees[0], list(map(jax.tree.leaves, trees)), choices)
        order = rng.permutation(7)
        expected, stack = [trees[k] for k in choices[order]], stack.take(order)
        np.testing.assert_equal([stack.cell(k) for k in range(7)], expected)
        np.testing.assert_equal(
            stack.column(lambda x: x["b"]), np.array([x["b"] for x in expected])
        )
        batch = stack.gather(4, stack.batch(4, (0, 1, 2)))
        np.testing.assert_equal(batch[2], np.array([expected[k]["c"] for k in (4, 5, 6, 6)]))


def test_equal_keys_are_grouped_in_the_order_of_their_first_cells():
    groups = group_equal(np.array([5, 1, 5, 1, 5]), np.array([0, 0, 0, 7, 0]))
    assert [group.tolist() for group in groups] == [[0, 2, 4], [1], [3]]


@pytest.mark.compat
@pytest.mark.slow
def test_stacked_numbers_give_what_problems_built_one_by_one_give():
    def build(H, weight, a, rho, beta, D, S):
        parts = vce.LogCosh(H, weight=weight), vce.GaussianNoise(S), vce.PowerGain(a, rho)
        return vce.Problem(*parts, vce.StepSize(D, 0.6), 1.0, method=vce.Momentum(beta))

    axes = {
        "objective.H": [1, 0.5],
        "objective.weight": [0.3, 0],
        "error.a": [1, 0.5],
        "error.rho": [0.6, 0.9],
        "method.beta": [0.5, 0.1],
        "step_size.D": [0.2, 0.7],
        "noise.S": [1, 3],
    }
    stacked = vce.sweep(build(*(x[0] for x in axes.values())), KEY, axes, **SMALL)
    named = {name.partition(".")[2]: values for name, values in axes.items()}
    built = vce.sweep(build, KEY, named, **SMALL)
    for name in stacked.data_vars:
        np.testing.assert_array_equal(stacked[name], built[name], name)
    assert len(np.unique(stacked.mse_last[..., -1])) == 2 ** len(axes)
    # The stored keys come from these, so a folder of an earlier release finds its blocks.
    ours, theirs = (json.loads(results.spec) for results in (stacked, built))
    assert (ours["problem"], ours["cells"]) == (theirs["problem"], theirs["cells"])


@pytest.mark.parametrize("on_rows", [False, True])
@pytest.mark.slow
def test_the_built_in_gains_share_one_program(compilations, on_rows):
    errors = [vce.RunningMean(), vce.HarmonicGain(0.7, initial=3.0), vce.PowerGain(0.4, 0.6)]
    problem = unit_problem(error=vce.RunningMean(loading=2.0), noise=vce.RademacherNoise())
    if on_rows:
        rows = vce.LinearRows([2.0, 1.0], noise=0.5)
        problem = vce.DataProblem(vce.CentredRegression(), rows, vce.StepSize(0.1, 0.6))
    results = vce.sweep(problem, KEY, {"error": errors}, **SMALL)
    assert sum("run_until" in each["fun_name"] for each in compilations) == 1
    for k, error in enumerate(errors):
        alone = replace(problem, error=replace(error, loading=problem.error.loading))
        history = vce.simulate(alone, KEY, 30, 16).history
        assert_close(results.mse_error[k].values, history.mse_error)
        assert_close(results.mse_average[k].values, history.mse_average)


def test_a_sweep_over_plain_numbers_builds_only_a_few_problems(monkeypatch):
    built, check = [], vce.Problem.__check_init__
    monkeypatch.setattr(vce.Problem, "__check_init__", lambda x: built.append(check(x)))
    axes = {"error.c": np.linspace(1, 3, 50), "step_size.D": np.linspace(0.1, 1, 40)}
    results = vce.sweep(HARMONIC, KEY, axes, **SMALL)
    assert 0 < len(built) < 10
    problem = replace(HARMONIC, error=vce.HarmonicGain(3.0), step_size=vce.StepSize(0.1, 0.6))
    assert results.mse_average[-1, 0, -1] == approx(vce.simulate(problem, KEY, 30, 16).mse_average)


@pytest.mark.parametrize("bad", [-1.0, np.nan, np.inf])
def test_one_bad_number_among_many_refuses_the_sweep_by_name(bad, compilations):
    axes = {"step_size.D": [1, 2], "error.c": [*range(1, 500), bad, *range(500, 1000)]}
    with pytest.raises(ValueError, match=f"in the cell step_size.D = 1, error.c = {bad:g}: c is"):
        vce.sweep(HARMONIC, np.zeros(2, np.uint32), axes, **SMALL)
    assert compilations == []


def test_a_subclass_is_built_for_each_of_its_numbers():
    class Avoiding(vce.StepSize):
        def __check_init__(self):
            if self.D == 2:
                raise ValueError("D is 2")

    problem = replace(HARMONIC, step_size=Avoiding(1.0, 0.6))
    with pytest.raises(ValueError, match=r"in the cell step_size\.D = 2: D is 2"):
        vce.sweep(problem, KEY, {"step_size.D": [1, 2, 3]}, **SMALL)


def test_an_interval_that_holds_the_gains_limit_follows_the_axis():
    results = vce.sweep(HARMONIC, KEY, {"error.c": [1, 2]}, intervals="oracle", **SMALL)
    limits = np.array([3, 7 / 3])  # 1 + 2c / (2c − 1)
    assert_close(results.length.values[:, -1, 0, 0], 2 * 1.959964 * np.sqrt(limits / 30))


@pytest.mark.parametrize(
    ("problem", "steps", "dtype"),
    [
        (at(3.0), 20_000, "float32"),
        (at(300.0), 20_000, "float64"),
        (unit_problem(objective=vce.Quadratic(1.0, 1e6), theta1=1e6), 30, "float64"),
        (
            replace(HARMONIC, objective=vce.Quadratic(1, 2), noise=vce.GaussianNoise(0, 0)),
            30,
            "float32",
        ),
        # Only the run shows this one, whose first steps overshoot to 1e11.
        (unit_problem(step_size=vce.StepSize(21.3, 0.8), theta1=1.0), 300, "float64"),
    ],
)
@pytest.mark.slow
def test_simulate_and_sweep_choose_the_same_precision(problem, steps, dtype):
    run = vce.simulate(problem, KEY, steps, 16)
    results = vce.sweep(problem, KEY, {}, steps=steps, paths=16, theory=False)
    assert run.last.dtype == results.attrs["dtype"] == dtype
    assert results.mse_average[-1] == approx(run.mse_average, 1e-4)


@pytest.mark.slow
def test_a_folder_that_outgrows_float32_changes_to_float64(tmp_path, capsys):
    def run(out, steps, Ds=(1,), **options):
        tenths = vce.Accumulator(0.0, lambda total, step: total + 0.1)
        options |= {"steps": steps, "paths": 2, "theory": False, "accumulator": tenths}
        return vce.sweep(unit_problem(), KEY, {"step_size.D": Ds}, out=out, **options)

    short = run(tmp_path, 1000, [1, 2])
    long = run(tmp_path, 200_000)
    assert (short.attrs["dtype"], long.attrs["dtype"]) == ("float32", "float64")
    assert long.statistic[0, -1] == approx(2e4, rel=1e-9)
    xr.testing.assert_equal(long, run(None, 200_000))
    whole = vce.open_results(tmp_path)
    assert whole.mse_last.sel(t=1000)[1] == short.mse_last[1, -1], "the other cell is kept"

    assert whole.in_float32.sel(t=1000).values.tolist() == [False, True]
    assert pd.read_csv(tmp_path / "summary.csv").dtype.tolist() == ["float64", "float32"]
    assert "This needs float64" in capsys.readouterr().err
    assert run(tmp_path, 1000, [2]).statistic[0, -1] == approx(100, rel=1e-9)
    assert "in_float32" not in vce.open_results(tmp_path)

    longer = run(tmp_path, 300_000, dtype="float64")
    assert longer.statistic[0, -1] == approx(3e4, rel=1e-9)
    assert "Reusing 399,998 of 599,998" in capsys.readouterr().err
    with pytest.raises(ValueError, match="dtype was 'float64' and is now 'float32'"):
        run(tmp_path, 1000, dtype="float32")
    with pytest.raises(ValueError, match="float32 loses an accumulator's sum"):
        run(None, 200_000, dtype="float32")


def test_results_in_float64_replace_those_of_more_paths_in_float32(tmp_path):
    def run(out, steps, paths, **options):
        return vce.sweep(
            at(1e7), KEY, {}, steps=steps, paths=paths, theory=False, out=out, **options
        )

    with pytest.warns(vce.DivergenceWarning):
        run(tmp_path, 20, 16, dtype="float32")
    run(tmp_path, 30, 8)
    assert vce.open_results(tmp_path).mse_last.notnull().all()
    xr.testing.assert_allclose(run(tmp_path, 20, 16), run(None, 20, 16))


def test_intervals_and_trajectories_in_float32_do_not_pass_for_float64(tmp_path):
    def run(out, steps, **options):
        options |= {"steps": steps, "paths": 8, "theory": False, "save_at": [20]}
        return vce.sweep(at(1e7), KEY, {}, out=out, **options)

    extras = {"intervals": "random_scaling", "trajectories": 2}
    with pytest.warns(vce.DivergenceWarning):
        run(tmp_path, 20, dtype="float32", **extras)
    narrow = (tmp_path / "results.nc").read_bytes()
    run(tmp_path, 30)
    assert narrow in [copy.read_bytes() for copy in tmp_path.rglob("results*nc*")]
    xr.testing.assert_allclose(run(tmp_path, 20, **extras), run(None, 20, **extras))


def test_an_interruption_between_the_two_precisions_changes_nothing(tmp_path, monkeypatch):
    def run(out, Ds):
        problem = unit_problem(step_size=vce.StepSize(1.0, 0.8), theta1=1.0)
        return vce.sweep(problem, KEY, {"step_size.D": Ds}, **SMALL | {"steps": 300}, out=out)

    def stop_at_float64(store, spec):
        if spec.dtype == np.float64:
            raise KeyboardInterrupt

    run(tmp_path, [1])
    with monkeypatch.context() as stopping, pytest.raises(KeyboardInterrupt):
        stopping.setattr("sgd_vce.store.store.Store.begin", stop_at_float64)
        run(tmp_path, [1, 21.3])
    xr.testing.assert_allclose(run(tmp_path, [1, 21.3]), run(None, [1, 21.3]))


def test_a_block_serves_without_the_save_times_of_other_cells(tmp_path, capsys):
    for c, steps in (1, 1000), (2, 150), (1, 2000):
        vce.sweep(HARMONIC, KEY, {"error.c": [c]}, **SMALL | {"steps": steps}, out=tmp_path)
    assert "Reusing 15,984 of 31,984" in capsys.readouterr().err


def test_the_theory_alone_does_not_fix_a_folders_precision(tmp_path):
    problem = unit_problem(objective=vce.Quadratic(1.0, 1e6), theta1=1e6)
    vce.sweep(problem, KEY, {}, steps=30, paths=0, out=tmp_path)
    added, straight = (
        vce.sweep(problem, KEY, {}, steps=30, paths=16, out=x) for x in (tmp_path, None)
    )
    assert added.attrs["dtype"] == "float64"
    xr.testing.assert_equal(added, straight)


@pytest.mark.parametrize(
    "change",
    [
        {"axes": {"step_size.D": np.arange(1, 6) / 10, "noise.S": range(1, 6)}},
        {"axes": {"step_size.D": np.arange(1, 5) / 10, "noise.S": range(1, 7)}},
        {"paths": 700},
    ],
    ids=["a plain number", "a built number", "paths"],
)
@pytest.mark.slow
def test_an_extension_compiles_nothing(tmp_path, compilations, change):
    axes = {"step_size.D": np.arange(1, 5) / 10, "noise.S": range(1, 6)}
    options = {"axes": axes, "steps": 30, "paths": 50, "out": tmp_path}
    problem = unit_problem(objective=vce.Quadratic(1.0, 2.0))  # Its θ* needs the pilot too.
    vce.sweep(problem, KEY, **options)
    compilations.clear()
    results = vce.sweep(problem, KEY, **options | change)
    assert compilations == []
    assert results.exact_mse_last.notnull().all()
    assert (results.path_count == results.paths).all()


def test_the_command_reports_its_own_time(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/data/format-2", tmp_path / "stored")
    assert main(["run", str(folder / "experiment.toml"), "--out", str(folder)]) == 0
    assert "float32: every path was stored already" in capsys.readouterr().out


@pytest.mark.parametrize("removed", ["checksums.json", "blocks"])
def test_a_read_only_folder_of_format_1_opens(tmp_path, monkeypatch, removed):
    folder = shutil.copytree(ROOT / "tests/data/format-1", tmp_path / "stored")
    shutil.rmtree(folder / removed, ignore_errors=True)
    before, old = contents(folder), vce.open_results(folder)
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # Root ignores permissions.
    axes = {"error": {"running_mean": vce.RunningMean(), "harmonic(c=2)": vce.HarmonicGain(2)}}
    axes["step_size.D"] = [1, 1000]
    with pytest.warns(vce.DivergenceWarning):
        results = vce.sweep(HARMONIC, jax.random.key(7), axes, steps=300, paths=64, out=folder)
    xr.testing.assert_allclose(results.mse_average, old.mse_average)
    assert contents(folder) == before


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_file_system_with_no_flock_gets_a_marker_file(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "no flock here")

    monkeypatch.setattr(filelock.FileLock, "_acquire", refuse)
    with Folder(tmp_path).hold_lock(), pytest.raises(vce.SweepError, match="another run"):
        Folder(tmp_path).acquire()
    with Folder(tmp_path).hold_lock():
        assert (tmp_path / ".lock-marker").exists()


def test_processes_on_one_machine_share_out_its_cards():
    cards = [SimpleNamespace(platform="gpu", id=k) for k in range(4)]
    views = [b"node 0", b"node 1", b"node 0"]
    shares = [share_cards(cards, views, rank) for rank in range(3)]
    assert shares == [(cards[0], cards[2]), None, (cards[1], cards[3])]
    assert share_cards(jax.devices("cpu"), views, 0) is None
    with pytest.raises(vce.SweepError, match="2 processes share a machine with 1"):
        share_cards(cards[:1], views, 0)


def test_paths_that_would_not_fill_a_card_run_as_one_tile():
    placement = Placement.from_options(threads=1, tuned_for="accelerator")
    wide = Footprint(None, None, state=1033, scratch=128, record=0)  # p = 32
    assert choose_layout(wide, 1, 10_000, placement).paths >= 10_000


def test_a_new_path_count_on_an_accelerator_compiles_two_small_programs(compilations):
    options = {"tuned_for": "accelerator", "backend": "scan", "threads": 1}
    vce.simulate(HARMONIC, KEY, 30, 200, **options)
    compilations.clear()
    assert vce.simulate(HARMONIC, KEY, 30, 201, **options).last.shape == (201, 1)
    assert len(compilations) <= 2


@pytest.mark.slow
def test_a_run_says_that_reverse_mode_took_the_scan():
    backends = []

    def loss(theta1):
        run = vce.simulate(unit_problem(theta1=theta1), KEY, 30, 8, tuned_for="accelerator")
        backends.append(run.backend)
        return run.mse_last

    for p in 2, 9:
        jax.eval_shape(jax.grad(loss), jnp.ones(p))
    assert backends == ["kernel", "scan"]
    with pytest.warns(vce.KernelWarning, match="reverse mode"):
        jax.eval_shape(jax.grad(jax.jit(loss)), jnp.ones(9))


def test_a_tile_leaves_room_for_its_minibatches_and_for_a_loss_over_data(compilations):
    def plan_for(problem, tile=None):
        cells = Stack(Dynamics.blank(problem, np.zeros(2, "u4"), np.dtype("f4"), ()))
        save_at = SaveAt(np.array([10], "u4"), np.uint32(0), 0)
        return plan_one_cell(cells, save_at, 4096, tile, Placement.from_options(), traced=False)

    rows, step = vce.LinearRows(np.ones(500)), vce.StepSize(0.1, 0.6)
    batched = vce.DataProblem(vce.LeastSquares(), rows, step, batch=8192)
    assert plan_for(batched).layout.paths * 8192 * 500 * 4 <= 2**25
    wide = vce.Objective(lambda theta: jnp.cosh(theta.sum() - jnp.linspace(-1, 1, 10**6)).mean())
    assert plan_for(unit_problem(objective=wide)).layout.paths * 10**6 * 4 <= 2**25
    with pytest.raises(ValueError, match="tile is 4096"):
        plan_for(batched, tile=4096)
    with pytest.raises(ValueError, match="batch is 1048576"):
        plan_for(replace(batched, rows=vce.LinearRows(np.ones(2000)), batch=2**20))
    assert not compilations
