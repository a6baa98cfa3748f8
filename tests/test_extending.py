"""A stored sweep grows, and computes only what its folder lacks."""

import errno
import json
import os
import shutil
from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import sgd_vce as vce
from sgd_vce.cli import main
from sgd_vce.engine.runner import Runner
from sgd_vce.store.description import Description, describe, find_conflict
from sgd_vce.study import Study
from sgd_vce.sweeps.grid import build_grid
from sgd_vce.sweeps.predictions import predict
from sgd_vce.sweeps.spec import Spec

from .support import KEY, ROOT, unit_problem
from .test_storage import PROBLEM, contents, run, two_ranges  # noqa: F401

DATA = ROOT / "tests/data"
C = "error.c"


@pytest.fixture
def work(monkeypatch):
    """Call it for the path-steps simulated since the last call."""
    done, original = [], Runner.run

    def recorded(runner, paths, start, stop, *rest):
        size = len(paths if isinstance(paths, range) else paths.index)
        done.append(runner.cells.count * size * (stop - start))
        return original(runner, paths, start, stop, *rest)

    monkeypatch.setattr(Runner, "run", recorded)
    return lambda: sum(done.pop() for _ in range(len(done)))


def assert_same(results, straight):
    xr.testing.assert_allclose(results, straight, rtol=1e-3, atol=1e-6)


def assert_holds(folder, part):
    whole = vce.open_results(folder).sel({name: part[name].values for name in part.dims})
    names = [name for name in part if not name.endswith("_note")]
    assert_same(
        *(
            each[names].reset_coords(drop=True)
            for each in (whole.transpose(*part.dims), part.transpose(*part.dims))
        )
    )


@pytest.mark.parametrize(
    ("change", "lacking"),
    [
        ({"axes": {C: [0.7, 1, 2, 3]}}, 2 * 600 * 999),
        ({"paths": 1100}, 2 * 500 * 999),
        ({"steps": 1500}, 2 * 600 * 500),
        ({"axes": {"steps": [500, 1500], C: [2, 1]}, "steps": None}, 2 * 600 * 500),
        pytest.param(  # It extends in every way at once.
            {"axes": {C: [3, 1, 4, 2]}, "paths": 1100, "steps": 2000},
            4 * 1100 * 1999 - 2 * 600 * 999,
            marks=pytest.mark.compat,
        ),
    ],
)
@pytest.mark.optimized
def test_an_extension_computes_only_what_is_lacking(tmp_path, work, capsys, change, lacking):
    first, straight = run(tmp_path), run(None, **change)
    total = work() - 2 * 600 * 999
    assert_same(run(tmp_path, **change), straight)
    assert work() == lacking
    assert f"Reusing {total - lacking:,} of {total:,} path-steps" in capsys.readouterr().err
    assert_holds(tmp_path, straight)
    before = contents(tmp_path)
    assert_same(run(tmp_path), first)
    assert_same(run(tmp_path, **change), straight)
    assert (work(), contents(tmp_path)) == (0, before)


@pytest.mark.optimized
def test_a_smaller_request_is_answered_and_removes_nothing(tmp_path, work):
    axes = {C: [1, 2], "burn_in": [0, 100]}
    whole, summary = run(tmp_path, axes=axes), (tmp_path / "summary.csv").read_bytes()
    for smaller, lacking in (
        ({"axes": {"burn_in": [100, 0], C: [2, 1]}}, 0),
        ({"burn_in": 100, "steps": 200}, 0),
        ({"paths": 512}, 0),
        ({"paths": 550}, 2 * 38 * 999),
        ({"steps": 777}, 2 * 600 * 776),
    ):
        straight, _ = run(None, **smaller), work()
        assert_same(run(tmp_path, **smaller), straight)
        assert work() == lacking
        xr.testing.assert_identical(vce.open_results(tmp_path), whole)
    assert (tmp_path / "summary.csv").read_bytes() == summary


