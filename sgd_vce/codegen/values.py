"""TODO"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import Any

import jax
import numpy as np

# SECTION: What a kernel cannot take, and how it says so.

# Arrays are written out entry by entry. Past these sizes a thread's numbers no longer fit its
# registers, and compiling takes more than a few seconds.
MOST_ENTRIES = 512  # of one array, unless it stays in memory
MOST_CARRIED = 512  # 32-bit words that a loop carries
MOST_OPERATIONS = 30_000
MOST_BUFFERS = 500  # CUDA passes 4 KB of arguments.


class Unsupported(Exception):
    """The function cannot be written as a kernel. The message says why, in words for users."""


class KernelWarning(RuntimeWarning):
    """A kernel could not be used, and XLA does its work instead, more slowly."""


def require_at_most(most: int, count: int, what: str) -> None:
    """Refuse a step that is too wide. `what` says what was counted, with {} for the count."""
    if count > most:
        raise Unsupported(
            f"a path's step is too wide: {what.format(count)}, and the kernel takes {most}"
        )


# SECTION: The values of one thread: scalars, NumPy arrays of them, and views of arrays in memory.

BOOL, I32, U32, I64, U64 = map(np.dtype, ("bool", "int32", "uint32", "int64", "uint64"))
F32, F64 = map(np.dtype, ("float32", "float64"))
C_TYPES = {BOOL: "bool", I32: "i32", U32: "u32", I64: "i64", U64: "u64", F32: "f32", F64: "f64"}
_SUFFIXES = {I32: "", U32: "u", I64: "ll", U64: "ull", F32: "f", F64: ""}


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def held_as(dtype: Any) -> np.dtype:
    """The type that holds one entry. A key is its two words, as they lie in memory."""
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


def known(number: Any, dtype: np.dtype) -> Scalar:
    value = np.asarray(number).astype(dtype)[()]
    if dtype == BOOL:
        text = "true" if value else "false"
    elif not np.isfinite(value) or (dtype.kind == "i" and value == np.iinfo(dtype).min):
        text = f"bit_cast<{C_TYPES[dtype]}>({known(value.view(unsigned(dtype)), unsigned(dtype))})"
    else:
        text = f"{value.item()!r}{_SUFFIXES[dtype]}"
    return Scalar(f"({text})" if text[0] == "-" else text, dtype, value)


def unsigned(dtype: np.dtype) -> np.dtype:
    return U64 if dtype.itemsize == 8 else U32


def arranged(scalars: Iterable[Scalar], shape: Sequence[int]) -> np.ndarray:
    return np.fromiter(scalars, object).reshape(shape)


def all_known(numbers: Any, dtype: np.dtype) -> np.ndarray:
    return arranged((known(x, dtype) for x in np.ravel(numbers)), np.shape(numbers))


def each(function: Callable[..., Scalar], *arrays: Any) -> np.ndarray:
    """A function of scalars, applied entry by entry with broadcasting."""
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def strides_of(shape: Sequence[int], unit: int = 1) -> tuple[int, ...]:
    return tuple(unit * prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Memory:
    """A view of an input. Only the entries that are read cost anything."""

    pointer: str
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    def offsets(self) -> list[int]:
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
        shape, strides = (tuple(x[axis] for axis in axes) for x in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> "Memory":
        strides = [0] * len(shape)
        for axis, length, stride in zip(axes, self.shape, self.strides, strict=True):
            strides[axis] = stride if length > 1 else 0
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def reshaped(self, shape: Sequence[int]) -> "Memory | None":
        """None where the entries are not evenly spaced in the new shape."""
        lengths = [n for n in self.shape if n != 1]
        steps = tuple(s for n, s in zip(self.shape, self.strides, strict=True) if n != 1)
        if lengths == [n for n in shape if n != 1]:
            remaining = iter(steps)
            strides = tuple(0 if n == 1 else next(remaining) for n in shape)
        elif steps and steps == strides_of(lengths, steps[-1]):
            strides = strides_of(shape, steps[-1])
        else:
            return None
        return replace(self, shape=tuple(shape), strides=strides)


Value = np.ndarray | Memory


# SECTION: The statements of a kernel's body, as they are written.

_MOST_HELD = 112  # words that are found ahead of the loops, and stay in registers throughout
_LARGEST_HELD = 36  # entries of one array
_NAME = re.compile(r"\bv\d+")


class Body:
    """Each expression is written once in a block, and named. Too many raise `Unsupported`."""

    def __init__(self) -> None:
        self._names = (f"v{k}" for k in count())
        self._lines: list[str] = []
        self._inner_lines: list[str] = []  # of the open blocks, which `_lines` stay ahead of
        self._outer: dict[tuple[str, str], str] = {}  # names, by their type and expression
        self._inner: dict[tuple[str, str], str] = {}
        self._steady: set[str] = set()  # the names in `_outer`
        self._depth = self._operations = self._carried = self._held = 0

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    @property
    def registers(self) -> int:
        """About how many registers hold values from one turn of a loop to the next."""
        return self._carried + self._held

    def line(self, statement: str) -> None:
        lines = self._inner_lines if self._depth else self._lines
        lines.append("  " * (self._depth + 1) + statement)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        indent, outside = "  " * (self._depth + 1), dict(self._inner)
        self._inner_lines += [indent + line for line in f"{head} {{".splitlines()]
        self._depth += 1
        yield
        self._depth -= 1
        self._inner = outside
        self._inner_lines.append(indent + "}")
        if not self._depth:
            self._lines += self._inner_lines
            self._inner_lines = []

    def spend(self, operations: int) -> None:
        self._operations += operations
        require_at_most(MOST_OPERATIONS, self._operations, "it has {} operations or more")

    def define(self, dtype: np.dtype, expression: str, cost: int = 1) -> Scalar:
        return Scalar(self._named(C_TYPES[dtype], expression, cost), dtype)

    def define_early(self, expression: str) -> Scalar:
        """Define a word ahead of the loops, if they do not change it.

        NVRTC would do a cheap sum again on each turn, such as those of a generator's round keys.
        """
        if self._depth and self._is_steady(expression):
            self._hold(U32, [f"kept({expression})"])
            if name := self._outer.get(("u32", f"kept({expression})")):
                return Scalar(name, U32)
        return self.define(U32, expression)

    def _named(self, c_type: str, expression: str, cost: int, outer: bool = False) -> str:
        key = c_type, expression
        if name := self._outer.get(key) or (not outer and self._inner.get(key)):
            return name
        self.spend(cost)
        name = next(self._names)
        if outer or not self._depth:
            self._outer[key] = name
            self._steady.add(name)
            self._lines.append(f"  {c_type} {name} = {expression};")
        else:
            self._inner[key] = name
            self.line(f"{c_type} {name} = {expression};")
        return name

    def _is_steady(self, expression: str) -> bool:
        return self._steady.issuperset(_NAME.findall(expression))

    def _hold(self, dtype: np.dtype, expressions: Sequence[str]) -> None:
        """Define them all ahead of the open blocks, if there are registers to spare."""
        new = [x for x in dict.fromkeys(expressions) if (C_TYPES[dtype], x) not in self._outer]
        words = len(new) * _words(dtype)
        if self._held + words > _MOST_HELD:
            return
        self._held += words
        for expression in new:
            self._named(C_TYPES[dtype], expression, 0, outer=True)

    def variable(self, dtype: np.dtype, start: Scalar | None = None) -> Scalar:
        name = next(self._names)
        self.line(f"{C_TYPES[dtype]} {name}{'' if start is None else f' = {start}'};")
        return Scalar(name, dtype)

    def carried(self, starts: Sequence[Scalar]) -> list[Scalar]:
        """The variables of a loop."""
        words = sum(_words(start.dtype) for start in starts)
        require_at_most(MOST_CARRIED, words, "it carries {} words from step to step")
        self._carried = max(self._carried, words)
        return [self.variable(start.dtype, start) for start in starts]

    def assign(self, variables: Sequence[Scalar], values: Sequence[Scalar]) -> None:
        """Set all the variables at once: a value may be one of them."""
        changed = [(a, b) for a, b in zip(variables, values, strict=True) if a.text != b.text]
        overwritten = {variable.text for variable, _ in changed}
        safe = [(a, self.variable(b.dtype, b) if b.text in overwritten else b) for a, b in changed]
        for variable, value in safe:
            self.line(f"{variable} = {value};")

    def advanced(self, memory: Memory, axis: int, index: Scalar) -> Memory:
        """The view that starts `index` entries further along an axis."""
        if not memory.size:  # An empty array is not passed.
            return memory
        address = f"{memory.pointer} + (i64){index} * {memory.strides[axis]}"
        return replace(memory, pointer=self._named(f"const {C_TYPES[memory.dtype]}*", address, 1))

    def entries(self, value: Value) -> np.ndarray:
        """An array of scalars, loaded if the value is in memory."""
        if not isinstance(value, Memory):
            return value
        require_few_entries(value.size)
        offsets, pointer = value.offsets(), value.pointer
        if self._depth and self._is_steady(pointer):
            if len(set(offsets)) <= _LARGEST_HELD:
                self._hold(value.dtype, [f"{pointer}[{k}]" for k in offsets])
            else:  # Read it at each use. Left to itself, NVRTC would read it once, and spill it.
                zero = self.variable(U32, Scalar("unknown_zero()", U32))
                pointer = self._named(
                    f"const {C_TYPES[value.dtype]}*", f"{pointer} + 4 * {zero}", 0
                )
        loads = (self.define(value.dtype, f"{pointer}[{k}]", cost=0) for k in offsets)
        return arranged(loads, value.shape)

    def store(self, memory: Memory, value: Value) -> None:
        for entry, offset in zip(self.entries(value).flat, memory.offsets(), strict=True):
            self.line(f"{memory.pointer}[{offset}] = {entry};")

    def store_row(self, memory: Memory, index: Scalar, value: Value) -> None:
        """Store `value` at `index` along the first axis."""
        start = f"(i64){index} * {memory.strides[0]}"
        row = replace(memory, shape=memory.shape[1:], strides=memory.strides[1:])
        self.store(replace(row, pointer=f"({memory.pointer} + {start})"), value)


def require_few_entries(size: int) -> None:
    require_at_most(MOST_ENTRIES, size, "it works on an array of {} numbers")


def _words(dtype: np.dtype) -> int:
    return max(dtype.itemsize // 4, 1)
