"""TODO"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from math import ceil
from operator import attrgetter
from typing import Generic, NamedTuple

import jax
import numpy as np

from ..control_variate import check_linearisable, linearised_twin
from ..core.arrays import Tree, copy_with, to_numpy
from ..core.cache import Sharing, structure_of
from ..core.stack import Stack, group_equal, stack_leaves
from ..engine.options import Placement
from ..engine.plan import (
    Footprint,
    Layout,
    Plan,
    check_memory,
    choose_layout,
    estimate_cost,
    measure_footprint,
)
from ..engine.precision import Precision
from ..engine.state import Cells, Dynamics
from ..model.gains import as_built_in_gain
from ..store.blocks import Block, Layouts, name_structure
from .grid import Grid, naming_cell
from .spec import Spec

# SECTION: Stack what is built from a grid's problems, such as their dynamics.


class _Built(NamedTuple, Generic[Tree]):
    tree: Tree
    leaves: list[np.ndarray]
    structure: int  # equal for those that one program serves


class Stacker(Generic[Tree]):
    """Stacks the trees that `build` makes of the cells' templates. It builds each once.

    `locate` gives the dotted name in such a tree of a plain axis's number.
    """

    def __init__(
        self,
        grid: Grid,
        build: Callable[[int], Tree],
        locate: Callable[[str], str] = str,
    ) -> None:
        self.grid, self._build, self._locate = grid, build, locate
        self._built: dict[int, _Built[Tree]] = {}
        self._structures: dict[Hashable, int] = {}
        self._share = Sharing()
        self._numbers = {name: np.array(grid.axes[name].values, float) for name in grid.plain}

    def group(self, cells: np.ndarray) -> list[np.ndarray]:
        """These cells, in groups of one structure."""
        templates, choices = np.unique(self.grid.templates[cells], return_inverse=True)
        structures = np.array([self._find(k).structure for k in templates.tolist()], int)
        return [cells[group] for group in group_equal(structures[choices])]

    def stack(self, cells: np.ndarray) -> Stack[Tree]:
        """These cells, which must have one structure."""
        templates, choices = np.unique(self.grid.templates[cells], return_inverse=True)
        built = [self._find(template) for template in templates.tolist()]
        stack = stack_leaves(built[0].tree, [each.leaves for each in built], choices)
        for name, numbers in self._numbers.items():
            select = attrgetter(self._locate(name))
            stack = stack.with_column(select, numbers, self.grid.positions[name][cells])
        return stack

    def _find(self, template: int) -> _Built[Tree]:
        if template not in self._built:
            self.grid.problem(template)  # Its errors name the cell already.
            with naming_cell(self.grid.point(template)):
                tree = self._share(to_numpy(self._build(template)))
            structure = self._structures.setdefault(structure_of(tree), len(self._structures))
            self._built[template] = _Built(tree, jax.tree.leaves(tree), structure)
        return self._built[template]


def stack_dynamics(spec: Spec, is_twin: bool = False) -> Stacker[Dynamics]:
    """The stacker of the cells' dynamics, or of their linearised twins'."""
    may_mix_gains = "error" in spec.grid.axes or bool(spec.grid.reads)

    def build(template: int) -> Dynamics:
        problem = spec.grid.problem(template)
        problem = linearised_twin(problem) if is_twin else problem
        dynamics = spec.blank(problem).centred(problem, tier=spec.grid.tier(template))
        if not may_mix_gains:
            return dynamics
        oracle = dynamics.oracle
        oracle = copy_with(oracle, error=as_built_in_gain(oracle.error, oracle.q))
        return copy_with(dynamics, oracle=oracle)

    def locate(name: str) -> str:
        return f"oracle.{name}" if name.startswith(("error.", "objective.")) else name

    return Stacker(spec.grid, build, locate)


# SECTION: Plan a sweep: batches of like simulations, their tiles, and their ranges of paths.
#
# A simulation serves all the cells that differ only in their horizon. Its *lead* is the one of them
# with the longest.

_FEWEST_PATHS = 64  # in a range, unless the sweep has fewer
_MOST_CELLS = 1024  # in a batch
# Compiling takes about as long as stepping this many bytes does, on a core and on a card.
_CPU_COMPILE_BYTES, _ACCELERATOR_COMPILE_BYTES = 3e11, 5e13


class Limits(NamedTuple):
    cells: int  # in a tile
    block_bytes: int

    @classmethod
    def of(cls, placement: Placement) -> "Limits":
        # On a CPU, more cells would share little more, and would push a tile out of the cache.
        return cls(1024, 2**28) if placement.accelerated else cls(32, 2**25)


class Group(NamedTuple):
    """Simulations of one structure, burn-in and horizon."""

    leads: np.ndarray
    cells: Cells
    is_twin: bool
    steps: int
    plan: Plan


class Piece(NamedTuple):
    """A range of paths, with the block that each simulation goes on from, if they are stored."""

    paths: range
    blocks: list[Block]


class Batch(NamedTuple):
    """Simulations of one group that the host handles together, and that a block stores."""

    leads: np.ndarray
    cells: Cells
    is_twin: bool
    steps: int
    plan: Plan
    keys: list[str]  # under which each one's work is stored
    pieces: list[Piece]
    serves: tuple[np.ndarray, np.ndarray]  # cells of the grid, and the index of each one's lead

    @property
    def work(self) -> int:
        """The path-steps that are not stored."""
        return len(self.leads) * sum(
            len(paths) * max(self.steps - (blocks[0].t if blocks else 1), 0)
            for paths, blocks in self.pieces
        )


def check_cells(spec: Spec, templates: list[int], placement: Placement) -> None:
    """Refuse what is wrong or too large in these templates' cells, before any compiling."""
    grid, seen = spec.grid, set()
    for template in templates:
        problem, steps = grid.problem(template), int(grid.longest[template])
        key = structure_of(problem), steps
        with naming_cell(grid.point(template)):
            grid.tier(template)  # It refuses a horizon that needs a given truth.
            if spec.control_variate:
                check_linearisable(problem)
            if key not in seen:
                seen.add(key)
                blank, save_at = spec.blank(problem), spec.save_at(0)
                footprint = measure_footprint(Stack(blank), save_at, steps)
                paths = min(spec.paths, _FEWEST_PATHS)
                check_memory(blank, footprint, save_at, steps, paths, placement)
                if not spec.open_dtype:
                    Precision(spec.dtype, False).check_horizon(blank, steps)


