"""A spec as JSON, and whether a new one extends a stored one or is another experiment.

A `Description` has a sweep's options, its axes, and each cell's `Entries`: the parameters of its
problem under dotted names, and the fingerprints of any code of the user's. A cell's work is stored
under a digest of those parameters.

Two sweeps may share a folder if the cells that both have are the same. If they have no cell in
common, they must agree on everything that no axis changes. Their intervals may differ, if one name
always means one interval.
"""

import dataclasses
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from hashlib import sha256
from itertools import product
from math import prod
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..core.arrays import FLOAT64, on_host, use_precision
from ..core.functions import as_given, get_fields
from ..core.inputs import abridge, as_burn_in, is_share
from ..engine.state import Dynamics
from ..statistics.copies import Bootstrap, HulC, TStatistic
from ..statistics.intervals import Coverage, UsersInterval
from ..statistics.statistic import Errors
from ..sweeps.grid import MAX_CELLS, Grid, format_point
from ..sweeps.spec import Named, Spec
from . import fingerprint
from .fingerprint import TRACER, is_code

_LARGEST_LISTED = 10_000  # A larger array is described by its hash.
_FIXED_OPTIONS = ("seed", "dtype", "control_variate")
_SHARED_BY_INTERVALS = ("level", "contrast")

# An entry's name, its value, and whether its field is at its default.
_Entry = tuple[str, Any, bool]
# Each array that has been described, with its JSON, by its id. The cells share most of theirs.
_Memo = dict[int, tuple[Any, Any]]


class ProbedFunctionWarning(UserWarning):
    """A stored sweep's functions could only be compared with yours at a few sample inputs."""


class Entries(dict[str, Any]):
    """What makes one cell, by names such as "error.c". It knows which are at their defaults."""

    defaults: frozenset[str] = frozenset()


class _StoredEntries(Entries):
    """A stored cell's entries. Its problem is built only if its key is needed."""

    find_defaults: Callable[[], frozenset[str]]

    @cached_property
    def defaults(self) -> frozenset[str]:  # type: ignore[override]
        return self.find_defaults()


