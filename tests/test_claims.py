import ast
import json
import os
from importlib.util import resolve_name
from pathlib import Path

import numpy as np
import pytest

import sgd_vce as vce
from sgd_vce import replication
from sgd_vce.cli import main
from sgd_vce.replication.checks import FALSE_ALARM_RATE, AtMost, Equal, TendsTo, find_critical_value
from sgd_vce.replication.claims import CLAIMS
from sgd_vce.replication.lab import SCALES, Lab
from sgd_vce.replication.run import examine
from sgd_vce.theory import theorem1


def list_failures(name):
    outcome, _ = examine(CLAIMS[name], Lab(SCALES["default"], 0))
    failures = [check["name"] for check in outcome["checks"] if not check["passed"]]
    assert outcome["passed"] == (not failures)
    return failures


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.time_limit(1200)
def test_every_check_passes_and_rejects_a_wrong_prediction(tmp_path):
    """The claims that `make run` has left in $REPLICATION, for this source, do not run again."""
    folder = Path(os.environ.get("REPLICATION", tmp_path))
    status = main(["replicate", "--out", str(folder), "--only", *CLAIMS])
    claims = json.loads((folder / "claims.json").read_text(encoding="utf-8"))["claims"]
    assert [claim["id"] for claim in claims] == list(CLAIMS)
    for claim in claims:
        for check in claim["checks"]:
            assert check["passed"], (claim["id"], check)
            assert check["rival"] and check["rival"]["rejected"], (claim["id"], check)
    assert status == 0
    # Each claim has a figure and a formula, which the report has typeset.
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert all(claim.formulas for claim in CLAIMS.values())
    assert page.count("<img") >= sum(1 + len(claim.formulas) for claim in CLAIMS.values())


@pytest.mark.parametrize(
    ("name", "factors", "check"),
    [
        ("mse-bound", (0, 1, 1), "exact MSE / bound: a far start"),
        ("mse-bound", (1, 0, 1), "exact MSE / bound: noise alone"),
        ("mse-bound", (1, 1, 0), "exact MSE / bound: error alone"),
        ("mse-bound", (1.01, 1, 1), "each term over its formula"),
        ("mse-bound", (1, 1.01, 1), "the slack: noise alone"),
        ("mse-bound", (1, 1, 1.01), "the slack: error alone"),
        ("slow-error", (1, 1, 1 / 12), "exact MSE against its bound"),
        ("slow-error", (1, 1, 1.01), "the slack"),
    ],
)
def test_a_wrong_term_of_the_bound_fails(monkeypatch, name, factors, check):
    compute_terms = theorem1._terms

    def scale_terms(*arguments):
        terms = compute_terms(*arguments)
        return tuple(factor * term for factor, term in zip(factors, terms, strict=True))

    monkeypatch.setattr(theorem1, "_terms", scale_terms)
    assert check in list_failures(name)


def test_wrong_weights_fail(monkeypatch):
    weights = vce.weights
    monkeypatch.setattr(vce, "weights", lambda *arguments: 1.01 * weights(*arguments))
    assert list_failures("weight-order") == ["the ratio"]


def test_a_power_gain_that_does_not_start_at_1_fails(monkeypatch):
    def weigh(gain, t):
        gains = gain.a * np.arange(1, t + 1) ** -gain.rho
        return np.array([gains[s] * np.prod(1 - gains[s + 1 :]) for s in range(t)])

    monkeypatch.setattr(vce, "weights", weigh)
    assert list_failures("normalised-weights") == ["the row's sum"]


def test_too_small_a_lipschitz_constant_fails(monkeypatch):
    curvature = vce.RidgeLogistic.curvature

    def understate(objective):
        mu, L, lipschitz = curvature(objective)
        return vce.Curvature(mu, L, 0.99 * lipschitz)

    monkeypatch.setattr(vce.RidgeLogistic, "curvature", understate)
    assert list_failures("taylor-remainder") == ["‖r‖ / ‖e‖²: logistic"]


def test_the_replication_uses_only_public_names_and_the_report():
    folder = Path(replication.__file__).parent
    modules, names = set(), set()
    for path in folder.rglob("*.py"):
        package = ".".join(path.parent.relative_to(folder.parents[1]).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                modules.add(resolve_name("." * node.level + (node.module or ""), package))
            elif isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "vce":
                names.add(node.attr)
    used = {module.split(".")[1] for module in modules if module.startswith("sgd_vce.")}
    assert used == {"replication", "report"}
    assert names <= set(vce.__all__)


def test_the_critical_value_allows_for_every_comparison():
    sampled, exact = Equal("", np.zeros(7), 0, se=1), Equal("", np.zeros(99), 0)
    z = find_critical_value([sampled, exact, sampled], claims=3)
    alarms = abs(np.random.default_rng(0).normal(size=(200_000, 3 * 14))).max(axis=1) > z
    assert abs(alarms.mean() - FALSE_ALARM_RATE) < 4 * np.sqrt(FALSE_ALARM_RATE / len(alarms))


@pytest.mark.parametrize(
    ("limit", "rate", "passes"), [(3, 0.5, True), (3.01, 0.5, False), (3, 0.75, False)]
)
def test_a_limit_needs_the_right_value_and_rate(limit, rate, passes):
    T = 10.0 ** np.arange(2, 7)
    assert TendsTo("", 3 + T**-0.5, limit, horizons=T, rate=rate).passes(4) == passes


@pytest.mark.parametrize("rate", [0.05, 0.15, 1])
def test_a_gap_that_stops_shrinking_fails_at_any_rate(rate):
    T = 10.0 ** np.arange(7)
    assert TendsTo("", T**-rate, 0, horizons=T, rate=rate).passes(4)
    assert not TendsTo("", np.minimum(T, 1e4) ** -rate, 0, horizons=T, rate=rate).passes(4)
    assert not TendsTo("", T**-rate, 1e6, horizons=T, rate=rate).passes(4)


@pytest.mark.parametrize("kind", [Equal, AtMost])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_never_passes(kind, bad):
    assert not kind("", [1, bad], 1, se=1).passes(4)
    assert not kind("", 1, [1, bad], se=1).passes(4)
    assert not kind("", [1, 1], 1, se=[1, bad]).passes(4)
