"""Choose the back end for a run, and check a kernel against the scan before its first use."""

import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from math import ceil
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..codegen.launch import KernelWarning, Unsupported, list_programs
from ..core import inputs
from ..core.arrays import Array, use_precision
from ..core.cache import cache_by_structure
from ..core.jax_internals import eval_context
from ..core.stack import Stack
from ..core.sums import Sum
from ..model.gains import RunningMean
from ..model.noise import GaussianNoise
from ..model.objectives import LogCosh
from ..model.problem import Problem
from ..model.schedules import StepSize
from .kernel import Kernel
from .loop import Choice
from .options import Placement
from .plan import Layout, Plan, describe_one_path, measure_footprint
from .results import SaveAt
from .runner import Runner
from .scan import Scan
from .state import Cells, Dynamics

# The trial's steps cross a burn-in, several segments, and both whole and ragged quads.
_STEPS = 22
_BURN_IN = np.uint32(6)
_PATHS = 16
_TOLERANCE = 1e-3
_NUDGE = 1e-5  # A card's normals differ from the scan's by less than this.

_warning_filters = threading.Lock()  # All threads share Python's filters.


def make_runner(cells: Cells, plan: Plan, paths: int) -> Runner:
    """Return a runner for about so many paths of each cell, on a back end that has been checked."""
    layout, placement = plan.layout, plan.placement
    # A device with no tile would compile its programs for nothing.
    tiles = ceil(cells.count / layout.cells) * ceil(paths / layout.paths)
    plan = plan._replace(placement=placement._replace(devices=placement.devices[:tiles]))
    choice = _choose_backend(cells.example, plan.room, placement)
    if isinstance(choice.backend, Kernel):
        choice = _fall_back(choice, placement, _find_fault(cells, plan, choice.backend))
    return Runner(cells, plan, choice)


def choose_for_trace(dynamics: Dynamics, plan: Plan) -> Choice:
    """Return the back end for a traced call."""
    choice = _choose_backend(dynamics, plan.room, plan.placement)
    if not isinstance(choice.backend, Kernel):
        return choice
    # The call's numbers are unknown, so a fixed problem is checked in its place.
    with eval_context():
        fault = _find_fault_on_fixed_problem(dynamics.dtype, plan.placement, choice.backend)
    choice = choice._replace(backend=choice.backend.for_any_batch(plan.layout.paths))
    return _fall_back(choice, plan.placement, fault)


def _choose_backend(dynamics: Dynamics, room: int, placement: Placement) -> Choice:
    """Choose the kernel wherever it can run, unless the user has chosen. This compiles nothing."""
    device = placement.devices[0]
    on_card = "cuda" in device.client.platform_version.lower()
    if placement.backend == "scan":
        return _choose_scan(placement, "backend is 'scan'")
    if not (placement.backend or placement.accelerated):
        return _choose_scan(placement, "the loop is tuned for a CPU")
    if not (on_card or placement.on_cpu):
        return _choose_scan(placement, f"the device is a {device.device_kind}, with no CUDA")
    kernel = _write_kernel(dynamics, room=room)
    if isinstance(kernel, str):
        return _choose_scan(placement, kernel)
    where = "the device is an NVIDIA card" if on_card else "it is compiled for the CPU, as a test"
    return Choice(kernel, where)


def _choose_scan(placement: Placement, reason: str) -> Choice:
    if placement.backend == "kernel":
        raise ValueError(f"backend is 'kernel', but {reason}; leave it out to use the scan")
    return Choice(Scan(placement.accelerated), reason)


@cache_by_structure
def _write_kernel(dynamics: Dynamics, *, room: int) -> Kernel | str:
    """Return the back end with this problem's lanes, or why no kernel can be written for it."""
    try:
        with use_precision(dynamics.dtype):
            t = np.uint32(1)
            stops = np.full(Kernel.most_stops, t)
            path = describe_one_path(dynamics, room)
            (program,) = list_programs(
                jax.make_jaxpr(Kernel().advance)(dynamics, path, t, stops, t)
            )
    except Unsupported as error:
        return str(error)
    except Exception as error:  # If the fault is the user's, the scan will meet it too.
        return f"the kernel could not be written ({inputs.abridge(error)})"
    return Kernel(lanes=program.lanes)


def _fall_back(choice: Choice, placement: Placement, fault: str | None) -> Choice:
    """Return the scan if the kernel has a fault, and otherwise the same choice."""
    if fault is None:
        return choice
    choice = _choose_scan(placement, fault)
    warnings.warn(f"{fault}, so the slower scan runs in its place", KernelWarning, stacklevel=2)
    return choice


# The check of a new kernel


class _Inconclusive(Exception):
    """Every path has diverged, or magnifies rounding."""


