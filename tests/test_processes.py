"""Real processes: killed, on several devices, and together on the loopback interface."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import numpy as np
import pytest
import xarray as xr

import sgd_vce as vce
from sgd_vce.cli import main

from .support import ROOT, assert_close

EXPERIMENT = """
steps = 400_000
paths = 333
theta1 = 1.0
theory = false
objective = { kind = "quadratic", H = 1.0 }
noise = {}
error = { kind = "harmonic" }
step_size = { D = 1.0, alpha = 0.6 }
sweep.error.c = [1, 2]
"""
# For a process that takes so few steps that compiling is all of its time.
SHORT_RUN = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "True"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "experiment.toml").write_text(EXPERIMENT)
    assert main(["run", str(folder / "experiment.toml"), "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def launch(shared, tmp_path):
    """Start `sgd-vce run` on `tmp_path`."""

    def start(*options, file=shared / "experiment.toml"):
        command = [sys.executable, "-m", "sgd_vce", "run", file, "--out", tmp_path]
        process = stack.enter_context(
            subprocess.Popen(
                list(map(str, [*command, "--checkpoint-seconds", 0.02, *options])),
                env=os.environ | {"JAX_PLATFORMS": "cpu"},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        yield start


def team_options(size):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = "--coordinator", address, "--bind", address, "--processes", size, "--timeout", 3
    return [(*common, "--process-id", rank) for rank in range(size)]


def stored_time(folder):
    times = [0]
    for path in folder.glob("blocks/*.block"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            times.append(json.loads(file.readline())["t"])
    return max(times)


def wait_for_a_checkpoint(folder, process):
    before = stored_time(folder)
    while stored_time(folder) <= before:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def ending(process):
    errors = process.communicate(timeout=300)[1]
    assert "Traceback" not in errors
    return process.returncode, errors


def assert_same_estimates(folder, shared):
    ours, straight = vce.open_results(folder), vce.open_results(shared)
    for name in "mse_last", "mse_average_se", "scaled_cov", "error_sum_cov_se":
        np.testing.assert_allclose(ours[name], straight[name], rtol=1e-4)


@pytest.mark.slow
def test_sigkill_at_random_moments_and_a_second_run(tmp_path, shared, launch, capsys):
    times, command = [], ["run", str(shared / "experiment.toml"), "--out", str(tmp_path)]
    for delay in np.random.default_rng(0).uniform(0, 0.05, 3):
        process = launch()
        wait_for_a_checkpoint(tmp_path, process)
        time.sleep(delay)
        process.send_signal(signal.SIGSTOP)
        assert main(command) == 1
        assert "another run is writing" in capsys.readouterr().err
        process.kill()
        assert ending(process)[0] == -signal.SIGKILL
        times.append(stored_time(tmp_path))
    assert 0 < times[0] < times[1] < times[2] < 400_000
    assert main(command) == 0
    xr.testing.assert_equal(vce.open_results(tmp_path), vce.open_results(shared))


@pytest.mark.slow
def test_a_lost_process_stops_the_other_and_any_team_resumes(tmp_path, shared, launch):
    for victim, message in (1, "process 1 has stopped"), (0, "process 0 has stopped|task died"):
        team = [launch(*options) for options in team_options(2)]
        wait_for_a_checkpoint(tmp_path, team[0])
        team.pop(victim).kill()
        status, errors = ending(team[0])
        assert status != 0
        assert any(words in errors for words in message.split("|")), errors
    assert 0 < stored_time(tmp_path) < 400_000
    team = [launch(*options, "--checkpoint-seconds", 1) for options in team_options(3)]
    assert [ending(process)[0] for process in team] == [0, 0, 0]
    assert_same_estimates(tmp_path, shared)
    assert "2 processes" in vce.open_results(tmp_path).device


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_process_ends_the_wait_with_one_line(launch, rank):
    status, errors = ending(launch(*team_options(2)[rank], "--wait", 1))
    assert (status, "not all 2 processes came" in errors) == (1, True), errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "status", "words"),
    [("time.sleep(8); print('drawn')", 0, "drawn"), ("team.agree(int)", 1, "process 1 has ended")],
)
def test_process_0_works_on_after_the_other_has_ended(work, status, words):
    script = f"""
import functools, sys, time, jax, sgd_vce as vce
hasty = functools.partial(jax.distributed.initialize, shutdown_timeout_seconds=1)
jax.distributed.initialize = hasty
team = vce.connect(sys.argv[1], 2, int(sys.argv[2]), bind=sys.argv[1], timeout=3, wait=60)
if team.leads:
    {work}
