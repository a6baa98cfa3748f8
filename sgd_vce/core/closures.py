"""The outer variables of a user's function, which JAX bakes into programs and caches."""

import copy
import sys
import sysconfig
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .dtypes import default_dtype

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@dataclass(frozen=True)
class Pinned:
    """A function that differs from itself once a variable that it reads has changed.

    Otherwise a notebook that changes `ridge` and builds its model again would get old results.
    """

    function: Callable
    constants: tuple[Hashable, ...]
    bound: int = 0  # leading arguments that come from a `Partial`

    @classmethod
    def of(cls, function: Callable, bound: int = 0) -> "Pinned":
        constants: list[Hashable] = []

        def note(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                constants.append(hash((value.shape, value.tobytes())))
            else:
                constants.append(_Identity(value) if isinstance(value, jax.Array) else value)
            return value

        _Walk(note)(function)
        return cls(function, tuple(constants), bound)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # Outside `jit` those are NumPy arrays, which a traced number cannot index.
        own, keywords = jax.tree.map(_as_jax, (arguments[: self.bound], keywords))
        arguments = own + arguments[self.bound :]
        if default_dtype() != np.float64:
            return self.function(*arguments, **keywords)
        # JAX remembers each NumPy array at the precision in which it first met it, and fails
        # when x64 has been switched since. It has never met a new view.
        viewed = _Walk(lambda x: x.view() if isinstance(x, np.ndarray) else x)(self.function)
        return viewed(*arguments, **keywords)


def _as_jax(value: Any) -> Any:
    return jnp.asarray(value.view()) if isinstance(value, np.ndarray) else value


@dataclass(frozen=True, eq=False)
class _Identity:
    """A JAX array cannot change. Holding it keeps its address from being used again."""

    array: jax.Array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.array is other.array

    def __hash__(self) -> int:
        return id(self.array)


class _Walk:
    """Map the constants that a value reaches, outside libraries. Copy only what changes."""

    def __init__(self, change: Callable[[Any], Any]) -> None:
        self.change = change
        self.seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, int | float | str | np.generic | np.ndarray | jax.Array):
            return self.change(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, value  # A cycle leads back to the original.
            self.seen[id(value)] = value, self._rebuilt(value)
        return self.seen[id(value)][1]

    def _changes(self, variables: dict) -> dict:
        mapped = {name: self(value) for name, value in variables.items()}
        return {name: value for name, value in mapped.items() if value is not variables[name]}

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value) if _is_users(value.__module__) else value
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), self(value.__self__))
        if isinstance(value, partial):
            return partial(self(value.func), *self(value.args), **self(value.keywords))
        if type(value) is dict:
            return value | changes if (changes := self._changes(value)) else value
        if isinstance(value, tuple | list):
            # A list of integers is a tally more often than a constant.
            tally = isinstance(value, list) and all(isinstance(entry, int) for entry in value)
            if tally or not self._changes(dict(enumerate(value))):
                return value
            return getattr(value, "_make", type(value))(map(self, value))
        owner = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
        own = isinstance(value, SimpleNamespace) or _is_users(owner)
        if own and (changes := self._changes(getattr(value, "__dict__", {}))):
            value = (
                SimpleNamespace(**vars(value)) if type(value) is ModuleType else copy.copy(value)
            )
            vars(value).update(changes)
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
        self.change(code)
        contents = {}
        for position, cell in enumerate(cells):
            with suppress(ValueError):  # not assigned yet
                contents[position] = cell.cell_contents
        enclosed, defaults = self._changes(contents), self(function.__defaults__)
        outer = self._changes({name: scope[name] for name in _names(code) if name in scope})
        if not (enclosed or outer or defaults is not function.__defaults__):
            return function
        cells = tuple(CellType(enclosed[i]) if i in enclosed else c for i, c in enumerate(cells))
        rebuilt = FunctionType(code, scope | outer if outer else scope, None, defaults, cells)
        rebuilt.__kwdefaults__ = self(function.__kwdefaults__)
        return rebuilt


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
