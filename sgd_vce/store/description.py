"""TODO"""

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

from ..core.arrays import FLOAT64, on_host, precision
from ..core.functions import as_given, fields_of
from ..core.inputs import brief
from ..engine.state import Dynamics
from ..statistics.intervals import Coverage
from ..statistics.statistic import Errors
from ..study import Study
from ..sweeps.grid import MAX_CELLS, Grid, where
from ..sweeps.spec import Named, Spec
from . import fingerprint as code

# SECTION: A spec as JSON: its options, its axes, and each cell's own parameters.

_LARGEST_LISTED = 10_000  # A larger array is described by its hash.


class Entries(dict[str, Any]):
    """What makes one cell, by names such as "error.c". It knows which are at their defaults."""

    defaults: frozenset[str] = frozenset()


class _Borrowed(Entries):
    """A stored cell's entries. Its problem is built only if its key is needed."""

    find_defaults: Callable[[], frozenset[str]]

    @cached_property
    def defaults(self) -> frozenset[str]:  # type: ignore[override]
        return self.find_defaults()


class Description(NamedTuple):
    """The cells go by their labels on the axes. A folder's grid may lack some."""

    options: dict[str, Any]
    axes: dict[str, list]
    cells: dict[tuple, Entries]

    @classmethod
    def of(cls, document: dict[str, Any]) -> "Description":
        options, axes = dict(document), dict(document["axes"])
        first, changes, _ = map(options.pop, ("problem", "cells", "axes"))
        cells = {
            point: Entries((name, x) for name, x in (first | own).items() if x is not None)
            for point, own in zip(product(*axes.values()), changes, strict=True)
            if own is not None
        }
        return cls(options, axes, cells)

    def document(self) -> dict[str, Any]:
        """The first cell in full, and each cell by what it changes."""
        first = next(iter(self.cells.values()))

        def changes(own: Entries | None) -> dict[str, Any] | None:
            if own is None:
                return None
            # Most entries are the very objects that the first cell has.
            changed = {k: x for k, x in own.items() if x is not first.get(k) and x != first.get(k)}
            return changed | dict.fromkeys(sorted(first.keys() - own.keys()))

        cells = [changes(self.cells.get(point)) for point in product(*self.axes.values())]
        return self.options | {"axes": list(self.axes.items()), "problem": first, "cells": cells}

    def points(self, axes: Sequence[str]) -> list[tuple]:
        """Each cell's labels on these axes. Where it has no such axis, its parameter stands in."""
        places = {name: k for k, name in enumerate(self.axes)}
        return [
            tuple(point[places[name]] if name in places else own.get(name) for name in axes)
            for point, own in self.cells.items()
        ]

    def joined(self, new: "Description") -> "Description":
        """The grid that holds both. A cell of both keeps its entries, with the longer horizon."""
        names = list(new.axes | self.axes)
        cells = dict(zip(self.points(names), self.cells.values(), strict=True))
        axes = {name: _labels(self, new, name) for name in names}
        if (count := prod(map(len, axes.values()))) > MAX_CELLS:
            raise ValueError(f"the folder's grid would have {count:,} cells; choose a new folder")
        for point, own in zip(new.points(names), new.cells.values(), strict=True):
            if cells.setdefault(point, own)["steps"] < own["steps"]:
                cells[point] = Entries(cells[point], steps=own["steps"])
        ordered = {x: cells[x] for x in product(*axes.values()) if x in cells}
        both = {name: (self.options.get(name, x), x) for name, x in new.options.items()}
        options = new.options | {name: max(both[name]) for name in ("paths", "theory")}
        options |= {x: sorted(set().union(*both[x])) for x in ("steps", "burn_in", "save_at")}
        return Description(options, axes, ordered)

    def keys(self, reads: Sequence[str], cells: Iterable[int]) -> dict[int, str]:
        """What these cells' work is stored under: the same for any horizon, grid and release.

        Cells may differ only in a function, so a label counts unless it repeats a parameter.
        """

        def key(point: tuple, own: Entries) -> str:
            left_out = own.defaults | {"steps"}
            given = {k: x for k, x in own.items() if k not in left_out and not code.is_code(k)}
            pairs = zip(self.axes, point, strict=True)
            labels = {k: x for k, x in pairs if k in reads or x != own.get(k)}
            return digest(json.dumps([given, labels], sort_keys=True).encode())

        listed = list(self.cells.items())
        return {k: key(*listed[k]) for k in cells}


def digest(content: bytes) -> str:
    return sha256(content).hexdigest()[:24]