"""
    command = [sys.executable, "-c", script, team_options(2)[0][1]]
    options = {"env": os.environ | {"JAX_PLATFORMS": "cpu"}, "cwd": ROOT, "text": True}
    with subprocess.Popen([*command, "1"], stderr=subprocess.DEVNULL, **options) as other:
        try:
            leader = subprocess.run([*command, "0"], capture_output=True, timeout=90, **options)
            assert (leader.returncode, words in leader.stdout + leader.stderr) == (status, True)
            assert other.wait(60) == 0 or status
        finally:
            other.kill()


@pytest.mark.slow
def test_a_commands_second_run_compiles_nothing(tmp_path):
    variables = {name: x for name, x in os.environ.items() if "CACHE" not in name}
    variables |= {"HOME": str(tmp_path), "JAX_EXPLAIN_CACHE_MISSES": "1", **SHORT_RUN}
    file = tmp_path / "short.toml"
    file.write_text(EXPERIMENT.replace("400_000", "400"))
    command = [sys.executable, "-m", "sgd_vce", "run", file]
    first, second = (
        subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stderr
        for _ in range(2)
    )
    missed = "PERSISTENT COMPILATION CACHE MISS"
    assert (missed in first, missed in second) == (True, False)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.rglob("sgd-vce")] == [0o700]


@pytest.mark.slow
def test_four_devices_give_the_results_of_one(tmp_path):
    script = """
import sys, jax, numpy as np, pytest, sgd_vce as vce
from functools import partial
from tests.support import KEY, unit_problem
assert len(jax.devices()) == 4
problem, found = unit_problem(theta1=[1.0, 2.0]), {}
for name, devices in ("one", jax.devices()[3:]), ("four", None):
    run = vce.simulate(problem, KEY, 300, 37, trajectories=20, devices=devices)
    swept = vce.sweep(
        problem, KEY, {"noise.S": [1, 2]}, steps=300, paths=101, theory=False, devices=devices
    )
    kernel = vce.advance(run.state, 400, devices=devices, tuned_for="accelerator", tile=8)
    assert kernel.backend == "kernel"
    first = {(devices or jax.devices())[0]}
    assert run.last.devices() == run.mse_last.devices() == kernel.last.devices() == first
    arrays = run.last, run.scaled_cov_se, run.trajectories.average, swept.mse_average, kernel.last
    found |= {f"{name}{k}": array for k, array in enumerate(arrays)}
assert swept.device == "CPU × 4"

# A caller's own mesh: around a plain call, and over the arguments of a traced one.
def mse(D):
    return vce.simulate(unit_problem(step_size=vce.StepSize(D, 0.6)), KEY, 30, 8).mse_last

D, split = np.float32([0.5, 1, 1.5, 2]), jax.P("cells")
plain = np.array([mse(x) for x in D])
with jax.set_mesh(jax.make_mesh((4,), ("cells",), (jax.sharding.AxisType.Explicit,))):
    sharded, mapped = jax.device_put(D, split), jax.vmap(mse)
    np.testing.assert_allclose([mse(x) for x in D], plain)
    by_hand = partial(jax.shard_map, mapped, in_specs=split, out_specs=split)
    for refused, remedy, mended in (
        (mapped, "auto_axes", jax.sharding.auto_axes(mapped, out_sharding=split)),
        (by_hand(), "check_vma=False", by_hand(check_vma=False)),
    ):
        with pytest.raises(ValueError, match=remedy):
            jax.jit(refused)(sharded)
        np.testing.assert_allclose(jax.jit(mended)(sharded), plain, rtol=1e-4)
np.savez(sys.argv[1], **found)
"""
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "4", **SHORT_RUN}
    command = [sys.executable, "-c", script, tmp_path / "found.npz"]
    subprocess.run(command, env=variables, cwd=ROOT, check=True, timeout=300)
    found = np.load(tmp_path / "found.npz")
    for k in range(5):
        assert_close(found[f"four{k}"], found[f"one{k}"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--processes", "2", "--process-id", "0"], "--coordinator is missing"),
        (["--coordinator", "127.0.0.1", "--processes", "2", "--process-id", "0"], "give host:port"),
        (["--coordinator", "127.0.0.1:1", "--processes", "2", "--process-id", "2"], "from 0 to 1"),
    ],
)
def test_an_incomplete_team_is_refused(capsys, options, message):
    assert main(["run", "absent.toml", *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_only_process_0_needs_the_folder_and_all_get_its_results_and_errors(tmp_path):
    script = """