@pytest.mark.slow
@pytest.mark.optimized
def test_the_whole_grid_keeps_each_cells_best_and_has_gaps(tmp_path, capsys):
    first = run(tmp_path, axes={C: [1, 2], "burn_in": [0]})
    second = run(tmp_path, axes={C: [2, 3], "burn_in": [0]}, paths=1100, steps=200)
    third = run(tmp_path, axes={C: [3, 4], "burn_in": [100]})
    for part in first.sel({C: [1]}), first.sel(t=[500, 1000]), second, third:
        assert_holds(tmp_path, part)
    whole = vce.open_results(tmp_path)
    assert whole.p.values.tolist() == [[1, 0], [1, 0], [1, 1], [0, 1]]
    assert whole.sel(t=whole.steps).path_count.values.tolist() == [
        [600, 0],
        [600, 0],
        [1100, 600],
        [0, 600],
    ]
    assert len((tmp_path / "summary.csv").read_text().splitlines()) == 1 + 5
    assert main(["report", str(tmp_path)]) == 0


@pytest.mark.optimized
def test_past_the_budget_the_paths_run_again(tmp_path, work, capsys):
    run(tmp_path, state_megabytes=0.01)  # room for the 88 paths of the second range alone
    assert "exceed the budget of 0.01 MB" in capsys.readouterr().err
    straight, _ = run(None, steps=2000), work()
    assert_same(run(tmp_path, steps=2000), straight)
    assert work() == 2 * (512 * 1999 + 88 * 1000)
    assert "run again from the start" in capsys.readouterr().err
    assert len(list(tmp_path.glob("blocks/*"))) == 2


@pytest.mark.optimized
def test_results_alone_answer_and_grow(tmp_path, work):
    first, _ = run(tmp_path), work()
    shutil.rmtree(tmp_path / "blocks")
    run(tmp_path, axes={C: [1, 2, 3, 4]})
    assert work() == 2 * 600 * 999
    assert_holds(tmp_path, first)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_theory_is_computed_once_for_each_cell_and_horizon(tmp_path, work, monkeypatch):
    straight, predicted = run(None, theory=True), []

    def record(spec, stacker, question):
        predicted.extend(question.cells)
        return predict(spec, stacker, question)

    monkeypatch.setattr("sgd_vce.sweeps.work.predict", record)
    run(tmp_path), work()
    assert_same(run(tmp_path, theory=True), straight)
    assert work() == 0
    run(tmp_path, paths=700)
    assert vce.open_results(tmp_path).exact_mse_last.equals(straight.exact_mse_last)
    run(tmp_path, axes={C: [1, 2, 3, 4]}, paths=800, theory=True)
    assert len(predicted) == 4
    run(tmp_path, paths=800, steps=2000)
    assert run(tmp_path, paths=800, steps=2000, theory=True).exact_mse_last.notnull().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (unit_problem(error=vce.Weights(lambda t, s: 1 / t)), {}),
        (unit_problem(objective=vce.LogCosh(1.0)), {"control_variate": True, "theory": True}),
        (unit_problem(method=vce.Momentum(0.5)), {"tuned_for": "accelerator"}),
    ],
)
def test_states_that_grow_twins_and_the_kernel_go_on(tmp_path, capsys, problem, options):
    axes = {"step_size.D": [0.5, 1]}
    run(tmp_path, problem, axes, steps=30, paths=32, **options)
    straight = run(None, problem, axes, steps=70, paths=64, **options)
    assert_same(run(tmp_path, problem, axes, steps=70, paths=64, **options), straight)
    reused = 2 * (1 + ("control_variate" in options)) * 32 * 29
    assert f"Reusing {reused:,} of" in capsys.readouterr().err


@pytest.mark.slow
def test_cells_that_differ_only_in_a_function_are_kept_apart(tmp_path, work):
    def sweep(out, values, shift=0.0, **options):
        def build(c):
            return unit_problem(error=vce.CustomGain(lambda t: c / t + shift), theta1=1.0)

        return run(out, build, {"c": values}, **{"steps": 300, "paths": 8} | options)

    sweep(tmp_path, [1]), work()
    results = sweep(tmp_path, [2, 1], steps=500)
    assert work() == 8 * (499 + 200)
    assert_same(results, sweep(None, [2, 1], steps=500))
    with pytest.raises(ValueError, match="the error gives other values"):
        sweep(tmp_path, [1, 3], shift=1e-3, steps=600)


