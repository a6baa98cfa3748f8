"""The plan of a run: what it takes in memory, and how its cells and paths are cut into tiles."""

from functools import partial
from math import ceil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..codegen.program import FULL_CARD
from ..core import inputs
from ..core.arrays import Array, count_bytes, use_precision
from ..core.cache import cache_by_structure
from ..core.functions import find_codes
from . import options, step
from .loop import make_blank_log, start_paths
from .options import Placement
from .paths_last import list_arrays
from .products import count_buffer_bytes, has_wide_tally, start_collecting
from .random import QuadStream
from .results import Log, SaveAt
from .state import Cells, Dynamics, Iterate, Paths

# A CPU tile's state, with the noise of a quad, should stay in the L2 cache.
_CPU_TILE_BYTES = 96 * 2**10
_CPU_LEAST_LARGEST_TILE = 256  # A tile may have this many paths even if they overflow that cache.
_CPU_WIDE_STATE_BYTES = 2**14  # A path that carries matrices is slowed by memory, not by overhead.
_CPU_BUFFER_BYTES = 2**23  # The buffers of `products` should stay in the L3 cache.
_ACCELERATOR_TILE_BYTES = 2**30
_THREAD_BYTES = 2**9  # of a path's state, in the registers of one of a card's threads
# What an accelerator holds for a path, as a multiple of its state: the scan's noise, or the
# kernel's states at 16 save times.
_WORKING_STATES = 24
# A tile's fixed costs equal the work on this many more bytes of paths.
_CPU_OVERHEAD_BYTES = 2**13
_ACCELERATOR_OVERHEAD_BYTES = 2**21
# A step holds about this many arrays like its largest: a few for each time of a quad.
_WORKING_ARRAYS = 16
_CPU_WORK_BYTES = 2**29
_TRACED_PATHS = 1009  # a size that tells an axis of paths from any other
_SIMD_PATHS = 16
_THREADED = 1.25  # A single tile needs no thread and no merging, which is worth about this factor.
_NOISE_IN_CELLS = 3  # Drawing the noise that a tile's cells share costs about as much as 3 cells.


class Footprint(NamedTuple):
    """What one path of one cell takes."""

    path: Paths  # the shapes of its state
    row: Log  # the shapes of the log at one save time
    state: int  # in bytes, like the next two
    scratch: int  # the gradient's largest intermediate, such as one number for each row of data
    record: int  # of one save time
    work: int = 0  # what a step holds at once, such as its minibatches
    buffers: int = 0  # in which a CPU collects a segment's vectors


class Layout(NamedTuple):
    """The shape of a tile. With the cells' structure, it decides which programs are compiled."""

    paths: int
    cells: int = 1
    varied: tuple[int, ...] = ()  # the leaves of `Dynamics` that may differ between those cells


class Plan(NamedTuple):
    """All that is decided before a run compiles."""

    save_at: SaveAt
    room: int  # the steps for which a path reserves memory
    layout: Layout
    placement: Placement
    footprint: Footprint


def plan_one_cell(
    cells: Cells, save_at: SaveAt, paths: int, tile: Any, placement: Placement, traced: bool
) -> Plan:
    """Plan a run that holds all its paths at once. `tile` is the user's size, or None."""
    steps = int(save_at.times[-1])
    footprint = measure_footprint(cells, save_at, steps)
    check_memory(cells.example, footprint, save_at, steps, paths, placement)
    if tile is not None:
        layout = Layout(min(inputs.as_whole_number("tile", tile, 1, options.MAX_PATHS), paths))
        inputs.check_memory(layout.paths * footprint.work, f"tile is {tile}", "leave it out")
    elif traced:
        layout = _cut_evenly(footprint, paths, placement)
    else:
        layout = choose_layout(footprint, 1, paths, placement)
    return Plan(save_at, cells.example.room_for(steps), layout, placement, footprint)


def measure_footprint(cells: Cells, save_at: SaveAt, steps: int) -> Footprint:
    """Return what one path takes. This traces the user's functions, and so refuses bad ones."""
    return _measure_footprint(cells, room=cells.example.room_for(steps), centred=save_at.centred)