def _labels(old: Description, new: Description, axis: str) -> list:
    was, now = (
        each.axes.get(axis) or list(dict.fromkeys(x for (x,) in each.points([axis])))
        for each in (old, new)
    )
    if set(was) <= set(now):
        return now
    labels = list(dict.fromkeys(was + now))
    return labels if len(labels) == len(was) or isinstance(was[0], str) else sorted(labels)


def describe(
    spec: Spec,
    probed_to: int | None = None,
    stored: Description | None = None,
    probes: bool = True,
) -> Description:
    """The spec's description.

    With `probes`, a user's functions are probed at times up to `probed_to`, by default the horizon.
    Of the cells that are `stored`, only a few examples are described again. If those have not
    changed, nor have the others.
    """
    grid, probed_to = spec.grid, probed_to or int(spec.times[-1])
    points, templates = grid.points(), grid.templates.tolist()
    known = _find_known(grid, points, stored) if stored else {}
    listed, by_template = dict[int, Any](), dict[int, Entries]()
    with on_host(), precision(FLOAT64):
        statistics = _of_statistics(spec, listed, probed_to if probes else None)
        for template in {x for cell, x in enumerate(templates) if cell not in known}:
            problem = grid.problem(template)
            entries = by_template[template] = _of_fields(problem, listed)
            entries.update(code.fingerprint(problem, probed_to if probes else None) | statistics)
            entries.defaults |= statistics.defaults

    @cache
    def find_defaults(template: int) -> frozenset[str]:
        return _of_fields(grid.problem(template), listed).defaults | statistics.defaults

    columns = {name: np.array(grid.axes[name].values, float) for name in grid.plain}
    columns = {name: values[grid.positions[name]] for name, values in columns.items()}
    columns |= {"steps": grid.steps, "burn_in": grid.burn_in}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    cells = {}
    for cell, (point, template, row) in enumerate(zip(points, templates, rows, strict=True)):
        if cell in known:
            entries = _Borrowed(known[cell])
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
        "probed_to": probed_to,
        "baseline": [list(pair) for pair in spec.baseline],
    }
    return Description(options, {name: axis.labels for name, axis in grid.axes.items()}, cells)


def _find_known(grid: Grid, points: list[tuple], stored: Description) -> dict[int, Entries]:
    """The stored entries of the cells that need not be described again."""
    if stored.axes.keys() != grid.axes.keys():
        return {}
    by_point = dict(zip(stored.points(list(grid.axes)), stored.cells.values(), strict=True))
    known = {cell: by_point[point] for cell, point in enumerate(points) if point in by_point}
    examples = set(grid.find_examples(np.unique(grid.templates[list(known)]).tolist()))
    return {cell: x for cell, x in known.items() if grid.templates[cell] not in examples}


def _of_statistics(spec: Spec, listed: dict[int, Any], probed_to: int | None) -> Entries:
    """Those that every sweep has, and those with no results, are left out."""
    entries = Entries()
    if spec.study.intervals:  # The rest of that statistic follows from each cell's problem.
        entries.update(described(spec.study._asdict()))
    if asked := tuple(
        x for x in spec.statistics if x.results and type(x) not in (Errors, Coverage)
    ):
        problem = spec.grid.problem(0)
        for each in Dynamics.blank(problem, spec.key, FLOAT64, asked).statistics:
            name = "statistic" if isinstance(each, Named) else type(each).__name__.lower()
            own = _of_fields(each, listed, f"{name}.")
            traced = code.of_statistic(name, each, *problem.dimensions, probed_to)
            entries.update({name: "asked for"} | own | traced)
            entries.defaults |= own.defaults
    return entries


def described(parts: dict[str, Any]) -> Entries:
    return _entries([entry for name, part in parts.items() for entry in _parts(name, part, {})])


def _of_fields(module: Any, listed: dict[int, Any], prefix: str = "") -> Entries:
    return _entries(list(_fields(prefix, module, listed)))


def _entries(found: list[tuple[str, Any, bool]]) -> Entries:
    entries = Entries((name, value) for name, value, _ in found)
    entries.defaults = frozenset(name for name, _, is_default in found if is_default)
    return entries


def _fields(prefix: str, module: Any, listed: dict[int, Any]) -> Iterator[tuple[str, Any, bool]]:
    derived = {x.name for x in dataclasses.fields(module) if x.metadata.get("derived")}
    for field, part in ((k, x) for k, x in fields_of(module).items() if k not in derived):
        own = list(_parts(prefix + field, part, listed))
        is_default = [value for _, value, _ in own] == _default(module.__class__, field)
        yield from ((name, value, is_default or inner) for name, value, inner in own)


