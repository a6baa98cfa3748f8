"""A spec as JSON, and how two of them differ."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ...core.dtypes import FLOAT64, on_host, precision
from ...core.inputs import brief
from ...model.problem import Problem
from ..grid import where
from ..spec import Spec
from .fingerprint import fingerprint

_LARGEST_LISTED = 10_000  # A larger array is described by its hash.
_PROBED = " at fixed points"
_TOLERANCE = 1e-6  # It lets another machine round otherwise.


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
        "problem": first,
        "cells": [problems[id(cell.problem)] for cell in cells],
    }


def difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """The first thing that has changed, in words."""
    return next(_differences(old, new), None)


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
        if name.endswith(_PROBED):
            if not _agree(was, now):
                yield f"{name.removesuffix(_PROBED)} gives other values{_PROBED}"
        elif was != now:
            # Two long lists may differ only where `brief` leaves them out.
            while brief(was) == brief(now) and isinstance(was, list) and len(was) == len(now):
                k = next(k for k in range(len(was)) if was[k] != now[k])
                name, was, now = f"{name}[{k}]", was[k], now[k]
            yield f"{name} was {brief(was)} and is now {brief(now)}"


def _agree(old: Any, new: Any) -> bool:
    if np.shape(old) != np.shape(new):
        return False
    was, now = np.array(old, float), np.array(new, float)
    scale = np.nan_to_num(abs(was)).max(axis=-1, keepdims=True)
    return bool(np.isclose(was, now, rtol=0, atol=_TOLERANCE * scale, equal_nan=True).all())


def _of_problem(problem: Problem, spec: Spec) -> dict[str, Any]:
    described = dict(entry for name, part in vars(problem).items() for entry in _parts(name, part))
    for name, rows in fingerprint(problem, int(spec.times[-1])).items():
        described[name + _PROBED] = np.where(np.isfinite(rows), rows, np.array(None)).tolist()
    return described


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, eqx.Module):
        yield name, type(value).__name__
        for field, part in vars(value).items():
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
