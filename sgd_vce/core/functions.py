"""Pin a user's code: replace it by a record of what it computes now.

JAX's caches, and this package's, know a function by its identity. That goes wrong in two ways. A
function whose global has changed gets the program that was compiled for the old value, and two
lambdas that compute the same thing are compiled twice. So a model holds traces (`tracing.py`) in
the place of its user's functions, and is compared by their digests. It takes three steps.

1. Wrap. A callable becomes a `Function`, and the methods that a user overrides in a subclass of
   `Overridable` are wrapped likewise. Either way, calls go through a `Code`, which is a static part
   of the pytree. It has no traces yet, and runs the Python.
2. Rehearse. To trace a function, one must know its arguments' shapes. So `pin` takes a rehearsal,
   which calls the code as a run would, and traces that in both precisions. Meanwhile each `Code`
   records a trace for each call that it gets.
3. Replay. From then on, a call with recorded shapes runs the trace. Any other call runs the Python,
   and is refused if the Python no longer computes what was recorded.

Numbers that a function closes over stay constants of its trace. As leaves they would be
differentiated and updated with the model's numbers, and XLA could not fold them.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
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
    Module,
    Printed,
    PyTree,
    Tree,
    copy_with,
    get_default_dtype,
    use_precision,
)
from .jax_internals import bypass_caches, is_call_traced, name_programs
from .tracing import Signature, Skeleton, Snapshot, Trace, make_helpers_unseen, make_unseen
from .xla import prevent_lapack_deadlock

ANY_SIZE = ()  # the `sizes` of a function of time
_PRECISIONS = FLOAT64, np.dtype(np.float32)


class FixedFloat(float):
    """A number that pinned code gets as a Python float. Any other float becomes a traced one."""


def pin(
    tree: Tree,
    rehearse: Callable[[Tree, np.dtype], Any],
    sizes: Hashable = None,
    dtypes: Sequence[np.dtype] = _PRECISIONS,
) -> Tree:
    """Return `tree`, with the user's code in it replaced by what that computes now.

    Args:
        tree: any pytree. One that holds no user's code comes back as it is.
        rehearse: `rehearse(tree, dtype)` calls the code as a run would. It is only traced. If it
            fails, the run will meet the same error, and report it in its own words.
        sizes: names the shapes in the rehearsal. Code that is pinned for them is left alone.
        dtypes: the precisions to rehearse in. A call that was not rehearsed runs the Python, and
            is refused if that has changed.
    """

    def is_ready(code: Code) -> bool:
        is_function_of_time = code.sizes == ANY_SIZE and code.source is not None
        return sizes is not None and (code.sizes == sizes or is_function_of_time)

    if all(map(is_ready, find_codes(tree))):
        return tree
    # A user's code may call LAPACK, and whatever runs it maps it over paths, rows or points.
    prevent_lapack_deadlock()
    tree = _map_codes(tree, Code.reopen)
    for dtype in dtypes:

        def run(dtype: np.dtype = dtype) -> None:
            rehearse(tree, dtype)  # Its result is dropped, as it need not be made of arrays.

        with use_precision(dtype), np.errstate(all="ignore"), suppress(Exception):
            jax.eval_shape(run)
    for code in find_codes(tree):
        code.seal(sizes)
    return tree


def renew(tree: Tree) -> Tree:
    """Return `tree` unpinned, with the values that its functions' outer variables have now.

    Parts that were built from one function while a variable changed, as in a loop, keep the values
    that they were built with.
    """

    def renew_code(code: Code) -> Code:
        source = code.source
        if source is None or source.bindings.superseded:
            return Code(source)
        return Code(_Source(source.given, source.bindings))

    return _map_codes(tree, renew_code)


# Recording and replaying


class Code:
    """The traces of one function, or of one object's methods. It is static in a pytree.

    Attributes:
        source: the function's Python, or None for methods.
        traces: one for each signature that was rehearsed.
        earlier: while recording, the traces from when it was last pinned. They are used again.
        sizes: the name of the shapes that it is pinned for.
        key: what it is compared by. That is its traces' keys, or its source if it has no traces.
    """

    def __init__(self, source: Any, earlier: Sequence[Trace] = ()) -> None:
        self.source = source
        self.traces: list[Trace] = []
        self.earlier = list(earlier)
        self.sizes: Hashable = None
        self.recording = False
        self.key: Hashable = source

    def call(self, function: Callable, owner: PyTree, arguments: tuple, keywords: dict) -> PyTree:
        """Return `function(owner, *arguments, **keywords)`, as it was when it was pinned."""
        if self.traces or self.recording:
            signature, numbers = _split_call(function, owner, arguments, keywords)
            trace = next((x for x in self.traces + self.earlier if x.signature == signature), None)
            if self.recording:
                trace = self._record(trace, signature, numbers)
            if trace is not None and trace.program is not None:
                if not (trace.is_frozen or self.recording):
                    _check_current([trace])
                return trace(numbers)
            _check_current(self.traces)
        # On concrete numbers, a jitted helper runs its compiled program without being traced.
        digests = tuple(trace.digest for trace in self.traces)
        is_eager = digests and not is_call_traced()
        with bypass_caches(), name_programs(digests) if is_eager else nullcontext():
            return make_unseen(function)(owner, *arguments, **keywords)

    def _record(self, trace: Trace | None, signature: Signature, numbers: list) -> Trace | None:
        """Keep and return a call's trace, which is made now if none is given."""
        if trace is None:
            _check_current(self.earlier)
            try:
                trace = Trace(signature, list(map(_is_weak_integer, numbers)))
            except Exception:  # A method may need its object's concrete numbers.
                return None
        if trace not in self.traces:
            self.traces.append(trace)
        return trace

    def reopen(self) -> "Code":
        """Return a copy that records the calls that it gets."""
        code = Code(self.source, self.traces)
        code.recording = True
        code.key = object()  # No cache may answer for it, or the calls would not reach it.
        return code

    def seal(self, sizes: Hashable) -> None:
        """Stop recording. If nothing was called, the earlier traces stay."""
        if not _are_current([trace for trace in self.traces if trace not in self.earlier]):
            raise ValueError(
                "your function computes something else each time that it is traced, as it does if "
                "it draws with NumPy, so one draw would serve every step and path; draw from the "
                "key or rng that it is given, or once, outside the function"
            )
        if self.traces:
            self.sizes = sizes
        else:
            self.traces = self.earlier
        self.earlier = []
        self.recording = False
        self._set_key()

    def _set_key(self) -> None:
        # Two methods may exchange what they compute, so each trace goes with its method's name.
        pairs = ((getattr(x.signature.function, "__qualname__", ""), x.key) for x in self.traces)
        self.key = tuple(sorted(pairs)) or self.source

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __deepcopy__(self, memo: dict) -> "Code":
        return self  # A sealed code never changes, and a copy would lose its jaxprs.

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state)
        self._set_key()  # The old key holds ids from another process.