@cache_by_structure
def _measure_footprint(cells: Cells, *, room: int, centred: bool) -> Footprint:
    dynamics = cells.example
    once = SaveAt(np.ones(1, np.uint32), np.uint32(0), 1, centred)
    with use_precision(dynamics.dtype):
        path = describe_one_path(dynamics, room)
        row = make_blank_log.eval_shape(dynamics, once, path)
        arrays = list_arrays(_compute_widest.trace(dynamics).jaxpr.jaxpr)
    scratch = max((x.size for x in arrays), default=0) * dynamics.dtype.itemsize
    # A small step of built-in parts is not worth another trace.
    may_be_large = any(find_codes(dynamics)) or scratch > 2**10
    work = _measure_work(dynamics, room) if may_be_large else 0
    buffers = _measure_buffers(dynamics, path) if has_wide_tally(path) else 0
    return Footprint(path, row, count_bytes(path), scratch, count_bytes(row), work, buffers)


def _step_paths(dynamics: Dynamics, index: Array, iterate: Iterate) -> Iterate:
    """Take one step. Trace it through a new `partial`, or JAX would keep the user's functions."""
    draw = dynamics.draws(QuadStream(dynamics.key, index[0], index))[0]
    step_path = partial(step.update_iterate, dynamics.rule, jnp.ones((), dynamics.dtype))
    return jax.vmap(step_path, -1, -1)(iterate, draw)


def _measure_work(dynamics: Dynamics, room: int) -> int:
    """Return about the bytes that one path's step holds at once, without what all paths share."""
    with use_precision(dynamics.dtype):
        paths = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*x.shape[:-1], _TRACED_PATHS), x.dtype),
            describe_one_path(dynamics, room),
        )
        trace = jax.make_jaxpr(partial(_step_paths))(dynamics, paths.index, paths.iterate)
    largest = max(x.size for x in list_arrays(trace.jaxpr) if _TRACED_PATHS in x.shape)
    return _WORKING_ARRAYS * largest // _TRACED_PATHS * dynamics.dtype.itemsize


def _measure_buffers(dynamics: Dynamics, path: Paths) -> int:
    with use_precision(dynamics.dtype):
        collecting = start_collecting(path.iterate)
        stepped = jax.eval_shape(partial(_step_paths), dynamics, path.index, collecting)
    return count_buffer_bytes(stepped)


def describe_one_path(dynamics: Dynamics, room: int) -> Paths:
    """Return the shapes of a tile of one path."""
    return start_paths.eval_shape(dynamics, np.zeros(1, np.uint32), np.uint32(0), room)


@jax.jit
def _compute_widest(dynamics: Dynamics) -> Array:
    return dynamics.oracle.compute_widest(dynamics.minimizer)


def check_memory(
    dynamics: Dynamics,
    footprint: Footprint,
    save_at: SaveAt,
    steps: int,
    paths: int,
    placement: Placement,
) -> None:
    """Refuse a cell whose paths, log or trajectories would not fit."""
    saves, p = len(save_at.times), dynamics.p
    # The factors of 4 and 8 leave room for the copies that are made on the way.
    cause, remedy = f"paths is {paths}", "use fewer paths"
    if dynamics.room_for(steps):
        cause = f"steps is {steps} and each of {paths} paths stores its noise"
        remedy = "use fewer steps or paths"
    inputs.check_memory(4 * paths * footprint.state, cause, remedy)
    batch = getattr(dynamics.oracle, "batch", 1)
    inputs.check_memory(
        footprint.work,
        f"batch is {batch}" if batch > 1 else "one path's step makes very large arrays",
        "use fewer rows in a step",
    )
    inputs.check_memory(
        8 * placement.workers * saves * footprint.record,
        f"save_at has {saves} times, each with {p}×{p} covariances",
        "use fewer times (an empty save_at keeps only the last), or a shorter theta1",
    )
    inputs.check_memory(
        8 * p * saves * save_at.trajectories * dynamics.dtype.itemsize,
        f"{save_at.trajectories} trajectories are kept at {saves} times",
        "keep fewer, or use fewer times in save_at",
    )


