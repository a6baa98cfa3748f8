"""Record what a user's function computes, so that a later change to its variables cannot matter.

A Python function is more than its text. It also reads globals, closures and attributes, which may
change after a model is built. JAX knows a function by its identity, so it would then reuse a
program that was compiled with the old values. This file has the tools with which `functions.py`
prevents that; read that file's docstring first.

- A `Trace` is the jaxpr of a function for arguments of given shapes, with a digest. It can be run
  in the function's place. Equal digests mean equal computations, in any process.
- A `Snapshot` is a copy of a function, which later assignments to its outer variables do not reach.
  It serves for shapes that are traced only later. It never decides whether two functions are the
  same; their traces do.
- `bypass_caches` hides what JAX remembers, so that tracing really runs the Python, helpers too.
  JAX runs a custom derivative rule later, so `make_unseen` also gives a copy that it has never met.
- `make_cache` gives a cache that does not keep old traces, and the arrays in them, alive for ever.
"""

import copy
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array, PyTree, copy_with
from .jax_internals import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Tracer,
    bypass_caches,
    eval_jaxpr,
    forget_arguments,
    get_source_file,
    jit_like,
    register_cache,
)

# Raise it with any change to what `Trace.operations` or `Trace.constants` hold. Stored sweeps of
# another scheme are then compared by their probes.
DIGEST_SCHEME = 1

_SMALLEST_TABLE = 2**12  # bytes
_TABLE_BUDGET = 2**23  # bytes of new tables, after which the caches are emptied

_JITTED: Any = type(jax.jit(lambda: None))
_JAX_FOLDER = str(Path(jax.__file__).parent) + "/"
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_READ_BY_PYTHON = "__builtins__", "__name__", "__package__", "__spec__"  # globals

# One copy of a data set serves every trace that reads it.
_constants: WeakValueDictionary[tuple, np.ndarray] = WeakValueDictionary()
_format_aval = lru_cache(maxsize=1024)(str)  # JAX is slow to print a shape.


# Traces


class Skeleton(NamedTuple):
    """A pytree without its numbers. Its `repr` is part of stored digests."""

    structure: Any
    slots: tuple  # the leaves, with None where a number was

    @classmethod
    def split(cls, tree: PyTree, is_number: Callable[[Any], bool]) -> tuple["Skeleton", list]:
        """Return the tree's skeleton and its numbers."""
        leaves, structure = jax.tree.flatten(tree)
        slots = tuple(None if is_number(leaf) else leaf for leaf in leaves)
        return cls(structure, slots), list(filter(is_number, leaves))

    def fill(self, numbers: Sequence) -> PyTree:
        rest = iter(numbers)
        return self.structure.unflatten(next(rest) if x is None else x for x in self.slots)

    def make_blank(self) -> PyTree:
        """Return the tree, with `...` for each number."""
        return self.fill([...] * len(self.slots))

    @classmethod
    def from_blank(cls, tree: PyTree) -> "Skeleton":
        return cls.split(tree, lambda leaf: leaf is ...)[0]

    def __reduce__(self) -> tuple:
        # The structure of an equinox module does not survive pickling, but the module does.
        return Skeleton.from_blank, (self.make_blank(),)


class Signature(NamedTuple):
    """The calls that one trace serves."""

    function: Any
    dtype: np.dtype  # the precision of the call
    x64: bool
    shapes: tuple  # the shape and the dtype of each number in the arguments
    arguments: Skeleton  # of the pair (positional arguments, keywords)