import sys, jax, pytest, sgd_vce as vce
team = vce.connect(sys.argv[1], 2, int(sys.argv[3]), bind=sys.argv[1], wait=120)
from tests.support import KEY, assert_close, unit_problem
out = sys.argv[2] if team.leads else None
options = {"intervals": vce.TStatistic(2), "contrast": [2.0], "trajectories": 4}
def run(steps, problem=unit_problem(), key=KEY, **changes):
    sizes = {"steps": steps, "paths": 5, "theory": False, "team": team, "out": out}
    return vce.sweep(problem, key, {"step_size.D": [1, 2]}, **sizes | options | changes)
run(300)
results = run(700).isel({"step_size.D": 0})
if team.leads:
    alone = vce.simulate(unit_problem(), KEY, 700, 5, save_at=results.t.values, **options)
    assert_close(results.mse_average.values, alone.history.mse_average)
    assert_close(results.length.values[-1, 0], alone.length["t_statistic"], 1e-4)
    assert_close(results.last.values, alone.trajectories.last.swapaxes(0, 1))
for changes, message in (
    ({"key": jax.random.key(1)}, "seed was 0 and is now 1"),
    ({"problem": unit_problem(theta1=team.rank)}, "process 0: theta1 was 0.0 and is now 1.0"),
    ({"intervals": vce.TStatistic(2 + team.rank)}, "process 0: t_statistic.runs was 2"),
):
    with pytest.raises(ValueError, match=message):
        run(700, **changes)

# They share the theory too.
theory = vce.sweep(unit_problem(), KEY, {"noise.S": [1, 2, 3]}, steps=700, paths=0, team=team)
for S, exact in enumerate(theory.exact_mse_last.values[:, -1], 1):
    assert_close(exact, vce.exact_moments(unit_problem(noise=vce.GaussianNoise(S)), 700).mse_last)
"""
    command = [sys.executable, "-c", script, team_options(2)[0][1], tmp_path]
    options = {"env": os.environ | SHORT_RUN, "cwd": ROOT}
    with subprocess.Popen([*command, "1"], **options) as other:
        try:
            subprocess.run([*command, "0"], timeout=200, check=True, **options)
            assert other.wait(60) == 0
        finally:
            other.kill()
    assert "2 processes" in vce.open_results(tmp_path).device


# Each run is a child of this script, and so need not import the package again.
KILLED_AFTER_A_WRITE = """
import itertools, json, os, signal, sys, threading
import sgd_vce.cli.commands, sgd_vce.config.experiment, sgd_vce.sweeps.run
for write, delay, command in json.loads(sys.argv[1]):
    if not os.fork():
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL))
        writes, sync = itertools.count(), os.fsync
        os.fsync = lambda file: (timer.start() if next(writes) == write else None, sync(file))
        sgd_vce.cli.main(command)
        timer.join()
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2], ids=["migration", "extension"])
def test_sigkill_while_a_folder_grows_loses_nothing(tmp_path, monkeypatch, version):
    origin, file = ROOT / f"tests/data/format-{version}", tmp_path / "larger.toml"
    text = (origin / "experiment.toml").read_text().replace("[1, 1000]", "[1, 1000, 0.5, 0.7]")
    file.write_text("theory = false\n" + text)
    before, writes, rng = vce.open_results(origin), [], np.random.default_rng(version)
    command = ["run", str(file), "--out"]
    with monkeypatch.context() as counting:
        counting.setattr(os, "fsync", writes.append)
        assert main([*command, str(shutil.copytree(origin, tmp_path / "straight"))]) == 0
    straight = vce.open_results(tmp_path / "straight")
    assert straight.p.size == 2 * before.p.size
    folders = [shutil.copytree(origin, tmp_path / str(k)) for k in range(3)]
    runs = [
        (int(rng.choice(part)), rng.uniform(0, 0.002), [*command, str(folder)])
        for part, folder in zip(np.array_split(range(len(writes)), 3), folders, strict=True)
    ]
    script = [sys.executable, "-c", KILLED_AFTER_A_WRITE, json.dumps(runs)]
    subprocess.run(
        script, env=os.environ | {"JAX_PLATFORMS": "cpu"}, cwd=ROOT, timeout=240, check=True
    )
    for folder in folders:
        left = vce.open_results(folder).sel({"step_size.D": [1, 1000]})
        xr.testing.assert_equal(left[list(before)], before)
        assert main([*command, str(folder)]) == 0
        xr.testing.assert_allclose(vce.open_results(folder), straight, rtol=1e-3, atol=1e-6)
        assert len((folder / "summary.csv").read_text().splitlines()) == 1 + straight.p.size
        assert not [*folder.glob("*damaged*"), *folder.rglob("*.part")]