def find_leads(grid: Grid, wanted: np.ndarray) -> np.ndarray:
    """For each cell, the lead of its simulation among those `wanted`, or −1 if it is not wanted."""
    leads = np.where(wanted, np.arange(grid.count), -1)
    if "steps" not in grid.axes or "steps" in grid.reads:
        return leads
    cells = np.flatnonzero(wanted)
    cells = cells[np.argsort(grid.steps[cells])]
    simulations = grid.move(cells, "steps", 0)
    longest = dict(zip(simulations.tolist(), cells.tolist(), strict=True))
    leads[cells] = [longest[simulation] for simulation in simulations.tolist()]
    return leads


def plan_groups(
    spec: Spec,
    stackers: list[Stacker[Dynamics]],
    leads: np.ndarray,
    placement: Placement,
    processes: int,
    layouts: Layouts,
) -> list[Group]:
    """The groups of these leads. The second stacker, if there is one, is that of the twins."""
    grid, groups = spec.grid, defaultdict[str, list[Group]](list)
    for is_twin, stacker in zip((False, True), stackers, strict=False):
        for alike in stacker.group(leads):
            for members in group_equal(grid.burn_in[alike], grid.steps[alike]):
                first, cells = alike[members[0]], stacker.stack(alike[members])
                steps, save_at = int(grid.steps[first]), spec.save_at(grid.burn_in[first])
                footprint = measure_footprint(cells, save_at, steps)
                plan = Plan(save_at, cells.example.room_for(steps), Layout(1), placement, footprint)
                name = name_structure(cells.example, footprint.state, placement.name)
                groups[name].append(Group(alike[members], cells, is_twin, steps, plan))

    planned = []
    for name, alike_groups in groups.items():
        # One layout for them all compiles once, and is chosen again if the sweep is resumed.
        layout = _choose_layout(alike_groups, ceil(spec.paths / processes), layouts.get(name))
        layouts[name] = layout
        planned += [x._replace(plan=x.plan._replace(layout=layout)) for x in alike_groups]
    return planned