class Description(NamedTuple):
    """The cells go by their points, which are their labels. A folder's grid may lack some."""

    options: dict[str, Any]
    axes: dict[str, list]
    cells: dict[tuple, Entries]
    intervals: dict[str, Entries]  # by name

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Description":
        """Read what `to_json` wrote."""
        options = dict(document)
        axes = dict(options.pop("axes"))
        first = dict(options.pop("problem"))
        intervals = options.pop("intervals", None) or _pop_intervals(first)
        cells = {}
        for point, changes in zip(product(*axes.values()), options.pop("cells"), strict=True):
            if changes is not None:
                entries = (first | changes).items()
                cells[point] = Entries((name, x) for name, x in entries if x is not None)
        return cls(options, axes, cells, {name: Entries(x) for name, x in intervals.items()})

    def to_json(self) -> dict[str, Any]:
        """Return the options, the first cell in full, and each cell by what it changes.

        None stands for a cell that the grid lacks, and for an entry that a cell lacks.
        """
        first = next(iter(self.cells.values()))

        def list_changes(cell: Entries | None) -> dict[str, Any] | None:
            if cell is None:
                return None
            # Most entries are the very objects that the first cell has.
            changed = {k: x for k, x in cell.items() if x is not first.get(k) and x != first.get(k)}
            return changed | dict.fromkeys(sorted(first.keys() - cell.keys()))

        cells = [list_changes(self.cells.get(point)) for point in product(*self.axes.values())]
        grid = {"axes": list(self.axes.items()), "problem": first, "cells": cells}
        return self.options | grid | {"intervals": self.intervals}

    def list_points(self, axes: Sequence[str]) -> list[tuple]:
        """Return each cell's labels on these axes. A parameter stands in for an absent axis."""
        places = {name: k for k, name in enumerate(self.axes)}
        return [
            tuple(point[places[name]] if name in places else cell.get(name) for name in axes)
            for point, cell in self.cells.items()
        ]

    def list_labels(self, axis: str) -> list:
        """Return the distinct labels that the cells have on an axis, or else that parameter's."""
        return list(dict.fromkeys(label for (label,) in self.list_points([axis])))

    def index_cells(self, axes: Sequence[str]) -> dict[tuple, Entries]:
        """Return the cells by their labels on these axes."""
        return dict(zip(self.list_points(axes), self.cells.values(), strict=True))

    def join(self, new: "Description") -> "Description":
        """Return the grid that holds both. A shared cell stays, with the longer horizon."""
        names = list(new.axes | self.axes)
        axes = {name: _join_labels(self, new, name) for name in names}
        count = prod(map(len, axes.values()))
        if count > MAX_CELLS:
            raise ValueError(f"the folder's grid would have {count:,} cells; choose a new folder")
        cells = self.index_cells(names)
        for point, cell in new.index_cells(names).items():
            kept = cells.setdefault(point, cell)
            if kept["steps"] < cell["steps"]:
                cells[point] = Entries(kept, steps=cell["steps"])
        ordered = {point: cells[point] for point in product(*axes.values()) if point in cells}

        options = dict(new.options)
        for name in "paths", "theory", "trajectories":
            options[name] = max(options[name], self.options.get(name, 0))
        for name in "steps", "burn_in", "save_at":
            options[name] = sorted({*self.options[name], *options[name]})
        added = {name: x for name, x in new.intervals.items() if name not in self.intervals}
        return Description(options, axes, ordered, self.intervals | added)

    def make_keys(self, function_axes: Sequence[str], cells: Iterable[int]) -> dict[int, str]:
        """Return what these cells' work is stored under, for any horizon, grid and release."""
        # A path's state holds all its intervals, so each list of them has work of its own.
        study: dict[str, Any] = {"intervals": list(self.intervals)} if self.intervals else {}
        for entries in self.intervals.values():
            study |= {name: entries[name] for name in ("level", "batch_size") if name in entries}

        def make_key(point: tuple, cell: Entries) -> str:
            # A later release may add fields, and its traces may differ.
            left_out = cell.defaults | {"steps"}
            given = {k: x for k, x in cell.items() if k not in left_out and not is_code(k)}
            if is_share(cell["burn_in"]):
                given["steps burnt in"] = count_burn_in(cell)
            # Cells may differ only in a function, so a label counts unless it repeats a parameter.
            pairs = zip(self.axes, point, strict=True)
            labels = {axis: x for axis, x in pairs if axis in function_axes or x != cell.get(axis)}
            return digest(json.dumps([given | study, labels], sort_keys=True).encode())

        listed = list(self.cells.items())
        return {cell: make_key(*listed[cell]) for cell in cells}


def _pop_intervals(cell: dict[str, Any]) -> dict[str, dict]:
    """Take the intervals out of a cell's entries, where format 2 has them, and return them."""
    names, level, batch_size = (cell.pop(x, None) for x in ("intervals", "level", "batch_size"))
    intervals = {name: {"level": level} for name in names or ()}
    if batch_size:
        intervals["batch_means"]["batch_size"] = batch_size
    return intervals


def count_burn_in(cell: Entries) -> int:
    """Return the cell's burn-in in steps. Its entry may be a share of the horizon."""
    return as_burn_in(cell["burn_in"], cell["steps"])


def digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:24]


def _join_labels(old: Description, new: Description, axis: str) -> list:
    """Return an axis with the labels of both. Numbers are sorted if neither has them all."""
    old_labels = old.axes.get(axis) or old.list_labels(axis)
    new_labels = new.axes.get(axis) or new.list_labels(axis)
    if set(old_labels) <= set(new_labels):
        return new_labels
    labels = list(dict.fromkeys(old_labels + new_labels))
    if len(labels) == len(old_labels) or isinstance(labels[0], str):
        return labels
    return sorted(labels)


# Describing a spec


