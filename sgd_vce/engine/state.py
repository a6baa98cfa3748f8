"""TODO"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import inputs
from ..core.arrays import FLOAT64, Array, Module, PyTree, cast, copy_with, is_traced
from ..core.functions import pinned
from ..core.stack import Stack
from ..core.sums import Sum
from ..core.xla import prevent_lapack_deadlock
from ..model.data_problem import AnyProblem, DataProblem
from ..model.methods import Method, Projection
from ..model.minimum import first_guess, minimizer
from ..model.schedules import Schedule
from ..model.solution import USUAL_TIER, Tier, solve_for_run
from ..model.starts import RandomStart
from ..statistics.statistic import Statistic
from .oracles import DataOracle, ObjectiveOracle, Oracle, OracleState

# SECTION: What the engine carries from one step to the next.


class Dynamics(Module):
    """What all paths share, in the precision of the run."""

    oracle: Oracle
    method: Method
    project: Projection | None
    statistics: tuple[Statistic, ...]
    step_size: Schedule
    theta1: Array | RandomStart
    minimizer: Array
    start_rounding: Array  # what θ_1 − θ* loses when each is rounded to that precision
    key: Array
    blur: Array = None  # how coarsely the gradient sees each coordinate of θ near θ*

    @classmethod
    def blank(cls, problem: Any, key: Array, dtype: np.dtype, statistics: tuple) -> "Dynamics":
        """With θ* still zero: enough to check a run, with no compiling."""
        if not isinstance(problem, AnyProblem):
            raise ValueError(f"problem is {inputs.brief(problem)}; give a Problem or a DataProblem")
        oracle = (
            DataOracle.of(problem)
            if isinstance(problem, DataProblem)
            else ObjectiveOracle.of(problem)
        )
        parts = oracle, problem.method, problem.project, (), problem.step_size, problem.theta1
        zeros = np.zeros(oracle.p)
        return cast(cls(*parts, zeros, zeros, key, zeros), dtype).measuring(statistics)

    def measuring(self, statistics: tuple[Statistic, ...]) -> "Dynamics":
        """With these statistics, whose user's code is pinned."""
        # Every run passes here, and maps its LAPACK calls over the paths.
        prevent_lapack_deadlock()
        sizes = self.p, self.oracle.q

        def rehearse(statistics: tuple[Statistic, ...], dtype: np.dtype) -> None:
            for statistic in statistics:
                statistic.rehearse(*(jnp.ones(shape, dtype) for shape in ((), *sizes)))

        own = pinned(cast(statistics, self.dtype), rehearse, (*sizes, self.dtype), [self.dtype])
        return copy_with(self, statistics=own)

    def centred(
        self, problem: AnyProblem, traced: bool = False, tier: Tier | None = None
    ) -> "Dynamics":
        """With the problem's θ*. If that is estimated, `tier` says from how many rows."""
        if isinstance(problem, DataProblem):
            problem = solve_for_run(problem, tier.number if tier else USUAL_TIER)
        dtype, start = self.dtype, first_guess(problem)
        centre = minimizer(problem, dtype if traced else FLOAT64)
        if traced and not is_traced((start, centre)):  # They still have all their digits.
            return self.centred(problem)
        oracle = self.oracle.centred(problem)
        oracle = oracle if oracle is self.oracle else cast(oracle, dtype)
        if traced:
            rounded, lost = centre, self.start_rounding
        else:
            rounded = centre.astype(dtype)
            lost = ((start - cast(start, dtype)) - (centre - rounded)).astype(dtype)
        blur = self.blur if dtype == FLOAT64 else oracle.resolution(rounded)
        blur = lax.stop_gradient(blur) if is_traced(blur) else blur
        return copy_with(self, oracle=oracle, minimizer=rounded, start_rounding=lost, blur=blur)

    @property
    def p(self) -> int:
        return self.oracle.p

    @property
    def dtype(self) -> np.dtype:
        return self.minimizer.dtype

    def room_for(self, steps: int) -> int:
        """How many steps a path's state must make room for, up to this horizon."""
        return steps - 1 if self.oracle.error.grows else 0


Cells = Stack[Dynamics]  # what every stage of a run takes


class Iterate(NamedTuple):
    """What a step changes. It holds e_t = θ_t − θ*, which keeps its digits when θ* is large."""

    deviation: Sum
    oracle: OracleState
    method: PyTree
    online_stats: tuple  # one for each statistic


class Paths(NamedTuple):
    """Some paths at one time. Every leaf has them on its last axis, where they vectorise.

    A stored sweep lists the leaves in this order.
    """

    index: Array
    iterate: Iterate
    deviation_sum: Sum  # after the burn-in
    error_sum: Sum
    diverged: Array
    peak: Array  # the largest ‖e_t‖² in `deviation_sum`, among those at which a segment ended


def count_paths(paths: Paths | range) -> int:
    """A range stands for the paths with those indices, at t = 1."""
    return len(paths if isinstance(paths, range) else paths.index)


class State(Module):
    """All the paths at one time, from `init` or `run.state`. `advance` continues from it.

    Attributes:
        t: the time that the paths have reached.
        burn_in: the average is over the times after it.
    """

    dynamics: Dynamics
    paths: Paths
    t: int = eqx.field(static=True)
    burn_in: int = eqx.field(static=True)
    # With all its digits, while the run may still need to be centred again.
    problem: AnyProblem | None = None
    open_dtype: bool = eqx.field(static=True, default=False)  # whether the user left that open
    tier: Tier | None = eqx.field(static=True, default=None)

    @property
    def may_widen(self) -> bool:
        """A problem that has been through `jit` has lost its digits."""
        leaves = jax.tree.leaves(self.problem)
        return self.open_dtype and any(isinstance(x, np.ndarray) for x in leaves)

    def centre_again(self, dtype: np.dtype, tier: Tier | None, traced: bool) -> "State":
        """The same paths, in this precision and with the solution of this tier."""
        assert self.problem is not None
        blank = Dynamics.blank(self.problem, self.dynamics.key, dtype, self.dynamics.statistics)
        dynamics = blank.centred(self.problem, traced, tier)
        return copy_with(self, dynamics=dynamics, paths=cast(self.paths, dtype), tier=tier)


# SECTION: What a back end does.


class Backend(eqx.Module):
    """It decides how the steps are executed, and never what they are."""

    name: ClassVar[str]
    most_stops: ClassVar[int]  # in one call of `advance`

    @abstractmethod
    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stops: Array, burn_in: Array
    ) -> tuple[Paths, Array]:
        """The paths at each of `stops`, stacked on a leading axis, and the times that they reached.

        The paths are at time `start`, and the stops never decrease. A back end may halt early, at
        the end of a segment. It then gives that time, and those paths, for all the later stops.
        """