class Trace:
    """A function at one signature, as it was at one moment. Calling it runs the recorded jaxpr.

    Attributes:
        program: the jaxpr. It is None after pickling.
        operations: a digest of all but the floating-point constants. It ignores the names of the
            user's variables and functions, but not the names in the result.
        constants: those constants.
        digest: a digest of both. It is the same in any process with the same libraries.
        held: the tracers and callbacks in the jaxpr, of which only the identity is known.
        is_frozen: whether the jaxpr is beyond the reach of all that the user may change.
    """

    def __init__(self, signature: Signature, weak: Sequence[bool]) -> None:
        """Trace the function. `weak` says which of the arguments' numbers have a weak type."""
        self.signature = signature
        self.weak = weak
        shapes = [
            jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)
            for (shape, dtype), is_weak in zip(signature.shapes, weak, strict=True)
        ]

        # A new function each time, as JAX would remember the trace of an old one.
        def call_flat(*numbers: Array) -> list[Array]:
            arguments, keywords = signature.arguments.fill(numbers)
            result = make_unseen(signature.function)(*arguments, **keywords)
            self.result, outputs = Skeleton.split(result, eqx.is_array_like)
            return outputs

        with (
            bypass_caches(),
            jax.enable_x64(signature.x64),
            jax.default_matmul_precision("highest"),
        ):
            closed = jax.make_jaxpr(call_flat)(*shapes)
            self.program: Any = ClosedJaxpr(closed.jaxpr, list(map(_copy_constant, closed.consts)))
            listing = _Listing(self.program)
            # A custom rule is not in the jaxpr. Only a trace of the derivative shows what it does.
            if listing.has_custom_derivative:
                with suppress(Exception):  # It may have no derivative, and need none.
                    listing.add_jaxpr(jax.make_jaxpr(self._pull_back)(*shapes))

        nesting = re.sub(r" at 0x\w+", "", repr(self.result))  # An address differs in each process.
        self.operations = sha256("\n".join([*listing.lines, nesting]).encode()).hexdigest()
        self.digest = sha256(self.operations.encode() + listing.float_hash.digest()).hexdigest()
        self.constants = listing.constants
        self.held = listing.held
        self.tables = listing.tables  # They count as known for as long as this trace lives.
        self.is_frozen = not (listing.has_custom_derivative or listing.shares_memory)

    @property
    def key(self) -> tuple:
        """A key that is equal for two traces only if one's compiled program serves the other."""
        return self.digest, *map(id, self.held)

    def __call__(self, numbers: Sequence[Array]) -> PyTree:
        return self.result.fill(self._evaluate(numbers))

    def is_current(self) -> bool:
        """Whether the Python function still computes what this trace does."""
        return Trace(self.signature, self.weak).digest == self.digest

    def _evaluate(self, numbers: Sequence[Array]) -> list[Array]:
        return eval_jaxpr(self.program.jaxpr, self.program.consts, *numbers)

    def _pull_back(self, *numbers: Array) -> PyTree:
        """Run the trace's reverse-mode derivative, with its outputs as the cotangents."""

        def map_floats(floats: list) -> list[Array]:
            outputs = map(jnp.asarray, self._evaluate(eqx.combine(floats, list(numbers))))
            return list(filter(eqx.is_inexact_array, outputs))

        outputs, pull = jax.vjp(map_floats, eqx.filter(list(numbers), eqx.is_inexact_array))
        return pull(outputs)

    def __getstate__(self) -> dict:
        # A jaxpr cannot be pickled. The digest still tells whether the function has changed.
        return vars(self) | {"program": None, "held": [object() for _ in self.held]}


def _copy_constant(constant: Any) -> Any:
    """Return a private copy of a NumPy array, since the user may change theirs in place."""
    if not isinstance(constant, np.ndarray):
        return constant
    aval = jax.typeof(constant)
    key = str(aval), aval.weak_type, _hash(constant)
    private = _constants.get(key)
    if private is None:
        private = _constants[key] = constant.copy()
    return private


def _hash(array: np.ndarray) -> bytes:
    return sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


