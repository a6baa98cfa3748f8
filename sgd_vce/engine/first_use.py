"""Make a runner, and check a kernel against the scan before its numbers are used."""

import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from math import ceil
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..codegen.launch import KernelWarning
from ..core.arrays import Array
from ..core.cache import cached_by_structure
from ..core.jax_internals import eval_context
from ..core.stack import Stack
from ..core.sums import Sum
from ..model.gains import RunningMean
from ..model.noise import GaussianNoise
from ..model.objectives import LogCosh
from ..model.problem import Problem
from ..model.schedules import StepSize
from .backend import Choice, choose, without_kernel
from .kernel import Kernel
from .options import Placement
from .plan import Layout, Plan, measure_footprint
from .results import SaveAt
from .runner import Runner
from .scan import Scan
from .state import Cells, Dynamics

# The steps cross a burn-in, several segments, and both whole and ragged blocks.
_STEPS, _BURN_IN, _PATHS = 22, np.uint32(6), 16
_TOLERANCE, _NUDGE = 1e-3, 1e-5  # A card's normals differ from the scan's by less than the nudge.

_warning_filters = threading.Lock()


class _Inconclusive(Exception):
    """Every path has diverged, or magnifies rounding."""


def make_runner(cells: Cells, plan: Plan, paths: int) -> Runner:
    """A runner for about so many paths of each cell, on a back end that has been checked."""
    layout, placement = plan.layout, plan.placement
    tiles = ceil(cells.count / layout.cells) * ceil(paths / layout.paths)
    plan = plan._replace(placement=placement._replace(devices=placement.devices[:tiles]))
    choice = choose(cells.example, plan.room, placement)
    if isinstance(choice.backend, Kernel):
        choice = _fall_back(choice, placement, _find_fault(cells, plan))
    return Runner(cells, plan, choice)


def choose_for_trace(dynamics: Dynamics, plan: Plan) -> Choice:
    """For a traced call, whose numbers are unknown. A fixed problem is checked in its place."""
    choice = choose(dynamics, plan.room, plan.placement)
    if not isinstance(choice.backend, Kernel):
        return choice
    with eval_context():
        fault = _find_fault(*_plan_fixed_problem(dynamics.dtype, plan.placement))
    choice = choice._replace(backend=Kernel.for_any_batch(plan.layout.paths))
    return _fall_back(choice, plan.placement, fault)


def _plan_fixed_problem(dtype: np.dtype, placement: Placement) -> tuple[Cells, Plan]:
    problem = Problem(LogCosh(1.0), GaussianNoise(), RunningMean(), StepSize(0.5, 0.6), 1.0)
    cells = Stack(Dynamics.blank(problem, np.arange(2, dtype=np.uint32), dtype, ()))
    save_at = SaveAt(np.ones(1, np.uint32), _BURN_IN, 0)
    placement = placement._replace(devices=placement.devices[:1])
    return cells, Plan(save_at, 0, Layout(64), placement, measure_footprint(cells, save_at, 1))


def _fall_back(choice: Choice, placement: Placement, fault: str | None) -> Choice:
    """The scan if the kernel has a fault, and otherwise the same choice."""
    if fault is None:
        return choice
    choice = without_kernel(placement, fault)
    warnings.warn(f"{fault}, so the slower scan runs in its place", KernelWarning, stacklevel=2)
    return choice


def _find_fault(cells: Cells, plan: Plan) -> str | None:
    """It runs the very program that the runner will use, so that only the scan is compiled too."""
    save_at, layout = plan.save_at, plan.layout
    shape = layout, plan.room, len(save_at.times), save_at.trajectories, save_at.centred
    verdict = _find_verdict(cells, shape=shape, devices=plan.placement.devices)
    if verdict:
        return verdict[0]
    times = _STEPS + np.arange(len(save_at.times), dtype=np.uint32)
    trial = plan._replace(save_at=replace(save_at, times=times, burn_in=_BURN_IN))
    with suppress(_Inconclusive), np.errstate(all="ignore"):
        verdict.append(_compare(cells.take(np.arange(min(cells.count, layout.cells))), trial))
        return verdict[0]
    return _find_fault(*_plan_fixed_problem(cells.example.dtype, plan.placement))


@cached_by_structure
def _find_verdict(cells: Cells, **settings: Any) -> list[str | None]:
    """A slot for the fault of one kernel. It is empty until the kernel has been checked."""
    return []


def _compare(cells: Cells, plan: Plan) -> str | None:
    """What is wrong with the kernel's paths in one tile, or None."""
    whole = range(plan.layout.paths)
    few = whole[-_PATHS:]
    scan = plan._replace(layout=plan.layout._replace(paths=len(few))), Choice(Scan(False), "")
    Runner(cells, *scan).compile()  # beside the kernel
    try:
        with _warning_filters, warnings.catch_warnings():
            warnings.simplefilter("error", KernelWarning)
            ours = _run_trial(Runner(cells, plan, Choice(Kernel(), "")), whole, len(few))
    except Exception as error:  # A compiler or a driver may fail in any way.
        return f"the kernel failed ({(str(error).strip() or repr(error)).splitlines()[0]})"
    theirs = _run_trial(Runner(cells, *scan), few, len(few))
    moved = _run_trial(Runner(_nudge(cells), *scan), few, len(few))
    live = theirs[0][:, 0] == 0
    steady = live & _agree(moved, theirs, live, _TOLERANCE / 2)
    if not steady.any():
        raise _Inconclusive
    same = _agree(ours, theirs, live, _TOLERANCE)[steady].all()
    return None if same else "the kernel's paths differ from the scan's"


def _nudge(cells: Cells) -> Cells:
    """The cells with each of their numbers changed a little."""

    def nudge(x: Array) -> Array:
        return x + _NUDGE * x if eqx.is_inexact_array(x) else x

    example, columns = jax.tree.map(nudge, (cells.example, cells.columns))
    return Stack(example, cells.count, columns)


def _run_trial(runner: Runner, indices: range, count: int) -> list[np.ndarray]:
    """Whether the last paths diverged, and their states, in the shape (cells, entries, paths)."""
    paths, _ = runner.run(indices, 1, _STEPS)
    assert paths is not None
    leaves = jax.tree.leaves(paths._replace(index=None), lambda node: isinstance(node, Sum))
    arrays = (x.value if isinstance(x, Sum) else x for x in leaves)  # What a sum lost is rounding.
    shape = runner.cells.count, -1, count
    return [
        x[..., -count:].astype(float).reshape(shape) for x in (paths.diverged, *arrays) if x.size
    ]


def _agree(ours: list, theirs: list, live: np.ndarray, tolerance: float) -> np.ndarray:
    """For each cell and path, relative to each array's largest entry on the cell's live paths."""

    def close(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        counted = live[:, None] & np.isfinite(b)
        scale = abs(b).max((1, 2), keepdims=True, initial=0, where=counted)
        return np.isclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True).all(1)

    return np.all(list(map(close, ours, theirs)), axis=0)
