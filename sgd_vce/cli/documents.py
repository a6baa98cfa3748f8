"""Results as strict JSON, in which NaN and inf are null."""

from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from ..core.formatting import strict_json
from ..sweeps.dataset import EXACT, NOTES, THEOREM1_CONSTANTS, THEOREM1_TERMS
from ..sweeps.grid import Grid
from ..sweeps.views import cells_of, estimates_of, z_score
from ..theory.checks.findings import Assumptions
from ..tuning.tune import Tuning
from .horizon import Horizon

_RUN = (
    "paths",
    "seed",
    "dtype",
    "device",
    "compile_seconds",
    "run_seconds",
    "path_steps_per_second",
)


def of_results(results: xr.Dataset, grid: Grid, horizon: Horizon | None) -> str:
    points = product(*(axis.values for axis in grid.axes.values()))
    run = {name: results.attrs[name] for name in _RUN} | (horizon._asdict() if horizon else {})
    run["control_variate"] = bool(results.attrs["control_variate"])
    estimates = list(estimates_of(results))
    cells = [
        {"params": dict(zip(grid.axes, point, strict=True))} | _of_cell(cell, estimates) | run
        for point, cell in zip(points, cells_of(results), strict=True)
    ]
    return strict_json({"cells": cells})


def _of_cell(cell: dict[str, Any], estimates: list[str]) -> dict[str, Any]:
    def known(value: Any, figure: np.ndarray) -> Any:
        return None if np.isnan(figure).all() else value

    names = ["diverged", *(name + se for name in estimates for se in ("", "_se"))]
    by_interval = {
        name: dict(zip(map(str, cell["interval"]), cell[name].swapaxes(0, 1), strict=True))
        for name in names
        if name.removesuffix("_se") in ("coverage", "length")
    }
    exact = {name: cell[f"exact_{name}"] for name in EXACT}
    final, flag = (
        {name: rows[-1] for name, rows in exact.items()},
        {"linearised": cell["linearised"]},
    )
    theorem1 = {name: cell[f"theorem1_{name}"][-1] for name in THEOREM1_TERMS}
    theorem1 = {"value": theorem1.pop("bound")} | theorem1
    theorem1 |= {name: cell[f"theorem1_{name}"] for name in THEOREM1_CONSTANTS}
    return {
        **{name: cell[name][-1] for name in (*names, "recursive_bound")},
        **{name: {k: rows[-1] for k, rows in x.items()} for name, x in by_interval.items()},
        **({"level": cell["level"]} if by_interval else {}),
        "exact": known(final | flag, exact["mse_last"]),
        "z": known({name: z_score(cell, name) for name in EXACT}, exact["mse_last"]),
        "limit_covariance": known(cell["limit_covariance"], cell["limit_covariance"]),
        "theorem1": known(theorem1, theorem1["n"]),
        **{name: cell[name] or None for name in NOTES},
        **{name: cell[name] for name in ("steps", "burn_in")},
        "history": {name: cell[name] for name in ("t", *names)}
        | by_interval
        | {"exact": known(exact | flag, exact["mse_last"])},
    }


def of_assumptions(report: Assumptions, horizon: Horizon) -> str:
    findings = [vars(finding) for finding in report.findings]
    return strict_json(
        {"theorem1": report.theorem1, "theorem2": report.theorem2, "findings": findings}
        | horizon._asdict()
    )


def of_tuning(tuning: Tuning, target: str) -> str:
    fields = {name: value for name, value in vars(tuning).items() if name != "problem"}
    return strict_json({"target": target, **fields})
