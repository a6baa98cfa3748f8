"""Plan a sweep: stack like cells, choose their tiles, and cut batches and ranges of paths.

A *simulation* serves all the cells that differ only in their horizon. Its *lead* is the one of them
with the longest. A control variate gives each simulation a linearised *twin*.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from math import ceil
from operator import attrgetter
from typing import Generic, NamedTuple

import jax
import numpy as np

from ..control_variate import check_has_twin, make_linear_twin
from ..core.arrays import Tree, copy_with, to_numpy
from ..core.cache import Sharing, describe_structure
from ..core.stack import Stack, group_equal, stack_leaves
from ..engine.options import Placement
from ..engine.plan import (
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
from .grid import Grid, prefix_errors_with_cell
from .spec import Spec

_FEWEST_PATHS = 64  # in a range, unless the sweep has fewer
_MOST_CELLS = 1024  # in a batch
# Compiling takes about as long as stepping this many bytes does, on a core and on a card.
_CPU_COMPILE_BYTES = 3e11
_ACCELERATOR_COMPILE_BYTES = 5e13


class Limits(NamedTuple):
    cells: int  # in a tile
    block_bytes: int

    @classmethod
    def from_placement(cls, placement: Placement) -> "Limits":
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
    keys: list[str]  # under which each simulation's work is stored
    pieces: list[Piece]
    serves: tuple[np.ndarray, np.ndarray]  # cells of the grid, and the index of each one's lead

    @property
    def work(self) -> int:
        """The path-steps that are not stored."""
        work = 0
        for piece in self.pieces:
            start = piece.blocks[0].t if piece.blocks else 1
            work += len(piece.paths) * max(self.steps - start, 0)
        return len(self.leads) * work


# Stacking


class _Template(NamedTuple, Generic[Tree]):
    tree: Tree
    leaves: list[np.ndarray]
    structure: int  # equal for those that one program serves


class Stacker(Generic[Tree]):
    """Stacks the trees that `build` makes of the cells' templates. It builds each once.

    `locate` gives the dotted name in such a tree of a stacked axis's number.
    """

    def __init__(
        self,
        grid: Grid,
        build: Callable[[int], Tree],
        locate: Callable[[str], str] = str,
    ) -> None:
        self.grid, self._build, self._locate = grid, build, locate
        self._templates: dict[int, _Template[Tree]] = {}
        self._structures: dict[Hashable, int] = {}
        self._share = Sharing()
        self._numbers = {name: np.array(grid.axes[name].values, float) for name in grid.stacked}

    def group(self, cells: np.ndarray) -> list[np.ndarray]:
        """Return these cells in groups of one structure."""
        templates, choices = np.unique(self.grid.templates[cells], return_inverse=True)
        structures = np.array([self._find(k).structure for k in templates.tolist()], int)
        return [cells[group] for group in group_equal(structures[choices])]

    def group_by_horizon(self, cells: np.ndarray) -> Iterator[np.ndarray]:
        """Yield these cells in groups of one structure, burn-in and horizon."""
        for alike in self.group(cells):
            for members in group_equal(self.grid.burn_in[alike], self.grid.steps[alike]):
                yield alike[members]

    def stack(self, cells: np.ndarray) -> Stack[Tree]:
        """Return the stack of these cells, which must have one structure."""
        templates, choices = np.unique(self.grid.templates[cells], return_inverse=True)
        built = [self._find(template) for template in templates.tolist()]
        stack = stack_leaves(built[0].tree, [template.leaves for template in built], choices)
        for name, numbers in self._numbers.items():
            select = attrgetter(self._locate(name))
            stack = stack.with_column(select, numbers, self.grid.positions[name][cells])
        return stack

    def _find(self, template: int) -> _Template[Tree]:
        if template not in self._templates:
            self.grid.problem(template)  # Its errors name the cell already.
            with prefix_errors_with_cell(self.grid.point(template)):
                tree = self._share(to_numpy(self._build(template)))
            structure = self._structures.setdefault(describe_structure(tree), len(self._structures))
            self._templates[template] = _Template(tree, jax.tree.leaves(tree), structure)
        return self._templates[template]


def stack_dynamics(spec: Spec, is_twin: bool = False) -> Stacker[Dynamics]:
    """Return the stacker of the cells' dynamics, or of their linearised twins'."""
    may_mix_gains = "error" in spec.grid.axes or bool(spec.grid.function_axes)

    def build(template: int) -> Dynamics:
        problem = spec.grid.problem(template)
        if is_twin:
            problem = make_linear_twin(problem)
        dynamics = spec.make_uncentred_dynamics(problem).centre(
            problem, tier=spec.grid.find_tier(template)
        )
        if not may_mix_gains:
            return dynamics
        # The built-in gains take one form, so that they compile once and run together.
        oracle = dynamics.oracle
        oracle = copy_with(oracle, error=as_built_in_gain(oracle.error, oracle.q))
        return copy_with(dynamics, oracle=oracle)

    def locate(name: str) -> str:
        return f"oracle.{name}" if name.startswith(("error.", "objective.")) else name

    return Stacker(spec.grid, build, locate)


# Groups and their tiles


def check_cells(spec: Spec, templates: list[int], placement: Placement) -> None:
    """Refuse what is wrong or too large in these templates' cells, before any compiling."""
    grid, seen = spec.grid, set()
    for template in templates:
        problem, steps = grid.problem(template), int(grid.longest[template])
        kind = describe_structure(problem), steps
        with prefix_errors_with_cell(grid.point(template)):
            grid.find_tier(template)  # It refuses a horizon that needs a given truth.
            if spec.control_variate:
                check_has_twin(problem)
            if kind in seen:
                continue
            seen.add(kind)
            blank, save_at = spec.make_uncentred_dynamics(problem), spec.make_save_at(0)
            footprint = measure_footprint(Stack(blank), save_at, steps)
            paths = min(spec.paths, _FEWEST_PATHS)
            check_memory(blank, footprint, save_at, steps, paths, placement)
            if not spec.open_dtype:
                Precision(spec.dtype, may_widen=False).check_horizon(blank, steps)


