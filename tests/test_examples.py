import json
import runpy

import numpy as np
import pytest

from sgd_vce.cli import main

from .support import ROOT, assert_within_error


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/outside/*.py")), ids=lambda x: x.stem)
def test_an_outside_result_is_reproduced_in_under_30_lines(path):
    assert len(path.read_text(encoding="utf-8").splitlines()) < 30
    found = runpy.run_path(str(path))
    # Their figures rest on at least as many paths.
    assert_within_error(found["ours"], 2**0.5 * np.asarray(found["se"]), found["theirs"])


@pytest.mark.slow
def test_only_the_corrected_interval_holds_with_every_gain(capsys):
    assert main(["run", str(ROOT / "examples/coverage.toml"), "--json"]) == 0
    cells, se = json.loads(capsys.readouterr().out)["cells"], np.sqrt(0.95 * 0.05 / 2000)
    coverage = {
        name: np.array([x["coverage"][name][0] for x in cells]) for name in cells[0]["coverage"]
    }
    assert_within_error(coverage["corrected"], se, 0.95)
    assert_within_error(coverage["effective"][:3], se, 0.95)
    usual = [coverage[name][0] for name in ("sandwich", "random_scaling", "batch_means")]
    assert max(*usual, coverage["effective"][3]) < 0.9
