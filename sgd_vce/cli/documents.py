"""Results as strict JSON, in which NaN and inf are null."""

import json
from typing import Any

import numpy as np

from ..sweeps.cell import Cell
from ..theory.checks.findings import Assumptions
from ..tuning.tune import Tuning

_WITH_EXACT_VALUES = ("mse_last", "mse_average", "bias_average", "scaled_cov")
_ESTIMATES = (*_WITH_EXACT_VALUES, "mse_error", "error_sum_cov")


def of_cell(cell: Cell) -> str:
    names = ["diverged", *(name + suffix for name in _ESTIMATES for suffix in ("", "_se"))]
    history = {name: getattr(cell.history, name) for name in ("t", *names)}
    exact, theorem1, z = cell.theory.exact, cell.theory.theorem1, None
    document = {"params": {}, **{name: history[name][-1] for name in names}}
    document |= {name: value for name, value in vars(cell).items() if name != "theory"}
    document |= vars(cell.theory) | {"theorem1": theorem1 and vars(theorem1), "history": history}
    if exact is not None:
        at_end = {name: cell.exact(name) for name in _WITH_EXACT_VALUES}
        document["exact"], history["exact"] = at_end | {"linearised": exact.linearised}, vars(exact)
        z = {name: cell.z_score(name) for name in _WITH_EXACT_VALUES}
    document |= {"z": z, "path_steps_per_second": cell.path_steps_per_second}
    return _dumps({"cells": [document]})


def of_assumptions(report: Assumptions) -> str:
    findings = [vars(finding) for finding in report.findings]
    return _dumps({"theorem1": report.theorem1, "theorem2": report.theorem2, "findings": findings})


def of_tuning(tuning: Tuning, target: str) -> str:
    fields = {name: value for name, value in vars(tuning).items() if name != "problem"}
    return _dumps({"target": target, **fields})


def _dumps(document: dict[str, Any]) -> str:
    return json.dumps(_plain(document), allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, float | np.generic | np.ndarray):
        return np.where(np.isfinite(value), value, np.array(None)).tolist()
    return value