def find_leads(grid: Grid, wanted: np.ndarray) -> np.ndarray:
    """Return the lead of each cell's simulation among those `wanted`, or −1 if it is not wanted."""
    leads = np.where(wanted, np.arange(grid.count), -1)
    if "steps" not in grid.axes or "steps" in grid.function_axes:
        return leads
    cells = np.flatnonzero(wanted)
    cells = cells[np.argsort(grid.steps[cells])]
    # A burn-in that is a share of the horizon changes with it.
    firsts = grid.move(cells, "steps", 0).tolist()
    simulations = list(zip(firsts, grid.burn_in[cells].tolist(), strict=True))
    # The cells are in order of horizon, so the dict keeps the longest of each simulation.
    longest = dict(zip(simulations, cells.tolist(), strict=True))
    leads[cells] = [longest[simulation] for simulation in simulations]
    return leads


def plan_groups(
    spec: Spec,
    stackers: list[Stacker[Dynamics]],
    leads: np.ndarray,
    placement: Placement,
    processes: int,
    layouts: Layouts,
) -> list[Group]:
    """Return the groups of these leads, and add the tiles that they take to `layouts`.

    The second stacker, if there is one, is the twins'.
    """
    by_structure = defaultdict[str, list[Group]](list)
    for is_twin, stacker in zip((False, True), stackers, strict=False):
        for members in stacker.group_by_horizon(leads):
            cells = stacker.stack(members)
            steps = int(spec.grid.steps[members[0]])
            save_at = spec.make_save_at(spec.grid.burn_in[members[0]])
            footprint = measure_footprint(cells, save_at, steps)
            plan = Plan(save_at, cells.example.room_for(steps), Layout(1), placement, footprint)
            name = name_structure(cells.example, footprint.state, placement.name)
            by_structure[name].append(Group(members, cells, is_twin, steps, plan))

    planned = []
    for name, groups in by_structure.items():
        # One layout for them all compiles once, and is chosen again if the sweep is resumed.
        layout = _choose_layout(groups, ceil(spec.paths / processes), layouts.get(name))
        layouts[name] = layout
        planned += [group._replace(plan=group.plan._replace(layout=layout)) for group in groups]
    return planned


