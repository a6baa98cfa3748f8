"""`sweep`: turn a user's problem and axes into a spec, and hand that to `run`."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.typing import DTypeLike

from ..core import inputs
from ..core.arrays import Key, MatrixLike, Times
from ..core.jax_internals import is_call_traced
from ..engine.guards import HEAVY_TAILS, DivergenceWarning, HeavyTailWarning
from ..engine.options import Placement
from ..model.data_problem import AnyProblem
from ..model.names import apply_changes
from ..statistics.intervals import Interval
from ..statistics.statistic import Accumulator, Statistic
from ..study import Study
from .dataset import STANDARD_ERROR_NOTE
from .grid import build_grid, list_values
from .run import CHECKPOINT_SECONDS, STATE_MEGABYTES, run_sweep
from .spec import Spec, check_nothing_lost, check_truth_stays, find_unset, keep_error_settings
from .team import Team


def sweep(
    problem: AnyProblem | Callable[..., AnyProblem],
    key: Key,
    axes: Mapping[str, Iterable],
    *,
    steps: int | None = None,
    paths: int,
    burn_in: float = 0,
    dtype: DTypeLike | None = None,
    save_at: Times | None = None,
    control_variate: bool = False,
    intervals: str | Interval | Sequence[str | Interval] | None = None,
    level: float = 0.95,
    batch_size: int | None = None,
    contrast: MatrixLike | None = None,
    statistic: Callable | Statistic | None = None,
    accumulator: Accumulator | None = None,
    trajectories: int = 0,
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
        steps: the horizon T, unless it is an axis. It takes T − 1 updates.
        paths: how many in each cell. With 0, only the theory is computed, for T up to 1e15.
        burn_in: the average is over burn_in < t ≤ T. Between 0 and 1, it is a share of each cell's
            T, rounded down.
        dtype: float32 or float64. By default float32, unless x64 is on or float32 cannot resolve
            the problem.
        save_at: the times at which estimates are saved, to which T is added. By default 1, 2, 5,
            10, 20, …
        control_variate: also run the linearised problem, and subtract its known error.
        intervals: as for `simulate`. `coverage` and `length` get the dimensions "interval" and "i".
        level: the confidence level, between 0 and 1.
        batch_size: the length of a batch for "batch_means". By default there are 32 to 64 batches.
        contrast: C, of shape (k, p), for intervals for Cθ. The dimension "contrast" replaces "i".
        statistic: as for `simulate`. A function's one array becomes the result "statistic", and the
            entry "x" of its dict becomes "statistic_x". A `Statistic` names its own results.
        accumulator: as for `simulate`. Without a function in `statistic`, its mean is the result.
        trajectories: keep this many paths' θ_t and θ̄_t as the results `last` and `average`, with
            the dimensions "t", "path" and "i".
        baseline: a value of an axis, as in {"error.c": 1}. Each cell gets its difference in MSE
            from the cell with that value, with the paired standard error.
        theory: also compute the exact moments, the limit and the bounds.
        out: a folder for the results. The same call resumes in it, and one with more values, paths,
            steps, intervals or trajectories computes only what the folder lacks.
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
        HeavyTailWarning: if some cells' noise is too heavy for their standard errors.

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
    if is_call_traced():
        raise ValueError("sweep runs on the host; under jit, vmap and grad, use simulate")
    if not isinstance(axes, Mapping) or not all(isinstance(name, str) for name in axes):
        raise ValueError(
            f"axes is {inputs.abridge(axes)}; give a dict such as {{'error.c': [1, 2]}}"
        )
    axes = {name: list_values(name, values) for name, values in axes.items()}
    function_axes = _find_arguments(problem, axes)
    unset = find_unset({name: values for name, values in axes.items() if name not in function_axes})
    team = team or Team()
    if devices is None:
        devices = team.devices

    def make_spec() -> tuple[Spec, Placement]:
        study = Study.from_options(intervals, level, batch_size, contrast)
        problem_at = partial(_build_problem, problem, function_axes, unset)
        grid = build_grid(axes, problem_at, steps, burn_in, function_axes)
        spec = Spec.from_options(grid, key, paths, save_at, dtype, control_variate, theory)
        spec = spec.with_statistics(study, accumulator, statistic).with_baseline(baseline)
        spec = spec.with_trajectories(trajectories)
        return spec, Placement.from_options(devices, None, tuned_for, backend)

    folder = None if out is None else Path(out).expanduser()
    # If one process refuses its input, they all do, so that none waits for it.
    spec, placement = team.agree(make_spec)
    results, _ = run_sweep(
        spec, folder, placement, team, progress, checkpoint_seconds, state_megabytes
    )
    failed = np.count_nonzero(results.divergence_note.values != "")
    if failed:
        message = f"{failed} of {results.p.size} cells lack estimates; divergence_note says why"
        warnings.warn(message, DivergenceWarning, stacklevel=2)
    if STANDARD_ERROR_NOTE in results:
        warnings.warn(f"in some cells {HEAVY_TAILS}", HeavyTailWarning, stacklevel=2)
    return results


def _find_arguments(problem: Any, axes: Mapping[str, Any]) -> list[str]:
    """Return the axes that `problem` takes as arguments, if it is a function."""
    if not callable(problem):
        return []
    signature = inspect.signature(problem)
    parameters = signature.parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    function_axes = [
        name for name in axes if name in parameters or (takes_any and name.isidentifier())
    ]
    try:
        signature.bind(**dict.fromkeys(function_axes))
    except TypeError as error:
        raise ValueError(f"problem is a function that is {error}; give it an axis") from None
    return function_axes


def _build_problem(
    problem: Any, function_axes: list[str], unset: list[str], values: dict[str, Any]
) -> AnyProblem:
    """Return one cell's problem. A function gets its axes' values, and the others change it."""
    base = (
        problem(**{name: values[name] for name in function_axes}) if callable(problem) else problem
    )
    if not isinstance(base, AnyProblem):
        raise ValueError(f"problem gives {inputs.abridge(base)}; give a Problem or a DataProblem")
    changes = {name: value for name, value in values.items() if name not in function_axes}
    check_nothing_lost(base, unset)
    if "error" in changes:
        changes["error"] = keep_error_settings(base.error, changes["error"])
    changed = apply_changes(base, changes)
    if "truth" not in changes:
        check_truth_stays(changed, changes, lambda: base)
    return changed
