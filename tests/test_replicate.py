import io
import json
import os
import re
import subprocess
import sys

import filelock
import pytest

import sgd_vce as vce
from sgd_vce.cli import main
from sgd_vce.replication.checks import Equal
from sgd_vce.replication.claims import CLAIMS, EXPLORATIONS
from sgd_vce.replication.lab import SCALES, Scale

from .support import find_program
from .test_storage import PROBLEM

# It reports what the browser made of the page, in the title.
PROBE = """<script>onload = () => document.title = JSON.stringify({
  images: [...document.images].map(image => image.naturalWidth),
  targets: [...document.links].map(link => document.querySelector(link.hash).innerText),
  overflow: document.documentElement.scrollWidth > innerWidth,
  first: document.querySelector("table").innerText,
})</script>"""


def replicate(folder, *options):
    status = main(["replicate", "--out", str(folder), *options])
    return status, json.loads((folder / "claims.json").read_text(), parse_constant=pytest.fail)


@pytest.fixture
def drawn(monkeypatch):
    """Replaces a claim by one that fails on odd seeds, and lists the seeds that it ran with."""
    seeds = []

    def run(lab, left, right):
        seeds.append(lab.seed)
        return [Equal("the seed's parity", lab.seed % 2, 0)]

    monkeypatch.setitem(CLAIMS, "abel", CLAIMS["abel"]._replace(run=run))
    return seeds


@pytest.mark.compat
def test_a_failed_claim_sets_the_status_and_a_finished_one_is_kept(tmp_path, drawn):
    for seed, status in (0, 0), (1, 1), (0, 0):
        ended, document = replicate(tmp_path, "--only", "Abel", "--seed", str(seed))
        (claim,) = document["claims"]
        assert (ended, claim["id"], claim["passed"]) == (status, "abel", not status)
        assert ("✗ failed" in (tmp_path / "report.html").read_text(encoding="utf-8")) == status
    assert drawn == [0, 1]
    assert (tmp_path / "figures/abel.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "figures/abel.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_report_gathers_one_seeds_claims_and_mends_a_damaged_one(tmp_path, drawn, monkeypatch):
    monkeypatch.setitem(CLAIMS, "rate", CLAIMS["rate"]._replace(run=CLAIMS["abel"].run))
    replicate(tmp_path, "--only", "abel")
    assert [x["id"] for x in replicate(tmp_path, "--only", "rate")[1]["claims"]] == ["rate", "abel"]
    first, second = tmp_path.glob("work/*/outcomes/*")
    first.unlink(), os.truncate(second, 999)
    with pytest.warns(vce.DamagedBlockWarning):
        assert (replicate(tmp_path, "--only", "abel", "rate")[0], drawn) == (0, [0] * 4)
    replicate(tmp_path, "--only", "abel", "--seed", "2")
    assert {path.stem for path in (tmp_path / "figures").iterdir()} == {"abel"}


@pytest.mark.slow
def test_a_larger_scale_extends_the_sweeps_of_a_smaller(tmp_path, monkeypatch):
    def run(lab, left, right):
        lab.sweep("gains", PROBLEM, {"error.c": [1, 2]})
        return [Equal("nothing", 0, 0)]

    monkeypatch.setitem(CLAIMS, "abel", CLAIMS["abel"]._replace(run=run))
    monkeypatch.setitem(SCALES, "default", Scale(300, 100, 100))
    monkeypatch.setitem(SCALES, "full", Scale(600, 200, 200))
    for scale in SCALES:
        replicate(tmp_path, "--only", "abel", "--scale", scale)
    (folder,) = tmp_path.glob("work/*/gains")
    results = vce.open_results(folder)
    assert results.path_steps_per_second * results.run_seconds == pytest.approx(2 * 600 * 199)
    assert len(list(folder.glob("blocks/*"))) == 2


def test_a_pipe_with_no_greek_letters(tmp_path, drawn, monkeypatch):
    monkeypatch.setitem(CLAIMS, "abel", CLAIMS["abel"]._replace(title="β > 1"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert replicate(tmp_path, "--only", "abel")[0] == 0
    assert b"\\u03b2 > 1" in sys.stdout.buffer.getvalue()
    (tmp_path / "report.html").write_text("mine")
    assert main(["replicate", "--out", str(tmp_path), "--only", "abel"]) == 2


def test_another_report_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "report.html").write_text("mine")
    assert main(["replicate", "--out", str(tmp_path)]) == 2
    assert "not a replication's" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_folder_in_use_or_a_file_is_refused(tmp_path, capsys):
    with filelock.FileLock(tmp_path / ".lock"):
        assert main(["replicate", "--out", str(tmp_path)]) != 0
    assert "another run is writing" in capsys.readouterr().err
    (tmp_path / "file").write_text("mine")
    assert main(["replicate", "--out", str(tmp_path / "file")]) != 0
    assert "cannot be used as a folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "kernal"], "did you mean kernel?"),
        (["--scale", "huge"], "use one of default, full"),
        (["--seed", "-1"], "--seed is -1"),
    ],
)
def test_bad_options(tmp_path, capsys, options, message):
    assert main(["replicate", "--out", str(tmp_path), *options]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_report_in_a_browser(tmp_path, monkeypatch):
    browser = find_program("chromium", "google-chrome")
    exploration = EXPLORATIONS["across-the-line"]._replace(run=lambda lab, left, right: [])
    monkeypatch.setitem(EXPLORATIONS, "across-the-line", exploration)
    _, document = replicate(tmp_path, "--only", "weight-order", "across-the-line")
    assert "passed" not in document["explorations"][0]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert EXPLORATIONS["across-the-line"].title[1:] in page
    assert re.findall(r'(?:src|href)="(?!data:|#)|<script|<link', page) == []
    (tmp_path / "probed.html").write_text(page + PROBE, encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"),
    ]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [browser, *flags, "--dump-dom", (tmp_path / "probed.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    seen = json.loads(re.search("<title>(.*?)</title>", shown.stdout)[1])
    assert [width > 200 for width in seen["images"]] == [True] * 5
    assert (seen["targets"], seen["overflow"]) == ([CLAIMS["weight-order"].title], False)
    assert "✓ passed" in seen["first"]