def test_stored_cells_are_checked_by_a_few_examples(tmp_path, monkeypatch):
    def sweep(last, starts):
        gains = {"a": vce.HarmonicGain(1), "b": vce.HarmonicGain(2), "c": vce.HarmonicGain(last)}
        return run(tmp_path, axes={"theta1": starts, "error": gains}, steps=10, paths=8)

    starts = [0.4, 0.6, 0.8, 1]
    first, built, check = sweep(3, starts), [], vce.Problem.sizes
    with pytest.raises(ValueError, match=r"error = c, error\.c was 3\.0 and is now 4\.0"):
        sweep(4, [0.2, *starts])
    monkeypatch.setattr(vce.Problem, "sizes", lambda x: built.append(x) or check(x))
    xr.testing.assert_identical(sweep(3, starts), first)
    assert len({(float(x.theta1), float(x.error.c)) for x in built}) == 4 + 3 - 1


def test_a_sweep_with_no_stored_cell_is_still_compared(tmp_path):
    def sweep(start, slow):  # It has the program of the test above.
        gains = {"slow": vce.HarmonicGain(slow), "fast": vce.HarmonicGain(2)}
        run(tmp_path, axes={"error": gains, "theta1": start + np.arange(6)}, steps=10, paths=8)

    sweep(1, slow=1)
    with pytest.raises(ValueError, match=r"error\.c was 1\.0 and is now 0\.7"):
        sweep(0.5, slow=0.7)
    sweep(0.5, slow=1)


def description_of(build, values, intervals=None, level=0.95):
    spec = Spec.from_options(
        build_grid({"x": values}, build, 10, 0, ["x"]), KEY, 8, None, None, False, False
    )
    return describe(spec.with_statistics(Study.from_options(intervals, level, None)))


def test_a_function_of_one_value_cannot_change_the_stored_level():
    def build(values):
        return unit_problem(error=vce.HarmonicGain(values["x"]))

    stored = description_of(build, [1], "sandwich")
    assert find_conflict(stored, description_of(build, [2], "sandwich"), ["x"]) is None
    assert "level was" in find_conflict(stored, description_of(build, [2], "oracle", 0.9), ["x"])


def test_new_values_alone_are_probed_where_traces_cannot_be_compared():
    def described(c, starts):
        gain = vce.CustomGain(lambda t: c / t)
        return description_of(lambda values: unit_problem(error=gain, theta1=values["x"]), starts)

    stored = described(1, [1, 2])
    for own in stored.cells.values():
        own["traced_with"] = "other versions"
    assert find_conflict(stored, described(1, [3]), ["x"]) is None
    assert "the error gives other values" in find_conflict(stored, described(2, [3]), ["x"])


def test_a_later_field_at_its_default_changes_neither_key_nor_experiment():
    def described(step_size):
        grid = build_grid({}, lambda _: replace(PROBLEM, step_size=step_size), 10, 0)
        return describe(Spec.from_options(grid, KEY, 8, None, None, False, False))

    now, moved = described(vce.StepSize(1, 0.6)), described(vce.StepSize(1, 0.6, offset=2))
    assert {"step_size.offset", "method"} <= now.cells[()].defaults
    earlier = described(vce.StepSize(1, 0.6))
    del earlier.cells[()]["step_size.offset"], earlier.cells[()]["method"]
    assert earlier.make_keys([], [0]) == now.make_keys([], [0]) != moved.make_keys([], [0])
    stored = Description.from_json(json.loads(json.dumps(earlier.to_json())))
    assert find_conflict(stored, now, []) is None
    assert "step_size.offset" in find_conflict(stored, moved, [])


