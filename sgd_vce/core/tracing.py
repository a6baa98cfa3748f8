"""TODO"""

import copy
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path
from types import (
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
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
    eval_jaxpr,
    forget_arguments,
    jitted_like,
    register_cache,
    source_file,
)

# SECTION: Keep caches from holding on to the large arrays, or tables, that users' functions read.
#
# A table is part of its function's trace, and so of the key and the program of every cache that the
# function has passed through. JAX cannot drop single entries, so the package's caches are all emptied
# whenever enough new tables have come. JAX also remembers what it has traced a plain function with,
# so give `eval_shape` and `make_jaxpr` a new `partial` or closure.

_SMALLEST_TABLE, _BUDGET = 2**12, 2**23  # bytes

JITTED: Any = type(jax.jit(lambda: None))


class Table:
    """Stands for one table. Each trace that reads the table holds it."""


_tables: WeakValueDictionary[bytes, Table] = WeakValueDictionary()
_caches: list[Any] = []
_new_bytes = 0


def make_cache(function: Callable, size: int) -> Callable:
    """`function` with an LRU cache, which is emptied here and by `jax.clear_caches`."""
    cache = lru_cache(maxsize=size)(function)
    _caches.append(cache)
    register_cache(cache)
    return cache


def count_table(digest: bytes, size: int) -> Table | None:
    """Count an array of `size` bytes, unless it is small or some trace holds it already."""
    global _new_bytes
    if size < _SMALLEST_TABLE:
        return None
    table = _tables.get(digest)
    if table is None:
        table = _tables[digest] = Table()
        _new_bytes += size
    if _new_bytes > _BUDGET:
        _new_bytes = 0
        _empty_caches()
    return table


def _empty_caches() -> None:
    """The user's own compiled functions stay."""
    forget_arguments()
    for cache in _caches:
        cache.cache_clear()
    modules = [module for name, module in sys.modules.copy().items() if name.startswith("sgd_vce.")]
    for module in modules:
        for value in list(vars(module).values()):
            function: Any = (
                value if isinstance(value, JITTED) else getattr(value, "__wrapped__", None)
            )
            if isinstance(function, JITTED):
                function.clear_cache()


# SECTION: Copies of a user's functions, which later assignments to their outer variables do not reach.
#
# Nothing here decides whether two functions are the same. Their traces do.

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


# SECTION: What a function computes for arguments of given shapes: its jaxpr, and digests of that.

# Raise it with any change to what `Trace.operations` or `Trace.constants` hold. Stored sweeps of
# another scheme are then compared by their probes.
DIGEST_SCHEME = 1

_JAX = str(Path(jax.__file__).parent) + "/"
# One copy of a data set serves every trace that reads it.
_constants: WeakValueDictionary[tuple, np.ndarray] = WeakValueDictionary()
_text = lru_cache(maxsize=1024)(str)  # JAX is slow to print a shape.


class Skeleton(NamedTuple):
    """A pytree without its numbers."""

    structure: Any
    slots: tuple  # None where a number was

    @classmethod
    def split(cls, tree: PyTree, is_number: Callable[[Any], bool]) -> tuple["Skeleton", list]:
        leaves, structure = jax.tree.flatten(tree)
        slots = tuple(None if is_number(leaf) else leaf for leaf in leaves)
        return cls(structure, slots), list(filter(is_number, leaves))

    def filled(self, numbers: Sequence) -> PyTree:
        rest = iter(numbers)
        return self.structure.unflatten(next(rest) if x is None else x for x in self.slots)

    def blank(self) -> PyTree:
        """The tree, with `...` for each number."""
        return self.filled([...] * len(self.slots))

    @classmethod
    def of_blank(cls, tree: PyTree) -> "Skeleton":
        return cls.split(tree, lambda leaf: leaf is ...)[0]

    def __reduce__(self) -> tuple:
        """The structure of an equinox module does not survive pickling, but the module does."""
        return Skeleton.of_blank, (self.blank(),)


class Signature(NamedTuple):
    """The calls that one trace serves."""

    function: Any
    dtype: np.dtype  # the precision of the call
    x64: bool
    shapes: tuple[tuple[tuple[int, ...], Any], ...]  # with their dtypes
    arguments: Skeleton


