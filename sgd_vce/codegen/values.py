"""The values of one thread, the statements that compute them, and the limits on both.

A thread has no arrays at run time. While its text is written, an array is either a NumPy array of
`Scalar`s, each of which is a variable or a literal in C, or a `Memory`, which is a view of one of
the kernel's arguments. `Body` collects the statements, and `lanes` extends it to several threads.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import Any

import jax
import numpy as np

# Arrays are written out entry by entry. Past these sizes a thread's numbers no longer fit its
# registers, and compiling takes more than a few seconds.
MOST_ENTRIES = 512  # of one array in one thread, unless it stays in memory
MOST_CARRIED = 512  # 32-bit words that a loop carries
MOST_OPERATIONS = 30_000
MOST_BUFFERS = 500  # CUDA passes 4 KB of arguments.

_MOST_HELD = 112  # words that are computed ahead of the loops, and stay in registers throughout
LARGEST_HELD = 36  # entries of one array that is held so

BOOL, I32, U32, I64, U64 = map(np.dtype, ("bool", "int32", "uint32", "int64", "uint64"))
F32, F64 = map(np.dtype, ("float32", "float64"))
C_TYPES = {BOOL: "bool", I32: "i32", U32: "u32", I64: "i64", U64: "u64", F32: "f32", F64: "f64"}
_SUFFIXES = {I32: "", U32: "u", I64: "ll", U64: "ull", F32: "f", F64: ""}
_VARIABLE = re.compile(r"\bv\d+")


class Unsupported(Exception):
    """The function cannot be written as a kernel. The message says why, in words for users."""


class KernelWarning(RuntimeWarning):
    """A kernel could not be used, and XLA does its work instead, more slowly."""


def require_at_most(most: int, count: int, what: str) -> None:
    """Refuse too wide a function. `what` says what was counted, with {} for the count."""
    if count > most:
        raise Unsupported(
            f"a path's step is too wide: {what.format(count)}, and the kernel takes {most}"
        )


# Values


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def get_entry_type(dtype: Any) -> np.dtype:
    """Return the type that holds one entry. A key is its two words, as they lie in memory."""
    if dtype in C_TYPES:
        return dtype
    if str(dtype) == "key<fry>":
        return U64
    raise Unsupported(f"it uses the type {dtype}, which the kernel cannot write")


@dataclass(slots=True, eq=False)
class Scalar:
    """A name or a literal in the text. `value` is None unless it is known while writing."""

    text: str
    dtype: np.dtype
    value: Any = None

    def __format__(self, _: str) -> str:
        return self.text


def make_literal(number: Any, dtype: np.dtype) -> Scalar:
    """Return the number as a C literal, with its value known."""
    value = np.asarray(number).astype(dtype)[()]
    if dtype == BOOL:
        text = "true" if value else "false"
    elif not np.isfinite(value) or (dtype.kind == "i" and value == np.iinfo(dtype).min):
        # C has no literal for these, so they are given by their bits.
        bits = get_unsigned(dtype)
        text = f"bit_cast<{C_TYPES[dtype]}>({make_literal(value.view(bits), bits)})"
    else:
        text = f"{value.item()!r}{_SUFFIXES[dtype]}"
    # Without the brackets, negating a negative literal would give C's `--`.
    return Scalar(f"({text})" if text[0] == "-" else text, dtype, value)


def get_unsigned(dtype: np.dtype) -> np.dtype:
    return U64 if dtype.itemsize == 8 else U32


def arrange(scalars: Iterable[Scalar], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(scalars, object).reshape(shape)


def make_literals(numbers: Any, dtype: np.dtype) -> np.ndarray:
    return arrange((make_literal(x, dtype) for x in np.ravel(numbers)), np.shape(numbers))


def map_entries(function: Callable[..., Scalar], *arrays: Any) -> np.ndarray:
    """Apply a function of scalars entry by entry, with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def compute_strides(shape: Sequence[int], unit: int = 1) -> tuple[int, ...]:
    """Return the strides of a row-major array whose neighbouring entries lie `unit` apart."""
    return tuple(unit * prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Memory:
    """A view of a kernel's argument, with strides in entries. Only what is read costs anything."""

    pointer: str
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    def list_offsets(self) -> list[int]:
        """Return each entry's distance from the pointer, in row-major order."""
        grids = np.indices(self.shape, sparse=True)
        offsets = sum((g * s for g, s in zip(grids, self.strides, strict=True)), self.offset)
        return np.ravel(offsets).tolist()

    def __getitem__(self, slices: tuple[slice, ...]) -> "Memory":
        kept = [range(n)[part] for n, part in zip(self.shape, slices, strict=True)]
        pairs = list(zip(kept, self.strides, strict=True))
        return replace(
            self,
            shape=tuple(map(len, kept)),
            strides=tuple(along.step * stride for along, stride in pairs),
            offset=self.offset + sum(along.start * stride for along, stride in pairs),
        )

    def transpose(self, axes: Sequence[int]) -> "Memory":
        shape = tuple(self.shape[axis] for axis in axes)
        strides = tuple(self.strides[axis] for axis in axes)
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> "Memory":
        strides = [0] * len(shape)
        for axis, length, stride in zip(axes, self.shape, self.strides, strict=True):
            strides[axis] = stride if length > 1 else 0
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def try_reshape(self, shape: Sequence[int]) -> "Memory | None":
        """Return the view in a new shape, or None if its entries would not be evenly spaced."""
        lengths = [n for n in self.shape if n != 1]
        steps = tuple(s for n, s in zip(self.shape, self.strides, strict=True) if n != 1)
        if lengths == [n for n in shape if n != 1]:  # Only axes of length 1 come or go.
            remaining = iter(steps)
            strides = tuple(0 if n == 1 else next(remaining) for n in shape)
        elif steps and steps == compute_strides(lengths, steps[-1]):  # The entries lie in order.
            strides = compute_strides(shape, steps[-1])
        else:
            return None
        return replace(self, shape=tuple(shape), strides=strides)


Value = np.ndarray | Memory


# Statements


class Body:
    """The statements of a kernel. An expression is written once in a scope, and then has a name.

    Writing too many raises `Unsupported`.
    """

    def __init__(self) -> None:
        self._names = (f"v{k}" for k in count())
        # The open scopes' lines are kept apart, so that a definition can still go ahead of them.
        self._lines: list[str] = []
        self._inner_lines: list[str] = []
        # The names outside all scopes, and those inside, by their C type and their expression.
        self._outer: dict[tuple[str, str], str] = {}
        self._inner: dict[tuple[str, str], str] = {}
        self._steady: set[str] = set()  # the names in `_outer`, which no loop changes
        self._depth = 0
        self._operations = 0
        self._carried = 0  # words, in the widest loop
        self._held = 0  # words

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    @property
    def registers(self) -> int:
        """About how many registers hold values from one turn of a loop to the next."""
        return self._carried + self._held

    def write(self, statement: str) -> None:
        lines = self._inner_lines if self._depth else self._lines
        lines.append("  " * (self._depth + 1) + statement)

    @contextmanager
    def open_scope(self, head: str) -> Iterator[None]:
        """Write `head` and a pair of braces. Names defined between them are then forgotten."""
        indent = "  " * (self._depth + 1)
        names_before = dict(self._inner)
        self._inner_lines += [indent + line for line in f"{head} {{".splitlines()]
        self._depth += 1
        yield
        self._depth -= 1
        self._inner = names_before
        self._inner_lines.append(indent + "}")
        if not self._depth:
            self._lines += self._inner_lines
            self._inner_lines = []

    def spend(self, operations: int) -> None:
        """Count some operations towards the limit."""
        self._operations += operations
        require_at_most(MOST_OPERATIONS, self._operations, "it has {} operations or more")

    def define(self, dtype: np.dtype, expression: str, cost: int = 1) -> Scalar:
        """Return a name for the expression, which counts as `cost` operations if it is new."""
        return Scalar(self._name(C_TYPES[dtype], expression, cost), dtype)

    def define_early(self, expression: str) -> Scalar:
        """Define a 32-bit word ahead of the loops, if they do not change it."""
        # NVRTC would do a cheap sum again on each turn, such as those of a generator's round keys.
        if self._depth and self._is_steady(expression):
            opaque = f"kept({expression})"
            if self._hold(U32, [opaque]):
                return self.define(U32, opaque)
        return self.define(U32, expression)

    def declare(self, dtype: np.dtype, start: Scalar | None = None) -> Scalar:
        """Return a new variable, which may be assigned again."""
        name = next(self._names)
        initialiser = "" if start is None else f" = {start}"
        self.write(f"{C_TYPES[dtype]} {name}{initialiser};")
        return Scalar(name, dtype)

    def declare_carried(self, starts: Sequence[Scalar]) -> list[Scalar]:
        """Return the variables of a loop, which begin at `starts`."""
        words = sum(count_words(start.dtype) for start in starts)
        require_at_most(MOST_CARRIED, words, "it carries {} words from step to step")
        self._carried = max(self._carried, words)
        return [self.declare(start.dtype, start) for start in starts]

    def assign(self, variables: Sequence[Scalar], values: Sequence[Scalar]) -> None:
        """Set all the variables at once."""
        changes = {a.text: b for a, b in zip(variables, values, strict=True) if a.text != b.text}
        # A value that is itself being overwritten is copied first.
        copies = [self.declare(x.dtype, x) if x.text in changes else x for x in changes.values()]
        for name, value in zip(changes, copies, strict=True):
            self.write(f"{name} = {value};")

    def advance(self, memory: Memory, axis: int, index: Scalar) -> Memory:
        """Return the view that starts `index` entries further along an axis."""
        if not memory.size:  # An empty array is not passed.
            return memory
        address = f"{memory.pointer} + (i64){index} * {memory.strides[axis]}"
        return replace(memory, pointer=self._name(f"const {C_TYPES[memory.dtype]}*", address, 1))

    def load(self, value: Value) -> np.ndarray:
        """Return the value as an array of scalars, which are read if it is in memory."""
        if not isinstance(value, Memory):
            return value
        require_at_most(MOST_ENTRIES, value.size, "it works on an array of {} numbers")
        return arrange(self.read(value.pointer, value.dtype, value.list_offsets()), value.shape)

    def read(self, pointer: str, dtype: np.dtype, indices: Sequence[int | str]) -> list[Scalar]:
        """Return the entries at indices that no loop changes."""
        if self._depth and self._is_steady(pointer):
            if len(set(indices)) <= LARGEST_HELD:
                self._hold(dtype, [f"{pointer}[{k}]" for k in indices])
            else:  # Read it at each use. Left to itself, NVRTC would read it once, and spill it.
                zero = self.declare(U32, Scalar("unknown_zero()", U32))
                pointer = self._name(f"const {C_TYPES[dtype]}*", f"{pointer} + 4 * {zero}", 0)
        return [self.define(dtype, f"{pointer}[{k}]", cost=0) for k in indices]

    def store(self, memory: Memory, value: Value) -> None:
        for entry, offset in zip(self.load(value).flat, memory.list_offsets(), strict=True):
            self.write(f"{memory.pointer}[{offset}] = {entry};")

    def store_row(self, memory: Memory, index: Scalar, value: Value) -> None:
        """Store `value` at `index` along the first axis."""
        pointer = f"({memory.pointer} + (i64){index} * {memory.strides[0]})"
        row = replace(memory, pointer=pointer, shape=memory.shape[1:], strides=memory.strides[1:])
        self.store(row, value)

    def _name(self, c_type: str, expression: str, cost: int, outer: bool = False) -> str:
        """Return the expression's name, and define it if it has none. `outer` puts it ahead."""
        key = c_type, expression
        if key in self._outer:
            return self._outer[key]
        if key in self._inner and not outer:
            return self._inner[key]
        self.spend(cost)
        name = next(self._names)
        definition = f"{c_type} {name} = {expression};"
        if outer or not self._depth:
            self._outer[key] = name
            self._steady.add(name)
            self._lines.append("  " + definition)
        else:
            self._inner[key] = name
            self.write(definition)
        return name

    def _is_steady(self, expression: str) -> bool:
        """Whether the expression reads no variable that an open scope defines or may change."""
        return self._steady.issuperset(_VARIABLE.findall(expression))

    def _hold(self, dtype: np.dtype, expressions: Sequence[str], most: int = _MOST_HELD) -> bool:
        """Define all the expressions ahead of the open scopes, and return whether they fitted."""
        new = [x for x in dict.fromkeys(expressions) if (C_TYPES[dtype], x) not in self._outer]
        words = len(new) * count_words(dtype)
        if new and self._held + words > most:
            return False
        self._held += words
        for expression in new:
            self._name(C_TYPES[dtype], expression, 0, outer=True)
        return True


def count_words(dtype: np.dtype) -> int:
    return max(dtype.itemsize // 4, 1)
