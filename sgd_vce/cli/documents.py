"""What `--json` prints: the results of a command as strict JSON, in which NaN and inf are null."""

from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from ..core.inputs import format_json
from ..sweeps.dataset import (
    EXACT,
    NOTES,
    THEOREM1_CONSTANTS,
    THEOREM1_TERMS,
    iterate_cells,
    list_estimate_titles,
    read_burn_in,
    z_score,
)
from ..sweeps.grid import Grid
from ..theory.findings import Assumptions
from ..tuning.tune import Tuning
from .terminal import Horizon

# These are facts about the whole run, and every cell repeats them.
_RUN_ATTRIBUTES = (
    "paths",
    "seed",
    "dtype",
    "device",
    "compile_seconds",
    "run_seconds",
    "path_steps_per_second",
)


def dump_results(results: xr.Dataset, grid: Grid, horizon: Horizon | None) -> str:
    """Return the JSON of `run`, which lists the cells with the swept values of each."""
    run = {name: results.attrs[name] for name in _RUN_ATTRIBUTES}
    if horizon:
        run |= horizon._asdict()
    run["control_variate"] = bool(results.attrs["control_variate"])
    names = ["diverged"]
    for name in list_estimate_titles(results):
        names += [name, f"{name}_se"]
    points = product(*(axis.values for axis in grid.axes.values()))
    cells = [
        {"params": dict(zip(grid.axes, point, strict=True))} | _describe_cell(cell, names) | run
        for point, cell in zip(points, iterate_cells(results), strict=True)
    ]
    return format_json({"cells": cells})


def dump_assumptions(report: Assumptions, horizon: Horizon) -> str:
    """Return the JSON of `check`."""
    findings = [vars(finding) for finding in report.findings]
    return format_json(
        {"theorem1": report.theorem1, "theorem2": report.theorem2, "findings": findings}
        | horizon._asdict()
    )


def dump_tuning(tuning: Tuning, target: str) -> str:
    """Return the JSON of `tune`."""
    fields = {name: value for name, value in vars(tuning).items() if name != "problem"}
    return format_json({"target": target, **fields})


def _describe_cell(cell: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Return a cell's estimates and theory at its horizon, and its history at the save times."""
    history = {name: cell[name] for name in ("t", *names)}
    final = {name: cell[name][-1] for name in (*names, "recursive_bound")}
    for name in names:
        if name.removesuffix("_se") in ("coverage", "length"):
            # The axis of intervals becomes a dictionary by their names.
            intervals = list(map(str, cell["interval"]))
            history[name] = dict(zip(intervals, cell[name].swapaxes(0, 1), strict=True))
            final[name] = dict(zip(intervals, cell[name][-1], strict=True))
            final["level"] = cell["level"]

    # A part of the theory that does not apply is one null, and its note says why.
    history["exact"] = None
    final |= dict.fromkeys(["exact", "z", "limit_covariance", "theorem1"])
    if not np.isnan(cell["exact_mse_last"]).all():
        label = {"linearised": cell["linearised"]}
        history["exact"] = {name: cell[f"exact_{name}"] for name in EXACT} | label
        final["exact"] = {name: cell[f"exact_{name}"][-1] for name in EXACT} | label
        final["z"] = {name: z_score(cell, name) for name in EXACT}
    if not np.isnan(cell["limit_covariance"]).all():
        final["limit_covariance"] = cell["limit_covariance"]
    if not np.isnan(cell["theorem1_n"]):
        terms = {name: cell[f"theorem1_{name}"][-1] for name in THEOREM1_TERMS}
        constants = {name: cell[f"theorem1_{name}"] for name in THEOREM1_CONSTANTS}
        final["theorem1"] = {"value": terms.pop("bound")} | terms | constants

    notes = {name: cell[name] or None for name in NOTES}
    return (
        final | notes | {"steps": cell["steps"], "burn_in": read_burn_in(cell), "history": history}
    )
