"""What an earlier release stored goes on under the same names, unless it is outdated."""

import shutil
from collections import namedtuple

import numpy as np
import pytest
import xarray as xr

import sgd_vce as vce
from sgd_vce.store import blocks

from .stored_cases import CASES, OUTDATED, run_outdated
from .support import KEY, ROOT
from .test_storage import contents


def copy_fixture(name, tmp_path):
    return shutil.copytree(ROOT / "tests/data" / name, tmp_path / "stored")


def list_names(folder):
    (block,) = folder.glob("blocks/*")
    return list(blocks.unpack(block.read_bytes().partition(b"\n")[2][:-32]))


def extend(case, out, steps=70):
    problem, options = CASES[case]
    sizes = {"steps": steps, "paths": 4, "save_at": [40], "theory": False}
    return vce.sweep(problem(), KEY, {"step_size.D": [0.2, 0.3]}, out=out, **sizes, **options)


@pytest.mark.filterwarnings("ignore::sgd_vce.ProbedFunctionWarning")
@pytest.mark.parametrize(
    ("version", "case"), [(2, "chain"), (3, "intervals"), (3, "long-run"), (3, "copies")]
)
@pytest.mark.slow
def test_the_states_that_a_release_stored_go_on(tmp_path, capsys, version, case):
    folder = copy_fixture(f"format-{version}-states/{case}", tmp_path)
    old_names = list_names(folder)
    extended = extend(case, folder)
    assert "Reusing 312 of 552 path-steps" in capsys.readouterr().err
    xr.testing.assert_allclose(extended, extend(case, None), rtol=1e-3, atol=1e-5)
    assert list_names(folder) == old_names


@pytest.mark.slow
def test_outdated_states_are_not_used(tmp_path, capsys):
    folder = copy_fixture("format-2-states/intervals", tmp_path)
    with pytest.warns(vce.ProbedFunctionWarning, match="traced with sgd_vce 0.1.0"):
        extended = extend("intervals", folder)
    assert '2 stored cells are outdated and computed again, because the interval "corrected"' in (
        capsys.readouterr().err
    )
    xr.testing.assert_allclose(extended, extend("intervals", None), rtol=1e-3, atol=1e-5)


@pytest.mark.filterwarnings("ignore::sgd_vce.ProbedFunctionWarning")
@pytest.mark.parametrize("case", OUTDATED)
@pytest.mark.slow
def test_only_outdated_results_are_computed_again_and_only_once(tmp_path, capsys, case):
    folder = copy_fixture(f"format-2-outdated/{case}", tmp_path)
    old, results = vce.open_results(folder), run_outdated(case, folder)
    assert "1 stored cell is outdated" in capsys.readouterr().err
    fresh = run_outdated(case, None)
    for new in results, vce.open_results(folder):
        xr.testing.assert_allclose(new, fresh, rtol=1e-4)
    changed, by = {
        "burn-in": ("length", 0.05),
        "verdict": ("limit_covariance", 0.05),
        "own-gain": ("exact_mse_average", 0.05),
        "reads-theta": ("mse_error", 5e-4),  # The bias of ν* shows in full only at long horizons.
    }[case]
    assert results[changed][0].equals(old[changed][0])
    assert not np.allclose(results[changed][1], old[changed][1], rtol=by)
    xr.testing.assert_identical(vce.open_results(folder / "results.outdated-1.nc"), old)

    before = contents(folder)
    run_outdated(case, folder)
    assert "is outdated" not in capsys.readouterr().err
    assert contents(folder) == before


def test_a_renamed_field_keeps_its_stored_name(monkeypatch):
    Renamed = namedtuple("Renamed", ["total", "rounding"])
    monkeypatch.setitem(blocks._FIELDS, Renamed, blocks._FIELDS[blocks.Sum])
    assert list(blocks.name_arrays(Renamed(np.ones(1), np.zeros(1)), ())) == [".value", ".lost"]