def describe(
    spec: Spec,
    probed_to: int | None = None,
    stored: Description | None = None,
    probes: bool = True,
) -> Description:
    """Return the spec's description.

    With `probes`, a user's functions are probed at times up to `probed_to`, by default the horizon.
    Of the cells that are `stored`, only a few examples are described again. If those have not
    changed, nor have the others.
    """
    grid = spec.grid
    probed_to = probed_to or int(spec.times[-1])
    last_probe = probed_to if probes else None
    points, templates = grid.list_points(), grid.templates.tolist()
    known = _find_known(grid, points, stored) if stored else {}
    memo: _Memo = {}
    by_template: dict[int, Entries] = {}
    with on_host(), use_precision(FLOAT64):
        statistics = _describe_statistics(spec, memo, last_probe)
        intervals = _describe_intervals(spec, last_probe)
        for template in {x for cell, x in enumerate(templates) if cell not in known}:
            problem = grid.problem(template)
            entries = by_template[template] = _collect(_walk_fields("", problem, memo))
            entries.update(fingerprint.describe_problem(problem, last_probe) | statistics)
            entries.defaults |= statistics.defaults

    @cache
    def find_defaults(template: int) -> frozenset[str]:
        entries = _collect(_walk_fields("", grid.problem(template), memo))
        return entries.defaults | statistics.defaults

    # A cell differs from its template only in these numbers.
    columns = {x: np.array(grid.axes[x].values, float)[grid.positions[x]] for x in grid.stacked}
    columns |= {"steps": grid.steps, "burn_in": grid.given_burn_in}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    cells = {}
    for cell, (point, template, row) in enumerate(zip(points, templates, rows, strict=True)):
        if cell in known:
            entries = _StoredEntries(known[cell])
            entries.find_defaults = partial(find_defaults, template)
        else:
            entries = Entries(by_template[template])
            entries.defaults = by_template[template].defaults
        entries.update(zip(columns, row, strict=True))
        cells[point] = entries
    options = {
        "steps": np.unique(grid.steps).tolist(),
        "burn_in": np.unique(grid.burn_in).tolist(),
        "seed": int(spec.key[0]) << 32 | int(spec.key[1]),
        "paths": spec.paths,
        "save_at": spec.times.tolist(),
        "dtype": spec.dtype.name,
        "control_variate": spec.control_variate,
        "theory": spec.theory,
        "trajectories": spec.trajectories,
        "probed_to": probed_to,
        "baseline": [list(pair) for pair in spec.baseline],
    }
    axes = {name: axis.labels for name, axis in grid.axes.items()}
    return Description(options, axes, cells, intervals)


def _find_known(grid: Grid, points: list[tuple], stored: Description) -> dict[int, Entries]:
    """Return the stored entries of the cells that need not be described again."""
    if stored.axes.keys() != grid.axes.keys():
        return {}
    by_point = stored.index_cells(list(grid.axes))
    known = {cell: by_point[point] for cell, point in enumerate(points) if point in by_point}
    examples = set(grid.find_examples(np.unique(grid.templates[list(known)]).tolist()))
    return {cell: x for cell, x in known.items() if grid.templates[cell] not in examples}


def _describe_intervals(spec: Spec, probed_to: int | None) -> dict[str, Entries]:
    """Return each interval's entries. The rest of a built-in one follows from each problem."""
    study, problem = spec.study, spec.grid.problem(0)
    shared = describe_parts({name: getattr(study, name) for name in _SHARED_BY_INTERVALS})
    intervals = {name: Entries(shared) for name in study.intervals}
    if study.batch_size:
        intervals["batch_means"]["batch_size"] = study.batch_size
    for interval in (y for x in spec.statistics if isinstance(x, Coverage) for y in x.intervals):
        if not isinstance(interval, UsersInterval | Bootstrap | TStatistic | HulC):
            continue
        name, entries = interval.name, intervals[interval.name]
        fields = _collect(_walk_fields(f"{name}.", getattr(interval, "given", interval), {}))
        entries.update(fields)
        entries.defaults = fields.defaults
        if isinstance(interval, UsersInterval):
            alone = Coverage((interval,), (name,), study.level, study.contrast)
            (pinned,) = Dynamics.blank(problem, spec.key, FLOAT64, (alone,)).statistics
            subject = f'the interval "{name}"'
            entries |= fingerprint.describe_statistic(
                subject, pinned, *problem.dimensions, probed_to
            )
    return intervals


