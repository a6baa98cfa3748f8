"""Make a runner, and check a kernel against the scan before its numbers are used."""

import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ...core.cache import cached_by_structure
from ...core.sums import Sum
from ...core.unstable import eval_context
from ...model.gains import RunningMean
from ...model.noise import GaussianNoise
from ...model.objectives import LogCosh
from ...model.problem import Problem
from ...model.schedules import StepSize
from ..backends.choice import Choice, choose, without_kernel
from ..backends.kernel.loop import Kernel
from ..backends.kernel.threads import KernelWarning
from ..backends.scan import Scan
from ..placement import Placement
from ..records import SaveAt
from ..state import Dynamics, Paths
from .cells import Cells
from .runner import Runner

# The steps cross a burn-in, several segments, and both whole and ragged blocks.
_STEPS, _BURN_IN, _PATHS = 22, np.uint32(6), 16
_TOLERANCE, _NUDGE = 1e-3, 1e-5  # A card's normals differ from the scan's by less than the nudge.

_warning_filters = threading.Lock()


class _Inconclusive(Exception):
    """Every path has diverged, or magnifies rounding."""


def checked_runner(
    cells: Cells, save_at: SaveAt, room: int, size: int, count: int, placement: Placement
) -> Runner:
    """For about `count` paths, in tiles of `size`."""
    placement = placement._replace(devices=placement.devices[: -(-count // size)])
    runner = Runner(cells, save_at, room, size, placement, choose(cells.first, room, placement))
    if isinstance(runner.choice.backend, Kernel) and (fault := _fault_of(runner)):
        return replace(runner, choice=_fallen_back(placement, fault))
    return runner


def checked_choice(dynamics: Dynamics, room: int, size: int, placement: Placement) -> Choice:
    """For a traced call, whose numbers are unknown. A fixed problem is checked in its place."""
    choice = choose(dynamics, room, placement)
    if not isinstance(choice.backend, Kernel):
        return choice
    with eval_context():
        if fault := _fault_of(_of_fixed_problem(dynamics.dtype, placement)):
            return _fallen_back(placement, fault)
    return choice._replace(backend=Kernel.for_any_batch(size))


def _of_fixed_problem(dtype: np.dtype, placement: Placement) -> Runner:
    problem = Problem(LogCosh(1.0), GaussianNoise(), RunningMean(), StepSize(0.5, 0.6), 1.0)
    cells = Cells(Dynamics.blank(problem, np.arange(2, dtype=np.uint32), dtype, ()))
    save_at, first = SaveAt(np.ones(1, np.uint32), _BURN_IN, 0), placement.devices[:1]
    return Runner(cells, save_at, 0, 64, placement._replace(devices=first), Choice(Kernel(), ""))


def _fallen_back(placement: Placement, fault: str) -> Choice:
    choice = without_kernel(placement, fault)
    warnings.warn(f"{fault}, so the slower scan runs in its place", KernelWarning, stacklevel=2)
    return choice


def _fault_of(runner: Runner) -> str | None:
    """It runs the very program that the runner will use, so that only the scan is compiled too."""
    times = _STEPS + np.arange(len(runner.save_at.times), dtype=np.uint32)
    save_at = replace(runner.save_at, times=times, burn_in=_BURN_IN)
    settings = {name: getattr(runner, name) for name in ("room", "size", "placement", "choice")}
    with suppress(_Inconclusive), np.errstate(all="ignore"):
        return _fault(runner.cells, save_at, **settings)
    return _fault_of(_of_fixed_problem(runner.cells.dtype, runner.placement))


@cached_by_structure
def _fault(cells: Cells, save_at: SaveAt, **settings: Any) -> str | None:
    kernel = Runner(cells, save_at, **settings)
    few = range(kernel.size)[-_PATHS:]
    try:
        with _warning_filters, warnings.catch_warnings():
            warnings.simplefilter("error", KernelWarning)
            ours = _values(kernel, range(kernel.size), len(few))
    except Exception as error:  # A compiler or a driver may fail in any way.
        return f"the kernel failed ({(str(error).strip() or repr(error)).splitlines()[0]})"
    scan = replace(kernel, size=len(few), choice=Choice(Scan(False), ""))
    nudged = jax.tree.map(lambda x: x + _NUDGE * x if eqx.is_inexact_array(x) else x, cells)
    theirs, moved = (_values(x, few, len(few)) for x in (scan, replace(scan, cells=nudged)))
    live = theirs[0][:, 0] == 0
    steady = live & _agree(moved, theirs, live, _TOLERANCE / 2)
    if not steady.any():
        raise _Inconclusive
    same = _agree(ours, theirs, live, _TOLERANCE)[steady].all()
    return None if same else "the kernel's paths differ from the scan's"


def _values(runner: Runner, indices: range, count: int) -> list[np.ndarray]:
    """Whether the last paths diverged, and their states, in the shape (cells, entries, paths)."""
    paths: Paths = jax.device_get(runner.run(indices, 1, _STEPS)[0])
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