@cache
def _default(kind: type, name: str) -> list | None:
    field = next((x for x in dataclasses.fields(kind) if x.name == name), None)
    if field is None or field.default is dataclasses.MISSING:
        return None
    converter = field.metadata.get("converter") or (lambda value: value)
    try:
        return [value for _, value, _ in _parts(name, converter(field.default), {})]
    except ValueError:  # The default only marks the field as left out.
        return None


def _parts(name: str, value: Any, listed: dict[int, Any]) -> Iterator[tuple[str, Any, bool]]:
    """`listed` remembers each array, as the cells share most of theirs."""
    if isinstance(value, np.ndarray) or eqx.is_array_like(value):
        if id(value) not in listed:
            listed[id(value)] = value, _listed(np.asarray(value))
        yield name, listed[id(value)][1], False
    elif isinstance(value, str):
        yield name, value, False
    elif isinstance(value, tuple) and value and all(isinstance(x, str) for x in value):
        yield name, list(value), False
    elif _is_plain_module(given := as_given(value)):
        yield name, type(given).__name__, False
        yield from _fields(f"{name}.", given, listed)
    elif value is not None:
        yield name, "a function" if callable(value) else type(value).__name__, False
        for k, leaf in enumerate(filter(eqx.is_array_like, jax.tree.leaves(value))):
            yield from _parts(f"{name}[{k}]", leaf, listed)


def _is_plain_module(value: Any) -> bool:
    return isinstance(value, eqx.Module) and all(map(eqx.is_array_like, jax.tree.leaves(value)))


def _listed(array: np.ndarray) -> Any:
    if array.size > _LARGEST_LISTED or (array.dtype.kind == "f" and np.isnan(array).any()):
        return {"shape": list(array.shape), "sha256": sha256(array.tobytes()).hexdigest()}
    return array.tolist()


# SECTION: Whether a sweep extends a stored one, or is another experiment.

_FIXED = ("seed", "dtype", "control_variate")
_MEASURED = (*Study._fields, "statistic")  # how the names begin of what no axis can change


class ProbedFunctionWarning(UserWarning):
    """A stored sweep's functions could only be compared with yours at a few sample inputs."""


def conflict(old: Description, new: Description, reads: Collection[str]) -> str | None:
    """The first thing, in words, that keeps the two out of one folder.

    `reads` has the axes that a user's function turns into problems.

    Raises:
        ValueError: if they share no cell, and an edit to a function could not be seen.
    """
    return next(_conflicts(old, new, reads), None)


def difference(old: Description, new: Description) -> str | None:
    """The first thing, in words, that is not the same in both."""
    axes = ({f"the axis {name}": labels for name, labels in x.axes.items()} for x in (old, new))
    order = ({"the list of axes": list(x.axes)} for x in (old, new))
    for pair in order, axes, (old.options, new.options):
        if change := next(_changes(*pair), None):
            return change
    return conflict(old, new, ["steps"])


def warn_if_probed(old: Description, new: Description) -> None:
    tracers = {x.get(code.TRACER, "") for x in old.cells.values() if _has_code(x)}
    if (others := tracers - {code.tracer()}) and any(map(_has_code, new.cells.values())):
        cause = "has no traces of your functions, so they were compared at only 16 points"
        if was := min(others):
            cause = f"was traced with {was}, so your functions were compared at 1040 points"
        message = f"the stored sweep {cause}; if you have edited one, choose a new folder"
        warnings.warn(message, ProbedFunctionWarning, stacklevel=1)


def _has_code(own: Entries) -> bool:
    return any(map(code.is_code, own))


def _conflicts(old: Description, new: Description, reads: Collection[str]) -> Iterator[str]:
    yield from _changes(*({name: x.options[name] for name in _FIXED} for x in (old, new)))
    yield from _of_axes(old, new)
    axes = [name for name in new.axes | old.axes if name != "steps" or name in reads]
    stored, met = dict(zip(old.points(axes), old.cells.values(), strict=True)), False
    for k, (point, own) in enumerate(zip(new.points(axes), new.cells.values(), strict=True)):
        if point in stored:
            cell = f"in the cell {where(dict(zip(axes, point, strict=True)))}, " if k else ""
            yield from (cell + change for change in _of_cell(stored[point], own))
            met = True
    if not met:
        for was, now in _alike(old, new, axes):
            yield from _of_the_rest(was, now, axes, reads)


def _of_axes(old: Description, new: Description) -> Iterator[str]:
    """An axis may come or go, if it is a number that the other sweep holds fixed."""
    nested = old.axes.keys() <= new.axes.keys() or new.axes.keys() <= old.axes.keys()
    for name in old.axes | new.axes:
        kinds = {type(x) for each in (old, new) for (x,) in each.points([name])}
        if name in old.axes and name in new.axes:
            if str in kinds and len(kinds) > 1:
                yield f"the axis {name} was {brief(old.axes[name])}, which has other labels"
        elif not (nested and kinds <= {int, float}):
            yield f"the list of axes was {list(old.axes)} and is now {list(new.axes)}"


