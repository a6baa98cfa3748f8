"""A spec as JSON: its options, its axes, and each cell's own parameters."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from hashlib import sha256
from itertools import product
from math import prod
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..core.dtypes import FLOAT64, on_host, precision
from ..core.identity import as_given, fields_of
from ..engine.state import Dynamics
from ..statistics.errors import Errors
from ..statistics.intervals.coverage import Coverage
from ..sweeps.custom import Named
from ..sweeps.grid import Grid
from ..sweeps.labels import MAX_CELLS
from ..sweeps.spec import Spec
from . import fingerprint as code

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
