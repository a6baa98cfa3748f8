"""Cut a sweep into batches of like simulations, and each batch into blocks of paths."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..control_variate import check_linearisable, linearised_twin
from ..core import inputs
from ..core.arrays import PyTree, to_numpy
from ..core.cache import Sharing, structure_of
from ..core.dtypes import precision
from ..engine import loop
from ..engine.backend import Backend
from ..engine.cells import Cells
from ..engine.loop import Course
from ..engine.records import Recorder
from ..engine.state import Dynamics
from ..engine.stepping import blank_dynamics, with_minimizer
from ..engine.tiling import Footprint, footprint, size_in_bytes
from .grid import naming_cell
from .spec import Spec

_FEWEST_PATHS = 64  # in a block, unless the sweep has fewer


class Limits(NamedTuple):
    """A stored sweep keeps these, so that its blocks are the same on any machine."""

    cells: int  # in a batch
    block_bytes: int

    @classmethod
    def of(cls, backend: Backend) -> "Limits":
        # On a CPU, more cells would share little more, and would push a tile out of the cache.
        return cls(1024, 2**28) if backend.accelerated else cls(32, 2**25)


@dataclass
class Simulation:
    """One problem's paths. It serves every cell that differs only in its horizon."""

    dynamics: Dynamics
    burn_in: int
    is_twin: bool
    steps: int = 0
    cells: list[int] = field(default_factory=list)


class Batch(NamedTuple):
    simulations: list[Simulation]
    size: int  # with the repeats that make it as large as the others of its structure
    varying: PyTree
    path: Footprint  # for all its cells
    blocks: list[range]

    def cells(self) -> Cells:
        members = [simulation.dynamics for simulation in self.simulations]
        return Cells.of(members + members[-1:] * (self.size - len(members)), self.varying)

    @property
    def steps(self) -> int:
        return self.simulations[0].steps

    @property
    def room(self) -> int:
        return _room(self.simulations[0])


def course_of(spec: Spec, burn_in: int, accelerated: bool) -> Course:
    return Course(spec.times, np.uint32(burn_in), Recorder(None, spec.trajectories), accelerated)


def check_cells(spec: Spec) -> None:
    """Refuse what is wrong or too large, before anything compiles."""
    seen = set()
    for cell in spec.grid.cells:
        if spec.control_variate:
            with naming_cell(cell.point):
                check_linearisable(cell.problem)
        if (key := (structure_of(cell.problem), cell.steps)) not in seen:
            seen.add(key)
            with naming_cell(cell.point):
                dynamics = blank_dynamics(cell.problem, spec.key, spec.dtype)
                path, _ = _sizes(Simulation(dynamics, 0, False, cell.steps), spec)
                needed = 4 * min(spec.paths, _FEWEST_PATHS) * path.state
                inputs.check_memory(needed, f"steps is {cell.steps}", "use fewer steps")


def simulations_of(spec: Spec) -> list[Simulation]:
    simulations: dict[tuple, Simulation] = {}
    shared = Sharing()
    for index, cell in enumerate(spec.grid.cells):
        for is_twin in (False, True)[: 1 + spec.control_variate]:
            if (key := (id(cell.problem), cell.burn_in, is_twin)) not in simulations:
                with naming_cell(cell.point):
                    problem = linearised_twin(cell.problem) if is_twin else cell.problem
                    own = with_minimizer(blank_dynamics(problem, spec.key, spec.dtype), problem)
                simulations[key] = Simulation(shared(to_numpy(own)), cell.burn_in, is_twin)
            simulations[key].cells.append(index)
            simulations[key].steps = max(simulations[key].steps, cell.steps)
    return list(simulations.values())


def batches_of(simulations: list[Simulation], spec: Spec, limits: Limits) -> Iterator[Batch]:
    structures = defaultdict(list)
    for simulation in simulations:
        structures[structure_of(simulation.dynamics)].append(simulation)
    for alike in structures.values():
        members = (simulation.dynamics for simulation in alike)
        varying = jax.tree.map(lambda first, *rest: any(x is not first for x in rest), *members)
        groups = defaultdict(list)
        for simulation in alike:
            groups[simulation.burn_in, simulation.steps].append(simulation)
        for group in groups.values():
            yield from _cut(group, varying, spec, limits)


def _cut(group: list[Simulation], varying: PyTree, spec: Spec, limits: Limits) -> Iterator[Batch]:
    path, log_bytes = _sizes(group[0], spec)
    own_bytes = size_in_bytes(eqx.filter(group[0].dynamics, varying))
    cell_bytes = _FEWEST_PATHS * sum(path) + 8 * log_bytes + own_bytes
    most = min(max(limits.block_bytes // cell_bytes, 1), limits.cells)
    size = ceil(len(group) / ceil(len(group) / most))
    path = Footprint(size * path.state, size * path.scratch)
    count = ceil(spec.paths / max(limits.block_bytes // sum(path), _FEWEST_PATHS))
    blocks = [range(spec.paths * k // count, spec.paths * (k + 1) // count) for k in range(count)]
    for first in range(0, len(group), size):
        yield Batch(group[first : first + size], size, varying, path, blocks)


def _sizes(simulation: Simulation, spec: Spec) -> tuple[Footprint, int]:
    """What one path takes, and the bytes of the records at all save times."""
    dynamics, index = simulation.dynamics, jax.ShapeDtypeStruct((1,), np.uint32)
    with precision(spec.dtype):
        paths = loop.start_paths.eval_shape(dynamics, index, True)
        if room := _room(simulation):
            paths = loop.reserve.eval_shape(dynamics, paths, room)
        log = loop.blank_log.eval_shape(dynamics, course_of(spec, 0, False), paths)
        return footprint(dynamics, paths), size_in_bytes(log)


def _room(simulation: Simulation) -> int:
    return simulation.steps - 1 if simulation.dynamics.problem.error.grows else 0
