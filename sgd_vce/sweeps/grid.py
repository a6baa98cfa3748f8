"""A sweep's grid: its axes, the labels of their values, and the problem and horizon of each cell.

Building a problem takes far longer than a card takes to simulate it. So cells that differ only on
*stacked* axes share one built problem, their *template*, and get arrays of those axes' numbers.
A cell's labels, one from each axis, are its *point*.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, product
from math import prod
from operator import attrgetter, length_hint
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import FLOAT64, get_default_dtype
from ..core.cache import Sharing
from ..core.functions import as_given
from ..model.data_problem import AnyProblem, DataProblem
from ..model.gains import HarmonicGain, PowerGain
from ..model.methods import Momentum
from ..model.objectives import LogCosh, Quadratic
from ..model.schedules import StepSize
from ..model.solution import Tier, choose_tier
from ..theory.chains import MAX_HORIZON

MAX_CELLS = 100_000
HORIZON_AXES = ("steps", "burn_in")

# Numbers from which nothing else is derived, and whose valid values form an interval. A subclass
# may do anything with them, so only these very classes count.
_STACKED_NUMBERS: dict[str, tuple[type, ...]] = {
    "step_size.D": (StepSize,),
    "step_size.alpha": (StepSize,),
    "error.c": (HarmonicGain,),
    "error.a": (PowerGain,),
    "error.rho": (PowerGain,),
    "method.beta": (Momentum,),
    "objective.H": (Quadratic, LogCosh),
    "objective.weight": (LogCosh,),
}


class Axis(NamedTuple):
    values: list
    labels: list  # numbers where the values are, and otherwise text


@dataclass(frozen=True, eq=False)
class Grid:
    """The product of some axes. A cell is an index, and the last axis varies fastest.

    Attributes:
        problem_at: it gets the swept values. Of the horizon's, it gets those in `function_axes`.
        steps: each cell's horizon.
        burn_in: each cell's burn-in, in steps.
        given_burn_in: the same as the user gave it, which may be a share of the horizon.
        x64: whether the problems are built with JAX's x64 setting on.
        function_axes: the axes that a user's function turns into problems.
        stacked: the axes whose numbers are stacked.
        amendments: for some templates, what changes their problems to suit an old folder.
    """

    axes: dict[str, Axis]
    problem_at: Callable[[dict[str, Any]], AnyProblem]
    steps: np.ndarray
    burn_in: np.ndarray
    given_burn_in: np.ndarray
    x64: bool
    function_axes: tuple[str, ...] = ()
    stacked: tuple[str, ...] = ()
    amendments: Mapping[int, Callable] = field(default_factory=dict)
    _problems: dict[int, AnyProblem] = field(default_factory=dict)
    _tiers: dict[int, Tier | None] = field(default_factory=dict, init=False)
    _share: Sharing = field(default_factory=Sharing)

    @property
    def count(self) -> int:
        return len(self.steps)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.labels) for axis in self.axes.values())

    @cached_property
    def positions(self) -> dict[str, np.ndarray]:
        """For each axis, each cell's position on it."""
        return _find_positions(self.axes)

    @cached_property
    def owners(self) -> np.ndarray:
        """For each cell, the first that has the same problem. They differ only in their horizon."""
        unread = [
            name for name in self.axes if name in HORIZON_AXES and name not in self.function_axes
        ]
        return self._move_to_start(np.arange(self.count), unread)

    @cached_property
    def templates(self) -> np.ndarray:
        """For each cell, the first whose problem differs from its own only on the stacked axes."""
        return self._move_to_start(self.owners, self.stacked)

    @cached_property
    def longest(self) -> np.ndarray:
        """For each template, the longest horizon of its cells."""
        longest = np.zeros(self.count, int)
        np.maximum.at(longest, self.templates, self.steps)
        return longest

    def point(self, cell: int) -> dict[str, Any]:
        """Return the cell's label on each axis."""
        return {name: axis.labels[self.positions[name][cell]] for name, axis in self.axes.items()}

    def list_points(self) -> list[tuple]:
        """Return every cell's labels."""
        return list(product(*(axis.labels for axis in self.axes.values())))

    def problem(self, cell: int) -> AnyProblem:
        """Return the cell's problem, which is built on first use."""
        owner = int(self.owners[cell])
        if owner not in self._problems:
            self._problems[owner] = self._build(owner)
        return self._problems[owner]

    def find_tier(self, template: int) -> Tier | None:
        """Return the tier of the solution that the template's cells are measured about."""
        if template not in self._tiers:
            self._tiers[template] = choose_tier(self.problem(template), int(self.longest[template]))
        return self._tiers[template]

    def move(self, cells: Any, name: str, position: Any) -> Any:
        """Return the cells that differ from these only by having that position on one axis."""
        stride = prod(self.shape[list(self.axes).index(name) + 1 :])
        return cells + (position - self.positions[name][cells]) * stride

    def find_examples(self, templates: Iterable[int] | None = None) -> list[int]:
        """Return a few templates that show each label, and each problem of a user's function.

        Every other template is put together from the same parts.
        """
        if templates is None:
            templates = np.unique(self.templates).tolist()
        seen: set[tuple] = set()
        examples = []
        for cell in templates:
            point = self.point(cell)
            # The function's arguments count together, under None in place of an axis's name.
            shown = {*point.items(), (None, *map(point.get, self.function_axes))}
            if not shown <= seen:
                seen |= shown
                examples.append(cell)
        return examples

    def without_stacking(self, *parts: str) -> "Grid":
        """Return the grid in which a problem is built for each value of these parts' numbers."""
        stacked = tuple(name for name in self.stacked if name.partition(".")[0] not in parts)
        return replace(self, stacked=stacked)

    def with_numbers(self, numbers: dict[str, list]) -> "Grid":
        """Return the grid with these numbers as the values of some axes."""
        axes = self.axes | {name: Axis(values, values) for name, values in numbers.items()}
        return replace(self, axes=axes, _problems={})

    def with_amendments(self, amendments: Mapping[int, Callable]) -> "Grid":
        return replace(self, amendments=amendments, _problems={})

    def _move_to_start(self, cells: np.ndarray, names: Iterable[str]) -> np.ndarray:
        for name in names:
            cells = self.move(cells, name, 0)
        return cells

    def _build(self, cell: int) -> AnyProblem:
        values = {
            name: axis.values[self.positions[name][cell]]
            for name, axis in self.axes.items()
            if name not in HORIZON_AXES or name in self.function_axes
        }
        with jax.enable_x64(self.x64), prefix_errors_with_cell(self.point(cell)):
            problem = self._share(self.problem_at(values))
            amend = self.amendments.get(int(self.templates[cell]))
            return amend(problem) if amend else problem