def _describe_statistics(spec: Spec, memo: _Memo, probed_to: int | None) -> Entries:
    """Return the entries of a user's statistics that have results."""
    entries = Entries()
    asked = tuple(x for x in spec.statistics if x.results and type(x) not in (Errors, Coverage))
    if not asked:
        return entries
    problem = spec.grid.problem(0)
    for statistic in Dynamics.blank(problem, spec.key, FLOAT64, asked).statistics:
        name = "statistic" if isinstance(statistic, Named) else type(statistic).__name__.lower()
        fields = _collect(_walk_fields(f"{name}.", statistic, memo))
        code = fingerprint.describe_statistic(name, statistic, problem.p, problem.q, probed_to)
        entries.update({name: "asked for"} | fields | code)
        entries.defaults |= fields.defaults
    return entries


def describe_parts(parts: dict[str, Any]) -> Entries:
    """Return the entries of these values, under their names."""
    return _collect(entry for name, part in parts.items() for entry in _walk(name, part, {}))


def _collect(walked: Iterable[_Entry]) -> Entries:
    listed = list(walked)
    entries = Entries((name, value) for name, value, _ in listed)
    entries.defaults = frozenset(name for name, _, is_default in listed if is_default)
    return entries


def _walk(name: str, value: Any, memo: _Memo) -> Iterator[_Entry]:
    """Yield the entries of a value, and of all that is in it."""
    if isinstance(value, np.ndarray) or eqx.is_array_like(value):
        if id(value) not in memo:  # The memo holds the array too, so that its id is not reused.
            memo[id(value)] = value, _describe_array(np.asarray(value))
        yield name, memo[id(value)][1], False
    elif isinstance(value, str):
        yield name, value, False
    elif isinstance(value, tuple) and value and all(isinstance(x, str) for x in value):
        yield name, list(value), False
    elif value is not None:
        given = as_given(value)
        if isinstance(given, eqx.Module) and all(map(eqx.is_array_like, jax.tree.leaves(given))):
            yield name, type(given).__name__, False
            yield from _walk_fields(f"{name}.", given, memo)
        else:  # Any other pytree has its arrays numbered.
            yield name, "a function" if callable(value) else type(value).__name__, False
            for k, leaf in enumerate(filter(eqx.is_array_like, jax.tree.leaves(value))):
                yield from _walk(f"{name}[{k}]", leaf, memo)


def _walk_fields(prefix: str, module: Any, memo: _Memo) -> Iterator[_Entry]:
    """Yield the entries of a module's fields, but for those that follow from the others."""
    derived = {x.name for x in dataclasses.fields(module) if x.metadata.get("derived")}
    for field, part in get_fields(module).items():
        if field in derived:
            continue
        entries = list(_walk(prefix + field, part, memo))
        values = [value for _, value, _ in entries]
        is_all_default = values == _describe_default(module.__class__, field)
        for name, value, is_default in entries:
            yield name, value, is_all_default or is_default


@cache
def _describe_default(kind: type, name: str) -> list | None:
    """Return the values of the entries of a field at its default, or None if it has none."""
    field = next((x for x in dataclasses.fields(kind) if x.name == name), None)
    if field is None or field.default is dataclasses.MISSING:
        return None
    convert = field.metadata.get("converter") or (lambda value: value)
    try:
        return [value for _, value, _ in _walk(name, convert(field.default), {})]
    except ValueError:  # The default only marks the field as left out.
        return None


def _describe_array(array: np.ndarray) -> Any:
    """Return an array as lists, or as its hash if it is large or has NaN, which equals nothing."""
    if array.size > _LARGEST_LISTED or (array.dtype.kind == "f" and np.isnan(array).any()):
        return {"shape": list(array.shape), "sha256": sha256(array.tobytes()).hexdigest()}
    return array.tolist()


# Comparing two descriptions. Each `_compare` function yields the differences, in words.


def find_conflict(old: Description, new: Description, function_axes: Collection[str]) -> str | None:
    """Return the first thing, in words, that keeps the two out of one folder, or else None.

    `function_axes` has the axes that a user's function turns into problems.

    Raises:
        ValueError: if they share no cell, and an edit to a function could not be seen.
    """
    return next(_compare_sweeps(old, new, function_axes), None)


