import re
import subprocess

import pytest

import sgd_vce as vce
from sgd_vce.cli import main
from sgd_vce.sweeps.grid import find_label

from .study import FOLDER, RESULTS, STUDY
from .support import find_program

AWKWARD = ["[a_b] 5% & $x$ #1 {~^\\} <|>", "*ρ ≤ θ₁\n`"]
HULC = STUDY.sel({"error": ["harmonic(c=2)"], "step_size.D": [5], "interval": ["hulc"]})


def entries(markdown):
    rows = [re.split(r"(?<!\\)\|", line)[1:-1] for line in markdown.splitlines()]
    return [[entry.strip() for entry in row] for row in rows[:1] + rows[2:]]


def test_each_cell_at_its_horizon_rounded_to_its_error():
    assert entries(vce.table(RESULTS, format="markdown")) == [
        ["error", "D", "MSE of the last iterate", "MSE of the average"],
        [r"running\_mean", "1", "0.0197 ± 0.0037", "0.0130 ± 0.0024"],
        [r"running\_mean", "1000", "n/a", "n/a"],
        ["harmonic(c=2)", "1", "0.0191 ± 0.0037", "(9.3 ± 1.5)e-3"],
        ["harmonic(c=2)", "1000", "n/a", "n/a"],
    ]
    assert RESULTS.mse_last[0, 0, -1] == pytest.approx(0.0197, abs=5e-5)


@pytest.mark.parametrize(("linearised", "kind"), [(False, "exact"), (True, "linearised")])
def test_a_linearised_value_is_not_called_exact(linearised, kind):
    results = RESULTS.assign(linearised=(RESULTS["step_size.D"] > 1) & linearised)
    headings, *_ = entries(vce.table(results, "exact_mse_last", format="markdown"))
    assert headings[-1] == f"MSE of the last iterate, {kind}"


def test_an_axis_named_result_is_refused():
    with pytest.raises(ValueError, match="has an axis named result"):
        vce.table(RESULTS.rename(error="result"))


def test_chosen_rows_and_columns_in_latex():
    chosen = RESULTS.sel({"step_size.D": 1, "t": [100, 300]})
    text = vce.table(chosen, "mse_average", rows="t", power=1)
    assert text.splitlines()[:5] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r" & \multicolumn{2}{c}{n $\times$ MSE of the average} \\",
        r"\cmidrule(lr){2-3}",
        r"t & running\_mean & harmonic(c=2) \\",
    ]
    assert r"$300$ & $3.91 \pm 0.72$ & $2.79 \pm 0.46$ \\" in text
    assert r"$(9.3 \pm 1.5) \times 10^{-3}$" in vce.table(RESULTS)


def test_unequal_horizons_are_shown():
    results = RESULTS.sel({"step_size.D": 1}).assign_coords(steps=("error", [100, 300]))
    rows = entries(vce.table(results, "mse_last", format="markdown"))
    assert [row[1] for row in rows] == ["T", "100", "300"]


def test_a_long_horizon_can_be_named():
    assert find_label("t", [10, 10**12, 10**15], "1e12") == 10**12


def test_labels_stay_text():
    results = RESULTS.assign_coords(error=AWKWARD)
    labels = [row[0] for row in entries(vce.table(results, format="markdown"))[1::2]]
    assert [re.sub(r"\\(.)", r"\1", x) for x in labels] == [x.replace("\n", " ") for x in AWKWARD]
    assert not re.search(r"(?<!\\)[\[*<`$]", labels[0] + labels[1])
    assert r"{[}a\_b] 5\% \& \$x\$ \#1 \{\textasciitilde{}" in vce.table(results)


