"""Run the claims, and write the results. Their sweeps and outcomes go in the store of sweeps."""

import json
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import Any

import jax
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ..core.formatting import strict_json
from ..engine.placement import Placement
from ..report.page import STYLE, saved
from ..report.plots.style import PALETTE
from ..report.signature import may_replace, signed
from ..store.blocks import Block, Blocks
from ..store.description import digest
from ..store.folder import Folder
from ..store.provenance import environment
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
    folder, work = Folder(out), Folder(out / f"work/{seed}-{_code_digest()}")
    begun = any(out.glob("work/*-*"))
    for path in out / "report.html", out / "claims.json":
        if path.exists() and not (begun and (path.suffix == ".json" or may_replace(path))):
            raise ValueError(f"{path} is not a replication's; move it, or choose another folder")
    lab, everything = Lab(SCALES[scale], seed, work.path), CLAIMS | EXPLORATIONS
    with folder.locked("figures", f"work/{work.path.name}/blocks"):
        blocks = Blocks(work, work.path.name, work.write)

        def stored(name: str) -> dict[str, bytes]:
            """A claim's outcome and figures, by their formats."""
            found = (blocks.load(block) for block in list(blocks.of[f"{name} {scale}"]))
            return {form: x.tobytes() for form, x in next(filter(None, found), {}).items()}

        for name in ids:
            if not stored(name):
                outcome, figure = examine(everything[name], lab)
                outcome["command"] = (
                    f"sgd-vce replicate --only {name} --scale {scale} --seed {seed} --out redo"
                )
                files = {form: saved(figure, form) for form in _FORMATS}
                files["json"] = strict_json(outcome).encode()
                arrays = {form: np.frombuffer(x, np.uint8)[None] for form, x in files.items()}
                blocks.save(Block(keys=[f"{name} {scale}"]), arrays)
            finished(json.loads(stored(name)["json"]))

        kept = {name: each for name in everything if (each := stored(name))}
        for name, form in product(everything, _FORMATS[1:]):
            if name in kept:
                folder.write(f"figures/{name}.{form}", kept[name][form])
            else:  # It may be another seed's.
                folder.remove(f"figures/{name}.{form}")
        outcomes = [json.loads(each["json"]) for each in kept.values()]
        pictures = {name: each["svg"] for name, each in kept.items()}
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


def _code_digest() -> str:
    """The claims test the code, so they reuse only what this very code has computed."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = b"".join([jax.__version__.encode(), *map(Path.read_bytes, sources)])
    return digest(code)[:8]
