"""Stack what is built from a grid's problems, such as their dynamics."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Generic, NamedTuple

import jax
import numpy as np

from ..control_variate import linearised_twin
from ..core.arrays import Tree, copy_with, to_numpy
from ..core.cache import Sharing, structure_of
from ..core.stack import Stack, group_equal, stack_leaves
from ..engine.state import Dynamics
from ..model.gains import as_built_in_gain
from .grid import Grid
from .labels import naming_cell
from .spec import Spec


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