def _choose_layout(groups: list[Group], paths: int, compiled: Layout | None) -> Layout:
    """The quickest, with the time to compile it unless it is the one that is `compiled`."""
    largest = max(groups, key=lambda group: group.cells.count * group.steps)
    count, plan, limits = largest.cells.count, largest.plan, Limits.of(largest.plan.placement)
    varied = {k for group in groups for k in group.cells.columns}
    varied |= set(compiled.varied if compiled else ())

    path_bytes = plan.footprint.state + plan.footprint.scratch
    own_bytes = sum(table[0].nbytes for table, _ in largest.cells.columns.values())
    cell_bytes = _FEWEST_PATHS * path_bytes + _measure_log(plan) + own_bytes
    most_cells = min(max(limits.block_bytes // cell_bytes, 1), limits.cells)
    most_lanes = max(limits.block_bytes // path_bytes, _FEWEST_PATHS)
    best = choose_layout(plan.footprint, count, paths, plan.placement, most_cells, most_lanes)
    if best.cells > 1:
        best = best._replace(varied=tuple(sorted(varied)))
    if compiled is None or (compiled.cells > 1 and set(compiled.varied) != varied):
        return best

    def cost(layout: Layout) -> float:
        each_step = estimate_cost(layout, plan.footprint, count, paths, plan.placement)
        return each_step * largest.steps

    compiling = _ACCELERATOR_COMPILE_BYTES if plan.placement.accelerated else _CPU_COMPILE_BYTES
    return compiled if cost(compiled) <= cost(best) + compiling else best


def _measure_log(plan: Plan) -> int:
    """The bytes that a cell's log takes, with its copies while logs merge."""
    return 8 * len(plan.save_at.times) * plan.footprint.record


def cut_into_batches(
    group: Group, spec: Spec, leads: np.ndarray, keys: list[str], stored: list[list[Block]]
) -> Iterator[Batch]:
    """The group's batches. `leads` is from `find_leads`, and the lists go with the group's leads.

    The ranges of paths do not depend on how far a run has come, so resuming changes no rounding.
    """
    width, size = _size_batches(group.plan, spec.paths)
    times = spec.times[spec.times <= group.steps].tolist()
    # Simulations go together only if their stored work is alike.
    covers: dict[tuple, list[tuple[range, Block | None]]] = {}
    parts = defaultdict[tuple, list[int]](list)
    for k, blocks in enumerate(map(tuple, stored)):
        if blocks not in covers:
            usable = [block for block in blocks if block.paired or not spec.pairs]
            covers[blocks] = list(_cover_paths(usable, spec.paths, width, times))
        parts[tuple((paths, x and (x.t, x.times, x.room)) for paths, x in covers[blocks])].append(k)

    for shape, part in parts.items():
        for first in range(0, len(part), size):
            members = part[first : first + size]
            pieces = []
            for k, (paths, _) in enumerate(shape):
                sources = (covers[tuple(stored[member])][k][1] for member in members)
                pieces.append(Piece(paths, [block for block in sources if block]))
            its_leads, cells = group.leads[members], group.cells.take(np.array(members))
            serves = _list_served(spec.grid, its_leads, leads)
            its_keys = [keys[member] for member in members]
            yield Batch(its_leads, cells, *group[2:], its_keys, pieces, serves)


def _size_batches(plan: Plan, paths: int) -> tuple[int, int]:
    """The most paths in a range, and the most simulations in a batch, which is whole tiles."""
    footprint: Footprint = plan.footprint
    tile_bytes = Limits.of(plan.placement).block_bytes // plan.layout.cells
    path_bytes = footprint.state + footprint.scratch
    fitting = max(tile_bytes // path_bytes, _FEWEST_PATHS)
    width = 2 ** (fitting.bit_length() - 1)
    tiles = tile_bytes // (min(width, paths) * path_bytes + _measure_log(plan))
    return width, plan.layout.cells * max(min(tiles, _MOST_CELLS // plan.layout.cells), 1)


def _list_served(grid: Grid, leads: np.ndarray, lead_of: np.ndarray) -> tuple:
    """The cells that these leads' simulations serve, and for each, the index of its lead."""
    if "steps" not in grid.axes:
        return leads, np.arange(len(leads))
    horizons = np.arange(len(grid.axes["steps"].values))
    siblings = grid.move(leads[:, None], "steps", horizons[None])
    is_served = lead_of[siblings] == leads[:, None]
    return siblings[is_served], np.nonzero(is_served)[0]


def _cover_paths(
    stored: list[Block], paths: int, width: int, times: list[int]
) -> Iterator[tuple[range, Block | None]]:
    """Cover the paths with the blocks that save most work, and new ranges of `width` at most."""
    usable = (block for block in stored if block.paths.stop <= paths and block.serves(times))
    ranked = sorted(usable, key=lambda x: (len(x.paths) * min(x.t, times[-1]), x.t, x.times))
    best = {block.paths.start: block for block in ranked}
    start, starts = 0, [*sorted(best), paths]
    while start < paths:
        end = min((start // width + 1) * width, starts[bisect_right(starts, start)])
        covered = best[start].paths if start in best else range(start, end)
        yield covered, best.get(start)
        start = covered.stop
