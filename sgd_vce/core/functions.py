"""TODO"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import wraps
from types import FunctionType
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from .arrays import (
    FLOAT64,
    Array,
    Module,
    Printed,
    PyTree,
    Tree,
    copy_with,
    default_dtype,
    precision,
)
from .tracing import Frozen, Signature, Skeleton, Trace, new_to_jax, with_new_helpers
from .xla import prevent_lapack_deadlock

# SECTION: The traces that stand for a user's code, and the choice between a trace and the Python.


class Code:
    """The traces of one function, or of one object's methods. It is static in a pytree."""

    def __init__(self, source: Any, earlier: Sequence[Trace] = ()) -> None:
        self.source = source  # a `Source`, or None for methods
        self.traces: list[Trace] = []
        self.earlier = list(earlier)  # what it computed when it was last pinned
        self.sizes: Hashable = None
        self.recording = False
        self.key: Hashable = source

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __deepcopy__(self, memo: dict) -> "Code":
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._identify()

    def _identify(self) -> None:
        # Two methods may exchange what they compute, so each trace goes with its method's name.
        named = ((getattr(x.signature.function, "__qualname__", ""), x.key) for x in self.traces)
        self.key = tuple(sorted(named)) or self.source

    def reopened(self) -> "Code":
        code = Code(self.source, self.traces)
        code.recording, code.key = True, object()
        return code

    def seal(self, sizes: Hashable) -> None:
        if not _are_current([trace for trace in self.traces if trace not in self.earlier]):
            raise ValueError(
                "your function computes something else each time that it is traced, as it does if "
                "it draws with NumPy, so one draw would serve every step and path; draw from the "
                "key or rng that it is given, or once, outside the function"
            )
        self.sizes = sizes if self.traces else None
        self.traces, self.earlier, self.recording = self.traces or self.earlier, [], False
        self._identify()

    def call(self, function: Callable, owner: PyTree, arguments: tuple, keywords: dict) -> PyTree:
        """`function(owner, *arguments, **keywords)`, as it was when it was pinned."""
        if self.traces or self.recording:
            signature, numbers = _signature(function, owner, arguments, keywords)
            trace = next((x for x in self.traces + self.earlier if x.signature == signature), None)
            if trace is None and self.recording:
                _check_current(self.earlier)
                with suppress(Exception):  # A method may need its object's own numbers.
                    trace = Trace(signature, [_is_weak_integer(x) for x in numbers])
            if trace is not None and self.recording and trace not in self.traces:
                self.traces.append(trace)
            if trace is not None and trace.program is not None:
                _check_current([] if trace.is_frozen or self.recording else [trace])
                return trace(numbers)
            _check_current(self.traces)
        return new_to_jax(function)(owner, *arguments, **keywords)


def _are_current(traces: list[Trace]) -> bool:
    """Whether each function, traced again, gives the first of these that is its own."""
    firsts = {id(trace.signature.function): trace for trace in reversed(traces)}
    return all(trace.is_current() for trace in firsts.values())


def _check_current(traces: list[Trace]) -> None:
    """The Python may run only while it computes what the traces do, or it would poison a cache."""
    if not _are_current(traces):
        raise ValueError(
            "a variable that your function reads has changed since the model was built; "
            "restore it, or build that part of the model again"
        )


def _signature(
    function: Callable, owner: PyTree, arguments: tuple, keywords: dict
) -> tuple[Signature, list[Array]]:
    """The owner's numbers take the precision of the arguments, as they do in a run."""
    given = jax.tree.leaves((arguments, keywords))
    floats = (x.dtype for x in given if eqx.is_array(x) and jnp.issubdtype(x.dtype, jnp.floating))
    dtype = jax.dtypes.canonicalize_dtype(next(floats, FLOAT64))
    owner = jax.tree.map(lambda x: as_jax(x, dtype) if eqx.is_array_like(x) else x, owner)
    skeleton, numbers = Skeleton.split(
        ((owner, *arguments), keywords), lambda x: eqx.is_array(x) or isinstance(x, float)
    )
    numbers = list(map(as_jax, numbers))
    shapes = tuple((x.shape, x.dtype) for x in numbers)
    return Signature(function, dtype, default_dtype() == FLOAT64, shapes, skeleton), numbers


def as_jax(value: Any, dtype: Any = None) -> Array:
    """A traced number cannot index a NumPy array."""
    array = jnp.asarray(value.view() if isinstance(value, np.ndarray) else value)
    convert = dtype is not None and jnp.issubdtype(array.dtype, jnp.floating)
    return array.astype(dtype) if convert else array


def _is_weak_integer(x: Array) -> bool:
    return jax.typeof(x).weak_type and not eqx.is_inexact_array(x)


# SECTION: A user's callable as a pytree.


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


# SECTION: The methods of a user's subclass.


