import json
import os
from pathlib import Path

import numpy as np
import pytest

from sgd_vce.cli import main
from sgd_vce.replication.checks import (
    FALSE_ALARM_RATE,
    AtMost,
    Equal,
    TendsTo,
    critical_value,
)
from sgd_vce.replication.claims import CLAIMS


@pytest.mark.slow
@pytest.mark.time_limit(1200)
def test_every_claim_passes_and_its_wrong_predictions_fail(tmp_path):
    """The claims that `make run` has left in $REPLICATION, for this source, do not run again."""
    folder = Path(os.environ.get("REPLICATION", tmp_path))
    status = main(["replicate", "--out", str(folder), "--only", *CLAIMS])
    claims = json.loads((folder / "claims.json").read_text(encoding="utf-8"))["claims"]
    assert [claim["id"] for claim in claims] == list(CLAIMS)
    for claim in claims:
        assert [check for check in claim["checks"] if not check["passed"]] == [], claim["id"]
        rivals = [check["rival"] for check in claim["checks"] if check["rival"]]
        assert rivals, claim["id"]
        assert [rival for rival in rivals if not rival["rejected"]] == [], claim["id"]
    assert status == 0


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