def build_grid(
    listed: Mapping[str, Any],
    problem_at: Callable[[dict[str, Any]], AnyProblem],
    steps: Any,
    burn_in: Any,
    function_axes: Collection[str] = (),
) -> Grid:
    """Return the grid of these axes. It builds enough problems to check each value."""
    listed = {name: list_values(name, values) for name, values in listed.items()}
    count = prod(map(len, listed.values()))
    if count > MAX_CELLS:
        raise ValueError(
            f"the sweep has {count:,} cells; shorten its axes to {MAX_CELLS:,} at most"
        )
    axes = {name: _make_axis(name, values) for name, values in listed.items()}
    horizons = _list_horizons(axes, steps, burn_in)
    candidates = tuple(
        name
        for name, axis in axes.items()
        if name in _STACKED_NUMBERS and len(axis.values) > 1 and _are_numbers(axis.values)
    )
    x64 = get_default_dtype() == FLOAT64
    grid = Grid(axes, problem_at, *horizons, x64, tuple(function_axes), stacked=candidates)
    examples = grid.find_examples()
    stacked = tuple(name for name in candidates if _can_stack(grid, name, examples))
    grid = replace(grid, stacked=stacked)
    for cell in grid.find_examples():
        grid.problem(cell)  # Building a problem checks it.
    return grid


