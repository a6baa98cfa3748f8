"""A sweep's spec, which is everything that decides its numbers, and the rules that it must meet.

Both `sweep` and the experiment file make one, so the rules that they share are here.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..core import inputs
from ..core.arrays import Number, PyTree, copy_with, use_precision
from ..engine import options
from ..engine.plan import describe_one_path
from ..engine.random import read_key_words
from ..engine.results import SaveAt, observe
from ..engine.state import Dynamics
from ..model.data_problem import AnyProblem, DataProblem
from ..model.errors import NO_LOADING, ErrorProcess
from ..model.solution import NoTruthError, find_solution, find_truth, has_root_at_truth
from ..statistics.intervals import Coverage
from ..statistics.moments import Estimate, map_moments
from ..statistics.statistic import Custom, Ensemble, Errors, Result, Statistic, split_user_statistic
from ..study import Study
from .grid import Grid, find_label, prefix_errors_with_cell

# They say how any error enters the model, so a swept error that gives none keeps the problem's.
KEPT = ("loading", "remainder", "initial")
# A swept part brings its own. But if none does, the problem's was not meant to be lost.
DEFAULTS = {"noise.S": 1, "noise.Q": 1, "noise.C0": 0, "objective.minimizer": 0}
# Two solutions agree within this many standard errors, and this relative rounding.
_Z_LIMIT = 5
_ROUNDING = 1e-6


class Spec(NamedTuple):
    grid: Grid
    key: np.ndarray
    paths: int
    times: np.ndarray  # the save times of all cells; each has those up to its horizon
    dtype: np.dtype
    control_variate: bool
    theory: bool
    statistics: tuple[Statistic, ...] = (Errors(),)  # those of the first cell
    study: Study = Study()
    baseline: tuple[tuple[str, Any], ...] = ()  # axes, with the label that cells are compared with
    trajectories: int = 0  # how many paths the results keep
    open_dtype: bool = False  # whether the user left the precision open
    reread: Callable[[np.dtype], "Spec"] | None = None  # from its file, in another precision

    @classmethod
    def from_options(
        cls,
        grid: Grid,
        key: Any,
        paths: Any,
        save_at: Any,
        dtype: Any,
        control_variate: Any,
        theory: Any,
    ) -> "Spec":
        """Check a user's options, and return their spec."""
        paths = inputs.as_whole_number("paths", paths, 0, options.MAX_PATHS)
        longest = int(grid.steps.max())
        if paths and longest > inputs.MAX_STEPS:
            raise ValueError(
                f"steps is {longest}; give a whole number from 1 to {inputs.MAX_STEPS}, "
                "or paths = 0 for the theory alone"
            )
        times = options.list_save_times(save_at, 1, longest)
        times = np.union1d(times, grid.steps.astype(times.dtype))
        control_variate = inputs.as_flag("control_variate", control_variate)
        theory = inputs.as_flag("theory", theory)
        if control_variate and not theory:
            raise ValueError("control_variate needs the exact moments; leave theory true")
        if not paths and (control_variate or not theory):
            raise ValueError("paths is 0, for the theory alone; give some paths to simulate")
        if control_variate:  # The twin's objective is derived from the problem's.
            grid = grid.without_stacking("objective")
        return cls(
            grid,
            np.asarray(read_key_words(key)),
            paths,
            times,
            options.read_dtype(dtype),
            control_variate,
            theory,
            open_dtype=dtype is None,
        )

    def with_statistics(
        self, study: Study, accumulator: Any = None, statistic: Any = None
    ) -> "Spec":
        """Return the spec with the study's intervals, and with a user's statistic."""
        grid = self.grid
        if {"effective", "oracle"} & set(study.intervals):  # They hold limits of these parts.
            grid = grid.without_stacking("error", "objective")
        first = self.grid.problem(0)
        with prefix_errors_with_cell(grid.point(0)):
            statistics = *self.statistics, *study.statistics(first)
        given, function = split_user_statistic(statistic, statistics)
        statistics += given
        if accumulator is not None or function is not None:
            statistics += (self._find_shapes(Named(accumulator, function)),)
        return self._replace(grid=grid, statistics=statistics, study=study)

    def _find_shapes(self, statistic: "Named") -> "Named":
        """Return the statistic with the shapes of its arrays, which all the cells must share."""
        grid, candidates = self.grid, []
        example_by_size = {grid.problem(cell).dimensions: cell for cell in grid.find_examples()}
        for cell in example_by_size.values():
            with use_precision(self.dtype), prefix_errors_with_cell(grid.point(cell)):
                dynamics = Dynamics.blank(grid.problem(cell), self.key, self.dtype, (statistic,))
                candidates.append(_add_shapes(dynamics, self.make_save_at(0)))
        if len({named.shapes for named in candidates}) > 1:
            raise ValueError(
                "statistic has other shapes in some cells; give each array one shape, or that of θ"
            )
        return candidates[0]

    def with_baseline(self, baseline: Any) -> "Spec":
        """Return the spec with a baseline: None, or a dict with a value of one axis or several."""
        if baseline is None:
            return self._replace(baseline=())
        if not isinstance(baseline, Mapping) or not baseline:
            example = "a dict such as {'error.c': 1}"
            raise ValueError(f"baseline is {inputs.abridge(baseline)}; give {example}")
        if not self.paths:
            raise ValueError("baseline compares simulated paths; give paths, or leave it out")
        axes = {name: axis for name, axis in self.grid.axes.items() if name != "steps"}
        labels = {}
        for name, value in baseline.items():
            if name not in axes:
                choices = ", ".join(axes) or "a sweep's axes, other than steps"
                raise ValueError(f"baseline names {inputs.abridge(name)}; give one of {choices}")
            # The very object on the axis is found even where its label is the user's.
            axis = axes[name]
            same = [label for x, label in zip(axis.values, axis.labels, strict=True) if x is value]
            labels[name] = same[0] if same else find_label(name, axis.labels, value)
        return self._replace(baseline=tuple(sorted(labels.items())))

    def with_trajectories(self, count: Any) -> "Spec":
        """Return the spec whose results keep this many paths."""
        count = inputs.as_whole_number("trajectories", count, 0, self.paths)
        if count and any("path" in statistic.labels for statistic in self.statistics):
            raise ValueError('statistic and trajectories both have the dimension "path"; rename it')
        return self._replace(trajectories=count)

    def with_numbers(self, numbers: dict[str, list]) -> "Spec":
        """Return the spec with these numbers as the values of some axes."""
        baseline = dict(self.baseline)
        for name in baseline.keys() & numbers:
            baseline[name] = numbers[name][self.grid.axes[name].labels.index(baseline[name])]
        return self._replace(grid=self.grid.with_numbers(numbers), baseline=tuple(baseline.items()))

    def with_dtype(self, dtype: np.dtype) -> "Spec":
        """Return the spec in that precision."""
        # A file is read again, as the constants in its functions take the precision too.
        if self.reread and dtype != self.dtype:
            return self.reread(dtype)._replace(open_dtype=self.open_dtype)
        return self._replace(dtype=dtype)

    def find_baselines(self) -> np.ndarray:
        """Return the index of the cell that each is compared with."""
        cells = np.arange(self.grid.count)
        for name, label in self.baseline:
            cells = self.grid.move(cells, name, self.grid.axes[name].labels.index(label))
        return cells

    @property
    def logged_paths(self) -> int:
        """How many paths a log keeps at every save time."""
        return self.paths if self.control_variate or self.baseline else self.trajectories

    @property
    def keeps_deviations(self) -> bool:
        """Whether those are stored as θ − θ*. A control variate's are stored as θ."""
        return self.logged_paths > 0 and not self.control_variate

    def count_logged(self, paths: range) -> int:
        """Return how many of these paths a log keeps. They are the first."""
        return len(range(paths.start, min(paths.stop, self.logged_paths)))

    def count_deviations(self, paths: range) -> int:
        """Return how many of these paths a log keeps as θ − θ*."""
        return self.count_logged(paths) if self.keeps_deviations else 0

    def make_uncentred_dynamics(self, problem: AnyProblem) -> Dynamics:
        """Return the problem's dynamics with the spec's statistics, before θ* is known."""
        # Each problem has intervals of its own, as they may read its gain or its limit.
        intervals = iter(self.study.statistics(problem))
        statistics = tuple(
            next(intervals) if isinstance(x, Coverage) else x for x in self.statistics
        )
        return Dynamics.blank(problem, self.key, self.dtype, statistics)

    def make_save_at(self, burn_in: int) -> SaveAt:
        return SaveAt(self.times, np.uint32(burn_in), self.logged_paths, self.keeps_deviations)


