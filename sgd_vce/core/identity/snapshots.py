"""Copies of a user's functions, which later assignments to their outer variables do not reach.

Nothing here decides whether two functions are the same. Their traces do.
"""

import copy
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..arrays import copy_with
from ..tables import JITTED
from ..unstable import jitted_like

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_READ_BY_PYTHON = "__builtins__", "__name__", "__package__", "__spec__"


class Frozen:
    """`value`, with its functions' closures and globals as they are now. It copies no data."""

    def __init__(self, value: Any) -> None:
        self.copies: dict[int, tuple[Any, Any]] = {}  # Holding the original keeps its id in use.
        self.variables: list[Any] = []  # the values that it found in closures and globals
        self.value = self._copy(value)

    def _copy(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) not in self.copies:
            self.copies[id(value)] = value, value  # A cycle leads back to the original.
            self.copies[id(value)] = value, self._rebuilt(value)
        return self.copies[id(value)][1]

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            own = _is_users(value.__globals__.get("__name__"))
            return self._function(value, own) if own or value.__closure__ else value
        if isinstance(value, MethodType):
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if type(value) in (partial, jax.tree_util.Partial):
            keywords = value.keywords | self._changes(value.keywords)
            return type(value)(*map(self._copy, (value.func, *value.args)), **keywords)
        if isinstance(value, JITTED | jax.custom_jvp | jax.custom_vjp):
            if not _is_users(getattr(value, "__module__", None)):
                return value
            if isinstance(value, JITTED):
                return jitted_like(value, self._copy(vars(value)["__wrapped__"]))
            return self._object(value, copy_with)
        if isinstance(value, eqx.Module):
            return self._object(value, copy_with)
        return value

    def _changes(self, variables: dict) -> dict:
        copies = {name: self._copy(value) for name, value in variables.items()}
        return {name: value for name, value in copies.items() if value is not variables[name]}

    def _object(self, value: Any, duplicate: Callable) -> Any:
        if changes := self._changes(getattr(value, "__dict__", {})):
            value = duplicate(value)
            vars(value).update(changes)
        return value

    def _function(self, function: FunctionType, own: bool) -> FunctionType:
        """Functions that shared a variable still share it."""
        code, scope = function.__code__, function.__globals__
        if own:
            scope = self.copies.setdefault(id(scope), (scope, _Globals(scope)))[1]
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name == "__class__":  # `super()` needs the class itself.
                continue
            with suppress(ValueError):  # not assigned yet
                cells[id(cell)] = self.copies.setdefault(
                    id(cell), (cell, CellType(cell.cell_contents))
                )
        closure = tuple(cells.get(id(cell), (None, cell))[1] for cell in function.__closure__ or ())
        new = FunctionType(code, scope, function.__name__, None, closure)
        self.copies[id(function)] = function, new
        vars(new).update(vars(function))
        new.__defaults__ = function.__defaults__ and tuple(map(self._copy, function.__defaults__))
        keywords = function.__kwdefaults__
        new.__kwdefaults__ = keywords and keywords | self._changes(keywords)
        for old, cell in cells.values():
            cell.cell_contents = self._variable(old.cell_contents)
        for name in _names(code) if own else ():
            if name in function.__globals__:
                scope[name] = self._variable(function.__globals__[name])
        return new

    def _variable(self, value: Any) -> Any:
        self.variables.append(value)
        return self._copy(value)


class _Unmet(Frozen):
    """It also looks into containers and the user's objects, and views each NumPy array anew."""

    def _rebuilt(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return value.view()
        if type(value) is dict:
            return value | changes if (changes := self._changes(value)) else value
        if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
            if not self._changes(dict(enumerate(value))):
                return value
            return getattr(value, "_make", type(value))(map(self._copy, value))
        if isinstance(value, ModuleType):
            own = _is_users(value.__name__)
            return self._object(value, lambda x: SimpleNamespace(**vars(x))) if own else value
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self._copy(value.__func__))
        if isinstance(value, type):
            helpers = self._find_helpers(value)
            return _ClassView(value, helpers) if helpers else value
        if isinstance(value, SimpleNamespace) or _is_users(type(value).__module__):
            with suppress(TypeError):  # It cannot be copied.
                duplicate = copy_with if isinstance(value, eqx.Module) else copy.copy
                return self.bind_helpers(self._object(value, duplicate))
        return super()._rebuilt(value)

    def _find_helpers(self, cls: type) -> dict[str, Any]:
        """Copies of those members of a user's class that lead to a jitted function."""
        bases = [base for base in reversed(cls.__mro__) if _is_users(base.__module__)]
        members = {name: member for base in bases for name, member in vars(base).items()}
        return {
            name: self._copy(member)
            for name, member in members.items()
            if not name.startswith("__") and _leads_to_jit(getattr(member, "__func__", member))
        }

    def bind_helpers(self, value: Any) -> Any:
        """The object, with such copies in front of its class's own."""
        helpers = self._find_helpers(type(value)) if hasattr(value, "__dict__") else {}
        if helpers:
            value = copy_with(value)
            vars(value).update({k: _bind(x, value, type(value)) for k, x in helpers.items()})
        return value


class _ClassView:
    """A user's class with some members replaced. A subclass would not be the same pytree."""

    def __init__(self, cls: type, members: dict[str, Any]) -> None:
        self._cls = cls
        vars(self).update({name: _bind(member, None, cls) for name, member in members.items()})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cls, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._cls(*arguments, **keywords)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._cls)


def _bind(member: Any, instance: Any, cls: type) -> Any:
    return member.__get__(instance, cls) if hasattr(member, "__get__") else member


def _leads_to_jit(member: Any) -> bool:
    if not callable(member) or isinstance(member, type):
        return False
    return any(isinstance(original, JITTED) for original, _ in Frozen(member).copies.values())


def new_to_jax(value: Any) -> Any:
    """An equal value, whose functions and NumPy arrays JAX has never met.

    JAX remembers the trace of a function that it has jitted or scanned. It remembers a NumPy array
    with the numbers and the precision that it had when it was first converted.
    """
    return _Unmet(value).value


def with_new_helpers(module: eqx.Module) -> Any:
    """An equal module, in which JAX has never met the jitted members of its class."""
    return _Unmet(None).bind_helpers(module)


class _Globals(dict):
    """A name that had no value at the time of the copy is looked up when it is used."""

    def __init__(self, live: dict[str, Any]) -> None:
        super().__init__({name: live[name] for name in _READ_BY_PYTHON if name in live})
        self.live = live

    def __missing__(self, name: str) -> Any:
        return self.live[name]


def _is_users(module: str | None) -> bool:
    name = module or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    package = name.partition(".")[0]
    return not (package in (*sys.builtin_module_names, "sgd_vce") or file.startswith(_LIBRARIES))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
