"""The statements of a kernel's body, as they are written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import numpy as np

from .limits import MOST_CARRIED, MOST_ENTRIES, MOST_OPERATIONS, require_at_most
from .values import C_TYPES, Memory, Scalar, Value, arranged

_MOST_PRELOADED = 128  # words of the inputs that stay in registers throughout


class Code:
    """Each expression is written once in a block, and named. Too many raise `Unsupported`."""

    def __init__(self) -> None:
        self._opening: list[str] = []
        self._lines: list[str] = []
        self._names = (f"v{k}" for k in count())
        self._defined: dict[tuple[str, str], str] = {}
        self._preloaded: dict[str, Scalar] = {}
        self._depth = self._operations = self._carried = self._held = 0

    @property
    def text(self) -> str:
        return "\n".join(self._opening + self._lines)

    @property
    def registers(self) -> int:
        """About how many registers hold values from one turn of a loop to the next."""
        return self._carried + self._held

    def line(self, statement: str) -> None:
        self._lines.append("  " * (self._depth + 1) + statement)

    def opening_line(self, statement: str) -> None:
        """Write a statement ahead of all the others."""
        self._opening.append("  " + statement)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head + " {")
        outside = dict(self._defined)
        self._depth += 1
        yield
        self._depth -= 1
        self._defined = outside
        self.line("}")

    def spend(self, operations: int) -> None:
        self._operations += operations
        require_at_most(MOST_OPERATIONS, self._operations, "it has {} operations or more")

    def define(self, dtype: np.dtype, expression: str, cost: int = 1) -> Scalar:
        return Scalar(self._named(C_TYPES[dtype], expression, cost), dtype)

    def _named(self, c_type: str, expression: str, cost: int) -> str:
        name = self._defined.get((c_type, expression))
        if name is None:
            self.spend(cost)
            name = self._defined[c_type, expression] = next(self._names)
            self.line(f"{c_type} {name} = {expression};")
        return name

    def variable(self, dtype: np.dtype, start: Scalar | None = None) -> Scalar:
        name = next(self._names)
        self.line(f"{C_TYPES[dtype]} {name}{'' if start is None else f' = {start}'};")
        return Scalar(name, dtype)

    def carried(self, starts: Sequence[Scalar]) -> list[Scalar]:
        """The variables of a loop."""
        words = sum(map(_words, starts))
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
        address = f"{memory.pointer} + (i64){index} * {memory.strides[axis]}"
        pointer = self._named(f"const {C_TYPES[memory.dtype]}*", address, 1)
        return replace(memory, pointer=pointer, fixed=False)

    def entries(self, value: Value) -> np.ndarray:
        """An array of scalars, loaded if the value is in memory."""
        if not isinstance(value, Memory):
            return value
        require_few_entries(value.size)
        places = [f"{value.pointer}[{offset}]" for offset in value.offsets()]
        if value.fixed and self._depth:
            self._preload(places, value.dtype)
        loads = (self._preloaded.get(x) or self.define(value.dtype, x, cost=0) for x in places)
        return arranged(loads, value.shape)

    def store(self, memory: Memory, value: Value) -> None:
        for entry, offset in zip(self.entries(value).flat, memory.offsets(), strict=True):
            self.line(f"{memory.pointer}[{offset}] = {entry};")

    def _preload(self, places: list[str], dtype: np.dtype) -> None:
        """Load them ahead of every loop, if there are registers to spare."""
        new = [place for place in dict.fromkeys(places) if place not in self._preloaded]
        if self._held + len(new) * max(dtype.itemsize // 4, 1) > _MOST_PRELOADED:
            return
        for place in new:
            scalar = self._preloaded[place] = Scalar(next(self._names), dtype)
            self.opening_line(f"{C_TYPES[dtype]} {scalar} = {place};")
            self._held += _words(scalar)


def require_few_entries(size: int) -> None:
    require_at_most(MOST_ENTRIES, size, "it works on an array of {} numbers")


def _words(scalar: Scalar) -> int:
    return max(scalar.dtype.itemsize // 4, 1)
