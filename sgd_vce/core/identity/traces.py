"""What a function computes for arguments of given shapes: its jaxpr, and digests of that."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Array, PyTree
from ..tables import Table, count_table
from ..unstable import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Tracer, eval_jaxpr, source_file
from .snapshots import new_to_jax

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
