"""Run the claims, keep each outcome so that a later call resumes, and write the results."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from hashlib import sha256
from itertools import product
from pathlib import Path
from typing import Any

import jax
import matplotlib
from matplotlib.figure import Figure

from ..core.formatting import strict_json
from ..engine.placement import Placement
from ..report.page import STYLE, saved
from ..report.plots.style import PALETTE
from ..report.signature import may_replace, signed
from ..sweeps.store.folder import Folder
from ..sweeps.store.provenance import environment
from .checks import FALSE_ALARM_RATE, critical_value, judged
from .claims import CLAIMS, EXPLORATIONS
from .lab import SCALES, Claim, Lab
from .page import replication_page

_STYLE: Any = STYLE | {
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=PALETTE),
    "lines.markersize": 4,
}
_FORMATS = ("svg", "pdf", "png")


def examine(claim: Claim, lab: Lab) -> tuple[dict[str, Any], Figure]:
    """A claim's outcome, and its figure."""
    lab.notes.clear()
    with jax.enable_x64(True), matplotlib.rc_context(_STYLE):
        figure = Figure((10, 3.8), layout="constrained")
        checks = claim.run(lab, *figure.subplots(1, 2))
    z = critical_value(checks, len(CLAIMS))
    verdicts = [judged(check, z) for check in checks]
    outcome: dict[str, Any] = {"id": claim.id, "title": claim.title, "setting": claim.setting}
    if checks:
        outcome |= {"passed": all(each["passed"] for each in verdicts), "checks": verdicts}
    return outcome | {"simulations": list(dict.fromkeys(lab.notes))}, figure


def replicate(
    out: Path, scale: str, seed: int, ids: Iterable[str], finished: Callable[[dict], object]
) -> dict[str, Any]:
    """Run these ids, and report all that have finished at this scale and seed, in any call."""
    folder, work = Folder(out), f"work/{scale}-{seed}-{_code_digest()}"
    begun = any(out.glob("work/*-*-*"))
    for path in out / "report.html", out / "claims.json":
        if path.exists() and not (begun and (path.suffix == ".json" or may_replace(path))):
            raise ValueError(f"{path} is not a replication's; move it, or choose another folder")
    lab, everything = Lab(SCALES[scale], seed, out / work), CLAIMS | EXPLORATIONS
    with folder.locked("figures", work):
        for name in ids:
            if (outcome := _kept(folder, f"{work}/{name}")) is None:
                outcome, figure = examine(everything[name], lab)
                outcome["command"] = (
                    f"sgd-vce replicate --only {name} --scale {scale} --seed {seed} --out redo"
                )
                for form in _FORMATS:
                    folder.write(f"{work}/{name}.{form}", saved(figure, form))
                folder.write(f"{work}/{name}.json", strict_json(outcome).encode())
            finished(outcome)

        kept = {name: each for name in everything if (each := _kept(folder, f"{work}/{name}"))}
        for name, form in product(everything, _FORMATS[1:]):
            if name in kept:
                folder.write(f"figures/{name}.{form}", (out / work / f"{name}.{form}").read_bytes())
            else:  # It may be another seed's.
                (out / f"figures/{name}.{form}").unlink(missing_ok=True)
        outcomes, pictures = (
            kept.values(),
            {x: (out / work / f"{x}.svg").read_bytes() for x in kept},
        )
        document = {
            "claims": [each for each in outcomes if each["id"] in CLAIMS],
            "explorations": [each for each in outcomes if each["id"] in EXPLORATIONS],
            "scale": scale,
            "seed": seed,
            "false_alarm_rate": FALSE_ALARM_RATE,
            **environment(Placement.of(), 1),
        }
        folder.write("claims.json", strict_json(document).encode())
        folder.write("report.html", signed(replication_page(document, pictures).encode()))
    return document


def _kept(folder: Folder, stem: str) -> dict[str, Any] | None:
    """A finished outcome, if it and its figures are all there."""
    if all((folder.path / f"{stem}.{form}").is_file() for form in _FORMATS):
        with suppress(ValueError):
            return json.loads(folder.read(f"{stem}.json") or b"")
    return None


def _code_digest() -> str:
    """A verdict is reused only by the code that reached it."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = b"".join([jax.__version__.encode(), *map(Path.read_bytes, sources)])
    return sha256(code).hexdigest()[:8]