def _find_positions(axes: dict[str, Axis]) -> dict[str, np.ndarray]:
    indices = np.indices([len(axis.labels) for axis in axes.values()])
    return {name: index.ravel() for name, index in zip(axes, indices, strict=True)}


def _list_horizons(
    axes: dict[str, Axis], steps: Any, burn_in: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each cell's `steps`, `burn_in` and `given_burn_in`."""
    positions = _find_positions(axes)
    first = {name: axis.labels[0] for name, axis in axes.items()}
    lengths = axes["steps"].values if "steps" in axes else [steps]
    burn_ins = axes["burn_in"].values if "burn_in" in axes else [burn_in]
    # Each pair is checked once, and an error names the first cell that has it.
    pairs = []
    for length, left_out in product(lengths, burn_ins):
        horizon = {"steps": length, "burn_in": left_out}
        with prefix_errors_with_cell(
            {name: horizon.get(name, label) for name, label in first.items()}
        ):
            T = inputs.as_whole_number("steps", length, 1, MAX_HORIZON)
            pairs.append((T, inputs.as_burn_in(left_out, T)))
    zeros = np.zeros(prod(len(axis.labels) for axis in axes.values()), int)
    choices = positions.get("steps", zeros) * len(burn_ins) + positions.get("burn_in", zeros)
    horizons, whole = np.array(pairs)[choices].T
    given = np.array([_read_horizon("burn_in", x) for x in burn_ins], object)
    return horizons, whole, given[positions.get("burn_in", zeros)]


def _read_horizon(name: str, value: Any) -> float:
    """Return a value of `steps` or `burn_in` as an integer, or as a float if it is a share."""
    if name == "steps":
        return inputs.as_whole_number(name, value, 0, MAX_HORIZON)
    return float(str(value)) if inputs.is_share(value) else inputs.as_burn_in(value, MAX_HORIZON)


def _can_stack(grid: Grid, name: str, examples: list[int]) -> bool:
    """Whether every example can stack the axis. If so, all its values have been checked."""
    part_name = name.partition(".")[0]
    example_by_class = {}
    for cell in examples:
        problem = grid.problem(cell)
        part = getattr(problem, part_name)
        if part_name == "error" and isinstance(problem, DataProblem) and not problem.has_nuisance:
            return False  # Such a problem ignores its gain.
        # A stored sweep probes a part with a user's function in it, and at each of its numbers.
        has_function = any(map(callable, vars(part).values()))
        if type(part) not in _STACKED_NUMBERS[name] or has_function:
            return False
        example_by_class[type(part)] = cell
    # The valid values form an interval, so building its two ends checks them all.
    values = np.array(grid.axes[name].values, float)
    ends = product(example_by_class.values(), (values.argmin(), values.argmax()))
    return all(
        attrgetter(name)(grid.problem(grid.move(cell, name, end))) == values[end]
        for cell, end in ends
    )


# Axes and their labels


def list_values(name: str, listed: Any) -> Any:
    """Return an axis's values with a length, so that too many are refused before any is used."""
    if np.iterable(listed) and not isinstance(listed, Sized):
        listed = list(islice(listed, MAX_CELLS + 1))
        if len(listed) > MAX_CELLS:
            raise ValueError(f"the axis {name} has over {MAX_CELLS:,} values; shorten it")
    if isinstance(listed, str) or not np.iterable(listed) or not length_hint(listed):
        raise ValueError(f"the axis {name} is {inputs.abridge(listed)}; give a list of values")
    return listed


def _make_axis(name: str, listed: Any) -> Axis:
    values = list(_to_python(listed))
    labels: list
    if name in HORIZON_AXES:
        if isinstance(listed, Mapping):
            raise ValueError(f"the axis {name} is labelled by its numbers; give a list of them")
        labels = values = [_read_horizon(name, x) for x in listed]
    elif isinstance(listed, Mapping):
        labels = [str(label) for label in listed]
        values = list(listed.values())
    elif _are_numbers(values):
        labels = [float(x) for x in values]
    else:
        labels = [as_text(x) for x in values]
        # Two functions or two large matrices may look alike.
        counts = Counter(labels)
        labels = [f"{x} #{k}" if counts[x] > 1 else x for k, x in enumerate(labels, 1)]
    for label, count in Counter(labels).items():
        if count > 1:
            raise ValueError(f"the axis {name} has {as_text(label)} twice; remove one")
        if "\0" in str(label):
            raise ValueError(f"the axis {name} has the label {label!r}; remove its null character")
    return Axis(values, labels)


def _are_numbers(values: list) -> bool:
    return all(type(_to_python(x)) in (int, float) for x in values)


def _to_python(value: Any) -> Any:
    """Return an array as a number or as lists, and anything else as it is."""
    return np.asarray(value).tolist() if hasattr(value, "shape") else value


def as_text(value: Any) -> str:
    """Return a value as it labels an axis: 0.6, [1, 2], HarmonicGain(c=2), or harmonic(c=2)."""
    value = _to_python(as_given(value))
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, tuple) and hasattr(value, "update"):  # an optax transformation
        return getattr(value.update, "__qualname__", "optax").partition(".")[0]
    if isinstance(value, list | tuple):
        more = ", ..." if len(value) > 4 else ""
        return f"[{', '.join(map(as_text, value[:4]))}{more}]"
    if dataclasses.is_dataclass(value) and not hasattr(value, "function"):
        return as_text(_as_table(value))
    if isinstance(value, dict):  # a table of an experiment file
        kind = value.get("kind", "")
        arguments = ", ".join(
            f"{key}={as_text(x)}" for key, x in value.items() if key != "kind" and x is not None
        )
        return f"{kind}({arguments})" if kind and arguments else str(kind or arguments)
    wrapped = getattr(value, "func", None) or getattr(value, "function", None)
    if wrapped:
        return as_text(wrapped)
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)