class _Listing:
    """A jaxpr as lines of text, with its variables numbered in order and its floats set aside.

    Stored folders hold digests of the lines, so any change to them needs a new `DIGEST_SCHEME`.
    """

    def __init__(self, program: ClosedJaxpr) -> None:
        self.lines: list[str] = []
        self.constants: list[np.ndarray] = []  # the floating-point ones
        self.float_hash = sha256()  # of those constants
        self.tables: list[_Table | None] = []
        self.held: list = []  # tracers and callbacks
        self.has_custom_derivative = False  # JAX runs such a rule later, as Python.
        self.shares_memory = False  # with a NumPy array that an inner `jit` reads
        self.add_jaxpr(program, outermost=True)

    def add_jaxpr(self, program: Any, outermost: bool = False) -> None:
        """Add the lines of an open or a closed jaxpr."""
        jaxpr = getattr(program, "jaxpr", program)
        consts = getattr(program, "consts", ())
        numbering: dict[Any, int] = {}

        def name(atom: Any) -> str:
            if isinstance(atom, Literal):
                return f"{self._add_constant(atom.val)}:{_format_aval(atom.aval)}"
            return f"%{numbering.setdefault(atom, len(numbering))}:{_format_aval(atom.aval)}"

        # Only the outermost constants are private copies.
        self.shares_memory |= not outermost and any(isinstance(x, np.ndarray) for x in consts)
        inputs = *map(self._add_constant, consts), *map(name, (*jaxpr.constvars, *jaxpr.invars))
        self.lines.append(f"given {inputs}")
        for equation in jaxpr.eqns:
            operands = [*map(name, equation.invars), *map(name, equation.outvars)]
            self.lines.append(f"{equation.primitive.name} {operands} {self._add_params(equation)}")
        self.lines.append(f"return {list(map(name, jaxpr.outvars))}")

    # Each of the next three records what it meets, and returns the text that stands for it.

    def _add_params(self, equation: JaxprEqn) -> list[str]:
        params = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            called = params["call_jaxpr"]
            params = {"call_jaxpr": called}  # The others are Python functions.
            # JAX's rules, such as that of `relu`, read nothing of the user's.
            self.has_custom_derivative |= not get_source_file(called).startswith(_JAX_FOLDER)
        return [f"{key}={self._add_param(params[key])}" for key in sorted(params) if key != "name"]

    def _add_param(self, value: Any) -> str:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            self.add_jaxpr(value)
            return "jaxpr"
        if isinstance(value, tuple | list):
            return str(list(map(self._add_param, value)))
        if isinstance(value, np.ndarray):
            return self._add_constant(value)
        if (callable(value) and not isinstance(value, type)) or " at 0x" in repr(value):
            self.held.append(value)
            return "object"
        return repr(value)

    def _add_constant(self, value: Any) -> str:
        if isinstance(value, Tracer):
            self.held.append(value)
            return "traced"
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
        array = np.asarray(value)
        digest = _hash(array)
        self.tables.append(_count_table(digest, array.nbytes))
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return digest.hex()
        # Floats stay out of the text, so that a stored sweep can compare them up to rounding.
        self.constants.append(array)
        self.float_hash.update(digest)
        return "float"


# Copies of functions


