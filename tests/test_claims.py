import numpy as np
import pytest

from sgd_vce.replication.checks import (
    FALSE_ALARM_RATE,
    AtMost,
    Equal,
    TendsTo,
    critical_value,
)
from sgd_vce.replication.claims import CLAIMS
from sgd_vce.replication.lab import SCALES, Lab
from sgd_vce.replication.run import examine

LAB = Lab(SCALES["default"], seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", CLAIMS)
def test_a_claim_passes_and_its_wrong_predictions_fail(name):
    checks = examine(CLAIMS[name], LAB)[0]["checks"]
    assert [check for check in checks if not check["passed"]] == []
    rivals = [check["rival"] for check in checks if check["rival"]]
    assert rivals
    assert [rival for rival in rivals if not rival["rejected"]] == []


def test_the_critical_value_allows_for_every_comparison():
    sampled, exact = Equal("", np.zeros(7), 0, se=1), Equal("", np.zeros(99), 0)
    z = critical_value([sampled, exact, sampled], claims=3)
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
def test_nan_never_passes(kind):
    assert not kind("", [1, np.nan], 1, se=1).passes(4)