@pytest.mark.compat
@pytest.mark.parametrize("name", ["format-1-unfinished", "format-2-unfinished"])
def test_an_unfinished_folder_is_extended(tmp_path, work, name):
    """Of its two ranges, one has reached the horizon of 600, and the other t = 256."""
    folder, change = shutil.copytree(DATA / name, tmp_path / "stored"), {C: [1, 2, 3, 4]}
    options = {"axes": change, "steps": 600, "burn_in": 300, "paths": 700}
    straight, _ = run(None, **options), work()
    assert_same(run(folder, **options), straight)
    first = 300 if name.startswith("format-1") else 512
    assert work() == 4 * 700 * 599 - 2 * (first * 599 + (600 - first) * 255)
    assert_holds(folder, straight)
    assert json.loads((folder / "spec.json").read_text())["format_version"] == 3


@pytest.mark.slow
@pytest.mark.compat
@pytest.mark.filterwarnings("ignore::sgd_vce.DivergenceWarning")
@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_finished_folder_is_extended(tmp_path, work, name):
    folder = shutil.copytree(DATA / name, tmp_path / "stored")
    file, before = folder / "experiment.toml", vce.open_results(folder)
    xr.testing.assert_identical(before, xr.load_dataset(folder / "results.nc"))

    def extend(old, new):
        file.write_text(file.read_text().replace(old, new))
        assert main(["run", str(file), "--out", str(folder)]) == 0
        return work()

    assert extend("[1, 1000]", "[1, 1000, 0.5, 0.7]") == 4 * 64 * 299
    after = vce.open_results(folder).sel({"step_size.D": [1, 1000]})
    xr.testing.assert_equal(after[list(before)], before)
    assert extend("paths = 64", "paths = 128") == 8 * 64 * 299
    kept = 8 * 128 - 4 * 64 * (name == "format-1")  # Format 1 kept no final states.
    assert extend("steps = 300", "steps = 500") == 8 * 128 * 499 - kept * 299
    assert main(["run", str(file), "--out", str(tmp_path / "straight")]) == 0
    assert_holds(folder, vce.open_results(tmp_path / "straight"))
    assert not list(folder.glob("*damaged*"))


def test_a_smaller_request_gives_unchecked_results_no_checksum(tmp_path):
    folder = shutil.copytree(DATA / "format-1", tmp_path / "stored")
    file = folder / "experiment.toml"
    file.write_text(file.read_text().replace("[1, 1000]", "[1]"))
    assert main(["run", str(file), "--out", str(folder)]) == 0
    assert not (folder / "checksums.json").exists()


class Killed(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "error"),
    [
        ("format 1", OSError(errno.ENOSPC, "No space left on device")),
        ("format 1", Killed()),
        ("format 2", Killed()),
    ],
)
@pytest.mark.optimized
def test_stopping_an_extension_at_any_write_loses_nothing(tmp_path, monkeypatch, start, error):
    options = {"steps": 600, "burn_in": 300, "checkpoint_seconds": 30}
    larger = options | {"axes": {C: [1, 2, 3, 4]}}
    origin = shutil.copytree(DATA / "format-1-unfinished", tmp_path / "origin")
    first = run(origin, **options) if start == "format 2" else None
    larger |= {} if first is None else {"steps": 700}
    straight = run(None, **larger)
    for writes in count():
        folder, room = shutil.copytree(origin, tmp_path / str(writes)), iter(range(writes))

        def sync(descriptor, room=room):
            if next(room, None) is None:
                raise error

        with monkeypatch.context() as stopping:
            stopping.setattr(os, "fsync", sync)
            try:
                run(folder, **larger)
                break
            except (vce.SweepError, Killed):
                pass
        if first is not None:
            assert_holds(folder, first)
        assert_same(run(folder, **larger), straight)
        assert len((folder / "summary.csv").read_text().splitlines()) == 1 + 4
        assert not list(folder.glob("*damaged*"))
    assert writes > 6
    assert np.isfinite(vce.open_results(folder).mse_last.sel(t=600)[:2]).all()


