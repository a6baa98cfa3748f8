import json
import os
import pty
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

import sgd_vce as vce
from sgd_vce.cli import main, terminal
from sgd_vce.core.inputs import format_with_error
from sgd_vce.store.results import Effort

from .study import INTERVALS, STUDY
from .support import RESULTS, approx, assert_close
from .test_experiment_file import QUADRATIC, problem_in, write

# 3 H⁻² for the file's H.
LIMIT = np.array([[60, -72], [-72, 204]]) / 49


def run_json(path, capsys):
    assert main(["run", str(path), "--json"]) == 0
    output, errors = capsys.readouterr()
    (cell,) = json.loads(output, parse_constant=pytest.fail)["cells"]
    return cell, errors


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_json_holds_what_python_gives_for_that_seed(tmp_path, capsys, dtype):
    path = write(tmp_path, "seed = 3", f"seed = 3\ndtype = '{dtype}'")
    cell, errors = run_json(path, capsys)
    run = vce.simulate(problem_in(path), jax.random.key(3), 1000, 64, dtype=dtype)
    for name in (name + suffix for name in RESULTS for suffix in ("", "_se")):
        assert cell[name] == getattr(run, name).tolist()
    exact = vce.exact_moments(problem_in(path), 1000).mse_last
    assert cell["z"]["mse_last"] == approx((run.mse_last - exact) / run.mse_last_se, 1e-4)
    assert exact < cell["recursive_bound"] < cell["theorem1"]["value"]
    assert (cell["params"], cell["diverged"], errors) == ({}, 0, "")
    assert_close(np.array(cell["limit_covariance"]), LIMIT, 1e-12)
    assert (cell["horizon"], cell["horizon_note"]) == (vce.horizon(problem_in(path)), None)


@pytest.mark.compat
def test_the_table_shows_estimates_beside_the_limit(tmp_path, capsys):
    path = write(tmp_path, "seed = 3", "save_at = [777]")
    cell, _ = run_json(path, capsys)
    main(["run", str(path)])
    table = " ".join(capsys.readouterr().out.split())
    estimate = format_with_error(cell["scaled_cov"][0][1], cell["scaled_cov_se"][0][1])
    exact, z = (cell[name]["scaled_cov"][0][1] for name in ("exact", "z"))
    assert f"scaled_cov[0, 1] {estimate} {exact:.4g} {z:+.1f} -1.469" in table
    assert (
        f"777 {format_with_error(*(cell['history'][k][0] for k in ('mse_last', 'mse_last_se')))}"
        in table
    )
    assert "path-steps a second" in table
    assert table.endswith("add --json, or store them with --out DIR.")
    assert f"within 10% of its limit from T = {cell['horizon']:,.0f}." in table


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, "hulc 0.0020 ± 0.0010 harmonic(c=2) 5 300 1 2 of 28"),
        ({"step_size.D": 5, "steps": [300]}, "hulc 0.9500 ± 0.0010 0.0020 ± 0.0010"),
        (
            {"error": "harmonic(c=2)", "step_size.D": 5, "steps": 200},
            "hulc 0.9500 ± 0.0010 0.2375 ± 0.0024 0.5000 ± 0.0010",
        ),
    ],
)
def test_a_study_of_any_size_fits_a_screen(selection, expected, capsys):
    results = STUDY.sel(selection).assign_attrs(control_variate=0)
    terminal.show_results(results, None, Effort())
    shown = capsys.readouterr().out
    assert len([*shown.splitlines(), *terminal.explain_failures(results)]) <= 40
    assert expected in " ".join(shown.split())
    assert all(name in shown for name in INTERVALS)


@pytest.mark.parametrize(
    ("old", "new", "reason"), [("seed = 3", "burn_in = 200", "burn-in"), ("0.6", "0.4", "alpha")]
)
def test_a_limit_that_does_not_apply_is_left_out(tmp_path, capsys, old, new, reason):
    cell, _ = run_json(write(tmp_path, old, new), capsys)
    assert cell["limit_covariance"] is None
    assert reason in cell["limit_note"]
    assert cell["mse_average"] > 0


def test_a_bound_that_does_not_apply_yet_says_from_when(tmp_path, capsys):
    main(["run", str(write(tmp_path, "D = 1.0", "D = 0.1"))])
    least = np.ceil((40 / (1.5 - 0.5**0.5)) ** 2.5)
    assert f"no bound yet: it applies from t = {least:,.0f}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_control_variate_beside_linearised_values(tmp_path, capsys):
    path = write(
        tmp_path,
        '[objective]\nkind = "quadratic"',
        "control_variate = true\n[objective]\nkind = 'logcosh'",
    )
    cell, _ = run_json(path, capsys)
    assert cell["exact"]["linearised"]
    assert cell["mse_last_se"] < 0.01 * cell["mse_last"]