class Overridable(Printed):
    """A module that users subclass. Their versions of `_pinned_methods` are pinned with it."""

    _pinned_methods: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in cls._pinned_methods:
            found = inspect.getattr_static(cls, name)
            method = found.fget if isinstance(found, property) else found
            known = getattr(method, "__module__", "").startswith("sgd_vce.")
            if known or hasattr(method, "_unpinned") or isinstance(method, classmethod):
                continue
            replaying = _replaying(method)
            setattr(cls, name, property(replaying) if isinstance(found, property) else replaying)
            # Only such classes get this field. Its converter puts it in every instance.
            cls.__annotations__ = inspect.get_annotations(cls) | {"_code": Any}
            cls._code = eqx.field(  # type: ignore[attr-defined]
                static=True, init=False, repr=False, default=None, converter=lambda code: code
            )


def _replaying(method: Any) -> Callable:
    def unpinned(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return method.__get__(with_new_helpers(self))(*arguments, **keywords)

    @wraps(method)
    def replaying(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if (code := vars(self).get("_code")) is None:
            return unpinned(self, *arguments, **keywords)
        return code.call(unpinned, copy_with(self, _code=None), arguments, keywords)

    # Pickle finds a function by its name.
    unpinned.__module__ = replaying.__module__
    unpinned.__qualname__ = f"{replaying.__qualname__}._unpinned"
    vars(replaying)["_unpinned"] = unpinned
    return replaying


# SECTION: Pin, renew and list the user's code in a pytree.

ANY_SIZE = ()  # the `sizes` of a function of time
_PRECISIONS = FLOAT64, np.dtype(np.float32)


def pinned(
    tree: Tree,
    rehearse: Callable[[Tree, np.dtype], Any],
    sizes: Hashable = None,
    dtypes: Sequence[np.dtype] = _PRECISIONS,
) -> Tree:
    """`tree`, with the user's code in it replaced by what that computes now.

    Args:
        tree: any pytree. One that holds no user's code comes back as it is.
        rehearse: `rehearse(tree, dtype)` calls the code as a run would. It is only traced. If it
            fails, the run will meet the same error, and report it in its own words.
        sizes: names the shapes in the rehearsal. Code that is pinned for them is left alone.
        dtypes: the precisions to rehearse in. A call that was not rehearsed runs the Python, and
            is refused if that has changed.
    """

    def is_ready(code: Code) -> bool:
        timeless = code.sizes == ANY_SIZE and code.source is not None
        return sizes is not None and (code.sizes == sizes or timeless)

    if all(map(is_ready, codes_of(tree))):
        return tree
    # A user's code may call LAPACK, and whatever runs it maps it over paths, rows or points.
    prevent_lapack_deadlock()
    tree = _recoded(tree, Code.reopened)
    for dtype in dtypes:
        with precision(dtype), np.errstate(all="ignore"), suppress(Exception):
            jax.eval_shape(lambda dtype=dtype: [rehearse(tree, dtype)][1:])
    for code in codes_of(tree):
        code.seal(sizes)
    return tree


def renewed(tree: Tree) -> Tree:
    """Not pinned, and with the values that its functions' outer variables have now.

    Parts that were built from one function while a variable changed, as in a loop, keep their own.
    """

    def renew(code: Code) -> Code:
        if (source := code.source) is None or source.bindings.superseded:
            return Code(source)
        return Code(Original(source.given, source.bindings))

    return _recoded(tree, renew)


def traces_of(tree: PyTree) -> list[Trace]:
    """What the pinned code in a tree computes in float64, in the order of the rehearsal."""
    traces = (trace for code in codes_of(tree) for trace in code.traces)
    return [trace for trace in traces if trace.signature.dtype == FLOAT64]


def origins_of(tree: PyTree) -> tuple:
    """Which Python functions a tree holds, whatever they compute."""
    return tuple((x.source.origin, _Unhashed(x.source.given)) for x in codes_of(tree) if x.source)


class _Unhashed(tuple):
    """A user's callable need not have a hash."""

    def __hash__(self) -> int:
        return 0


def codes_of(tree: PyTree) -> Iterator[Code]:
    for node in filter(_has_code, jax.tree.leaves(tree, is_leaf=_has_code)):
        yield node._code or Code(None)
        if not isinstance(node, Function):
            yield from codes_of(fields_of(node))


def _recoded(tree: Tree, change: Callable[[Code], Code]) -> Tree:
    def recode(node: Any) -> Any:
        if isinstance(node, Function):
            return Function(change(node._code), node._numbers)
        if not _has_code(node):
            return node
        fields = _recoded(fields_of(node), change)
        return copy_with(node, **fields, _code=change(node._code or Code(None)))

    return jax.tree.map(recode, tree, is_leaf=_has_code)


def _has_code(node: Any) -> bool:
    return isinstance(node, Function) or (isinstance(node, Overridable) and "_code" in vars(node))


def fields_of(module: Any) -> dict[str, Any]:
    """A module's own fields, without its traces."""
    return {name: value for name, value in vars(module).items() if name != "_code"}
