"""An axis of a sweep, and the labels of its values."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from itertools import islice
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np

from ..core import inputs
from ..core.identity import as_given
from ..theory.chains.evolution import MAX_HORIZON

MAX_CELLS = 100_000
HORIZON_AXES = ("steps", "burn_in")


class Axis(NamedTuple):
    values: list
    labels: list  # numbers where the values are, and otherwise text

    def holds_numbers(self) -> bool:
        return _are_numbers(self.values)


def _are_numbers(values: list) -> bool:
    return all(type(_unwrapped(x)) in (int, float) for x in values)


def match_labels(labels: list, stored: Iterable) -> list:
    """Each float gives way to a stored one that prints alike, unless that would join two."""
    known = dict.fromkeys(x for x in stored if isinstance(x, float))
    alike, counts = {as_text(x): x for x in known}, Counter(map(as_text, labels))
    return [
        alike.get(as_text(x), x)
        if isinstance(x, float) and x not in known and counts[as_text(x)] == 1
        else x
        for x in labels
    ]


def label_on(axis: str, labels: list, value: Any) -> Any:
    """The label of an axis that a value, or its text, names."""
    text = as_text(value)
    with suppress(ValueError):
        text = text if isinstance(labels[0], str) else as_text(float(text))
    for label in labels:
        if as_text(label if isinstance(label, str) else float(label)) == text:
            return label
    raise ValueError(f"the axis {axis} has no {text}; give one of {inputs.brief(labels)}")


def where(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {as_text(label)}" for name, label in point.items())


@contextmanager
def naming_cell(point: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if point:
            raise ValueError(f"in the cell {where(point)}: {error}") from error
        raise


def list_values(name: str, listed: Any) -> Any:
    """The values with a length, so that too many are refused before any is looked at."""
    if np.iterable(listed) and not isinstance(listed, Sized):
        listed = list(islice(listed, MAX_CELLS + 1))
        if len(listed) > MAX_CELLS:
            raise ValueError(f"the axis {name} has over {MAX_CELLS:,} values; shorten it")
    if isinstance(listed, str) or not np.iterable(listed) or not length_hint(listed):
        raise ValueError(f"the axis {name} is {inputs.brief(listed)}; give a list of values")
    return listed


def make_axis(name: str, listed: Any) -> Axis:
    values = list(_unwrapped(listed))
    labels: list
    if name in HORIZON_AXES:
        if isinstance(listed, Mapping):
            raise ValueError(f"the axis {name} is labelled by its numbers; give a list of them")
        labels = values = [inputs.whole_number(name, x, 0, MAX_HORIZON) for x in values]
    elif isinstance(listed, Mapping):
        labels, values = [str(label) for label in listed], list(listed.values())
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


def _unwrapped(value: Any) -> Any:
    return np.asarray(value).tolist() if hasattr(value, "shape") else value


def as_text(value: Any) -> str:
    """A value as it labels an axis: 0.6, [1, 2], HarmonicGain(c=2), or a file's harmonic(c=2)."""
    value = _unwrapped(as_given(value))
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, tuple) and hasattr(value, "update"):  # an optax transformation
        return getattr(value.update, "__qualname__", "optax").partition(".")[0]
    if isinstance(value, list | tuple):
        entries = [*map(as_text, value[:4]), *["..."] * (len(value) > 4)]
        return f"[{', '.join(entries)}]"
    if dataclasses.is_dataclass(value) and not hasattr(value, "function"):
        names = (field.name for field in dataclasses.fields(value) if field.repr or field.init)
        fields = {name: getattr(value, name) for name in names}
        if np.array_equal(fields.get("loading", 0), 1):
            del fields["loading"]
        if np.array_equal(fields.get("offset", 1), 0):
            del fields["offset"]
        return as_text({"kind": type(value).__name__} | fields)
    if isinstance(value, dict):
        given = [f"{k}={as_text(x)}" for k, x in value.items() if k != "kind" and x is not None]
        kind, arguments = value.get("kind", ""), ", ".join(given)
        return f"{kind}({arguments})" if kind and arguments else str(kind or arguments)
    if inner := getattr(value, "func", None) or getattr(value, "function", None):
        return as_text(inner)
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)