def test_check(tmp_path, capsys):
    path = write(tmp_path, '"running_mean"', '"harmonic"\nc = 0.3')
    assert main(["check", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["theorem1"], report["theorem2"]) == ("holds", "violated")
    figures = {finding["name"]: finding["figure"] for finding in report["findings"]}
    assert figures["mu"] == approx(1.5 - 0.5**0.5)
    assert report["horizon"] is None
    main(["check", str(path)])
    shown = capsys.readouterr().out
    assert "t^-0.6 form" in shown
    assert "No horizon: Theorem 2 does not apply: it needs c > 1/2" in shown


@pytest.mark.slow
def test_tune(tmp_path, capsys):
    path = write(tmp_path, '"running_mean"', '"harmonic"\nc = 3')
    command = ["tune", str(path), "--over", "error.c", "--target", "MSE-last"]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    expected = vce.tune(problem_in(path), 1000, "c", "mse_last")
    assert (result["values"], result["after"]) == (expected.values, expected.after)
    main(command)
    assert f"error.c 3 {expected.values['error.c']:.6g}" in " ".join(
        capsys.readouterr().out.split()
    )
    assert main(["tune", str(path), "--over", "rho"]) == 2


@pytest.mark.slow
def test_a_model_is_tuned_from_a_file_with_no_paths(tmp_path, capsys):
    path = tmp_path / "long.toml"
    path.write_text(
        'steps = 200\npaths = 0\nmodel = { kind = "least_squares" }\n'
        'rows = { kind = "linear", theta = [1, 0.5] }\nstep_size = { D = 0.01, alpha = 0.6 }\n'
    )
    assert main(["tune", str(path), "--over", "D", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["values"]["step_size.D"] > 0.1


def test_divergence_is_reported(tmp_path, capsys):
    path = write(tmp_path, "D = 1.0", "D = 100")
    cell, errors = run_json(path, capsys)
    assert (cell["diverged"], cell["mse_last"], cell["bias_average"]) == (64, None, [None, None])
    assert "step_size.D" in errors
    main(["run", str(path)])
    assert "64 of 64 paths diverged" in capsys.readouterr().out


@pytest.mark.slow
def test_a_users_prints_stay_out_of_the_json(tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "def f(x):\n    print('hello')\n    return (x - 2) @ (x - 2)\n"
    )
    cell, errors = run_json(write(tmp_path, QUADRATIC, "kind='python'\ntarget='own.py:f'"), capsys)
    assert "hello" in errors
    assert_close(np.array(cell["limit_covariance"]), 0.75 * np.eye(2), 1e-12)


def test_a_terminal_gets_a_progress_bar_and_a_clean_ctrl_c(tmp_path):
    path, (terminal, child) = write(tmp_path, "steps = 1000", "steps = 2e9"), pty.openpty()
    command = [sys.executable, "-m", "sgd_vce", "run", str(path)]
    with subprocess.Popen(command, stderr=child, env=os.environ | {"TERM": "xterm"}) as process:
        try:
            os.close(child)
            screen = b""
            while b"Simulating" not in screen:
                screen += os.read(terminal, 4096)
            process.send_signal(signal.SIGINT)
            while b"sgd-vce: interrupted" not in screen:
                screen += os.read(terminal, 4096)
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()
            os.close(terminal)
    assert b"Traceback" not in screen
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l"), "the cursor stays hidden"


@pytest.mark.parametrize(
    ("value", "se", "text"),
    [
        (3.0412, 0.0671, "3.041 ± 0.067"),
        (5.432e-5, 1.07e-6, "(5.43 ± 0.11)e-5"),
        (0.0, 0.0, "0 ± 0"),
        (2.5, np.nan, "2.5 ± n/a"),
        (np.nan, np.nan, "n/a"),
    ],
)
def test_rounding_follows_the_standard_error(value, se, text):
    assert format_with_error(value, se) == text


@pytest.mark.slow
def test_a_run_with_no_paths_is_shown_and_drawn(tmp_path, capsys):
    path, out = write(tmp_path, "paths = 64", "paths = 0"), str(tmp_path / "out")
    assert main(["run", str(path), "--out", out]) == 0
    assert f"{vce.exact_moments(problem_in(path), 1000).mse_last:.4g}" in capsys.readouterr().out
    assert main(["report", out]) == 0
    capsys.readouterr()
    cell, _ = run_json(path, capsys)
    assert (cell["mse_last"], cell["exact"]["mse_last"] > 0) == (None, True)