def _are_current(traces: list[Trace]) -> bool:
    """Whether the Python still computes these traces. One trace of each function is tried."""
    firsts = {id(trace.signature.function): trace for trace in reversed(traces)}
    return all(trace.is_current() for trace in firsts.values())


def _check_current(traces: list[Trace]) -> None:
    # Changed Python would be compiled under the key of the old traces, and poison JAX's caches.
    if not _are_current(traces):
        raise ValueError(
            "a variable that your function reads has changed since the model was built; "
            "restore it, or build that part of the model again"
        )


def _split_call(
    function: Callable, owner: PyTree, arguments: tuple, keywords: dict
) -> tuple[Signature, list]:
    """Return a call's signature, and the numbers that its trace takes."""
    # The owner's numbers take the precision of the first float argument, as they do in a run.
    leaves = jax.tree.leaves((arguments, keywords))
    floats = (x.dtype for x in leaves if eqx.is_array(x) and jnp.issubdtype(x.dtype, jnp.floating))
    dtype = jax.dtypes.canonicalize_dtype(next(floats, FLOAT64))
    owner = jax.tree.map(lambda x: _as_jax(x, dtype) if eqx.is_array_like(x) else x, owner)
    skeleton, numbers = Skeleton.split(((owner, *arguments), keywords), _is_number)
    numbers = list(map(_as_jax, numbers))
    shapes = tuple((x.shape, x.dtype) for x in numbers)
    return Signature(function, dtype, get_default_dtype() == FLOAT64, shapes, skeleton), numbers