def test_headers_are_words_and_constant_axes_are_dropped():
    text = vce.table(HULC, ["coverage", "length"], power=1, percent=True, format="markdown")
    rows = entries(text)
    assert rows[0] == ["T", "contrast", "HulC, coverage (%)", "HulC, n × length"]
    assert rows[-1] == ["300", "1", "0.20 ± 0.10", "0.07500 ± 0.00075"]  # n is 150
    text = vce.table(HULC, "coverage", rows=["step_size.D", "steps"], format="markdown")
    assert entries(text)[0][:3] == ["D", "T", "coverage, HulC, contrast 0"]
    assert entries(text)[-1] == ["5", "300", "0.9500 ± 0.0010", "0.0020 ± 0.0010"]
    assert entries(vce.table(STUDY, format="markdown"))[0][:4] == [
        *("error", "D", "T", "MSE of the last iterate")
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"digits": 3}, ["0.019 ± 0.004", "0.009 ± 0.002"]),
        ({"digits": [2, 4], "standard_errors": False}, ["0.02", "0.0093"]),
        ({"standard_errors": False}, ["0.0191", "9.3e-3"]),
        ({"standard_errors": "parentheses"}, ["0.0191 (0.0037)", "9.3 (1.5)e-3"]),
        ({"percent": "mse_average"}, ["0.0191 ± 0.0037", "0.93 ± 0.15"]),
    ],
)
def test_digits_percentages_and_standard_errors(options, expected):
    rows = entries(vce.table(RESULTS, format="markdown", **options))
    assert [row[2:] for row in rows[3:]] == [expected, ["n/a", "n/a"]]


def test_an_authors_latex_goes_through_only_on_request():
    results = RESULTS.assign_coords(error=["$t^{-0.6}$", "0.2 t^-0.9"]).rename(error=r"$\gamma$")
    text = vce.table(results, percent=True, escape=False)
    assert r"$\gamma$ & D & MSE of the last iterate (\%)" in text
    assert "\n$t^{-0.6}$ & " in text and r"0.2 t\textasciicircum{}-0.9" in text
    assert "$t^" not in vce.table(results)


@pytest.mark.slow
def test_latex_compiles_it(tmp_path):
    find_program("pdflatex")
    results = RESULTS.assign_coords(error=AWKWARD)
    names = ["scaled_cov", "theorem1_bound", "limit_note"]
    body = vce.table(results) + vce.table(results, names, columns="error")
    study = STUDY.sel({"step_size.D": [5, 8]}).assign_coords(error=[r"$\frac{1}{t}$", "t^-1_a"])
    for form, power in (True, 0.5), (False, -0.25), ("parentheses", 1):
        options = {"standard_errors": form, "power": power, "percent": True, "escape": False}
        body += vce.table(study, ["coverage", "length"], columns="interval", **options)
        body += vce.table(study, ["mse_last", "theorem1_noise"], digits=2, **options)
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}"
    (tmp_path / "a.tex").write_text(document + r"\end{document}", encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "a.tex"]
    subprocess.run(command, cwd=tmp_path, check=True, stdin=subprocess.DEVNULL, timeout=60)


def test_the_command(capsys):
    options = ["--names", "mse_last", "--columns", "error", "--format", "Markdown", "--where"]
    assert main(["table", str(FOLDER), *options, "step_size.D=1", "t=2e2", "t=300"]) == 0
    rows = entries(capsys.readouterr().out)
    assert [row[0] for row in rows] == ["t", "200", "300"]
    assert rows[2][1:] == ["0.0197 ± 0.0037", "0.0191 ± 0.0037"]
    styles = ["--percent", "--digits", "1", "--parentheses", "--no-escape"]
    assert main(["table", str(FOLDER), *styles, *options, "step_size.D=1"]) == 0
    assert entries(capsys.readouterr().out)[1] == ["2.0 (0.4)", "1.9 (0.4)"]
    assert main(["table", str(FOLDER), "--where", "step_size.D=2"]) == 2
    assert "the axis step_size.D has no 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["mse"]}, "names has 'mse'; give some of mse_last"),
        ({"rows": "D"}, "rows has 'D'; give some of error, step_size.D"),
        ({"rows": "error", "columns": "error"}, "in both"),
        ({"format": "html"}, "give latex or markdown"),
        ({"names": "limit_note", "power": 1}, "leave power out"),
        ({"digits": -1}, "digits is -1; give a whole number"),
        ({"digits": [1, 2, 3]}, "one for each of mse_last, mse_average"),
        ({"percent": "coverage"}, "percent has 'coverage'; give some of mse_last"),
        ({"standard_errors": "no"}, 'give True, False or "parentheses"'),
        ({"escape": "no"}, "escape is 'no'"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        vce.table(RESULTS, **options)
