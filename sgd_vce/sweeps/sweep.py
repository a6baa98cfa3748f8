"""TODO"""

import dataclasses
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import xarray as xr
from jax.typing import DTypeLike

from ..core import inputs
from ..core.arrays import Key, Times, copy_with
from ..core.functions import as_given
from ..core.jax_internals import under_transformation
from ..engine.guards import HEAVY_TAILS, DivergenceWarning, HeavyTailWarning
from ..engine.options import Placement
from ..model.data_problem import AnyProblem, DataProblem
from ..model.errors import NO_LOADING, ErrorProcess
from ..model.plug_in import PlugInModel
from ..model.solution import NoTruthError, has_root_at_truth, solution_of, truth_of
from ..statistics.statistic import Accumulator, Statistic
from ..study import Study
from .dataset import ERRORS_NOTE
from .grid import build_grid, list_values
from .run import CHECKPOINT_SECONDS, STATE_MEGABYTES, run_sweep
from .spec import Spec
from .team import Team

# SECTION: An axis of whole parts must not undo, unseen, what the problem says about the model.

# They say how any error enters the model, so a swept error that gives none keeps the problem's.
KEPT = ("loading", "remainder", "initial")
# A swept part brings its own. But if none does, the problem's was not meant to be lost.
DEFAULTS = {"noise.S": 1, "noise.Q": 1, "noise.C0": 0, "objective.minimizer": 0}
_Z_LIMIT, _ROUNDING = 5, 1e-6


def in_place_of(old: ErrorProcess, new: Any) -> Any:
    """The swept error `new`, with what it leaves out taken from the problem's."""
    if not isinstance(new, ErrorProcess):
        return new
    # A user's own process may mean anything by `initial`. Only a gain's is z_0.
    names = [x for x in KEPT if x != "initial" or (hasattr(old, "z0") and hasattr(new, "z0"))]
    kept = {x: getattr(old, x) for x in names if _is_left_out(new, x) and _is_given(old, x)}
    for name, value in kept.items():  # A user's own constructor may not take them.
        new = eqx.tree_at(attrgetter(name), new, value, is_leaf=lambda node: node is None)
    return new


def _is_left_out(error: ErrorProcess, name: str) -> bool:
    return hasattr(error, name) and not _is_given(error, name)


def _is_given(error: ErrorProcess, name: str) -> bool:
    value = getattr(error, name, None)
    return value is not None and value is not NO_LOADING


def unset_by(axes: Mapping[str, Any]) -> list[str]:
    """The names in `DEFAULTS` that an axis leaves at their defaults in every cell."""
    unset = []
    for name, default in DEFAULTS.items():
        part, field = name.split(".")
        if part in axes and name not in axes:
            values = axes[part].values() if isinstance(axes[part], Mapping) else axes[part]
            if all(np.array_equal(getattr(x, field, np.nan), default) for x in values):
                unset.append(name)
    return unset


def check_nothing_lost(problem: AnyProblem, unset: list[str]) -> None:
    for name in unset:
        part, field = name.split(".")
        value, default = getattr(getattr(problem, part, None), field, None), DEFAULTS[name]
        if value is not None and not np.array_equal(value, default):
            raise lost(name)


def check_truth_stays(
    problem: AnyProblem, axes: Collection[str], build_unswept: Callable[[], AnyProblem]
) -> None:
    """Refuse a cell whose swept model or rows have moved θ* away from a given truth."""
    names = [name for name in axes if name.partition(".")[0] in ("model", "rows")]
    if not names or not isinstance(problem, DataProblem) or problem.truth is None:
        return
    truth = truth_of(problem)

    def solve(problem: Any) -> tuple[np.ndarray, np.ndarray]:
        found = solution_of(copy_with(problem, truth=None, theta1=truth))
        return found.theta, np.zeros(()) if found.variance is None else found.variance

    def agree(a: tuple, b: tuple) -> bool:
        rounding = _ROUNDING * abs(truth) + _ROUNDING**2 * (1 + abs(truth).max())
        return bool((abs(a[0] - b[0]) <= _Z_LIMIT * np.sqrt(a[1] + b[1]) + rounding).all())

    try:
        swept = solve(problem)
    except NoTruthError:
        if has_root_at_truth(problem):
            return
    else:
        # A truth may differ from θ* on purpose, as in a study of a wrong model.
        with suppress(ValueError):
            if agree(swept, (truth, 0)) or agree(swept, solve(build_unswept())):
                return
    raise ValueError(
        f"the axis {' or '.join(names)} moves θ*, but truth is the same in every cell; leave truth "
        "out, or sweep a Python function that builds each problem with its own"
    )


def lost(name: str) -> ValueError:
    part, field = name.split(".")
    return ValueError(
        f"the axis {part} would reset {name} to its default in every cell; "
        f"give {field} in each of the axis's values, or take it out of the problem"
    )


# SECTION: `sweep`: a grid of experiments from Python.