def _as_table(part: Any) -> dict[str, Any]:
    """Return a part's kind and fields, without a loading of 1 or an offset of 0."""
    fields = {x.name: getattr(part, x.name) for x in dataclasses.fields(part) if x.repr or x.init}
    if np.array_equal(fields.get("loading", 0), 1):
        del fields["loading"]
    if np.array_equal(fields.get("offset", 1), 0):
        del fields["offset"]
    return {"kind": type(part).__name__} | fields


def match_labels(labels: list, stored: Iterable) -> list:
    """Return the labels, with each float replaced by a stored one that prints alike."""
    known = dict.fromkeys(x for x in stored if isinstance(x, float))
    known_by_text = {as_text(x): x for x in known}
    counts = Counter(map(as_text, labels))

    def match(label: Any) -> Any:
        # Two labels that print alike would become one, so they stay.
        if isinstance(label, float) and label not in known and counts[as_text(label)] == 1:
            return known_by_text.get(as_text(label), label)
        return label

    return list(map(match, labels))


def find_label(axis: str, labels: list, value: Any) -> Any:
    """Return the label of an axis that a value, or its text, names."""
    text = as_text(value)
    if not isinstance(labels[0], str):
        with suppress(ValueError):
            text = as_text(float(text))
    for label in labels:
        if as_text(label if isinstance(label, str) else float(label)) == text:
            return label
    raise ValueError(f"the axis {axis} has no {text}; give one of {inputs.abridge(labels)}")


def format_point(point: Mapping[str, Any]) -> str:
    """Return a cell's labels as text, such as "error.c = 2, steps = 100"."""
    return ", ".join(f"{name} = {as_text(label)}" for name, label in point.items())


@contextmanager
def prefix_errors_with_cell(point: Mapping[str, Any]) -> Iterator[None]:
    """Put the cell's labels before the message of any `ValueError` that the body raises."""
    try:
        yield
    except ValueError as error:
        if point:
            raise ValueError(f"in the cell {format_point(point)}: {error}") from error
        raise
