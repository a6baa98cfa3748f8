"""Cut a sweep into batches of like simulations, and each batch into blocks of paths."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import equinox as eqx
import jax

from ..control_variate import check_linearisable, linearised_twin
from ..core import inputs
from ..core.arrays import PyTree, size_in_bytes, to_numpy
from ..core.cache import Sharing, structure_of
from ..engine.cells import Cells
from ..engine.placement import Placement
from ..engine.state import Dynamics
from ..engine.tiling import Footprint
from .grid import naming_cell
from .spec import Spec

_FEWEST_PATHS = 64  # in a block, unless the sweep has fewer


class Limits(NamedTuple):
    """A stored sweep keeps these, so that its blocks are the same on any machine."""

    cells: int  # in a batch
    block_bytes: int

    @classmethod
    def of(cls, placement: Placement) -> "Limits":
        # On a CPU, more cells would share little more, and would push a tile out of the cache.
        return cls(1024, 2**28) if placement.accelerated else cls(32, 2**25)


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
                path = _footprint(spec.blank(cell.problem), cell.steps, spec)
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
                    own = spec.blank(problem).centred(problem)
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
    path = _footprint(group[0].dynamics, group[0].steps, spec)
    own_bytes = size_in_bytes(eqx.filter(group[0].dynamics, varying))
    cell_bytes = _FEWEST_PATHS * (path.state + path.scratch) + 8 * path.log + own_bytes
    most = min(max(limits.block_bytes // cell_bytes, 1), limits.cells)
    size = ceil(len(group) / ceil(len(group) / most))
    path = path.times(size)
    count = ceil(spec.paths / max(limits.block_bytes // (path.state + path.scratch), _FEWEST_PATHS))
    blocks = [range(spec.paths * k // count, spec.paths * (k + 1) // count) for k in range(count)]
    for first in range(0, len(group), size):
        yield Batch(group[first : first + size], size, varying, path, blocks)


def _footprint(dynamics: Dynamics, steps: int, spec: Spec) -> Footprint:
    return Footprint.of(dynamics, spec.save_at(0), dynamics.room_for(steps))
