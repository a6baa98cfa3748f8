import pytest

import sgd_vce as vce
from sgd_vce.cli import main
from sgd_vce.config.experiment import read_experiment

from .support import ROOT, assert_close

CLEAN = """\
steps = 1000
paths = 64
seed = 3
theta1 = [1.0, 1.0]

[objective]
kind = "quadratic"
H = [[2.0, 0.5], [0.5, 1.0]]

[noise]
S = 1.0
Q = 1.0

[error]
kind = "running_mean"

[step_size]
D = 1.0
alpha = 0.6
"""
QUADRATIC = 'kind = "quadratic"\nH = [[2.0, 0.5], [0.5, 1.0]]'


def write(folder, old="", new="", encoding="utf-8"):
    assert old in CLEAN
    path = folder / "experiment.toml"
    path.write_bytes(CLEAN.replace(old, new).encode(encoding))
    return path


def problem_in(path):
    return read_experiment(path).grid.problem(0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("steps", "\ufeffsteps"),
        ("\n", "\r\n"),
        ("steps = 1000", "steps = 1e3"),
        ("D = 1.0", "d=1"),
        ("running_mean", "Running-Mean"),
        ("running_mean", " running mean"),
        ("[step_size]", "[Step-Size]"),
        ("kind", "Kind"),
        ("[noise]", "[noise]\nkind = 'Gaussian'  # ξ and ε"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, old, new):
    spec = read_experiment(write(tmp_path, old, new))
    assert (*spec.grid.steps, spec.paths, list(spec.key)) == (1000, 64, [0, 3])
    parts = vce.Quadratic([[2, 0.5], [0.5, 1]]), vce.GaussianNoise(), vce.RunningMean()
    assert_close(spec.grid.problem(0), vce.Problem(*parts, vce.StepSize(1, 0.6), [1, 1]), 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps", "stpes", "stpes is not a known key; did you mean steps?"),
        ("alpha", "alhpa", "step_size.alhpa is not a known key; did you mean alpha?"),
        ("[noise]", "[nosie]", "nosie is not a known key; did you mean noise?"),
        ("running_mean", "runing_mean", "error.kind is 'runing_mean'; did you mean running_mean?"),
        ('kind = "running_mean"', "", "error.kind is missing; use one of none, running_mean"),
        ('"running_mean"', '"harmonic"', "error.c is missing; add it"),
        ('"running_mean"', '"running_mean"\nc = 2', "error.c is not a known key; use one of"),
        ("paths = 64", "", "paths is missing; add it"),
        ("D = 1.0", "D = 1.0\nburn_in = 5", "step_size.burn_in is not a known key; move it above"),
        ("D = 1.0", "D = 1.0\nd = 2", "step_size.D is given twice"),
        ("D = 1.0", "D = nan", "step_size.D is nan; replace NaN"),
        ("D = 1.0", 'D = "1"', "step_size.D is '1'; give a number, without quotes"),
        ("0.6", ".6", "'alpha = .6' is not valid TOML"),
        (
            "[1.0, 1.0]",
            "[1.0, 1.0, 1.0]",
            "objective.H has shape (2, 2), but theta1 has shape (3,)",
        ),
        ("[1.0, 1.0]", "{mean = 0, cov = -1}", "theta1.cov is not a covariance"),
        ("S = 1.0", "S = [[1, 0.5], [0.4, 1]]", "noise.S is not symmetric"),
        ("Q = 1.0", "Q = [[1, 2], [2, 1]]", "noise.Q is not a covariance"),
        ("Q = 1.0", "C0 = 2", "noise.C0 is too large"),
        ("paths = 64", "paths = -1", "paths is -1; give a whole number from 0"),
        (
            "steps = 1000",
            "steps = 3e9",
            "steps is 3000000000; give a whole number from 1 to 2147483648, or paths = 0",
        ),
        ("seed = 3", "seed = -1", "seed is -1"),
        ("seed = 3", "burn_in = 1000", "burn_in is 1000"),
        ("seed = 3", "save_at = [2000]", "save_at is 2000"),
        ("seed = 3", "dtype = 'half'", "dtype is 'half'; use one of auto, float32, float64"),
        ("0.6", "0.6\n[sweep]\n'step_size.alhpa' = [1]", "did you mean alpha?"),
        ("0.6", "0.6\n[sweep]\nseed = [1, 2]", "sweep.seed is not a known key"),
        ("0.6", "0.6\n[sweep]\nsteps = 10", "the axis steps is 10; give a list"),
        ("0.6", "0.6\n[sweep]\nsteps = []", "the axis steps is []; give a list"),
        ("0.6", "0.6\n[sweep]\nsteps = [10, 1e1]", "the axis steps has 10 twice"),
        ("0.6", "0.6\n[sweep]\nburn_in = [0, 1000]", "cell burn_in = 1000: burn_in is 1000"),
        ("0.6", "0.6\n[sweep]\nerror.c = [1]", "cell error.c = 1: error.c is not a known key"),
        ("0.6", "0.6\n[sweep]\nnoise.S = [1, -1]", "cell noise.S = -1: noise.S is not a cov"),
        ("0.6", "0.6\n[sweep]\nnoise.S = [1, nan]", "noise.S is nan"),
        ("0.6", "0.6\n[sweep]\nerror = ['none']", "error is 'none'; write it as the table"),
        (QUADRATIC, "kind = 'python'\ntarget = 'f'", "objective.target is 'f'; give \"file.py:"),
        (QUADRATIC, "kind = 'python'\ntarget = 'no.py:f'", "no.py, which is not a file"),
        (QUADRATIC, "kind = 'python'\ntarget = 'own.py:g'", "own.py has no such function"),
        (QUADRATIC, "kind = 'python'\ntarget = 'own.py:f'", "objective.target raised NameError"),
    ],
)
def test_bad_input_gets_one_line_before_any_compiling(
    tmp_path, capsys, compilations, old, new, message
):
    (tmp_path / "own.py").write_text("def f(theta):\n    return thetta\n")
    assert main(["run", str(write(tmp_path, old, new))]) == 2
    output, errors = capsys.readouterr()
    assert message in errors
    assert (output, errors.count("\n"), compilations) == ("", 1, [])


def test_unreadable_files(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        read_experiment(tmp_path / "absent.toml")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read_experiment(write(tmp_path, encoding="utf-16"))


def test_functions_are_found_beside_the_file(tmp_path):
    (tmp_path / "own.py").write_text("def gain(t):\n    return 3 / t\n")
    path = write(tmp_path, '"running_mean"', '"custom"\ngain = "own.py:gain"')
    assert problem_in(path).error.gain(2.0) == 1.5


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.name)
def test_theorem_2_applies_to_each_example(path):
    assert vce.limit_covariance(problem_in(path)).trace() > 0
