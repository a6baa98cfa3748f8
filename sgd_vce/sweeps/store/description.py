"""A spec as JSON, and how two of them differ."""

import operator
import warnings
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ...core.dtypes import FLOAT64, on_host, precision
from ...core.identity import as_given, fields_of
from ...core.inputs import brief
from ...model.problem import Problem
from ..grid import where
from ..spec import Spec
from . import fingerprint as code

_LARGEST_LISTED = 10_000  # A larger array is described by its hash.
# Release 0.1 had no such entries, so its folders match only if the defaults are left out.
_UNSTATED = ("step_size.offset", 0), ("method", "SGD")
_TRACER = "traced_with"
_OF_CODE: dict[str, tuple[Callable[[Any, Any], bool], str]] = {
    code.FEW_POINTS: (code.values_agree, "gives other values at fixed points"),
    code.MANY_POINTS: (code.values_agree, "gives other values at fixed points"),
    code.OPERATIONS: (operator.eq, "has a function that computes something else"),
    code.CONSTANTS: (code.constants_agree, "has a function that reads other numbers"),
    code.ARRAYS: (code.arrays_agree, "has a function that reads other numbers"),
}


class ProbedFunctionWarning(UserWarning):
    """A stored sweep has no traces that can be compared, so its functions were only probed."""


def describe(spec: Spec) -> dict[str, Any]:
    """The first cell in full, and each cell by what it changes."""
    cells, problems = spec.grid.cells, {}
    with on_host(), precision(FLOAT64):
        first = _of_problem(cells[0].problem, spec)
        for cell in cells:
            if id(cell.problem) not in problems:
                own = dict.fromkeys(first) | _of_problem(cell.problem, spec)
                problems[id(cell.problem)] = {k: x for k, x in own.items() if x != first.get(k)}
    return {
        "axes": [[name, axis.labels] for name, axis in spec.grid.axes.items()],
        "steps": sorted({cell.steps for cell in cells}),
        "burn_in": sorted({cell.burn_in for cell in cells}),
        "seed": int(spec.key[0]) << 32 | int(spec.key[1]),
        "paths": spec.paths,
        "save_at": spec.times.tolist(),
        "dtype": spec.dtype.name,
        "control_variate": spec.control_variate,
        "theory": spec.theory,
        _TRACER: code.tracer(),
        "problem": first,
        "cells": [problems[id(cell.problem)] for cell in cells],
    }


def difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """The first thing that has changed, in words."""
    unknown: tuple[str, ...] = ()
    if _TRACER not in old:
        unknown = code.OPERATIONS, code.CONSTANTS, code.ARRAYS, code.MANY_POINTS
        cause = "has no traces of your functions, so they were compared at only 16 points"
    elif old[_TRACER] != new[_TRACER]:
        unknown = code.OPERATIONS, code.CONSTANTS
        cause = f"was traced with {old[_TRACER]}, so your functions were compared at 1040 points"
    change = next(_differences(_without(unknown, old), _without(unknown, new)), None)
    names = (name for problem in (new["problem"], *new["cells"]) for name in problem)
    if change is None and unknown and any(name.endswith(code.FEW_POINTS) for name in names):
        message = f"the stored sweep {cause}; if you have edited one, choose a new folder"
        warnings.warn(message, ProbedFunctionWarning, stacklevel=1)
    return change


def _without(endings: tuple[str, ...], description: dict[str, Any]) -> dict[str, Any]:
    def kept(problem: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in problem.items() if not name.endswith(endings)}

    rest = {name: x for name, x in description.items() if name != _TRACER}
    return rest | {"problem": kept(rest["problem"]), "cells": list(map(kept, rest["cells"]))}


def _differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    before, now = dict(old["axes"]), dict(new["axes"])
    yield from _changes({"the list of axes": list(before)}, {"the list of axes": list(now)})
    yield from (f"the axis {change}" for change in _changes(before, now))
    yield from _changes(
        *({k: x[k] for k in new if k not in ("problem", "cells")} for x in (old, new))
    )
    yield from _changes(old["problem"], new["problem"])
    shape = [len(labels) for labels in now.values()]
    for index, was, own in zip(np.ndindex(*shape), old["cells"], new["cells"], strict=True):
        if was != own:
            point = {name: now[name][k] for name, k in zip(now, index, strict=True)}
            changes = _changes(old["problem"] | was, new["problem"] | own)
            yield from (f"in the cell {where(point)}, {change}" for change in changes)


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in old | new:
        was: Any = old.get(name)
        now: Any = new.get(name)
        if ending := next(filter(name.endswith, _OF_CODE), None):
            agree, complaint = _OF_CODE[ending]
            if not agree(was, now):
                yield f"{name.removesuffix(ending)} {complaint}"
        elif was != now:
            # Two long lists may differ only where `brief` leaves them out.
            while brief(was) == brief(now) and isinstance(was, list) and len(was) == len(now):
                k = next(k for k in range(len(was)) if was[k] != now[k])
                name, was, now = f"{name}[{k}]", was[k], now[k]
            yield f"{name} was {brief(was)} and is now {brief(now)}"


def _of_problem(problem: Problem, spec: Spec) -> dict[str, Any]:
    described = dict(entry for name, part in vars(problem).items() for entry in _parts(name, part))
    described = {name: x for name, x in described.items() if (name, x) not in _UNSTATED}
    return described | code.fingerprint(problem, int(spec.times[-1]))


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    given = as_given(value)
    if isinstance(given, eqx.Module) and all(map(eqx.is_array_like, jax.tree.leaves(given))):
        yield name, type(given).__name__
        for field, part in fields_of(given).items():
            yield from _parts(f"{name}.{field}", part)
    elif eqx.is_array_like(value):
        array = np.asarray(value)
        digest = sha256(array.tobytes()).hexdigest() if array.size > _LARGEST_LISTED else None
        yield name, {"shape": list(array.shape), "sha256": digest} if digest else array.tolist()
    elif isinstance(value, str):
        yield name, value
    elif value is not None:
        yield name, "a function" if callable(value) else type(value).__name__
        for k, leaf in enumerate(filter(eqx.is_array_like, jax.tree.leaves(value))):
            yield from _parts(f"{name}[{k}]", leaf)