def test_what_cannot_be_compared_needs_a_stored_value():
    def described(build, values, **edit):
        return description_of(lambda point: build(point["x"], **edit), values)

    def in_a_function(x, shift=0.0):
        return unit_problem(error=vce.CustomGain(lambda t: x / t + shift))

    def in_a_number(x, shift=0.0):
        return unit_problem(error=vce.HarmonicGain(x), theta1=shift)

    for build, values in (in_a_number, [2]), (in_a_function, [2]), (in_a_function, [2, 4]):
        stored = described(build, values)
        with pytest.raises(ValueError, match="include a stored value on each axis, as in x = 2,"):
            find_conflict(stored, described(build, [3], shift=0.5), ["x"])
        assert find_conflict(stored, described(build, [2, 3]), ["x"]) is None


def test_one_stored_value_and_no_traces_let_no_edit_in():
    def described(c, start):
        gain = vce.CustomGain(lambda t: c / t)
        grid = build_grid(
            {"theta1": [start]}, lambda values: unit_problem(error=gain, **values), 10, 0
        )
        return describe(Spec.from_options(grid, KEY, 8, None, None, False, False))

    stored = described(1, 1.0)
    stored.cells[1.0,]["traced_with"] = "other versions"
    assert find_conflict(stored, described(1, 3.0), []) is None
    with pytest.raises(ValueError, match="include a stored value"):
        find_conflict(stored, described(2, 3.0), [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "own",
    [
        lambda c: {"statistic": lambda at: {"t": at.t, "b": c * at.b}},
        lambda c: {"accumulator": vce.Accumulator(0.0, lambda x, step: x + c * step.eps.sum())},
    ],
)
def test_a_statistic_is_probed_where_traces_cannot_be_compared(own):
    def described(c):
        spec = Spec.from_options(
            build_grid({}, lambda _: PROBLEM, 10, 0), KEY, 8, None, None, False, False
        )
        return describe(spec.with_statistics(Study(), **own(c)))

    stored = described(1.0)
    stored.cells[()]["traced_with"] = "other versions"
    assert find_conflict(stored, described(1.0), []) is None
    assert "statistic gives other values" in find_conflict(stored, described(1.001), [])


@pytest.mark.slow
@pytest.mark.parametrize("stopped", [False, True])
def test_paths_that_run_again_raise_no_alarm_of_damage(tmp_path, stopped):
    folder = shutil.copytree(DATA / "format-1", tmp_path / "stored")
    file = folder / "experiment.toml"
    file.write_text(file.read_text().replace("steps = 300\n", "") + "steps = [300, 500]\n")
    if stopped:  # after its blocks were written, and before its results
        assert main(["run", str(file), "--out", str(folder)]) == 0
        (folder / "checksums.json").unlink()
        for name in "results.nc", "summary.csv":
            shutil.copy(DATA / "format-1" / name, folder)
    assert main(["run", str(file), "--out", str(folder)]) == 0
    assert not list(folder.glob("*damaged*"))
    after = vce.open_results(folder).mse_last.sel(steps=300, t=300)
    np.testing.assert_allclose(after, vce.open_results(DATA / "format-1").mse_last[..., -1], 1e-3)


@pytest.mark.slow
def test_a_longer_run_of_the_theory_alone_keeps_the_summary(tmp_path):
    run(tmp_path, theory=True)
    summary = pd.read_csv(tmp_path / "summary.csv").filter(regex="steps|paths|mse")
    longer = run(tmp_path, theory=True, paths=0, steps=2000)
    assert pd.read_csv(tmp_path / "summary.csv")[summary.columns].equals(summary)
    whole = vce.open_results(tmp_path)
    np.testing.assert_array_equal(whole.exact_mse_last.sel(t=2000), longer.exact_mse_last[:, -1])
    run(tmp_path, steps=2000)
    assert vce.open_results(tmp_path).steps == 2000


@pytest.mark.optimized
def test_a_label_that_differs_by_rounding_is_the_stored_one(tmp_path, work):
    run(tmp_path, axes={C: [1, 1.1 + 2.2]}), work()
    assert 1.1 + 2.2 != 3.3
    results = run(tmp_path, axes={C: [1, 3.3, 4, 5]})
    assert work() == 2 * 600 * 999
    assert results[C].values.tolist() == [1, 3.3, 4, 5]
    assert vce.open_results(tmp_path)[C].values.tolist() == [1, 1.1 + 2.2, 4, 5]