class Snapshot:
    """A copy of a value in which functions keep today's closures and globals. No data is copied.

    Attributes:
        value: the copy.
        variables: the values that were found in closures and globals.
        copies: by the id of each object that was met, that object and its copy. Holding the object
            keeps its id from being used again.
    """

    def __init__(self, value: Any) -> None:
        self.copies: dict[int, tuple] = {}
        self.variables: list = []
        self.value = self._copy(value)

    def _copy(self, value: Any) -> Any:
        """Return the value's one copy, which is the value itself if nothing in it needs copying."""
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) not in self.copies:
            self.copies[id(value)] = value, value  # A cycle leads back to the original.
            self.copies[id(value)] = value, self._rebuild(value)
        return self.copies[id(value)][1]

    def _share(self, original: Any, duplicate: Any) -> Any:
        """Return the original's earlier copy, or else record and return this one."""
        return self.copies.setdefault(id(original), (original, duplicate))[1]

    def _rebuild(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            is_users = _is_users_module(value.__globals__.get("__name__"))
            # A library's function may wrap a user's, as the result of `jax.grad` does.
            return self._copy_function(value, is_users) if is_users or value.__closure__ else value
        if isinstance(value, MethodType):
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if type(value) in (partial, jax.tree_util.Partial):
            keywords = value.keywords | self._find_changes(value.keywords)
            return type(value)(*map(self._copy, (value.func, *value.args)), **keywords)
        if isinstance(value, _JITTED | jax.custom_jvp | jax.custom_vjp):
            if not _is_users_module(getattr(value, "__module__", None)):
                return value
            if isinstance(value, _JITTED):
                return jit_like(value, self._copy(value.__wrapped__))
            return self._copy_object(value, copy_with)
        if isinstance(value, eqx.Module):
            return self._copy_object(value, copy_with)
        return value

    def _find_changes(self, variables: dict) -> dict:
        """Return the copies of those values that need one."""
        copies = {name: self._copy(value) for name, value in variables.items()}
        return {name: value for name, value in copies.items() if value is not variables[name]}

    def _copy_object(self, value: Any, duplicate: Callable) -> Any:
        changes = self._find_changes(getattr(value, "__dict__", {}))
        if changes:
            value = duplicate(value)
            vars(value).update(changes)
        return value

    def _copy_function(self, function: FunctionType, with_globals: bool) -> FunctionType:
        """Return a copy of the function. Functions that shared a variable still share it."""
        code, scope = function.__code__, function.__globals__
        if with_globals:
            scope = self._share(scope, _Globals(scope))
        old_cells = function.__closure__ or ()
        cells = tuple(map(self._share_cell, code.co_freevars, old_cells))

        # The copy is recorded before its variables are filled, since they may lead back to it.
        new = FunctionType(code, scope, function.__name__, None, cells)
        self.copies[id(function)] = function, new
        vars(new).update(vars(function))
        if function.__defaults__:
            new.__defaults__ = tuple(map(self._copy, function.__defaults__))
        keywords = function.__kwdefaults__
        if keywords:
            new.__kwdefaults__ = keywords | self._find_changes(keywords)
        for old, cell in zip(old_cells, cells, strict=True):
            if cell is not old:
                cell.cell_contents = self._copy_variable(old.cell_contents)
        if with_globals:
            for name in _find_names(code):
                if name in function.__globals__:
                    scope[name] = self._copy_variable(function.__globals__[name])
        return new

    def _share_cell(self, name: str, cell: CellType) -> CellType:
        """Return the one copy of a closure's variable, or the variable itself if it must stay."""
        if name != "__class__":  # `super()` needs the class itself.
            with suppress(ValueError):  # The variable is not assigned yet.
                return self._share(cell, CellType(cell.cell_contents))
        return cell

    def _copy_variable(self, value: Any) -> Any:
        self.variables.append(value)
        return self._copy(value)


def make_unseen(value: Any) -> Any:
    """Return an equal value, whose functions and NumPy arrays JAX has never met."""
    return _UnseenCopy(value).value


def make_helpers_unseen(module: eqx.Module) -> Any:
    """Return an equal module, in which JAX has never met the jitted members of its class."""
    return _UnseenCopy(None).bind_helpers(module)


class _UnseenCopy(Snapshot):
    """A snapshot that also enters containers and users' objects, and views NumPy arrays anew."""

    def _rebuild(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return value.view()
        if type(value) is dict:
            changes = self._find_changes(value)
            return value | changes if changes else value
        is_named_tuple = isinstance(value, tuple) and hasattr(value, "_make")
        if type(value) in (tuple, list) or is_named_tuple:
            if not self._find_changes(dict(enumerate(value))):
                return value
            return getattr(value, "_make", type(value))(map(self._copy, value))
        if isinstance(value, ModuleType):
            if not _is_users_module(value.__name__):
                return value
            return self._copy_object(value, lambda module: SimpleNamespace(**vars(module)))
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self._copy(value.__func__))
        if isinstance(value, type):
            helpers = self._find_helpers(value)
            return _ClassView(value, helpers) if helpers else value
        if isinstance(value, SimpleNamespace) or _is_users_module(type(value).__module__):
            with suppress(TypeError):  # It cannot be copied.
                duplicate = copy_with if isinstance(value, eqx.Module) else copy.copy
                return self.bind_helpers(self._copy_object(value, duplicate))
        return super()._rebuild(value)

    def _find_helpers(self, cls: type) -> dict[str, Any]:
        """Return copies of those members of a user's class that lead to a jitted function."""
        members: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            if _is_users_module(base.__module__):
                members.update(vars(base))
        return {
            name: self._copy(member)
            for name, member in members.items()
            if not name.startswith("__") and _leads_to_jit(getattr(member, "__func__", member))
        }

    def bind_helpers(self, value: Any) -> Any:
        """Return the object, with such copies as attributes that hide its class's members."""
        if not hasattr(value, "__dict__"):
            return value
        # A member that the object has itself, such as a field's default, is hidden already.
        members = self._find_helpers(type(value))
        helpers = {name: x for name, x in members.items() if name not in vars(value)}
        if helpers:
            value = copy_with(value)
            vars(value).update(_bind(helpers, value, type(value)))
        return value


class _ClassView:
    """A user's class with some members replaced. A subclass would not be the same pytree."""

    def __init__(self, cls: type, members: dict[str, Any]) -> None:
        self._cls = cls
        vars(self).update(_bind(members, None, cls))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cls, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._cls(*arguments, **keywords)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._cls)


