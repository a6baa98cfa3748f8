import csv
import errno
import json
import os
import shutil
from dataclasses import replace
from functools import cache
from html.parser import HTMLParser

import filelock
import jax
import numpy as np
import pytest
import xarray as xr

import sgd_vce as vce
from sgd_vce.cli import main
from sgd_vce.engine.runner import Runner
from sgd_vce.store import fingerprint
from sgd_vce.store.folder import Folder
from sgd_vce.sweeps.batches import Limits

from .support import KEY, ROOT, approx, assert_close, unit_problem

PROBLEM = unit_problem(error=vce.HarmonicGain(2.0), theta1=1.0)
STORED = ROOT / "tests/data/format-1"
LABELS = ['=HYPERLINK("x")', "<script>alert(1)</script> $\\bad{$ _ρ,漢\n"]


@pytest.fixture(autouse=True)
def two_ranges(monkeypatch):
    monkeypatch.setattr(Limits, "from_placement", lambda backend: Limits(32, 2**16))


def run(out, problem=PROBLEM, axes=None, key=KEY, **options):
    """It saves every 256 steps, so each of its two ranges of paths is written four times."""
    options = {"steps": 1000, "paths": 600, "checkpoint_seconds": 1e-9, "theory": False} | options
    return vce.sweep(problem, key, axes or {"error.c": [1, 2]}, out=out, **options)