class Trace:
    """A function at one signature, as it was at one moment.

    Attributes:
        operations: a digest of all but the floating-point constants. Its only names are those
            in the result.
        constants: those constants.
        digest: of both. It is the same in any process with the same libraries.
        key: equal for two traces only if one's compiled program serves the other.
    """

    def __init__(self, signature: Signature, weak: Sequence[bool]) -> None:
        self.signature, self.weak = signature, weak
        shapes = [
            jax.ShapeDtypeStruct(*pair, weak_type=is_weak)
            for pair, is_weak in zip(signature.shapes, weak, strict=True)
        ]

        # A new function each time, as JAX would remember the trace of an old one.
        def flat(*numbers: Array) -> list[Array]:
            arguments, keywords = signature.arguments.filled(numbers)
            result = new_to_jax(signature.function)(*arguments, **keywords)
            self.result, outputs = Skeleton.split(result, eqx.is_array_like)
            return outputs

        with jax.enable_x64(signature.x64), jax.default_matmul_precision("highest"):
            traced = jax.make_jaxpr(flat)(*shapes)
            self.program: Any = ClosedJaxpr(traced.jaxpr, list(map(_kept, traced.consts)))
            reader = _Reader(self.program)
            if reader.has_own_derivative:
                with suppress(Exception):  # It may have no derivative, and need none.
                    reader.read(jax.make_jaxpr(self._pull_back)(*shapes))
        nesting = re.sub(r" at 0x\w+", "", repr(self.result))  # An address differs in each process.
        self.operations = sha256("\n".join([*reader.lines, nesting]).encode()).hexdigest()
        self.constants, self.held, self.tables = reader.constants, reader.held, reader.tables
        self.digest = sha256(self.operations.encode() + reader.values.digest()).hexdigest()
        self.is_frozen = not (reader.has_own_derivative or reader.shares_memory)

    @property
    def key(self) -> tuple:
        return self.digest, *map(id, self.held)

    def __call__(self, numbers: Sequence[Array]) -> PyTree:
        return self.result.filled(self._outputs(numbers))

    def is_current(self) -> bool:
        """Whether the function still computes this."""
        return Trace(self.signature, self.weak).digest == self.digest

    def _outputs(self, numbers: Sequence[Array]) -> list[Array]:
        return eval_jaxpr(self.program.jaxpr, self.program.consts, *numbers)

    def _pull_back(self, *numbers: Array) -> PyTree:
        def of_floats(floats: list) -> list[Array]:
            outputs = map(jnp.asarray, self._outputs(eqx.combine(floats, list(numbers))))
            return list(filter(eqx.is_inexact_array, outputs))

        outputs, pull = jax.vjp(of_floats, eqx.filter(list(numbers), eqx.is_inexact_array))
        return pull(outputs)

    def __getstate__(self) -> dict[str, Any]:
        """A jaxpr cannot be pickled. The digest still tells whether the function has changed."""
        return vars(self) | {"program": None, "held": [object() for _ in self.held]}


def _kept(constant: Any) -> Any:
    """Out of reach of the user, who may change a NumPy array in place."""
    if not isinstance(constant, np.ndarray):
        return constant
    key = str(jax.typeof(constant)), jax.typeof(constant).weak_type, _hash(constant)
    if (kept := _constants.get(key)) is None:
        kept = _constants[key] = constant.copy()
    return kept


def _hash(array: np.ndarray) -> bytes:
    return sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


class _Reader:
    """Writes out a jaxpr, with its variables numbered in order."""

    def __init__(self, program: ClosedJaxpr) -> None:
        self.lines: list[str] = []
        self.constants: list[np.ndarray] = []
        self.values = sha256()
        self.tables: list[Table | None] = []
        self.held: list[Any] = []  # tracers and callbacks, of which only the identity is known
        self.has_own_derivative = False  # JAX runs such a rule later, as Python
        self.shares_memory = False  # with a NumPy array that an inner `jit` reads
        self.read(program, outermost=True)

    def read(self, program: Any, outermost: bool = False) -> None:
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        numbers: dict[Any, int] = {}

        def name(variable: Any) -> str:
            if isinstance(variable, Literal):
                return f"{self._constant(variable.val)}:{_text(variable.aval)}"
            return f"%{numbers.setdefault(variable, len(numbers))}:{_text(variable.aval)}"

        self.shares_memory |= not outermost and any(isinstance(x, np.ndarray) for x in consts)
        inputs = *map(self._constant, consts), *map(name, (*jaxpr.constvars, *jaxpr.invars))
        self.lines.append(f"given {inputs}")
        for equation in jaxpr.eqns:
            operands = [*map(name, equation.invars), *map(name, equation.outvars)]
            self.lines.append(f"{equation.primitive.name} {operands} {self._settings(equation)}")
        self.lines.append(f"return {list(map(name, jaxpr.outvars))}")

    def _settings(self, equation: JaxprEqn) -> list[str]:
        settings = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            settings = {"call_jaxpr": settings["call_jaxpr"]}
            self.has_own_derivative |= not source_file(settings["call_jaxpr"]).startswith(_JAX)
        return [f"{k}={self._setting(settings[k])}" for k in sorted(settings) if k != "name"]

    def _setting(self, value: Any) -> str:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            self.read(value)
            return "jaxpr"
        if isinstance(value, tuple | list):
            return str(list(map(self._setting, value)))
        if isinstance(value, np.ndarray):
            return self._constant(value)
        if (callable(value) and not isinstance(value, type)) or " at 0x" in repr(value):
            self.held.append(value)
            return "object"
        return repr(value)

    def _constant(self, value: Any) -> str:
        if isinstance(value, Tracer):
            self.held.append(value)
            return "traced"
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
        array = np.asarray(value)
        digest = _hash(array)
        self.tables.append(count_table(digest, array.nbytes))
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return digest.hex()
        self.constants.append(array)
        self.values.update(digest)
        return "float"