class _Globals(dict):
    """A copy's globals. A name with no value at the time of the copy is looked up on use."""

    def __init__(self, live: dict[str, Any]) -> None:
        super().__init__({name: live[name] for name in _READ_BY_PYTHON if name in live})
        self.live = live

    def __missing__(self, name: str) -> Any:
        return self.live[name]


def _bind(members: dict, instance: Any, cls: type) -> dict:
    """Return a class's members as Python gives them when they are looked up on `instance`."""
    return {
        name: member.__get__(instance, cls) if hasattr(member, "__get__") else member
        for name, member in members.items()
    }


def _leads_to_jit(member: Any) -> bool:
    if not callable(member) or isinstance(member, type):
        return False
    return any(isinstance(original, _JITTED) for original, _ in Snapshot(member).copies.values())


def _is_users_module(module: str | None) -> bool:
    """Whether a module is neither this package, nor Python's, nor an installed library's."""
    name = module or ""
    if name.partition(".")[0] in (*sys.builtin_module_names, "sgd_vce"):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not file.startswith(_LIBRARY_FOLDERS)


def _find_names(code: CodeType) -> Iterator[str]:
    """Yield the names that may be globals, in the code and in the functions that it defines."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _find_names(inner)


# Caches that let go of tables
#
# A table is a large array that a user's function reads. It is part of the function's trace, and so
# of the key and the program of every cache that the function has passed through. JAX cannot drop
# single entries, so the package's caches are all emptied whenever enough new tables have come. JAX
# also remembers what it has traced a plain function with, so give `eval_shape` and `make_jaxpr` a
# new `partial` or closure.


class _Table:
    """A token for one table. Each trace that reads the table holds it."""


_tables: WeakValueDictionary[bytes, _Table] = WeakValueDictionary()
_caches: list = []
_new_bytes = 0


def make_cache(function: Callable, size: int) -> Callable:
    """Return `function` with an LRU cache, which new tables and `jax.clear_caches` empty."""
    cache = lru_cache(maxsize=size)(function)
    _caches.append(cache)
    register_cache(cache)
    return cache


def _count_table(digest: bytes, size: int) -> _Table | None:
    """Return the token of an array of `size` bytes, or None if it is small. Count it if new."""
    global _new_bytes
    if size < _SMALLEST_TABLE:
        return None
    table = _tables.get(digest)
    if table is None:
        table = _tables[digest] = _Table()
        _new_bytes += size
    if _new_bytes > _TABLE_BUDGET:
        _new_bytes = 0
        _empty_caches()
    return table


def _empty_caches() -> None:
    """Empty the package's caches and those of its jitted functions. The user's programs stay."""
    forget_arguments()
    for cache in _caches:
        cache.cache_clear()
    # Both loops are over copies, since another thread may import meanwhile.
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("sgd_vce.")]
    for module in modules:
        for value in list(vars(module).values()):
            if isinstance(value, _JITTED):
                value.clear_cache()
            elif isinstance(getattr(value, "__wrapped__", None), _JITTED):
                value.__wrapped__.clear_cache()