def find_difference(old: Description, new: Description) -> str | None:
    """Return the first thing, in words, that is not the same in both, or else None."""

    def list_settings(description: Description) -> dict[str, Any]:
        axes = {f"the axis {name}": labels for name, labels in description.axes.items()}
        lists = {"the list of axes": [*description.axes], "intervals": [*description.intervals]}
        return lists | axes | description.options

    old_settings, new_settings = list_settings(old), list_settings(new)
    change = next(_compare_named(old_settings, new_settings, old_settings | new_settings), None)
    return change or find_conflict(old, new, ["steps"])


def warn_if_probed(old: Description, new: Description) -> None:
    """Warn if the folder's functions were traced by other versions, or not at all."""
    intervals = (x for name, x in old.intervals.items() if name in new.intervals)
    tracers = {x.get(TRACER, "") for x in (*old.cells.values(), *intervals) if _has_code(x)}
    others = tracers - {fingerprint.tracer()}
    if not others or not any(map(_has_code, (*new.cells.values(), *new.intervals.values()))):
        return
    cause = f"was traced with {min(others)}, so your functions were compared at 1040 points"
    if "" in others:
        cause = "has no traces of your functions, so they were compared at only 16 points"
    message = f"the stored sweep {cause}; if you have edited one, choose a new folder"
    warnings.warn(message, ProbedFunctionWarning, stacklevel=1)


def _has_code(cell: Entries) -> bool:
    return any(map(is_code, cell))


def _compare_sweeps(
    old: Description, new: Description, function_axes: Collection[str]
) -> Iterator[str]:
    yield from _compare_named(old.options, new.options, _FIXED_OPTIONS)
    for (name, before), (other, after) in product(old.intervals.items(), new.intervals.items()):
        yield from _compare_named(before, after, _SHARED_BY_INTERVALS)
        if name == other:
            yield from _compare_cells(before, after)
    yield from _compare_axes(old, new)
    # A horizon may grow, unless a user's function builds the problem from it.
    axes = [name for name in new.axes | old.axes if name != "steps" or name in function_axes]
    stored = old.index_cells(axes)
    share_a_cell = False
    for k, (point, cell) in enumerate(zip(new.list_points(axes), new.cells.values(), strict=True)):
        if point in stored:
            share_a_cell = True
            for change in _compare_cells(stored[point], cell):
                labels = format_point(dict(zip(axes, point, strict=True)))
                yield f"in the cell {labels}, {change}" if k else change
    if not share_a_cell:
        for old_slice, new_slice in _pair_slices(old, new, axes):
            yield from _compare_disjoint(old_slice, new_slice, axes, function_axes)


def _compare_axes(old: Description, new: Description) -> Iterator[str]:
    """Yield what is wrong with the axes. One may come or go, if the other sweep holds it fixed."""
    is_nested = old.axes.keys() <= new.axes.keys() or new.axes.keys() <= old.axes.keys()
    for name in old.axes | new.axes:
        kinds = {type(x) for (x,) in old.list_points([name]) + new.list_points([name])}
        if name in old.axes and name in new.axes:
            if str in kinds and len(kinds) > 1:
                yield f"the axis {name} was {abridge(old.axes[name])}, which has other labels"
        elif not (is_nested and kinds <= {int, float}):
            yield f"the list of axes was {list(old.axes)} and is now {list(new.axes)}"


def _pair_slices(old: Description, new: Description, axes: list[str]) -> list[tuple]:
    """Return pairs of an old and a new slice of the grid, or the whole grids if there are none.

    The slices of a pair have the same labels on every axis on which the sweeps share a label.
    """
    shared = [name for name in axes if set(old.list_labels(name)) & set(new.list_labels(name))]

    def cut(whole: Description) -> dict[tuple, Description]:
        slices = defaultdict[tuple, dict](dict)
        for labels, point in zip(whole.list_points(shared), whole.cells, strict=True):
            slices[labels][point] = whole.cells[point]
        return {labels: whole._replace(cells=cells) for labels, cells in slices.items()}

    old_slices = cut(old)
    pairs = [(old_slices[labels], x) for labels, x in cut(new).items() if labels in old_slices]
    return pairs or [(old, new)]