def _find_fault(cells: Cells, plan: Plan, kernel: Kernel) -> str | None:
    """Return what is wrong with the kernel for these cells, or None. Each kernel is tried once."""
    save_at, layout = plan.save_at, plan.layout
    shape = layout, plan.room, len(save_at.times), save_at.trajectories, save_at.centred
    verdict = _find_verdict(cells, shape=shape, lanes=kernel.lanes, devices=plan.placement.devices)
    if verdict:
        return verdict[0]
    # The trial runs the very program that the runner will use, so only the scan is compiled too.
    times = _STEPS + np.arange(len(save_at.times), dtype=np.uint32)
    trial = plan._replace(save_at=replace(save_at, times=times, burn_in=_BURN_IN))
    first_tile = cells.take(np.arange(min(cells.count, layout.cells)))
    with suppress(_Inconclusive), np.errstate(all="ignore"):
        verdict.append(_compare_with_scan(first_tile, trial, kernel))
        return verdict[0]
    return _find_fault_on_fixed_problem(cells.example.dtype, plan.placement, kernel)


def _find_fault_on_fixed_problem(
    dtype: np.dtype, placement: Placement, kernel: Kernel
) -> str | None:
    # The product with a dense matrix makes the lanes exchange their entries.
    H, theta1 = (1.0, 1.0) if kernel.lanes == 1 else (np.eye(9) + 0.1, np.ones(9))
    problem = Problem(LogCosh(H), GaussianNoise(), RunningMean(), StepSize(0.5, 0.6), theta1)
    cells = Stack(Dynamics.blank(problem, np.arange(2, dtype=np.uint32), dtype, ()))
    save_at = SaveAt(np.ones(1, np.uint32), _BURN_IN, 0)
    placement = placement._replace(devices=placement.devices[:1])
    footprint = measure_footprint(cells, save_at, 1)
    return _find_fault(cells, Plan(save_at, 0, Layout(64), placement, footprint), kernel)


@cache_by_structure
def _find_verdict(cells: Cells, **settings: Any) -> list[str | None]:
    """Return a slot for the fault of one kernel. It is empty until the kernel has been checked."""
    return []


def _compare_with_scan(cells: Cells, plan: Plan, kernel: Kernel) -> str | None:
    """Return what is wrong with the kernel's paths in one tile, or None."""
    whole = range(plan.layout.paths)
    few = whole[-_PATHS:]
    scan_plan = plan._replace(layout=plan.layout._replace(paths=len(few)))
    scan = Choice(Scan(False), "")
    Runner(cells, scan_plan, scan).compile()  # beside the kernel
    try:
        with _warning_filters, warnings.catch_warnings():
            warnings.simplefilter("error", KernelWarning)
            actual = _run_trial(Runner(cells, plan, Choice(kernel, "")), whole, len(few))
    except Exception as error:  # A compiler or a driver may fail in any way.
        message = str(error).strip() or repr(error)
        return f"the kernel failed ({message.splitlines()[0]})"
    expected = _run_trial(Runner(cells, scan_plan, scan), few, len(few))
    nudged = _run_trial(Runner(_nudge(cells), scan_plan, scan), few, len(few))

    # Only a path that has not diverged, and that a nudge hardly moves, can show a fault.
    is_live = expected[0][:, 0] == 0
    is_steady = is_live & _is_close(nudged, expected, is_live, _TOLERANCE / 2)
    if not is_steady.any():
        raise _Inconclusive
    if _is_close(actual, expected, is_live, _TOLERANCE)[is_steady].all():
        return None
    return "the kernel's paths differ from the scan's"


def _nudge(cells: Cells) -> Cells:
    """Return the cells with each of their numbers changed a little."""

    def nudge(x: Array) -> Array:
        return x + _NUDGE * x if eqx.is_inexact_array(x) else x

    example, columns = jax.tree.map(nudge, (cells.example, cells.columns))
    return Stack(example, cells.count, columns)


def _run_trial(runner: Runner, indices: range, count: int) -> list[np.ndarray]:
    """Return whether the last `count` paths diverged, and then the arrays of their states.

    Each has the shape (cells, entries, paths).
    """
    paths, _ = runner.run(indices, 1, _STEPS)
    assert paths is not None
    leaves = jax.tree.leaves(paths.drop_index(), lambda node: isinstance(node, Sum))
    # What a sum lost is rounding, which may differ.
    arrays: list = [paths.diverged, *(x.value if isinstance(x, Sum) else x for x in leaves)]
    shape = runner.cells.count, -1, count
    return [x[..., -count:].astype(float).reshape(shape) for x in arrays if x.size]


def _is_close(actual: list, expected: list, is_live: np.ndarray, tolerance: float) -> np.ndarray:
    """Return, for each cell and path, whether two trials agree.

    The tolerance is relative to each array's largest entry on the cell's live paths.
    """

    def compare(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        is_counted = is_live[:, None] & np.isfinite(b)
        scale = abs(b).max((1, 2), keepdims=True, initial=0, where=is_counted)
        return np.isclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True).all(1)

    return np.all(list(map(compare, actual, expected)), axis=0)
