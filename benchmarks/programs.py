"""The program that a plain `simulate` runs on each tile, traced for devices and not run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import sgd_vce as vce
from sgd_vce.core.dtypes import precision
from sgd_vce.engine import cells, laps, sharding
from sgd_vce.engine.backend import Backend
from sgd_vce.engine.loop import LEG, Tile
from sgd_vce.engine.plan import Plan
from sgd_vce.engine.random.stream import BLOCK, count_blocks
from sgd_vce.engine.stepping import blank_dynamics, outline


class Program(NamedTuple):
    traced: jax.stages.Traced
    iterations: list[int]  # of its loops over save times, legs and laps, in a whole run


def engine_program(
    problems: Sequence[vce.Problem], steps: int, paths: int, devices: tuple[Any, ...]
) -> Program:
    """For one problem, or a batch of cells. Each device takes a tile of so many paths."""
    key = jax.random.key(0)
    state = outline(problems[0], key, paths, 0, None, None)
    plan = Plan(state, steps, None, None, 0, paths, Backend(devices, 1, accelerated=True))
    batch = cells.Cells(state.dynamics)
    if len(problems) > 1:
        members = [blank_dynamics(problem, key, None) for problem in problems]
        varying = jax.tree.map(lambda *leaves: len(np.unique(leaves, axis=0)) > 1, *members)
        batch = cells.Cells.of(members, varying)

    with precision(batch.dtype):
        started = cells.start_paths.eval_shape(batch, state.paths.index, True, room=0)
        log = cells.blank_log.eval_shape(batch, plan.course, started)
        tile = Tile(started, np.int32(0), np.uint32(0), np.int32(0), log)
        tiles = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(devices), *x.shape), x.dtype), tile
        )
        program, _ = sharding.programs_for(devices)
        traced = program.trace(batch, plan.course, tiles, np.uint32(0))
        iterate = state.paths.iterate
        layout = laps.choose_layout(
            state.dynamics, state.paths.index, (iterate, iterate.b, iterate.b), reversible=False
        )

    stops = np.union1d([1, *plan.save_at], np.arange(LEG, steps, LEG))
    laps_in_legs = -(-count_blocks(stops[:-1], stops[1:]) // layout.lap)
    iterations = [len(plan.save_at), len(laps_in_legs), int(laps_in_legs.sum())]
    return Program(traced, iterations[: 2 if BLOCK * layout.lap == LEG else 3])