# A user's statistic


class Named(Custom):
    """A user's statistic, with the name and dimensions that each array needs in a Dataset.

    One array is "statistic", and the entry "x" of a dict is "statistic_x". A vector of θ's size has
    the dimension "i", and a matrix "i" and "j". Any other axis has a dimension of its own.
    """

    # Each array's name, with "i", "j" or a size for each of its axes.
    shapes: tuple[tuple[str, tuple], ...] = inputs.derived_field(default=())

    @property
    def results(self) -> dict[str, Result]:
        results = {}
        for name, shape in self.shapes:
            dims = tuple(n if isinstance(n, str) else f"{name}_{k}" for k, n in enumerate(shape))
            results[name] = Result(f"mean of {name}", dims)
        return results

    @property
    def labels(self) -> dict[str, tuple]:
        return {
            f"{name}_{k}": tuple(range(size))
            for name, shape in self.shapes
            for k, size in enumerate(shape)
            if not isinstance(size, str)
        }

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        means, errors = map(_name_leaves, super().estimate(moments, sample)["statistic"])
        return {name: Estimate(means[name], errors[name]) for name in means}


def _add_shapes(dynamics: Dynamics, save_at: SaveAt) -> Named:
    """Return a run's only statistic, with the shapes that it measures on one path."""
    (statistic,) = dynamics.statistics
    assert isinstance(statistic, Named)
    path = describe_one_path(dynamics, dynamics.room_for(2))
    log = jax.eval_shape(partial(observe, dynamics), save_at, path, 1, save_at.burn_in)
    means = _name_leaves(map_moments(attrgetter("mean"), log.record.moments[-1]))
    if not means:
        raise ValueError("statistic returns nothing; make it return a number or an array")
    for name in means:
        if name.endswith("_se"):
            raise ValueError(f"{name} would pass for a standard error; give it another name")
    like_theta = {(dynamics.p,): ("i",), (dynamics.p, dynamics.p): ("i", "j")}
    shapes = tuple((name, like_theta.get(x.shape, x.shape)) for name, x in means.items())
    return replace(statistic, shapes=shapes)