def _compare_disjoint(
    old: Description, new: Description, axes: list[str], function_axes: Collection[str]
) -> Iterator[str]:
    """Compare the first cells of two sweeps that share none, apart from what an axis may change."""
    old_labels = {axis: set(old.list_labels(axis)) for axis in axes}
    new_labels = {axis: set(new.list_labels(axis)) for axis in axes}
    moved = [axis for axis in axes if not new_labels[axis] <= old_labels[axis]]
    # With only one stored value, the folder does not show what the axis changes.
    lone = [axis for axis in moved if len(old_labels[axis]) == 1]
    old_cell, old_varying = _find_varying(old)
    new_cell, new_varying = _find_varying(new)
    names = {*old_cell, *new_cell}
    probes = set(filter(fingerprint.is_probe, names))
    swept = {name for name in names if any(_is_set_by(axis, name, new_cell) for axis in moved)}

    # The free entries may differ.
    free = old_varying | new_varying | swept
    # Probed values may follow an axis, unless several of its numbers have left them unchanged.
    if lone or any(isinstance(label, str) for axis in moved for label in old_labels[axis]):
        free |= probes

    def repeats_label(name: str) -> bool:
        pair = old_cell.get(name), new_cell.get(name)
        return any(pair in product(old_labels[axis], new_labels[axis]) for axis in moved)

    # Where the doubtful entries differ, nothing tells the effect of an axis from that of an edit.
    doubtful = set()
    if any(axis in function_axes for axis in lone):  # The function may make anything of that axis.
        free |= {name for name in names if not name.startswith("statistic")}
        doubtful = {name for name in names - probes - swept if not repeats_label(name)}
    elif any(axis in function_axes for axis in moved):
        doubtful = set(filter(fingerprint.find_traced_part, names - swept))
    if fingerprint.list_incomparable(old_cell, new_cell):
        doubtful |= probes & old_cell.keys() & new_cell.keys()

    yield from _compare_cells(old_cell, new_cell, free)
    if any(_compare_cells(old_cell, new_cell, names - doubtful)):
        stored = dict(zip(axes, old.list_points(axes)[0], strict=True))
        raise ValueError(
            "your functions cannot be compared with the folder's, as the two sweeps share no "
            f"cell; include a stored value on each axis, as in {format_point(stored)}, "
            "or choose a new folder"
        )


def _is_set_by(axis: str, name: str, cell: Entries) -> bool:
    """Whether the entry is within what the axis sets, or is a trace of code that the axis sets."""
    part = fingerprint.find_traced_part(name)
    is_within = f"{name}.".replace("[", ".").startswith(f"{axis}.")
    sets_function = axis.startswith(f"{part}.") and cell.get(axis) == "a function"
    return is_within or sets_function or axis == part


def _find_varying(description: Description) -> tuple[Entries, set[str]]:
    """Return the first cell, and the names of the entries in which any other differs from it."""
    first, *others = description.cells.values()
    return first, {x for cell in others for x in first | cell if cell.get(x) != first.get(x)}


def _compare_cells(old: Entries, new: Entries, free: Collection[str] = ()) -> Iterator[str]:
    if old == new:
        return
    incomparable = fingerprint.list_incomparable(old, new)
    # A field that a later release has added makes no difference while it is at its default.
    skipped = {"steps", TRACER, *free, *new.defaults.difference(old)}
    names = [x for x in old | new if x not in skipped and not x.endswith(incomparable)]
    yield from _compare_named(old, new, names)


def _compare_named(old: dict, new: dict, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        ending = next(filter(name.endswith, fingerprint.COMPARISONS), None)
        if ending:
            is_same, complaint = fingerprint.COMPARISONS[ending]
            if not is_same(old.get(name), new.get(name)):
                yield f"{name.removesuffix(ending)} {complaint}"
        elif old.get(name) != new.get(name):
            yield _explain_change(name, old.get(name), new.get(name))


def _explain_change(name: str, old: Any, new: Any) -> str:
    # Two long lists may differ only where `abridge` leaves them out.
    while abridge(old) == abridge(new) and isinstance(old, list) and len(old) == len(new):
        k = next(k for k in range(len(old)) if old[k] != new[k])
        name, old, new = f"{name}[{k}]", old[k], new[k]
    return f"{name} was {abridge(old)} and is now {abridge(new)}"