def _alike(old: Description, new: Description, axes: list[str]) -> list[tuple]:
    """Pairs of their parts that differ only on the axes with no label in common, or else both."""
    shared = [name for name in axes if set(old.points([name])) & set(new.points([name]))]

    def parts(whole: Description) -> dict[tuple, Description]:
        cells = defaultdict[tuple, dict](dict)
        for labels, (point, own) in zip(whole.points(shared), whole.cells.items(), strict=True):
            cells[labels][point] = own
        return {labels: whole._replace(cells=own) for labels, own in cells.items()}

    was = parts(old)
    return [(was[labels], now) for labels, now in parts(new).items() if labels in was] or [
        (old, new)
    ]


def _of_the_rest(
    old: Description, new: Description, axes: list[str], reads: Collection[str]
) -> Iterator[str]:
    """With no cell in common, the two must agree on what no axis changes."""
    labels = {name: [set(x.points([name])) for x in (old, new)] for name in axes}
    moved = [name for name, (was, now) in labels.items() if not now <= was]
    lone = [name for name in moved if len(labels[name][0]) == 1]
    (was, varied), (now, varies) = map(_first_and_varying, (old, new))
    names = {*was, *now}

    def is_swept(name: str) -> bool:
        part = code.part_of(name)
        return any(
            f"{name}.".replace("[", ".").startswith(f"{axis}.")
            or (axis.startswith(f"{part}.") and now.get(axis) == "a function")
            or axis == part
            for axis in moved
        )

    # Probed values may follow an axis, unless several of its numbers have left them unchanged.
    may_follow = lone or any(isinstance(x, str) for name in moved for (x,) in labels[name][0])
    probes = set(filter(code.is_probe, names))
    free = varied | varies | set(filter(is_swept, names)) | (probes if may_follow else set())

    def repeats_a_label(name: str) -> bool:
        pair = (was.get(name),), (now.get(name),)
        return any(pair in product(*labels[axis]) for axis in moved)

    # Where these differ, nothing tells the effect of an axis from that of an edit.
    doubtful = set()
    if any(name in reads for name in lone):  # The function may make anything of that axis.
        free |= {x for x in names if not x.startswith(_MEASURED)}
        doubtful = {x for x in names - probes if not (is_swept(x) or repeats_a_label(x))}
    elif any(name in reads for name in moved):
        doubtful = {x for x in names if code.part_of(x) and not is_swept(x)}
    if code.incomparable(was.get(code.TRACER), now.get(code.TRACER)):
        doubtful |= probes & was.keys() & now.keys()
    yield from _of_cell(was, now, free)
    if any(_of_cell(was, now, names - doubtful)):
        stored = dict(zip(axes, old.points(axes)[0], strict=True))
        raise ValueError(
            "your functions cannot be compared with the folder's, as the two sweeps share no "
            f"cell; include a stored value on each axis, as in {where(stored)}, or choose a new "
            "folder"
        )


def _first_and_varying(description: Description) -> tuple[Entries, set[str]]:
    first, *rest = description.cells.values()
    return first, {name for own in rest for name in first | own if own.get(name) != first.get(name)}


def _of_cell(old: Entries, new: Entries, free: Collection[str] = ()) -> Iterator[str]:
    """A field that a later release has added makes no difference while it is at its default."""
    if old == new:
        return
    unknown = code.incomparable(old.get(code.TRACER), new.get(code.TRACER))
    skipped = {"steps", code.TRACER, *free, *new.defaults.difference(old)}
    names = [x for x in old | new if x not in skipped and not x.endswith(unknown)]
    yield from _changes(*({name: each.get(name) for name in names} for each in (old, new)))


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in old | new:
        was: Any = old.get(name)
        now: Any = new.get(name)
        if ending := next(filter(name.endswith, code.COMPARISONS), None):
            agree, complaint = code.COMPARISONS[ending]
            if not agree(was, now):
                yield f"{name.removesuffix(ending)} {complaint}"
        elif was != now:
            # Two long lists may differ only where `brief` leaves them out.
            while brief(was) == brief(now) and isinstance(was, list) and len(was) == len(now):
                k = next(k for k in range(len(was)) if was[k] != now[k])
                name, was, now = f"{name}[{k}]", was[k], now[k]
            yield f"{name} was {brief(was)} and is now {brief(now)}"
