"""TODO"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import PyTree, precision
from ..engine import options
from ..engine.plan import one_path
from ..engine.random import key_words
from ..engine.results import SaveAt, observe
from ..engine.state import Dynamics
from ..model.data_problem import AnyProblem
from ..statistics.intervals import Coverage
from ..statistics.moments import Estimate, map_moments
from ..statistics.statistic import Custom, Ensemble, Errors, Result, Statistic, own_statistics
from ..study import Study
from .grid import Grid, label_on, naming_cell

# SECTION: A user's statistic in a sweep, where each of its arrays needs a name and dimensions.


class Named(Custom):
    """One array is "statistic", and the entry "x" of a dict is "statistic_x".

    A vector of θ's size has the dimension "i", and a matrix "i" and "j".
    """

    shapes: tuple[tuple[str, tuple], ...] = inputs.derived(default=())

    @classmethod
    def of(cls, dynamics: Dynamics, save_at: SaveAt) -> "Named":
        """From a run's last statistic, which is a user's."""
        own, path = dynamics.statistics[-1], one_path(dynamics, dynamics.room_for(2))
        log = jax.eval_shape(partial(observe, dynamics), save_at, path, 1, save_at.burn_in)
        means = _by_name(map_moments(lambda each: each.mean, log.record.moments[-1]))
        if not means:
            raise ValueError("statistic returns nothing; make it return a number or an array")
        for name in (name for name in means if name.endswith("_se")):
            raise ValueError(f"{name} would pass for a standard error; give it another name")
        like_theta = {(dynamics.p,): ("i",), (dynamics.p, dynamics.p): ("i", "j")}
        shapes = tuple((name, like_theta.get(x.shape, x.shape)) for name, x in means.items())
        assert isinstance(own, Custom)
        return cls(own.accumulator, own.function, shapes)

    @property
    def results(self) -> dict[str, Result]:
        def dims(name: str, shape: tuple) -> tuple[str, ...]:
            return tuple(n if isinstance(n, str) else f"{name}_{k}" for k, n in enumerate(shape))

        return {name: Result(f"mean of {name}", dims(name, shape)) for name, shape in self.shapes}

    @property
    def labels(self) -> dict[str, tuple]:
        axes = ((name, *axis) for name, shape in self.shapes for axis in enumerate(shape))
        return {f"{name}_{k}": tuple(range(n)) for name, k, n in axes if not isinstance(n, str)}

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        means, errors = map(_by_name, super().estimate(moments, sample)["statistic"])
        return {name: Estimate(means[name], errors[name]) for name in means}


def _by_name(tree: PyTree) -> dict[str, PyTree]:
    def name(path: tuple) -> str:
        return "_".join(["statistic", *(jax.tree_util.keystr((x,), simple=True) for x in path)])

    named = {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    for text in (text for text in named if not text.isidentifier()):
        raise ValueError(f"statistic gives the name {text!r}; use letters, digits and underscores")
    if len(named) < len(jax.tree.leaves(tree)):
        raise ValueError("two of statistic's arrays have one name; rename one")
    return named


# SECTION: Everything that decides a sweep's numbers, checked.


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
    open_dtype: bool = False  # whether the user left the precision open
    reread: Callable[[np.dtype], "Spec"] | None = None  # from its file, in another precision

    @classmethod
    def of(
        cls,
        grid: Grid,
        key: Any,
        paths: Any,
        save_at: Any,
        dtype: Any,
        control_variate: Any,
        theory: Any,
    ) -> "Spec":
        paths = inputs.whole_number("paths", paths, 0, options.MAX_PATHS)
        horizons = grid.steps
        if paths and horizons.max() > inputs.MAX_STEPS:
            raise ValueError(
                f"steps is {horizons.max()}; give a whole number from 1 to {inputs.MAX_STEPS}, "
                "or paths = 0 for the theory alone"
            )
        times = options.save_times(save_at, 1, int(horizons.max()))
        times = np.union1d(times, horizons.astype(times.dtype))
        flags = inputs.flag("control_variate", control_variate), inputs.flag("theory", theory)
        if control_variate and not theory:
            raise ValueError("control_variate needs the exact moments; leave theory true")
        if not paths and (control_variate or not theory):
            raise ValueError("paths is 0, for the theory alone; give some paths to simulate")
        if control_variate:  # The twin's objective is derived from the problem's.
            grid = grid.without_plain("objective")
        spec = cls(grid, key_words(key), paths, times, options.checked_dtype(dtype), *flags)
        return spec if dtype is not None else spec._replace(open_dtype=True)

    def measuring(self, study: Study, accumulator: Any = None, statistic: Any = None) -> "Spec":
        """With intervals, and with a user's own statistic."""
        grid, first = self.grid, self.grid.problem(0)
        if {"effective", "oracle"} & set(study.intervals):  # They hold limits of these parts.
            grid = grid.without_plain("error", "objective")
        with naming_cell(grid.point(0)):
            statistics = *self.statistics, *study.statistics(first)
        own, function = own_statistics(statistic, statistics)
        statistics += own
        if accumulator is not None or function is not None:
            statistics += (self._named(Custom(accumulator, function)),)
        return self._replace(grid=grid, statistics=statistics, study=study)

    def _named(self, custom: Custom) -> Named:
        found, grid = [], self.grid
        for cell in {grid.problem(k).dimensions: k for k in grid.find_examples()}.values():
            with precision(self.dtype), naming_cell(grid.point(cell)):
                dynamics = Dynamics.blank(grid.problem(cell), self.key, self.dtype, (custom,))
                found.append(Named.of(dynamics, self.save_at(0)))
        if len({each.shapes for each in found}) > 1:
            raise ValueError(
                "statistic has other shapes in some cells; give each array one shape, or that of θ"
            )
        return found[0]

    def compared_with(self, baseline: Any) -> "Spec":
        """`baseline` is None, or a dict with a value of one axis or of several."""
        axes = {name: axis for name, axis in self.grid.axes.items() if name != "steps"}
        if baseline is not None and not (isinstance(baseline, Mapping) and baseline):
            example = "a dict such as {'error.c': 1}"
            raise ValueError(f"baseline is {inputs.brief(baseline)}; give {example}")
        if baseline and not self.paths:
            raise ValueError("baseline compares simulated paths; give paths, or leave it out")
        labels = {}
        for name, value in (baseline or {}).items():
            if name not in axes:
                choices = ", ".join(axes) or "a sweep's axes, other than steps"
                raise ValueError(f"baseline names {inputs.brief(name)}; give one of {choices}")
            same = [label for x, label in zip(*axes[name], strict=True) if x is value]
            labels[name] = same[0] if same else label_on(name, axes[name].labels, value)
        return self._replace(baseline=tuple(sorted(labels.items())))

    def baselines(self) -> np.ndarray:
        """The index of the cell that each is compared with."""
        cells = np.arange(self.grid.count)
        for name, label in self.baseline:
            cells = self.grid.move(cells, name, self.grid.axes[name].labels.index(label))
        return cells

    def with_numbers(self, numbers: dict[str, list]) -> "Spec":
        """With these numbers in place of some axes' own."""
        baseline = tuple(
            (name, numbers[name][self.grid.axes[name].labels.index(x)] if name in numbers else x)
            for name, x in self.baseline
        )
        return self._replace(grid=self.grid.with_numbers(numbers), baseline=baseline)

    def with_dtype(self, dtype: np.dtype) -> "Spec":
        """In that precision. A file is read again, as its constants take the precision too."""
        if self.reread and dtype != self.dtype:
            return self.reread(dtype)._replace(open_dtype=self.open_dtype)
        return self._replace(dtype=dtype)

    @property
    def trajectories(self) -> int:
        return self.paths if self.control_variate or self.baseline else 0

    @property
    def pairs(self) -> bool:
        """Whether the trajectories are kept for the baseline alone."""
        return bool(self.baseline) and not self.control_variate

    def blank(self, problem: AnyProblem) -> Dynamics:
        """The intervals are the problem's own, as they may read its gain or its limit."""
        own = iter(self.study.statistics(problem))
        statistics = tuple(next(own) if isinstance(x, Coverage) else x for x in self.statistics)
        return Dynamics.blank(problem, self.key, self.dtype, statistics)

    def save_at(self, burn_in: int) -> SaveAt:
        return SaveAt(self.times, np.uint32(burn_in), self.trajectories, self.pairs)