@cache
def run_in_memory():
    return run(None)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A folder that the first test to need `finished` fills."""
    return tmp_path_factory.mktemp("original")


@pytest.fixture
def finished(original, tmp_path):
    """Fill `tmp_path` as `run` does, by a copy, and return the results."""
    if not (original / "results.nc").exists():
        run(original)
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    return vce.open_results(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def stretches(monkeypatch):
    """The starts of the stretches that are simulated."""
    starts, original = [], Runner.run

    def recorded(runner, paths, start, *rest):
        starts.append(start)
        return original(runner, paths, start, *rest)

    monkeypatch.setattr(Runner, "run", recorded)
    return starts


@pytest.mark.compat
def test_plain_xarray_opens_the_results_and_a_rerun_changes_nothing(tmp_path, stretches):
    results = run(tmp_path, theory=True)
    with xr.open_dataset(tmp_path / "results.nc") as stored:
        xr.testing.assert_identical(stored.load(), results)
    assert (stored.seed, stored.dtype, stored.jax_version) == (0, "float32", jax.__version__)
    assert json.loads(stored.spec)["cells"] == [{}, {"error.c": 2}]
    before, simulated = contents(tmp_path), len(stretches)
    xr.testing.assert_identical(run(tmp_path, theory=True), results)
    assert (contents(tmp_path), len(stretches)) == (before, simulated)
    xr.testing.assert_equal(results, run(None, theory=True))


@pytest.mark.parametrize("writes", range(12))
def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, monkeypatch, stretches, writes):
    straight, room = run_in_memory(), iter(range(writes))

    def sync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", sync)
        with pytest.raises(vce.SweepError, match="No space left on device"):
            run(tmp_path)
    assert list(tmp_path.rglob("*.part")) == []
    stretches.clear()
    xr.testing.assert_equal(run(tmp_path), straight)
    assert stretches == ([1, 256, 512, 768] * 2)[max(writes - 1, 0) :]
    assert (tmp_path / "summary.csv").exists()


@pytest.mark.parametrize("damage", ["truncated", "empty", "another's"])
def test_only_a_damaged_block_is_computed_again(tmp_path, finished, stretches, damage):
    first, second = sorted(tmp_path.glob("blocks/*"))
    (tmp_path / "results.nc").unlink()
    wrong = {"truncated": first.read_bytes()[:-99], "empty": b"", "another's": second.read_bytes()}
    first.write_bytes(wrong[damage])
    stretches.clear()
    with pytest.warns(vce.DamagedBlockWarning, match=first.name):
        xr.testing.assert_equal(run(tmp_path), finished)
    assert stretches == [1, 256, 512, 768]


def test_a_damaged_spec_is_left_alone(tmp_path, finished):
    os.truncate(tmp_path / "spec.json", 300)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="damaged or not a sweep's"):
        run(tmp_path)
    assert contents(tmp_path) == before


def flip_a_bit(path, results):
    """In the last mse_average."""
    value, content = results.mse_average.values[-1, -1], bytearray(path.read_bytes())
    content[
        content.index(value.tobytes() if path.suffix == ".nc" else b"%r" % value.item()) + 6
    ] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path, _: os.truncate(path, 300)])
@pytest.mark.parametrize("name", ["results.nc", "summary.csv"])
def test_a_damaged_result_is_rebuilt_and_kept(
    tmp_path, finished, stretches, name, damage, has_checksums
):
    straight, summary = finished, (tmp_path / "summary.csv").read_bytes()
    damage(tmp_path / name, straight)
    damaged = (tmp_path / name).read_bytes()
    if not has_checksums:
        (tmp_path / "checksums.json").unlink()
    elif name == "results.nc":
        with pytest.raises(ValueError, match="run the same sweep again"):
            vce.open_results(tmp_path)
    stretches.clear()
    with pytest.warns(vce.DamagedBlockWarning, match=name):
        xr.testing.assert_identical(run(tmp_path), straight)
    xr.testing.assert_identical(vce.open_results(tmp_path), straight)
    assert ((tmp_path / "summary.csv").read_bytes(), stretches) == (summary, [])
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-1.*")] == [damaged]


def test_a_finished_read_only_folder_is_shown(tmp_path, monkeypatch, capsys):
    straight = run(tmp_path)
    (tmp_path / "summary.csv").unlink()
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # Root ignores permissions.
    monkeypatch.setattr(Folder, "acquire", None)
    xr.testing.assert_identical(run(tmp_path), straight)
    flip_a_bit(tmp_path / "results.nc", straight)
    before = contents(tmp_path)
    with pytest.warns(vce.DamagedBlockWarning, match="read-only"):
        xr.testing.assert_identical(run(tmp_path), straight)
    assert contents(tmp_path) == before
    assert main(["report", str(STORED)]) == 2
    assert "give --output" in capsys.readouterr().err


def test_report_replaces_only_what_it_wrote(tmp_path, monkeypatch):
    pages = iter("abcd")
    monkeypatch.setattr("sgd_vce.report.sweep.render_sweep_page", lambda results: next(pages))
    shutil.copy(STORED / "results.nc", tmp_path)
    report, command = tmp_path / "report.html", ["report", str(tmp_path)]
    assert (main(command), main(command), report.read_text()[0]) == (0, 0, "b")
    edited = "my notes" + report.read_text()
    report.write_text(edited)
    assert (main(command), main([*command, "--output", str(report)])) == (0, 2)
    assert (report.read_text(), (tmp_path / "report-2.html").read_text()[0]) == (edited, "c")


@pytest.mark.parametrize("has_blocks", [True, False])
def test_an_undamaged_folder_of_format_1_keeps_its_files(tmp_path, stretches, has_blocks):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    if not has_blocks:
        shutil.rmtree(folder / "blocks")
    before = contents(folder)
    assert main(["run", str(folder / "experiment.toml"), "--out", str(folder)]) == 0
    assert (before.items() <= contents(folder).items(), stretches) == (True, [])
    assert not list(folder.glob("*damaged*"))


def test_another_sweeps_results_are_not_taken_for_these(tmp_path, capsys):
    straight = run(tmp_path)
    shutil.copy(STORED / "results.nc", tmp_path)
    with pytest.warns(vce.DamagedBlockWarning):
        xr.testing.assert_identical(run(tmp_path), straight)
    shutil.copy(STORED / "results.nc", tmp_path)
    (tmp_path / "checksums.json").unlink()
    with pytest.raises(ValueError, match="is another sweep's"):
        run(tmp_path)
    assert main(["report", str(tmp_path / "summary.csv")]) == 2
    assert "delete" not in capsys.readouterr().err


def test_another_folders_results_are_refused_with_their_checksums_too(tmp_path):
    mine, other = tmp_path / "mine", tmp_path / "other"
    run(mine), run(other, replace(PROBLEM, theta1=2.0))
    for name in "results.nc", "summary.csv", "checksums.json":
        shutil.copy(other / name, mine)
    with pytest.raises(ValueError, match="is another sweep's: theta1 was 2"):
        run(mine)


@pytest.mark.compat
def test_a_folder_in_use_or_with_someone_elses_results(tmp_path):
    with (
        filelock.FileLock(tmp_path / ".lock"),
        pytest.raises(vce.SweepError, match=r"another run .* delete .*\.lock"),
    ):
        run(tmp_path)
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(ValueError, match="choose a new folder"):
        run(tmp_path)
    assert (tmp_path / "summary.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": jax.random.key(1)}, "seed was 0 and is now 1"),
        ({"burn_in": 5}, "burn_in was 0 and is now 5"),
        ({"control_variate": True, "theory": True}, "control_variate was False"),
        ({"dtype": "float64"}, "dtype was 'float32'"),
        (
            {"axes": {"error.c": [3, 4]}, "problem": replace(PROBLEM, theta1=2.0)},
            "theta1 was 1.0 and is now 2.0",
        ),
        ({"axes": {"error.c": {"one": 1}}}, "the axis error.c was"),
        ({"axes": {"step_size.D": [1, 2]}}, "the list of axes was"),
        (
            {"problem": replace(PROBLEM, theta1=1 + 1e-12)},
            "theta1 was 1.0 and is now 1.000000000001",
        ),
        ({"problem": replace(PROBLEM, noise=vce.RademacherNoise())}, "noise was 'GaussianNoise'"),
    ],
)
def test_a_changed_spec_is_refused_by_name(tmp_path, finished, change, message):
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(tmp_path, **change)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_users_functions_are_known_by_their_values(tmp_path):
    def stored(ridge=1.0, centre=1.0, late=1.0, spread=1.0, pace=1.0):
        class Paced(vce.StepSize):
            def __call__(self, t):
                return pace * super().__call__(t)

        def build(shift):
            noise = vce.SampledNoise(lambda key, t, theta: (spread * jax.random.normal(key), 1.0))
            error = vce.CustomGain(lambda t: jax.numpy.where(t > 5, late, 1) / t)
            objective = vce.Objective(lambda theta: ridge * ((theta - centre) ** 2).sum())
            return unit_problem(
                objective=objective, noise=noise, error=error, step_size=Paced(0.5, 0.6)
            )

        return run(tmp_path, build, {"shift": [0]}, steps=10, paths=8)

    xr.testing.assert_identical(stored(), stored())
    changes = {
        "ridge": "the objective's gradient",
        "centre": "the objective's gradient",
        "pace": "the step size",
        "late": "the error",
        "spread": "the noise's sampler",
    }
    for name, part in changes.items():
        with pytest.raises(ValueError, match=f"{part} gives other values at fixed points"):
            stored(**{name: 1.0001})


def edited(out, rare=0.0, late=0.0, step=1.0):
    """`late` acts at one time that no probe meets, and `rare` on one draw in a hundred."""

    def sampler(key, t, theta):
        first, second = jax.random.split(key)
        z = jax.random.normal(first, (2,)) * (1 + rare * (jax.random.uniform(second) < 0.01))
        return z[0], z[1] + late * (t == 1e9) if step else z[1]

    problem = unit_problem(noise=vce.SampledNoise(sampler))
    return run(out, problem, {"step_size.D": [1]}, steps=3, paths=2)


@pytest.mark.slow
def test_any_edit_to_a_function_is_seen_in_its_trace(tmp_path):
    xr.testing.assert_identical(edited(tmp_path), edited(tmp_path, step=2.0))
    with pytest.raises(ValueError, match="noise has a function that reads other numbers"):
        edited(tmp_path, late=1e-9)
    with pytest.raises(ValueError, match="noise has a function that computes something else"):
        edited(tmp_path, step=0)


@pytest.mark.slow
def test_another_version_resumes_on_many_probes(tmp_path, monkeypatch):
    stored = edited(tmp_path)
    monkeypatch.setattr(fingerprint, "tracer", lambda: "jax 9")
    with pytest.warns(vce.ProbedFunctionWarning, match="compared at 1040 points"):
        xr.testing.assert_equal(edited(tmp_path, step=0), stored)
    with pytest.raises(ValueError, match="the noise's sampler gives other values"):
        edited(tmp_path, rare=30.0)


def test_stored_constants_allow_for_rounding_alone():
    data = np.random.default_rng(0).normal(size=10_000)
    changed = data + 1e-6 * (np.arange(len(data)) == 77)
    old, rounded, new = (
        [fingerprint._summarise(x)] for x in (data, np.nextafter(data, 9), changed)
    )
    for agree in fingerprint.constants_agree, fingerprint.arrays_agree:
        assert agree(old, rounded)
        assert not agree(old, new)


@pytest.mark.parametrize("rows", [8, 20_000])
@pytest.mark.parametrize(("dtype", "clock"), [(np.float32, 1.7e9), (np.float64, 1.7e18)])
def test_one_edited_entry_is_seen_beside_large_numbers(rows, dtype, clock):
    table = np.c_[np.full(rows, clock), np.random.default_rng(0).normal(size=rows)].astype(dtype)
    old = [fingerprint._summarise(table)]
    assert fingerprint.constants_agree(old, [fingerprint._summarise(table.copy())])
    table[5, 1] *= 1.001
    assert not fingerprint.constants_agree(old, [fingerprint._summarise(table)])


def test_a_statistic_with_new_names_is_refused_under_any_version(tmp_path, monkeypatch):
    def named(last, average):
        def statistic(at):
            return {last: at.theta[0], average: at.average[0]}

        return run(tmp_path, steps=3, paths=2, statistic=statistic)

    named("a", "b")
    with pytest.raises(ValueError, match="holds another experiment: statistic"):
        named("b", "c")
    monkeypatch.setattr(fingerprint, "tracer", lambda: "jax 9")
    with pytest.raises(ValueError, match="statistic gives its results other names"):
        named("b", "c")


@pytest.mark.compat
@pytest.mark.slow
def test_closures_resume_on_the_blocks_of_release_0_1(tmp_path, stretches):
    def build(c):
        return unit_problem(error=vce.CustomGain(lambda t: c / t), theta1=1.0)

    folder = shutil.copytree(ROOT / "tests/data/format-1-closures", tmp_path / "stored")
    axes = {"c": [1, 2], "step_size.D": [0.5, 1]}
    with pytest.warns(vce.ProbedFunctionWarning, match="at only 16 points"):
        results = run(folder, build, axes, steps=300, paths=8)
    assert stretches == [256, 1, 256], "the stored blocks were not used"
    with pytest.warns(vce.ProbedFunctionWarning):  # The results are now newer than spec.json.
        xr.testing.assert_equal(run(folder, build, axes, steps=300, paths=8), results)
    alone = vce.simulate(replace(build(1.0), step_size=vce.StepSize(0.5, 0.6)), KEY, 300, 8)
    assert_close(results.mse_last[0, 0, -1].values, alone.mse_last)


@pytest.mark.compat
def test_a_stored_folder_of_format_1_opens_whole(tmp_path, capsys):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    results, plain = vce.open_results(folder), xr.load_dataset(folder / "results.nc")
    for name in plain.variables:
        xr.testing.assert_identical(results[name], plain[name])
    cell = results.sel({"error": "harmonic(c=2)", "step_size.D": 1, "t": 300})
    run = vce.simulate(PROBLEM, jax.random.key(7), 300, 64)
    assert_close(cell.mse_average.values, run.mse_average)
    assert cell.exact_mse_last == approx(vce.exact_moments(PROBLEM, 300).mse_last)

    (folder / "results.nc").unlink()
    assert main(["run", str(folder / "experiment.toml"), "--out", str(folder)]) == 0
    rebuilt = vce.open_results(folder)
    xr.testing.assert_allclose(rebuilt[list(plain)], plain)
    assert rebuilt.run_seconds == plain.run_seconds, "the stored blocks were not used"


def test_an_unfinished_folder_of_format_1_resumes(tmp_path, stretches):
    """One block is finished, and the other stopped at t = 256."""
    folder = shutil.copytree(f"{STORED}-unfinished", tmp_path / "stored")
    resumed = run(folder, steps=600, burn_in=300)
    assert stretches == [256, 512]
    xr.testing.assert_allclose(resumed, run(None, steps=600, burn_in=300), rtol=1e-4, atol=1e-7)


def test_results_of_a_later_format_or_of_none_are_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "give a sweep's folder" in capsys.readouterr().err
    vce.open_results(STORED).assign_attrs(format_version=4).to_netcdf(tmp_path / "results.nc")
    with pytest.raises(ValueError, match="upgrade sgd_vce"):
        vce.open_results(tmp_path)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


@pytest.mark.slow
@pytest.mark.compat
def test_labels_stay_text_in_the_report_and_the_summary(tmp_path):
    gains = dict(zip(LABELS, map(vce.HarmonicGain, (1, 2)), strict=True))
    with pytest.warns(vce.DivergenceWarning):
        results = run(tmp_path, axes={"error": gains, "step_size.D": [1, 1e3]}, paths=64)
    with open(tmp_path / "summary.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["error"] for row in rows[::2]] == ["'" + LABELS[0], LABELS[1]]
    assert float(rows[2]["mse_last"]) == results.mse_last[1, 0, -1]
    assert (rows[1]["mse_last"], rows[1]["diverged"]) == ("", "64")

    assert main(["report", str(tmp_path)]) == 0
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert set(LABELS) <= set(page.texts)
    assert "script" not in dict(page.tags)
    sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
    assert [source[:18] for source in sources] == ["data:image/svg+xml"] * 3
    assert np.isin(["Against time", "Over two axes"], page.texts).all()