def _choose_layout(groups: list[Group], paths: int, compiled: Layout | None) -> Layout:
    """Return the quickest layout, counting the time to compile any but the one `compiled`."""
    largest = max(groups, key=lambda group: group.cells.count * group.steps)
    count, plan = largest.cells.count, largest.plan
    footprint, placement = plan.footprint, plan.placement
    limits = Limits.from_placement(placement)
    varied = {k for group in groups for k in group.cells.columns}
    if compiled:
        varied.update(compiled.varied)

    path_bytes = footprint.state + footprint.scratch
    column_bytes = sum(table[0].nbytes for table, _ in largest.cells.columns.values())
    cell_bytes = _FEWEST_PATHS * path_bytes + _measure_log(plan) + column_bytes
    most_cells = min(max(limits.block_bytes // cell_bytes, 1), limits.cells)
    most_cell_paths = max(limits.block_bytes // path_bytes, _FEWEST_PATHS)
    best = choose_layout(footprint, count, paths, placement, most_cells, most_cell_paths)
    if best.cells > 1:
        best = best._replace(varied=tuple(sorted(varied)))
    # A compiled program cannot take a number that it held fixed.
    if compiled is None or (compiled.cells > 1 and set(compiled.varied) != varied):
        return best

    def estimate(layout: Layout) -> float:
        return estimate_cost(layout, footprint, count, paths, placement) * largest.steps

    compiling = _ACCELERATOR_COMPILE_BYTES if placement.accelerated else _CPU_COMPILE_BYTES
    return compiled if estimate(compiled) <= estimate(best) + compiling else best


def _measure_log(plan: Plan) -> int:
    """Return the bytes that a cell's log takes, with its copies while logs merge."""
    return 8 * len(plan.save_at.times) * plan.footprint.record


# Batches and their ranges of paths


def cut_into_batches(
    group: Group, spec: Spec, lead_of: np.ndarray, keys: list[str], stored: list[list[Block]]
) -> Iterator[Batch]:
    """Yield the group's batches. `keys` and `stored` have an entry for each of its simulations.

    The ranges of paths do not depend on how far a run has come, so resuming changes no rounding.
    """
    width, size = _size_batches(group.plan, spec.paths)
    times = spec.times[spec.times <= group.steps].tolist()
    # Simulations go together only if their stored work has come equally far, in the same ranges.
    covers: dict[tuple, list[tuple[range, Block | None]]] = {}
    by_progress = defaultdict[tuple, list[int]](list)
    for member, blocks in enumerate(map(tuple, stored)):
        if blocks not in covers:
            usable = [x for x in blocks if x.deviations >= spec.count_deviations(x.paths)]
            covers[blocks] = list(_cover_paths(usable, spec.paths, width, times))
        progress = tuple((paths, x.progress if x else None) for paths, x in covers[blocks])
        by_progress[progress].append(member)

    for progress, alike in by_progress.items():
        for first in range(0, len(alike), size):
            members = alike[first : first + size]
            pieces = [Piece(paths, []) for paths, _ in progress]
            for member in members:
                for piece, (_, block) in zip(pieces, covers[tuple(stored[member])], strict=True):
                    if block:
                        piece.blocks.append(block)
            leads = group.leads[members]
            yield Batch(
                leads,
                group.cells.take(np.array(members)),
                group.is_twin,
                group.steps,
                group.plan,
                [keys[member] for member in members],
                pieces,
                _list_served(spec.grid, leads, lead_of),
            )


def _size_batches(plan: Plan, paths: int) -> tuple[int, int]:
    """Return the most paths in a range, and the most simulations in a batch of whole tiles."""
    tile_cells = plan.layout.cells
    cell_bytes = Limits.from_placement(plan.placement).block_bytes // tile_cells
    path_bytes = plan.footprint.state + plan.footprint.scratch
    fitting = max(cell_bytes // path_bytes, _FEWEST_PATHS)
    width = 2 ** (fitting.bit_length() - 1)
    tiles = cell_bytes // (min(width, paths) * path_bytes + _measure_log(plan))
    return width, tile_cells * max(min(tiles, _MOST_CELLS // tile_cells), 1)


def _list_served(grid: Grid, leads: np.ndarray, lead_of: np.ndarray) -> tuple:
    """Return the cells that these leads' simulations serve, and for each, the index of its lead."""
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

    def rank(block: Block) -> tuple:
        return len(block.paths) * min(block.t, times[-1]), block.t, block.times

    usable = (block for block in stored if block.paths.stop <= paths and block.can_serve(times))
    # Of the blocks that start at one path, the dict keeps the highest in rank.
    best = {block.paths.start: block for block in sorted(usable, key=rank)}
    starts = [*sorted(best), paths]
    start = 0
    while start < paths:
        # A new range ends at a multiple of the width, or where the next block starts.
        end = min((start // width + 1) * width, starts[bisect_right(starts, start)])
        covered = best[start].paths if start in best else range(start, end)
        yield covered, best.get(start)
        start = covered.stop