def choose_layout(
    footprint: Footprint,
    cells: int,
    paths: int,
    placement: Placement,
    most_cells: int = 1,
    most_cell_paths: float = np.inf,
) -> Layout:
    """Return the quickest of a few shapes, so that most new counts meet a compiled program.

    A tile has `most_cells` cells at most, and `most_cell_paths` paths in all its cells together.
    """
    layouts = []
    for power in range(min(most_cells, 2 * cells - 1).bit_length()):
        width = 2**power
        largest = min(_find_largest_tile(footprint, width, placement), most_cell_paths // width)
        top = int(largest).bit_length() - 1
        # A card's sizes are powers of 4, like the usual counts of paths, and then the largest.
        powers = [*range(2, top, 2), top] if placement.accelerated else range(top, 0, -2)
        layouts += [Layout(2**k, width) for k in sorted({0, *powers}) if k >= 0]
    return min(layouts, key=lambda x: estimate_cost(x, footprint, cells, paths, placement))


def estimate_cost(
    layout: Layout, footprint: Footprint, cells: int, paths: int, placement: Placement
) -> float:
    """Return about the time of one step of all the tiles, as the bytes that one worker steps."""
    tiles = ceil(cells / layout.cells) * ceil(paths / layout.paths)
    path_bytes = footprint.state + footprint.scratch
    fixed = _ACCELERATOR_OVERHEAD_BYTES if placement.accelerated else _CPU_OVERHEAD_BYTES
    # A tile that leaves part of a card idle takes as long as one that fills it.
    threads = max(footprint.state // _THREAD_BYTES, 1)  # about the lanes of one path
    least = FULL_CARD / (layout.cells * threads) if placement.accelerated else 0
    path_cost = layout.cells + _NOISE_IN_CELLS
    overhead = max((1 + _NOISE_IN_CELLS) * fixed / path_bytes, _SIMD_PATHS * path_cost)
    cell_paths = max(layout.paths, least) * path_cost + overhead
    turns = ceil(tiles / placement.workers) * (1 if tiles == 1 else _THREADED)
    return turns * cell_paths * path_bytes


def count_fitting_paths(footprint: Footprint, placement: Placement) -> int:
    """Return how many paths can take a step together, for the memory that the step needs."""
    budget = _find_card_budget(placement) if placement.accelerated else _CPU_WORK_BYTES
    return max(budget // max(footprint.work, 1), 1)


def _find_largest_tile(footprint: Footprint, cells: int, placement: Placement) -> int:
    """Return the most paths in a tile of so many cells."""
    state = cells * footprint.state
    if placement.accelerated:
        path_bytes = _WORKING_STATES * state + cells * footprint.scratch
        largest = _find_card_budget(placement) // path_bytes
    else:
        least = _CPU_LEAST_LARGEST_TILE // (2 if state > _CPU_WIDE_STATE_BYTES else 1)
        largest = max(_CPU_TILE_BYTES // state, least)
        if footprint.buffers:
            cached = _CPU_BUFFER_BYTES // (cells * footprint.buffers)
            largest = min(largest, max(cached, _SIMD_PATHS))
    return max(min(largest, count_fitting_paths(footprint, placement) // cells), 1)


def _find_card_budget(placement: Placement) -> int:
    return min(placement.device_bytes // 16, _ACCELERATOR_TILE_BYTES)


def _cut_evenly(footprint: Footprint, paths: int, placement: Placement) -> Layout:
    """Return the layout with the fewest tiles, of near-equal size."""
    # Any size will do, since a traced call is compiled for its own count of paths anyway.
    largest = _find_largest_tile(footprint, 1, placement)
    tiles = ceil(paths / largest)
    multiple = _SIMD_PATHS if largest >= _SIMD_PATHS else 1
    return Layout(min(multiple * ceil(paths / (tiles * multiple)), paths))
