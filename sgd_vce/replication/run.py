"""Run the claims, keep each outcome so that a later call resumes, and write the results."""

import json
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any

import jax
import matplotlib
from matplotlib.figure import Figure

from ..engine.backend import Backend
from ..formatting import strict_json
from ..plots.style import PALETTE
from ..report.page import STYLE, saved
from ..sweeps.folder import Folder
from ..sweeps.provenance import environment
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
    """Write report.html, claims.json and figures/, and return the content of claims.json."""
    folder, work = Folder(out), f"work/{scale}-{seed}-{_code_digest()}"
    lab, outcomes, pictures = Lab(SCALES[scale], seed, out / work), [], {}
    with folder.locked("figures", work):
        for name in ids:
            if folder.read(f"{work}/{name}.json") is None:
                outcome, figure = examine((CLAIMS | EXPLORATIONS)[name], lab)
                for form in _FORMATS:
                    folder.write(f"{work}/{name}.{form}", saved(figure, form))
                command = (
                    f"sgd-vce replicate --only {name} --scale {scale} --seed {seed} --out redo"
                )
                folder.write(
                    f"{work}/{name}.json", strict_json(outcome | {"command": command}).encode()
                )
            text, pictures[name], *figures = (
                (out / work / f"{name}.{form}").read_bytes() for form in ("json", *_FORMATS)
            )
            for form, content in zip(_FORMATS[1:], figures, strict=True):
                folder.write(f"figures/{name}.{form}", content)
            outcomes.append(json.loads(text))
            finished(outcomes[-1])
        document = {
            "claims": [each for each in outcomes if each["id"] in CLAIMS],
            "explorations": [each for each in outcomes if each["id"] in EXPLORATIONS],
            "scale": scale,
            "seed": seed,
            "false_alarm_rate": FALSE_ALARM_RATE,
            **environment(Backend.of(), 1),
        }
        folder.write("claims.json", strict_json(document).encode())
        folder.write("report.html", replication_page(document, pictures).encode())
    return document


def _code_digest() -> str:
    """A verdict is reused only by the code that reached it."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return sha256(b"".join([jax.__version__.encode(), *map(Path.read_bytes, sources)])).hexdigest()[
        :8
    ]
