"""Cut a sweep into batches of like simulations, and each batch into ranges of paths."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import NamedTuple

import equinox as eqx
import jax

from ..control_variate import check_linearisable, linearised_twin
from ..core import inputs
from ..core.arrays import PyTree, size_in_bytes, to_numpy
from ..core.cache import Sharing, structure_of
from ..engine.placement import Placement
from ..engine.running.cells import Cells
from ..engine.state import Dynamics
from ..engine.tiling import Footprint
from ..store.blocks import Block
from .grid import naming_cell
from .spec import Spec

_FEWEST_PATHS = 64  # in a range, unless the sweep has fewer


class Limits(NamedTuple):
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
    key: str = ""  # under which its work is stored
    age: Hashable = None  # Simulations of one age are likely to have the same work stored.


def give_keys(simulations: list[Simulation], keys: Mapping[int, str]) -> list[Simulation]:
    """From those of the cells."""
    for each in simulations:
        each.key = keys[each.cells[0]] + "-twin" * each.is_twin
    return simulations


class Piece(NamedTuple):
    """A range of paths, with the block that each simulation goes on from, if they are stored."""

    paths: range
    blocks: list[Block]


class Batch(NamedTuple):
    simulations: list[Simulation]
    size: int  # with the repeats that make it as large as the others of its structure
    varying: PyTree
    path: Footprint  # for all its cells
    pieces: list[Piece]

    def cells(self) -> Cells:
        return Cells.of(self.padded([each.dynamics for each in self.simulations]), self.varying)

    def padded(self, items: list) -> list:
        return items + items[-1:] * (self.size - len(items))

    @property
    def steps(self) -> int:
        return self.simulations[0].steps

    @property
    def work(self) -> int:
        """The path-steps that are not stored."""
        return len(self.simulations) * sum(
            len(paths) * max(self.steps - (blocks[0].t if blocks else 1), 0)
            for paths, blocks in self.pieces
        )


def check_cells(spec: Spec, cells: Iterable[int]) -> None:
    """Refuse what is wrong or too large in the cells with these indices, before any compiling."""
    seen = set()
    for cell in map(spec.grid.cells.__getitem__, cells):
        cell.build()
        if spec.control_variate:
            with naming_cell(cell.point):
                check_linearisable(cell.problem)
        if (key := (structure_of(cell.problem), cell.steps)) not in seen:
            seen.add(key)
            with naming_cell(cell.point):
                path = footprint_of(spec.blank(cell.problem), cell.steps, spec)
                needed = 4 * min(spec.paths, _FEWEST_PATHS) * path.state
                inputs.check_memory(needed, f"steps is {cell.steps}", "use fewer steps")


def simulations_of(spec: Spec, cells: Sequence[int] | None = None) -> list[Simulation]:
    """For the cells with these indices, or for all. It checks them first."""
    simulations: dict[tuple, Simulation] = {}
    shared = Sharing()
    check_cells(spec, cells := range(len(spec.grid.cells)) if cells is None else cells)
    for index in cells:
        cell = spec.grid.cells[index]
        for is_twin in (False, True)[: 1 + spec.control_variate]:
            if (which := (id(cell.problem), cell.burn_in, is_twin)) not in simulations:
                with naming_cell(cell.point):
                    problem = linearised_twin(cell.problem) if is_twin else cell.problem
                    own = shared(to_numpy(spec.blank(problem).centred(problem)))
                simulations[which] = Simulation(own, cell.burn_in, is_twin)
            simulations[which].cells.append(index)
            simulations[which].steps = max(simulations[which].steps, cell.steps)
    return list(simulations.values())


def batches_of(
    simulations: list[Simulation],
    spec: Spec,
    limits: Limits,
    stored: Mapping[str, list[Block]] | None = None,
) -> Iterator[Batch]:
    """The batches do not depend on how far a run has come, so resuming changes no rounding."""
    structures = defaultdict(list)
    for simulation in simulations:
        structures[structure_of(simulation.dynamics)].append(simulation)
    for alike in structures.values():
        members = (simulation.dynamics for simulation in alike)
        varying = jax.tree.map(lambda first, *rest: any(x is not first for x in rest), *members)
        groups = defaultdict(list)
        for simulation in alike:
            groups[simulation.burn_in, simulation.steps, simulation.age].append(simulation)
        for group in groups.values():
            yield from _cut(group, varying, spec, limits, stored or {})


def footprint_of(dynamics: Dynamics, steps: int, spec: Spec) -> Footprint:
    return Footprint.of(dynamics, spec.save_at(0), dynamics.room_for(steps))


def _cut(
    group: list[Simulation],
    varying: PyTree,
    spec: Spec,
    limits: Limits,
    stored: Mapping[str, list[Block]],
) -> Iterator[Batch]:
    path = footprint_of(group[0].dynamics, group[0].steps, spec)
    own_bytes = size_in_bytes(eqx.filter(group[0].dynamics, varying))
    cell_bytes = _FEWEST_PATHS * (path.state + path.scratch) + 8 * path.log + own_bytes
    most = min(max(limits.block_bytes // cell_bytes, 1), limits.cells)
    size = ceil(len(group) / ceil(len(group) / most))
    fitting = max(limits.block_bytes // (size * (path.state + path.scratch)), _FEWEST_PATHS)
    width, times = (
        2 ** (fitting.bit_length() - 1),
        spec.times[spec.times <= group[0].steps].tolist(),
    )
    for first in range(0, len(group), size):
        # Cells go together only if their stored work is alike.
        parts = defaultdict(list)
        for each in group[first : first + size]:
            blocks = [x for x in stored.get(each.key, []) if x.paired or not spec.pairs]
            pieces = list(_pieces(blocks, spec.paths, width, times))
            shape = tuple((paths, x and (x.t, x.times, x.room)) for paths, x in pieces)
            parts[shape].append((each, [block for _, block in pieces]))
        for shape, part in parts.items():
            own = size if len(parts) == 1 else len(part)
            found = [Piece(x[0], [b for _, y in part if (b := y[k])]) for k, x in enumerate(shape)]
            yield Batch([each for each, _ in part], own, varying, path.times(own), found)


def _pieces(
    stored: list[Block], paths: int, width: int, times: list[int]
) -> Iterator[tuple[range, Block | None]]:
    """Cover the paths with the blocks that save most work, and new ranges of `width` at most."""
    usable = (block for block in stored if block.paths.stop <= paths and block.serves(times))
    ranked = sorted(usable, key=lambda x: (len(x.paths) * min(x.t, times[-1]), x.t, x.times))
    best = {block.paths.start: block for block in ranked}
    start, starts = 0, [*sorted(best), paths]
    while start < paths:
        end = min((start // width + 1) * width, starts[bisect_right(starts, start)])
        own = best[start].paths if start in best else range(start, end)
        yield own, best.get(start)
        start = own.stop
