"""The statements of a kernel's body, as they are written."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import numpy as np

from .limits import MOST_CARRIED, MOST_ENTRIES, MOST_OPERATIONS, require_at_most
from .values import C_TYPES, U32, Memory, Scalar, Value, arranged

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
