"""What the engine carries from one step to the next: what all paths share, and each one's state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import inputs
from ..core.arrays import (
    FLOAT64,
    Array,
    Module,
    PyTree,
    Vector,
    cast,
    copy_with,
    is_traced,
)
from ..core.functions import pin
from ..core.stack import Stack
from ..core.sums import Sum
from ..core.xla import prevent_lapack_deadlock
from ..model.data_problem import AnyProblem, DataProblem
from ..model.methods import Method, Projection, count_draws
from ..model.minimum import guess_minimizer, minimizer
from ..model.schedules import Schedule
from ..model.solution import USUAL_TIER, Tier, solve_for_run
from ..statistics.statistic import Online, Statistic
from .oracles import DataOracle, Draw, ObjectiveOracle, Oracle, OracleState, StepOracle
from .random import CHANNEL_COPIES, CHANNEL_METHOD_NORMALS, CHANNEL_METHOD_WORDS, QUAD, QuadStream


class Rule(NamedTuple):
    """All that a step reads."""

    oracle: StepOracle
    method: Method
    step_size: Callable
    minimizer: Vector  # the point from which the iterate is measured
    statistics: tuple[Online, ...] = ()
    project: Projection | None = None


class Dynamics(Module):
    """What all paths share, in the precision of the run."""

    oracle: Oracle
    method: Method
    project: Projection | None
    statistics: tuple[Statistic, ...]
    step_size: Schedule
    theta1: PyTree  # a vector, or a `RandomStart`
    minimizer: Array
    start_rounding: Array  # what θ_1 − θ* loses when each is rounded to that precision
    key: Array
    blur: Array  # how coarsely the gradient sees each coordinate of θ near θ*

    @classmethod
    def blank(cls, problem: Any, key: Array, dtype: np.dtype, statistics: tuple) -> "Dynamics":
        """Return the dynamics with θ* still zero: enough to check a run, with no compiling."""
        if not isinstance(problem, AnyProblem):
            raise ValueError(
                f"problem is {inputs.abridge(problem)}; give a Problem or a DataProblem"
            )
        oracle = (
            DataOracle.from_problem(problem)
            if isinstance(problem, DataProblem)
            else ObjectiveOracle.from_problem(problem)
        )
        zeros = np.zeros(oracle.p)
        dynamics = cls(
            oracle=oracle,
            method=problem.method,
            project=problem.project,
            statistics=(),
            step_size=problem.step_size,
            theta1=problem.theta1,
            minimizer=zeros,
            start_rounding=zeros,
            key=key,
            blur=zeros,
        )
        return cast(dynamics, dtype).with_statistics(statistics)

    def with_statistics(self, statistics: tuple[Statistic, ...]) -> "Dynamics":
        """Return the dynamics with these statistics, and with the user's code in them pinned."""
        # Every run passes here, and maps its LAPACK calls over the paths.
        prevent_lapack_deadlock()
        p, q = self.p, self.oracle.q

        def rehearse(statistics: tuple[Statistic, ...], dtype: np.dtype) -> None:
            for statistic in statistics:
                statistic.rehearse(jnp.ones((), dtype), jnp.ones(p, dtype), jnp.ones(q, dtype))

        statistics = cast(statistics, self.dtype)
        statistics = pin(statistics, rehearse, (p, q, self.dtype), [self.dtype])
        return copy_with(self, statistics=statistics)

    def centre(
        self, problem: AnyProblem, traced: bool = False, tier: Tier | None = None
    ) -> "Dynamics":
        """Return the dynamics with the problem's θ*. `tier` says how many rows may estimate it."""
        if isinstance(problem, DataProblem):
            problem = solve_for_run(problem, tier.number if tier else USUAL_TIER)
        dtype = self.dtype
        start = guess_minimizer(problem)
        theta_star = minimizer(problem, dtype if traced else FLOAT64)
        if traced and not is_traced((start, theta_star)):  # They still have all their digits.
            return self.centre(problem)
        oracle = self.oracle.centre(problem)
        if oracle is not self.oracle:
            oracle = cast(oracle, dtype)
        if traced:
            rounded, lost = theta_star, self.start_rounding
        else:
            rounded = theta_star.astype(dtype)
            lost = ((start - cast(start, dtype)) - (theta_star - rounded)).astype(dtype)
        blur = self.blur if dtype == FLOAT64 else oracle.resolution(rounded)
        if is_traced(blur):
            blur = lax.stop_gradient(blur)
        return copy_with(self, oracle=oracle, minimizer=rounded, start_rounding=lost, blur=blur)

    def draws(self, stream: QuadStream) -> list[Draw]:
        """Return a draw of all the paths for each time of the stream's quad."""
        counts = count_draws(self.method, self.p, self.oracle.trace_rows())
        for_method = stream.variates(CHANNEL_METHOD_NORMALS, CHANNEL_METHOD_WORDS, counts)
        words = max((statistic.count_words() for statistic in self.statistics), default=0)
        for_copies = stream.words(CHANNEL_COPIES, words) if words else [None] * QUAD
        parts = zip(self.oracle.draws(stream), for_method, for_copies, strict=True)
        return [draw._replace(method=method, copies=copies) for draw, method, copies in parts]

    @property
    def reads_time(self) -> bool:
        """Whether a user's code gets t."""
        return self.oracle.reads_time or self.method.has_own_step

    @property
    def rule(self) -> Rule:
        """The parts that a step reads, for use inside a compiled program."""
        theta_star = jnp.asarray(self.minimizer)
        return Rule(
            self.oracle, self.method, self.step_size, theta_star, self.statistics, self.project
        )

    @property
    def p(self) -> int:
        return self.oracle.p

    @property
    def dtype(self) -> np.dtype:
        return self.minimizer.dtype

    def room_for(self, steps: int) -> int:
        """Return how many steps a path's state must make room for, up to this horizon."""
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

    index: Array  # type: ignore[assignment]  # It hides the tuple's method, which is never used.
    iterate: Iterate
    deviation_sum: Sum  # after the burn-in
    error_sum: Sum
    diverged: Array
    peak: Array  # the largest ‖e_t‖² in `deviation_sum`, among those at which a segment ended

    def drop_index(self) -> "Paths":
        """Return the paths with no `index`, the one array that all cells share."""
        nothing: PyTree = None
        return self._replace(index=nothing)


def count_paths(paths: Paths | range) -> int:
    """Count the paths. A range stands for the paths with those indices, at t = 1."""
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
    # It is kept with all its digits, while the run may still need to be centred again.
    problem: AnyProblem | None = None
    open_dtype: bool = eqx.field(static=True, default=False)  # whether the user left that open
    tier: Tier | None = eqx.field(static=True, default=None)

    @property
    def may_widen(self) -> bool:
        """Whether the paths may go on in float64."""
        # A problem that has been through `jit` has lost its digits.
        leaves = jax.tree.leaves(self.problem)
        return self.open_dtype and any(isinstance(x, np.ndarray) for x in leaves)

    def centre_again(self, dtype: np.dtype, tier: Tier | None, traced: bool) -> "State":
        """Return the same paths, in this precision and with the solution of this tier."""
        assert self.problem is not None
        blank = Dynamics.blank(self.problem, self.dynamics.key, dtype, self.dynamics.statistics)
        dynamics = blank.centre(self.problem, traced, tier)
        return copy_with(self, dynamics=dynamics, paths=cast(self.paths, dtype), tier=tier)
