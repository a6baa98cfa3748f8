"""Run the claims, keep each outcome, and write the results."""

import json
import os
import platform
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from importlib import metadata
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import filelock
import jax
import matplotlib
from matplotlib.figure import Figure

import sgd_vce as vce

from ..report.page import STYLE, export_figure
from ..report.plots import PALETTE
from ..report.signature import may_replace, sign_page
from .checks import FALSE_ALARM_RATE, find_critical_value, judge
from .claims import CLAIMS, EXPLORATIONS
from .lab import SCALES, Claim, Lab
from .page import render_page

_STYLE: Any = STYLE | {
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=PALETTE),
    "lines.markersize": 4,
}
_FIGURE_FORMATS = "svg", "pdf", "png"

Files = dict[str, bytes]  # one claim's outcome and figures, by their formats


def examine(claim: Claim, lab: Lab) -> tuple[dict[str, Any], Figure]:
    """Run a claim, and return its entry in claims.json and its figure."""
    lab.notes.clear()
    with jax.enable_x64(True), matplotlib.rc_context(_STYLE):
        figure = Figure((10, 3.8), layout="constrained")
        checks = claim.run(lab, *figure.subplots(1, 2))
    outcome: dict[str, Any] = {"id": claim.id, "title": claim.title, "setting": claim.setting}
    if checks:
        z = find_critical_value(checks, len(CLAIMS))
        verdicts = [judge(check, z) for check in checks]
        outcome["passed"] = all(verdict["passed"] for verdict in verdicts)
        outcome["checks"] = verdicts
    outcome["simulations"] = list(dict.fromkeys(lab.notes))
    return outcome, figure


def replicate(
    out: Path, scale: str, seed: int, ids: Iterable[str], finished: Callable[[dict], object]
) -> dict[str, Any]:
    """Run these claims, and return the contents of claims.json.

    That covers all the claims that have finished in `out` at this scale and seed, in any call.
    """
    _check_nothing_is_lost(out)
    work = out / "work" / f"{seed}-{_hash_code()}"
    lab = Lab(SCALES[scale], seed, work)
    claims = CLAIMS | EXPLORATIONS
    archives = {name: work / "outcomes" / f"{name}-{scale}.zip" for name in claims}
    with _take_folder(out):
        for name in ids:
            files = _load(archives[name])
            if not files:
                files = _produce_files(claims[name], lab, scale)
                _store(archives[name], files)
            finished(json.loads(files["json"]))
        stored = {name: _load(path) for name, path in archives.items()}
        _write_figures(out / "figures", stored)
        return _write_report(out, stored, scale, seed)


def _check_nothing_is_lost(out: Path) -> None:
    """Refuse a folder whose report or claims.json is somebody else's."""
    begun = any(out.glob("work/*-*"))
    report, document = out / "report.html", out / "claims.json"
    for path, ours in (report, begun and may_replace(report)), (document, begun):
        if path.exists() and not ours:
            raise ValueError(f"{path} is not a replication's; move it, or choose another folder")


def _hash_code() -> str:
    """A name for this very code. The claims test it, so they reuse no other code's results."""
    digest = sha256(jax.__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


@contextmanager
def _take_folder(out: Path) -> Iterator[None]:
    """Keep other runs out of the folder."""
    lock = filelock.FileLock(out / ".lock", blocking=False)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise vce.SweepError(
            f"another run is writing to {out}; wait for it, or choose another folder"
        ) from None
    except (NotImplementedError, OSError) as error:
        # Some file systems have no locks. Files are replaced whole, so the run can do without.
        if not (out.is_dir() and os.access(out, os.W_OK)):
            raise vce.SweepError(f"{out} cannot be used as a folder: {error}") from None
    try:
        yield
    finally:
        lock.release()


def _produce_files(claim: Claim, lab: Lab, scale: str) -> Files:
    outcome, figure = examine(claim, lab)
    options = f"--only {claim.id} --scale {scale} --seed {lab.seed}"
    outcome["command"] = f"sgd-vce replicate {options} --out redo"
    files = {form: export_figure(figure, form) for form in _FIGURE_FORMATS}
    files["json"] = json.dumps(outcome, allow_nan=False).encode()
    return files


def _store(path: Path, files: Files) -> None:
    buffer = BytesIO()
    with ZipFile(buffer, "w") as archive:
        for form, content in files.items():
            archive.writestr(form, content)
    _write_whole(path, buffer.getvalue())


def _load(path: Path) -> Files:
    """The stored files, or none if they are missing or their checksums do not match."""
    if not path.exists():
        return {}
    try:
        with ZipFile(path) as archive:
            return {form: archive.read(form) for form in (*_FIGURE_FORMATS, "json")}
    except (BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError):
        message = f"{path} is damaged, so it is computed again"
        warnings.warn(message, vce.DamagedBlockWarning, stacklevel=1)
        path.unlink()
        return {}


def _write_figures(folder: Path, stored: dict[str, Files]) -> None:
    for name, files in stored.items():
        for form in "pdf", "png":
            path = folder / f"{name}.{form}"
            if files:
                _write_whole(path, files[form])
            else:
                path.unlink(missing_ok=True)  # It would be another seed's or scale's.


def _write_report(out: Path, stored: dict[str, Files], scale: str, seed: int) -> dict[str, Any]:
    """Write claims.json and report.html, and return the contents of the first."""
    outcomes = [json.loads(files["json"]) for files in stored.values() if files]
    pictures = {name: files["svg"] for name, files in stored.items() if files}
    document = {
        "claims": [outcome for outcome in outcomes if outcome["id"] in CLAIMS],
        "explorations": [outcome for outcome in outcomes if outcome["id"] in EXPLORATIONS],
        "scale": scale,
        "seed": seed,
        "false_alarm_rate": FALSE_ALARM_RATE,
        **_describe_machine(),
    }
    _write_whole(out / "claims.json", json.dumps(document).encode())
    _write_whole(out / "report.html", sign_page(render_page(document, pictures).encode()))
    return document


def _describe_machine() -> dict[str, str]:
    devices = jax.local_devices()
    first = devices[0]
    device = "CPU" if first.platform == "cpu" else f"{first.device_kind} × {len(devices)}"
    description = {"device": device, "python_version": platform.python_version()}
    for name in "sgd_vce", "jax", "jaxlib", "numpy":
        with suppress(metadata.PackageNotFoundError):  # A checkout may not be installed.
            description[f"{name}_version"] = metadata.version(name)
    return description


def _write_whole(path: Path, content: bytes) -> None:
    """Replace a file in one move, so that an interruption never leaves half of it."""
    partial = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise vce.SweepError(
            f"cannot write {path}: {error.strerror}; put that right and run again"
        ) from error
