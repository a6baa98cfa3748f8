"""`sweep`: a grid of experiments from Python."""

import dataclasses
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import xarray as xr

from ..core import inputs
from ..core.arrays import Array
from ..core.identity import as_given
from ..core.unstable import under_transformation
from ..engine.divergence import DivergenceWarning
from ..engine.guards import HEAVY_TAILS, HeavyTailWarning
from ..engine.placement import Placement
from ..model.data.problem import AnyProblem
from ..model.plug_in import PlugInModel
from ..statistics.custom import Accumulator
from ..statistics.statistic import Statistic
from ..study import Study
from . import whole_parts
from .dataset import ERRORS_NOTE
from .grid import build_grid, counted
from .runner import CHECKPOINT_SECONDS, STATE_MEGABYTES, run_sweep
from .spec import Spec
from .team import Team


def sweep(
    problem: AnyProblem | Callable[..., AnyProblem],
    key: Array,
    axes: Mapping[str, Any],
    *,
    steps: int | None = None,
    paths: int,
    burn_in: int = 0,
    dtype: Any = None,
    save_at: Any = None,
    control_variate: bool = False,
    intervals: Any = None,
    level: float = 0.95,
    batch_size: int | None = None,
    statistic: Callable | Statistic | None = None,
    accumulator: Accumulator | None = None,
    baseline: Mapping[str, Any] | None = None,
    theory: bool = True,
    out: str | PathLike | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    state_megabytes: float = STATE_MEGABYTES,
    devices: Any = None,
    tuned_for: str | None = None,
    backend: str | None = None,
    team: Team | None = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Simulate every cell of a grid on the same noise, and set the theory beside each.

    Args:
        problem: the problem that the axes change, or a function that takes axes by name.
        key: a JAX key, for all the cells.
        axes: a list, or a dict with labels as keys, for each name such as "error.c" or "error".
        steps: the horizon T, unless it is an axis.
        paths: how many in each cell. With 0, only the theory is computed, for T up to 1e15.
        intervals: as for `simulate`. `coverage` and `length` get the dimensions "interval" and "i".
        statistic: as for `simulate`, like `accumulator`. One array becomes the result "statistic",
            and the entry "x" of a dict becomes "statistic_x".
        baseline: a value of an axis, as in {"error.c": 1}. Each cell gets its difference in MSE
            from the cell with that value, with the paired standard error.
        theory: also compute the exact moments, the limit and the bounds.
        out: a folder for the results. The same call resumes in it, and one with more values,
            paths or steps computes only what the folder lacks.
        checkpoint_seconds: about the most work that a kill can lose.
        state_megabytes: the most disk for finished paths' states, which a longer horizon goes on
            from.
        team: from `connect`, to share the work with other processes.
        progress: show a bar. By default it shows on a terminal and in a notebook. False also
            silences the line that says how much was reused.

    The other arguments are those of `simulate`.
    """
    if under_transformation():
        raise ValueError("sweep runs on the host; under jit, vmap and grad, use simulate")
    if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
        raise ValueError(f"axes is {inputs.brief(axes)}; give a dict such as {{'error.c': [1, 2]}}")
    axes = {name: counted(name, values) for name, values in axes.items()}
    reads = _arguments_of(problem, axes)
    unset = whole_parts.unset_by({name: x for name, x in axes.items() if name not in reads})

    def problem_at(values: dict[str, Any]) -> AnyProblem:
        base = problem(**{name: values[name] for name in reads}) if callable(problem) else problem
        if not isinstance(base, AnyProblem):
            raise ValueError(f"problem gives {inputs.brief(base)}; give a Problem or a DataProblem")
        changes = {name: x for name, x in values.items() if name not in reads}
        whole_parts.check_nothing_lost(base, unset)
        whole_parts.check_truth_stays(getattr(base, "truth", None), changes)
        if "error" in changes:
            changes["error"] = whole_parts.in_place_of(base.error, changes["error"])
        return _changed(base, changes)

    def check() -> tuple[Spec, Placement]:
        study = Study.of(intervals, level, batch_size)
        grid = build_grid(axes, problem_at, steps, burn_in, reads)
        spec = Spec.of(grid, key, paths, save_at, dtype, control_variate, theory)
        spec = spec.measuring(study, accumulator, statistic).compared_with(baseline)
        return spec, Placement.of(devices, None, tuned_for, backend)

    team, folder = team or Team(), None if out is None else Path(out).expanduser()
    spec, placement = team.agree(check)
    results = run_sweep(
        spec, folder, placement, team, progress, checkpoint_seconds, state_megabytes
    )
    if failed := int((results.divergence_note != "").sum()):
        message = f"{failed} of {results.p.size} cells lack estimates; divergence_note says why"
        warnings.warn(message, DivergenceWarning, stacklevel=2)
    if ERRORS_NOTE in results:
        warnings.warn(f"in some cells {HEAVY_TAILS}", HeavyTailWarning, stacklevel=2)
    return results


def _arguments_of(build: Any, axes: Mapping[str, Any]) -> list[str]:
    """The axes that a function takes."""
    if not callable(build):
        return []
    parameters = inspect.signature(build).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    reads = [name for name in axes if name in parameters or (takes_any and name.isidentifier())]
    try:
        inspect.signature(build).bind(**dict.fromkeys(reads))
    except TypeError as error:
        raise ValueError(f"problem is a function that is {error}; give it an axis") from None
    return reads


def _changed(component: Any, changes: dict[str, Any], prefix: str = "") -> Any:
    """Build it again with new values at dotted names, so that its checks run again."""
    component = as_given(component)
    known = (
        [x.name for x in dataclasses.fields(component) if x.init]
        if dataclasses.is_dataclass(component)
        else []
    )
    if is_model := isinstance(component, PlugInModel):  # Its fields are not its arguments.
        known = [x for x in inspect.signature(type(component)).parameters if hasattr(component, x)]
    whole, inner = {}, defaultdict[str, dict[str, Any]](dict)
    for name, value in changes.items():
        field, _, rest = name.partition(".")
        if field not in known:
            owner = type(component).__name__ if known else prefix[:-1]
            choices = ", ".join(prefix + each for each in known) or prefix[:-1]
            raise ValueError(f"{prefix}{name} is not a part of {owner}; sweep one of {choices}")
        if rest:
            inner[field][rest] = value
        else:
            whole[field] = value
    for field, nested in inner.items():
        whole[field] = _changed(
            whole.get(field, getattr(component, field)), nested, f"{prefix}{field}."
        )
    if is_model:
        return type(component)(**{name: getattr(component, name) for name in known} | whole)
    return dataclasses.replace(component, **whole) if whole else component