def sweep(
    problem: AnyProblem | Callable[..., AnyProblem],
    key: Key,
    axes: Mapping[str, Iterable],
    *,
    steps: int | None = None,
    paths: int,
    burn_in: int = 0,
    dtype: DTypeLike | None = None,
    save_at: Times | None = None,
    control_variate: bool = False,
    intervals: str | Sequence[str] | None = None,
    level: float = 0.95,
    batch_size: int | None = None,
    statistic: Callable | Statistic | None = None,
    accumulator: Accumulator | None = None,
    baseline: Mapping[str, object] | None = None,
    theory: bool = True,
    out: str | PathLike | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    state_megabytes: float = STATE_MEGABYTES,
    devices: str | jax.Device | Sequence[jax.Device] | None = None,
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
        burn_in: the average is over burn_in < t ≤ T.
        dtype: float32 or float64. By default float32, unless x64 is on or float32 cannot resolve
            the problem.
        save_at: the times at which estimates are saved, to which T is added. By default 1, 2, 5,
            10, 20, …
        control_variate: also run the linearised problem, and subtract its known error.
        intervals: as for `simulate`. `coverage` and `length` get the dimensions "interval" and "i".
        level: the confidence level, between 0 and 1.
        batch_size: the length of a batch for "batch_means". By default there are 32 to 64 batches.
        statistic: as for `simulate`. A function's one array becomes the result "statistic", and the
            entry "x" of its dict becomes "statistic_x". A `Statistic` names its own results.
        accumulator: as for `simulate`. Without a function in `statistic`, its mean is the result.
        baseline: a value of an axis, as in {"error.c": 1}. Each cell gets its difference in MSE
            from the cell with that value, with the paired standard error.
        theory: also compute the exact moments, the limit and the bounds.
        out: a folder for the results. The same call resumes in it, and one with more values, paths
            or steps computes only what the folder lacks.
        checkpoint_seconds: about how often work is saved, and so the most that an interruption
            loses.
        state_megabytes: the most disk space for the final states, from which a longer horizon
            continues.
        devices: by default, all the local ones.
        tuned_for: "cpu" or "accelerator", to shape the loops. By default, as the devices are.
        backend: "kernel" or "scan", as for `simulate`.
        team: from `connect`, to share the work with other processes.
        progress: show a bar. By default it shows on a terminal and in a notebook. False also
            silences the line that says how much was reused.

    Returns:
        An xarray Dataset. Each estimate of `History` has a dimension for each axis, then "t", then
        "i" and "j" for θ's coordinates. Its standard error ends in `_se`, and its value in theory
        begins with `exact_`. That is an approximation where `linearised` is set.

    Raises:
        ValueError: if an argument is malformed, or `out` holds a different experiment.
        SweepError: if the sweep had to stop for a reason other than its input.

    Warns:
        DivergenceWarning: if some cells lack estimates. `divergence_note` says why.

    Examples:
        >>> parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.HarmonicGain(1.0)
        >>> problem = vce.Problem(*parts, vce.StepSize(1.0, 0.6), theta1=0.0)
        >>> key, axes = jax.random.key(0), {"error.c": [1.0, 2.0]}
        >>> results = vce.sweep(problem, key, axes, steps=100, paths=256, theory=False)
        >>> results.mse_average.dims
        ('error.c', 't')
        >>> print(*(f"{x:.3f}" for x in results.mse_average.sel(t=100).values))
        0.028 0.022
    """
    if under_transformation():
        raise ValueError("sweep runs on the host; under jit, vmap and grad, use simulate")
    if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
        raise ValueError(f"axes is {inputs.brief(axes)}; give a dict such as {{'error.c': [1, 2]}}")
    axes = {name: list_values(name, values) for name, values in axes.items()}
    reads = _arguments_of(problem, axes)
    unset = unset_by({name: x for name, x in axes.items() if name not in reads})

    def problem_at(values: dict[str, Any]) -> AnyProblem:
        base = problem(**{name: values[name] for name in reads}) if callable(problem) else problem
        if not isinstance(base, AnyProblem):
            raise ValueError(f"problem gives {inputs.brief(base)}; give a Problem or a DataProblem")
        changes = {name: x for name, x in values.items() if name not in reads}
        check_nothing_lost(base, unset)
        if "error" in changes:
            changes["error"] = in_place_of(base.error, changes["error"])
        changed = _changed(base, changes)
        if "truth" not in changes:
            check_truth_stays(changed, changes, lambda: base)
        return changed

    team = team or Team()

    def check() -> tuple[Spec, Placement]:
        study = Study.of(intervals, level, batch_size)
        grid = build_grid(axes, problem_at, steps, burn_in, reads)
        spec = Spec.of(grid, key, paths, save_at, dtype, control_variate, theory)
        spec = spec.measuring(study, accumulator, statistic).compared_with(baseline)
        return spec, Placement.of(
            team.devices if devices is None else devices, None, tuned_for, backend
        )

    folder = None if out is None else Path(out).expanduser()
    spec, placement = team.agree(check)
    results, _ = run_sweep(
        spec, folder, placement, team, progress, checkpoint_seconds, state_megabytes
    )
    failed = np.count_nonzero(results.divergence_note.values != "")
    if failed:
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