def _is_number(leaf: Any) -> bool:
    return eqx.is_array(leaf) or (isinstance(leaf, float) and not isinstance(leaf, FixedFloat))


def _as_jax(value: Any, dtype: Any = None) -> jax.Array:
    """Return a JAX array, which a traced number can index. Floats take `dtype`, if it is given."""
    # JAX remembers a NumPy array as it first met it, but a new view is new to it.
    array = jnp.asarray(value.view() if isinstance(value, np.ndarray) else value)
    if dtype is not None and jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(dtype)
    return array


def _is_weak_integer(x: jax.Array) -> bool:
    return jax.typeof(x).weak_type and not eqx.is_inexact_array(x)


# A user's callable


@jax.tree_util.register_pytree_node_class
class Function:
    """A user's callable as a pytree, whose leaves are the numbers of a `Partial` or a module."""

    def __init__(self, code: Code, numbers: Sequence) -> None:
        self._code = code
        self._numbers = list(numbers)

    @classmethod
    def from_callable(cls, given: Callable) -> "Function":
        if isinstance(given, Function):
            return given
        part = getattr(given, "__self__", None)
        if isinstance(part, Module) and getattr(part, given.__name__, None) == given:
            # Equinox's form of a method is a pytree, which keeps the part's numbers as leaves.
            given = eqx.Module.__getattribute__(part, given.__name__)
        # In a tree that also has other leaves, such as a network, Python's numbers are settings.
        is_numeric = isinstance(given, Partial) or all(
            map(eqx.is_array_like, jax.tree.leaves(given))
        )
        skeleton, numbers = Skeleton.split(given, eqx.is_array_like if is_numeric else eqx.is_array)
        return cls(Code(_Source(skeleton)), numbers)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._code.call(self._code.source, self._numbers, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        """Return an attribute of the user's object, such as a `Partial`'s `args` in a gradient."""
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


def as_given(value: Any) -> Any:
    """Return the user's object if `value` is a `Function`, or else `value`."""
    return value._code.source.given.fill(value._numbers) if isinstance(value, Function) else value


def run_python(function: Any, *arguments: Any) -> Any:
    """Run a `Function`'s Python and not its trace, to see what it makes of odd arguments."""
    return function._code.source(function._numbers, *arguments)


class _Source:
    """The Python behind a `Function`, without its numbers.

    Attributes:
        given: the callable as the user gave it.
        snapshot: a copy whose outer variables stay as they were. A call runs this one.
        bindings: the values of those variables, by which `renew` decides whether to read them anew.
        origin: the plain Python function, if the callable is one or a `Partial` of one.
    """

    def __init__(self, given: Skeleton, bindings: "_Bindings | None" = None) -> None:
        blank = given.make_blank()
        snapshot = Snapshot(blank)
        self.given = given
        self.snapshot = Skeleton.from_blank(snapshot.value)
        self.bindings = bindings or _Bindings.register(blank, snapshot.variables)
        plain = blank.func if isinstance(blank, Partial) else blank
        self.origin = plain if isinstance(plain, FunctionType) else None

    def __call__(self, numbers: list, *arguments: Any, **keywords: Any) -> Any:
        function = self.snapshot.fill([_as_jax(x) if eqx.is_array(x) else x for x in numbers])
        return make_unseen(function)(*arguments, **keywords)

    def __reduce__(self) -> tuple:
        return _Source, (self.given,)  # Pickle finds a function by name, and a copy has none.


class _Bindings:
    """The values of a function's outer variables, shared by the parts built while they held.

    They are `superseded` once a part is built from the same function with other values.
    """

    latest: ClassVar[WeakValueDictionary] = WeakValueDictionary()

    def __init__(self, values: list) -> None:
        self.values = values
        self.superseded = False

    @classmethod
    def register(cls, function: Any, values: list) -> "_Bindings":
        """Return the function's latest bindings if they have these values, or else new ones."""
        while isinstance(getattr(function, "func", None), FunctionType | Partial):
            function = function.func
        function = inspect.unwrap(function)
        if not isinstance(function, FunctionType):
            return cls(values)
        # A lambda in a loop is a new object on each turn, but has the same code and variables.
        key = id(function.__code__), *map(id, function.__closure__ or ())
        previous = cls.latest.get(key)
        if previous is not None:
            if list(map(id, previous.values)) == list(map(id, values)):
                return previous
            previous.superseded = True
        cls.latest[key] = new = cls(values)
        return new


# The methods of a user's subclass


class Overridable(Printed):
    """A module that users subclass. Their versions of `_pinned_methods` are pinned with it."""

    _pinned_methods: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in cls._pinned_methods:
            member = inspect.getattr_static(cls, name)
            method = member.fget if isinstance(member, property) else member
            is_built_in = getattr(method, "__module__", "").startswith("sgd_vce.")
            # One that has `_unpinned` was wrapped in a base class.
            if is_built_in or hasattr(method, "_unpinned") or isinstance(method, classmethod):
                continue
            wrapper = _wrap_method(method)
            setattr(cls, name, property(wrapper) if isinstance(member, property) else wrapper)
            # Only such classes get this field. Its converter puts it in every instance.
            cls.__annotations__ = inspect.get_annotations(cls) | {"_code": Any}
            cls._code = eqx.field(  # type: ignore[attr-defined]
                static=True, init=False, repr=False, default=None, converter=lambda code: code
            )


def _wrap_method(method: Any) -> Callable:
    """Return a method that sends its calls through the object's `Code`, once it has one."""

    def call_python(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return method.__get__(make_helpers_unseen(self))(*arguments, **keywords)

    @wraps(method)
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        code = vars(self).get("_code")
        if code is None:
            return call_python(self, *arguments, **keywords)
        # With no code, the object's calls of its other methods become part of this one trace.
        return code.call(call_python, copy_with(self, _code=None), arguments, keywords)

    # Pickle finds a function by its name.
    call_python.__module__ = wrapper.__module__
    call_python.__qualname__ = f"{wrapper.__qualname__}._unpinned"
    vars(wrapper)["_unpinned"] = call_python
    return wrapper


# Finding the code in a pytree


def find_codes(tree: PyTree) -> Iterator[Code]:
    """Yield the `Code` of each user's function or subclass in a tree."""
    for node in filter(_has_code, jax.tree.leaves(tree, is_leaf=_has_code)):
        yield node._code or Code(None)  # An object has None until it is first pinned.
        if not isinstance(node, Function):
            yield from find_codes(get_fields(node))


def list_traces(tree: PyTree) -> list[Trace]:
    """Return the float64 traces of the pinned code in a tree, in the order of the rehearsal."""
    traces = (trace for code in find_codes(tree) for trace in code.traces)
    return [trace for trace in traces if trace.signature.dtype == FLOAT64]


def list_origins(tree: PyTree) -> tuple:
    """Return a key for the Python functions that a tree holds, whatever they compute."""
    return tuple((x.source.origin, _Unhashed(x.source.given)) for x in find_codes(tree) if x.source)


def get_fields(module: Any) -> dict[str, Any]:
    """Return a module's fields, without its `Code`."""
    return {name: value for name, value in vars(module).items() if name != "_code"}


def _map_codes(tree: Tree, change: Callable[[Code], Code]) -> Tree:
    """Return the tree with `change(code)` in the place of each code."""

    def change_node(node: Any) -> Any:
        if isinstance(node, Function):
            return Function(change(node._code), node._numbers)
        if not _has_code(node):
            return node
        fields = _map_codes(get_fields(node), change)
        return copy_with(node, **fields, _code=change(node._code or Code(None)))

    return jax.tree.map(change_node, tree, is_leaf=_has_code)


def _has_code(node: Any) -> bool:
    return isinstance(node, Function) or (isinstance(node, Overridable) and "_code" in vars(node))


class _Unhashed(tuple):
    """A tuple that is told apart by equality alone, as a user's callable need not have a hash."""

    def __hash__(self) -> int:
        return 0
