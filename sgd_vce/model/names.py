"""Dotted names, such as "error.c", by which a sweep and `tune` reach into a problem.

Each word is a part's field, a dict's key, a tuple's index, or an argument that a `Partial` holds.
A part that only wraps a function is passed through, so "step_size.rate" is that function's `rate`.
"""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import equinox as eqx
from jax.tree_util import Partial

from ..core.arrays import copy_with
from ..core.functions import as_given
from .plug_in import PlugInModel


def get_value(component: Any, name: str) -> Any:
    """Return the value at a dotted name, or None if there is none."""
    while name and component is not None:
        fields = _list_fields(component)
        field, name = _split(component, fields, name)
        component = fields.get(field)
    return component


def is_numeric(value: Any) -> bool:
    """Whether a value is a number, an array, or a list or a tuple of numbers."""
    if type(value) in (list, tuple):
        return bool(value) and all(is_numeric(x) and not getattr(x, "ndim", 0) for x in value)
    return eqx.is_array_like(value) and not isinstance(value, bool)


def list_numbers(component: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of each number and array in the component."""
    fields = _list_fields(component)
    for field, value in fields.items():
        if is_numeric(value):
            yield prefix + field
        else:
            yield from list_numbers(value, prefix if _is_wrapper(fields) else f"{prefix}{field}.")


def apply_changes(component: Any, changes: dict[str, Any], prefix: str = "") -> Any:
    """Return the component with new values at dotted names. Its checks run again."""
    component = as_given(component)
    fields = _list_fields(component)
    arguments = {}
    nested = defaultdict[str, dict[str, Any]](dict)
    for name, value in changes.items():
        field, rest = _split(component, fields, name)
        if field not in fields:
            owner = type(component).__name__ if fields else prefix[:-1]
            choices = ", ".join(prefix + known for known in fields) or prefix[:-1]
            raise ValueError(f"{prefix}{name} is not a part of {owner}; sweep one of {choices}")
        if rest:
            nested[field][rest] = value
        else:
            arguments[field] = value
    # A dotted name applies to the new whole part, if there is one.
    for field, its_changes in nested.items():
        part = arguments.get(field, fields[field])
        arguments[field] = apply_changes(part, its_changes, f"{prefix}{field}.")
    return _rebuild(component, fields, arguments) if arguments else component


def _list_fields(component: Any) -> dict[str, Any]:
    """Return what a name's next word can reach in the component."""
    component = as_given(component)
    if isinstance(component, PlugInModel):  # Its fields are not its arguments.
        return _list_arguments(component)
    if dataclasses.is_dataclass(component):
        names = (field.name for field in dataclasses.fields(component) if field.init)
        return {name: getattr(component, name) for name in names}
    if isinstance(component, Partial):
        positional = zip(_name_positions(component), component.args, strict=False)
        return dict(positional) | component.keywords
    if isinstance(component, dict):
        return {str(key): value for key, value in component.items()}
    if isinstance(component, tuple | list):
        words = getattr(component, "_fields", range(len(component)))
        return dict(zip(map(str, words), component, strict=True))
    return {}


def _list_arguments(component: Any) -> dict[str, Any]:
    """Return those arguments of the component's constructor that it keeps as attributes."""
    parameters = inspect.signature(type(component)).parameters
    return {name: getattr(component, name) for name in parameters if hasattr(component, name)}


def _name_positions(function: Partial) -> list[str]:
    """Return the names of a `Partial`'s positional arguments, or for nameless ones their places."""
    names = []
    with suppress(ValueError):  # A compiled function may have no signature.
        parameters = inspect.signature(function.func).parameters.values()
        names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [names[k] if k < len(names) else str(k) for k in range(len(function.args))]


def _is_wrapper(fields: dict[str, Any]) -> bool:
    return list(fields) == ["function"]


def _split(component: Any, fields: dict[str, Any], name: str) -> tuple[str, str]:
    """Return the field that a name begins with, and the rest of the name."""
    component = as_given(component)
    if isinstance(component, Partial):  # Its attributes will do too, as in "args.0".
        field, _, rest = name.removeprefix("args.").removeprefix("keywords.").partition(".")
        by_place = {str(k): known for k, known in enumerate(_name_positions(component))}
        return by_place.get(field, field), rest
    if _is_wrapper(fields) and get_value(fields["function"], name) is not None:
        return "function", name
    field, _, rest = name.partition(".")
    return field, rest


def _rebuild(component: Any, fields: dict[str, Any], changes: dict[str, Any]) -> Any:
    """Return a component of the same kind, with new values for some of its fields."""
    fields = fields | changes
    values = list(fields.values())
    if isinstance(component, Partial):
        keywords = {name: fields[name] for name in component.keywords}
        return Partial(component.func, *values[: len(component.args)], **keywords)
    if isinstance(component, dict):
        return dict(zip(component, values, strict=True))
    if isinstance(component, tuple | list):
        return getattr(component, "_make", type(component))(values)
    # A user's constructor may take only some fields, and work out the rest.
    parameters = inspect.signature(type(component)).parameters
    if changes.keys() <= parameters.keys() <= fields.keys():
        fields = {name: fields[name] for name in parameters}
    changed = type(component)(**fields)
    # A gain from `linearise` knows M and ν*, which need not be arguments of its constructor.
    if getattr(component, "_origin", None) is None:
        return changed
    loading = changed.loading if "loading" in fields else component.loading
    return copy_with(changed, _origin=component._origin, loading=loading)
