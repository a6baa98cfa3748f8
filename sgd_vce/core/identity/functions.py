"""A user's callable as a pytree."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import equinox as eqx
import jax
from jax.tree_util import Partial

from ..arrays import Module
from .code import Code, as_jax
from .snapshots import Frozen, new_to_jax
from .traces import Skeleton


class _Bindings:
    """What a function's outer variables held, for every part that was built from it meanwhile."""

    latest: ClassVar[WeakValueDictionary] = WeakValueDictionary()

    def __init__(self, values: list) -> None:
        self.values, self.superseded = values, False

    @classmethod
    def of(cls, function: Any, values: list) -> "_Bindings":
        while isinstance(inner := getattr(function, "func", None), FunctionType | Partial):
            function = inner
        if not isinstance(function := inspect.unwrap(function), FunctionType):
            return cls(values)
        key = id(function.__code__), *map(id, function.__closure__ or ())
        if (known := cls.latest.get(key)) is not None:
            if list(map(id, known.values)) == list(map(id, values)):
                return known
            known.superseded = True
        cls.latest[key] = new = cls(values)
        return new


class Original:
    """A callable without its numbers: as the user gave it, and with its variables as they were."""

    def __init__(self, given: Skeleton, bindings: _Bindings | None = None) -> None:
        blank = given.blank()
        snapshot = Frozen(blank)
        self.given, self.kept = given, Skeleton.of_blank(snapshot.value)
        self.bindings = bindings or _Bindings.of(blank, snapshot.variables)
        plain = blank.func if isinstance(blank, Partial) else blank
        self.origin = plain if isinstance(plain, FunctionType) else None

    def __call__(self, numbers: list, *arguments: Any, **keywords: Any) -> Any:
        function = self.kept.filled([as_jax(x) if eqx.is_array(x) else x for x in numbers])
        return new_to_jax(function)(*arguments, **keywords)

    def __reduce__(self) -> tuple:
        return Original, (self.given,)


@jax.tree_util.register_pytree_node_class
class Function:
    """A user's callable as a pytree, whose leaves are the numbers of a `Partial` or a module."""

    def __init__(self, code: Code, numbers: Sequence) -> None:
        self._code, self._numbers = code, list(numbers)

    @classmethod
    def of(cls, given: Callable) -> "Function":
        if isinstance(given, Function):
            return given
        part: Any = getattr(given, "__self__", None)
        if isinstance(part, Module) and getattr(part, given.__name__, None) == given:
            # Equinox's form of a method is a pytree, which keeps the part's numbers as leaves.
            given = eqx.Module.__getattribute__(part, given.__name__)
        plain = isinstance(given, Partial) or all(map(eqx.is_array_like, jax.tree.leaves(given)))
        skeleton, numbers = Skeleton.split(given, eqx.is_array_like if plain else eqx.is_array)
        return cls(Code(Original(skeleton)), numbers)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._code.call(_source_of(self), self._numbers, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        """Such as a `Partial`'s `args`, in a gradient."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(as_given(self), name)

    def __repr__(self) -> str:
        return eqx.tree_pformat(as_given(self), short_arrays=False)

    def tree_flatten(self) -> tuple[list, Code]:
        return self._numbers, self._code

    @classmethod
    def tree_unflatten(cls, code: Code, numbers: Sequence) -> "Function":
        return cls(code, numbers)


def _source_of(function: Function) -> Original:
    assert function._code.source is not None
    return function._code.source


def as_given(value: Any) -> Any:
    """The user's own object, if `value` is a `Function`."""
    return _source_of(value).given.filled(value._numbers) if isinstance(value, Function) else value


def in_python(function: Any, *arguments: Any) -> Any:
    """Run a `Function`'s Python and not its trace, to see what it makes of odd arguments."""
    return _source_of(function)(function._numbers, *arguments)