def _name_leaves(tree: PyTree) -> dict[str, PyTree]:
    """Return the arrays of a user's statistic by their names in the results."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        steps = (jax.tree_util.keystr((step,), simple=True) for step in path)
        name = "_".join(["statistic", *steps])
        if not name.isidentifier():
            raise ValueError(
                f"statistic gives the name {name!r}; use letters, digits and underscores"
            )
        named[name] = leaf
    if len(named) < len(jax.tree.leaves(tree)):
        raise ValueError("two of statistic's arrays have one name; rename one")
    return named


# An axis of whole parts must not undo, unseen, what the problem says about the model.


def keep_error_settings(old: ErrorProcess, new: Any) -> Any:
    """Return the swept error `new`, with what it leaves out taken from the problem's, `old`."""
    if not isinstance(new, ErrorProcess):
        return new
    # A user's own process may mean anything by `initial`. Only a gain's is z_0.
    are_gains = hasattr(old, "z0") and hasattr(new, "z0")
    for name in KEPT:
        is_left_out = hasattr(new, name) and not _is_given(new, name)
        if is_left_out and _is_given(old, name) and (name != "initial" or are_gains):
            # A user's own constructor may not take the field, so it is set in a copy.
            value = getattr(old, name)
            new = eqx.tree_at(attrgetter(name), new, value, is_leaf=lambda node: node is None)
    return new


def _is_given(error: ErrorProcess, name: str) -> bool:
    value = getattr(error, name, None)
    return value is not None and value is not NO_LOADING


def find_unset(axes: Mapping[str, Any]) -> list[str]:
    """Return the names in `DEFAULTS` that an axis leaves at their defaults in every cell."""
    unset = []
    for name, default in DEFAULTS.items():
        part, field = name.split(".")
        if part in axes and name not in axes:
            values = axes[part].values() if isinstance(axes[part], Mapping) else axes[part]
            if all(np.array_equal(getattr(x, field, np.nan), default) for x in values):
                unset.append(name)
    return unset


def check_nothing_lost(problem: AnyProblem, unset: list[str]) -> None:
    """Refuse a problem that sets one of the names from `find_unset`."""
    for name in unset:
        part, field = name.split(".")
        value = getattr(getattr(problem, part, None), field, None)
        if value is not None and not np.array_equal(value, DEFAULTS[name]):
            raise make_lost_error(name)


def make_lost_error(name: str) -> ValueError:
    """Return the error for a setting of the problem that every cell would lose."""
    part, field = name.split(".")
    return ValueError(
        f"the axis {part} would reset {name} to its default in every cell; "
        f"give {field} in each of the axis's values, or take it out of the problem"
    )


def check_truth_stays(
    problem: AnyProblem, axes: Collection[str], build_unswept: Callable[[], AnyProblem]
) -> None:
    """Refuse a cell whose swept model or rows have moved θ* away from a given truth."""
    names = [name for name in axes if name.partition(".")[0] in ("model", "rows")]
    if not names or not isinstance(problem, DataProblem) or problem.truth is None:
        return
    truth = np.asarray(find_truth(problem))
    rounding = _ROUNDING * abs(truth) + _ROUNDING**2 * (1 + abs(truth).max())

    def solve(problem: Any) -> tuple[Number, Number]:
        """Return θ*, as if no truth were given, and the variance of that estimate."""
        solution = find_solution(copy_with(problem, truth=None, theta1=truth))
        return solution.theta, 0.0 if solution.variance is None else solution.variance

    def is_near(other: Number, other_variance: Number) -> bool:
        limit = _Z_LIMIT * np.sqrt(variance + other_variance) + rounding
        return bool((np.abs(theta - other) <= limit).all())

    try:
        theta, variance = solve(problem)
    except NoTruthError:
        if has_root_at_truth(problem):
            return
    else:
        # A truth may differ from θ* on purpose, as in a study of a wrong model.
        with suppress(ValueError):
            if is_near(truth, 0) or is_near(*solve(build_unswept())):
                return
    raise ValueError(
        f"the axis {' or '.join(names)} moves θ*, but truth is the same in every cell; leave truth "
        "out, or sweep a Python function that builds each problem with its own"
    )
