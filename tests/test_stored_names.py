"""The arrays that an earlier release stored keep their names."""

import shutil
from collections import namedtuple

import numpy as np
import pytest
import xarray as xr

import sgd_vce as vce
from sgd_vce.store import names

from .stored_cases import CASES
from .support import KEY, ROOT


@pytest.mark.parametrize("case", CASES)
def test_the_states_that_release_0_2_stored_go_on(tmp_path, capsys, case):
    folder = shutil.copytree(ROOT / "tests/data/format-2-states" / case, tmp_path / "stored")
    (old,) = folder.glob("blocks/*")
    old_names = list(names.unpack(old.read_bytes().partition(b"\n")[2][:-32]))
    problem, options = CASES[case]

    def run(out):
        sizes = {"steps": 70, "paths": 4, "save_at": [40], "theory": False}
        return vce.sweep(problem(), KEY, {"step_size.D": [0.2, 0.3]}, out=out, **sizes, **options)

    with pytest.warns(vce.ProbedFunctionWarning, match="traced with sgd_vce 0.1.0"):
        extended = run(folder)
    assert "Reusing 312 of 552 path-steps" in capsys.readouterr().err
    assert extended.sgd_vce_version.startswith("0.1.0; "), "the stored block was not used"
    xr.testing.assert_allclose(extended, run(None), rtol=1e-3, atol=1e-5)
    (new,) = folder.glob("blocks/*")
    assert list(names.unpack(new.read_bytes().partition(b"\n")[2][:-32])) == old_names


def test_a_renamed_field_keeps_its_stored_name(monkeypatch):
    Renamed = namedtuple("Renamed", ["total", "rounding"])
    monkeypatch.setitem(names._FIELDS, Renamed, names._FIELDS[names.Sum])
    assert list(names.name_arrays(Renamed(np.ones(1), np.zeros(1)), ())) == [".value", ".lost"]
