"""Several threads, or lanes, for one path: which lane has which entry, and how entries move.

A large array is *dealt*: its longest axis is cut into *columns* of one entry for each lane, and
each column takes one register. Every lane has all of a small array, and so takes the same branches.

While the text is written, a dealt array is a NumPy array of *places*. A place is an integer that
says where an entry is: in which register and lane, or in which argument and at what offset. So a
transpose or a slice only rearranges places, and entries move when something is computed from them.
With one lane nothing is dealt, and there are no places.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np

from .primitives import select
from .values import (
    BOOL,
    C_TYPES,
    I32,
    I64,
    LARGEST_HELD,
    MOST_ENTRIES,
    Body,
    Memory,
    Scalar,
    Value,
    arrange,
    compute_strides,
    get_unsigned,
    make_literal,
    map_entries,
    require_at_most,
)

WARP = 32  # threads that a card steps together
_SHORTEST_DEALT = 8  # With more lanes than this, a shorter axis would leave too many of them idle.
# A larger matrix does not stay in a card's first cache, and the scan's product over all the paths
# is then quicker than one for each path.
_MOST_DEALT = 2**14
_MOST_SHARED_BYTES = 48 * 2**10  # for a group, on every card
_MOST_KEPT = 168  # words that a lane carries or holds, if a large matrix is among them
_SPAN = 2**44  # A place is a source's number times this, plus the lane or the offset.

Shape = Sequence[int]


# The layout


def is_dealt(shape: Shape, lanes: int) -> bool:
    return lanes > 1 and prod(shape) > 0 and max(shape, default=0) >= min(lanes, _SHORTEST_DEALT)


def find_dealt_axis(shape: Shape) -> int:
    """Return the longest axis, or the first of several."""
    return list(shape).index(max(shape))


def count_registers(shape: Shape, lanes: int) -> int:
    """Return how many of an array's entries one lane has at most."""
    if not is_dealt(shape, lanes):
        return prod(shape)
    return prod(shape) // max(shape) * -(-max(shape) // lanes)


class _Kind(Enum):
    COMMON = "a register or a literal that is the same in all lanes"
    COLUMN = "a register with another entry in each lane"
    MEMORY = "a pointer"


class _Source(NamedTuple):
    kind: _Kind
    scalar: Scalar


class _Run(NamedTuple):
    """The part of a column that one route can bring. It starts at the lane `first`."""

    first: int
    places: np.ndarray


class Lanes(Body):
    """The statements of a kernel with `lanes` threads for each path, a power of two.

    Attributes:
        tables: The C of the constants that differ between lanes.
        scattered: The matrices that a loop reads with each lane in another cache line.
        decisions: What the branches and loops test.
    """

    def __init__(self, lanes: int) -> None:
        super().__init__()
        self.lanes = lanes
        self.tables: dict[str, str] = {}
        self.scattered: set[str] = set()
        self.decisions: list[Scalar] = []
        self._sources: list[_Source] = []
        self._numbers: dict[tuple[_Kind, str], int] = {}  # of those sources
        self._columns: dict[bytes, Scalar] = {}  # the registers in scope, by their places
        self._scratch = 0  # bytes

    @contextmanager
    def open_scope(self, head: str) -> Iterator[None]:
        columns_before = dict(self._columns)
        with super().open_scope(head):
            yield
        self._columns = columns_before

    def is_dealt(self, shape: Shape) -> bool:
        return is_dealt(shape, self.lanes)

    def require_room(self, shape: Shape) -> None:
        """Refuse an array that is too large to compute with."""
        sharing = min(self.lanes, max(shape)) if self.is_dealt(shape) else 1
        most = min(MOST_ENTRIES * sharing, _MOST_DEALT)
        require_at_most(most, prod(shape), "it works on an array of {} numbers")

    def deal(self, x: np.ndarray) -> list[np.ndarray]:
        """Return the columns of an array of any size."""
        x = np.atleast_1d(x)
        rows = np.moveaxis(x, find_dealt_axis(x.shape), -1).reshape(-1, max(x.shape))
        return [row[k : k + self.lanes] for row in rows for k in range(0, len(row), self.lanes)]

    # Between values and registers

    def place(self, value: Value) -> np.ndarray:
        """Return the value in the form that NumPy can rearrange: places, or one lane's scalars."""
        if self.lanes == 1:
            return self.load(value)
        if isinstance(value, Memory):
            self.require_room(value.shape)
            first = self._find_place(_Kind.MEMORY, Scalar(value.pointer, value.dtype))
            return np.reshape([first + k for k in value.list_offsets()], value.shape).astype(I64)
        if value.dtype != object:
            return value
        places = (self._find_place(_Kind.COMMON, x) for x in value.flat)
        return np.fromiter(places, I64).reshape(value.shape)

    def load(self, value: Value) -> np.ndarray:
        """Return the value as an array of scalars, all of which every lane has."""
        if isinstance(value, Memory) or value.dtype == object:
            return super().load(value)
        return arrange(self.fetch([np.full(self.lanes, x) for x in value.flat]), value.shape)

    def split(self, value: Value) -> list[Scalar]:
        """Return the registers in which a lane has its share of the value."""
        if self.is_dealt(value.shape):
            return self.fetch(self.deal(self.place(value)))
        return list(self.load(value).flat)

    def join(self, registers: Sequence[Scalar], shape: Shape) -> np.ndarray:
        """Return the value that has these registers, as the inverse of `split`."""
        if not self.is_dealt(shape):
            return arrange(registers, shape)
        places = np.empty(prod(shape), I64)
        columns = self.deal(np.arange(places.size).reshape(shape))
        for register, entries in zip(registers, columns, strict=True):
            if register.value is None:
                places[entries] = self.place_column(register)[: len(entries)]
            else:
                places[entries] = self._find_place(_Kind.COMMON, register)
            self._columns[places[entries].tobytes()] = register
        return places.reshape(shape)

    def place_column(self, register: Scalar) -> np.ndarray:
        """Return the place of what each lane has in a register."""
        return self._find_place(_Kind.COLUMN, register) + np.arange(self.lanes)

    def map(self, function: Callable[..., Scalar], *values: Value) -> np.ndarray:
        """Apply a function of scalars entry by entry, with broadcasting."""
        shape = np.broadcast_shapes(*(x.shape for x in values))
        if not self.is_dealt(shape):
            return map_entries(function, *map(self.load, values))
        operands = [self.split(np.broadcast_to(self.place(x), shape)) for x in values]
        return self.join(list(map(function, *operands)), shape)

    def store(self, memory: Memory, value: Value) -> None:
        if self.is_dealt(memory.shape):
            self._store_columns(memory, self.split(value))
        else:
            super().store(memory, value)

    def stage(self, value: Value) -> Memory:
        """Return a copy in shared memory, which lasts until entries next move between lanes."""
        registers = self.fetch(self.deal(self.place(value)))
        with self._fill_scratch(registers[0].dtype, value.size) as pointer:
            memory = Memory(pointer, registers[0].dtype, value.shape, compute_strides(value.shape))
            self._store_columns(memory, registers)
        return memory

    def sync(self) -> None:
        """Let each lane read what the others have stored."""
        if self.lanes > 1:
            self.write("SYNC();")

    def write_index(self, offsets: np.ndarray, first: int = 0) -> str:
        """Return the C for an index that is `offsets[k]` in lane `first + k`, and always valid."""
        start = int(offsets[0])
        if (offsets == start).all():
            return str(start)
        # Columns that differ only by their start share a register.
        pattern = [0] * first + (offsets - start).tolist()
        return f"{self._make_constant(pattern, I32 if offsets.max() < 2**30 else I64)} + {start}"

    def fetch(self, columns: Sequence[np.ndarray]) -> list[Scalar]:
        """Return a register for each column of places. Lanes beyond its end may have anything."""
        keys = [column.tobytes() for column in columns]
        new = {key: x for key, x in zip(keys, columns, strict=True) if key not in self._columns}
        if not new:
            return [self._columns[key] for key in keys]
        cuts = {key: self._cut(column) for key, column in new.items()}
        brought = iter(self._bring([run for runs in cuts.values() for run in runs]))
        registers = {}
        for key, runs in cuts.items():
            registers[key] = next(brought)
            for run in runs[1:]:
                is_reached = self.define(BOOL, f"lane >= {run.first}")
                registers[key] = select(self, is_reached, registers[key], next(brought))
            # `read` decides whether what is in memory is worth a register.
            if all(self._get_source(run.places[0]).kind != _Kind.MEMORY for run in runs):
                self._columns[key] = registers[key]
        return [registers.get(key) or self._columns[key] for key in keys]

    # The routes by which entries come

    def _find_place(self, kind: _Kind, scalar: Scalar) -> int:
        """Return the first place in a source."""
        number = self._numbers.setdefault((kind, scalar.text), len(self._sources))
        if number == len(self._sources):
            self._sources.append(_Source(kind, scalar))
        return number * _SPAN

    def _get_source(self, place: int) -> _Source:
        return self._sources[place // _SPAN]

    def _cut(self, column: np.ndarray) -> list[_Run]:
        """Cut a column into runs of literals, of lanes' entries, or from one other source."""

        def find_route(number: int) -> object:
            kind, scalar = self._sources[number]
            if scalar.value is not None:
                return "literal"
            return kind if kind == _Kind.COLUMN else number

        numbers = column // _SPAN
        if (numbers == numbers[0]).all():
            return [_Run(0, column)]
        runs, first = [], 0
        for _, members in groupby(numbers.tolist(), find_route):
            runs.append(_Run(first, column[first : first + len(list(members))]))
            first += len(runs[-1].places)
        return runs

    def _bring(self, runs: Sequence[_Run]) -> list[Scalar]:
        """Return a register for each run. Those that change lanes all do so in one exchange."""
        registers: dict[int, Scalar] = {}
        moving: dict[int, _Run] = {}
        reading: dict[Scalar, dict[int, _Run]] = defaultdict(dict)
        for k, run in enumerate(runs):
            first, places = run
            kind, scalar = self._get_source(places[0])
            if kind == _Kind.MEMORY:
                reading[scalar][k] = run
            elif kind == _Kind.COLUMN:
                if np.array_equal(places, self.place_column(scalar)[first : first + len(places)]):
                    registers[k] = scalar
                else:
                    moving[k] = run
            elif (places == places[0]).all():
                registers[k] = scalar
            else:
                numbers = [self._get_source(x).scalar.value for x in places]
                registers[k] = self._make_constant(numbers[:1] * first + numbers, scalar.dtype)
        if moving:
            registers.update(zip(moving, self._exchange(moving.values()), strict=True))
        for pointer, group in reading.items():
            registers.update(zip(group, self._read_runs(pointer, group.values()), strict=True))
        return [registers[k] for k in range(len(runs))]

    def _make_constant(self, numbers: list, dtype: np.dtype) -> Scalar:
        """Return a register with a number for each lane. Further lanes repeat the last."""
        c_type, values = C_TYPES[dtype], np.array(numbers, dtype)
        lane = "lane" if len(values) == self.lanes else f"smaller(lane, {len(values) - 1})"
        is_small = dtype.kind in "iu" and abs(values.astype(float)).max() < 2**30
        steps = set(np.diff(values).tolist()) if is_small else set()
        if len(steps) == 1:
            start, step = make_literal(values[0], dtype), make_literal(steps.pop(), dtype)
            expression = f"{start} + {lane} * {step}"
        else:  # The table has their bits, as C has no constant for NaN.
            bits = get_unsigned(dtype)
            words = values.astype(bits) if dtype == BOOL else values.view(bits)
            listed = ", ".join(f"{word}u" for word in words.tolist())
            declaration = f"TABLE {C_TYPES[bits]} NAME[] = {{{listed}}};"
            entry = f"{self.tables.setdefault(declaration, f'table{len(self.tables)}')}[{lane}]"
            expression = entry if dtype == BOOL else f"bit_cast<{c_type}>({entry})"
        return Scalar(self._name(c_type, expression, 1, outer=True), dtype)

    def _read_runs(self, pointer: Scalar, runs: Collection[_Run]) -> list[Scalar]:
        indices = [self.write_index(run.places % _SPAN, run.first) for run in runs]
        if len(set(indices)) > LARGEST_HELD and self._depth and self._is_steady(pointer.text):
            loads = [f"{pointer}[{index}]" for index in indices]
            if self._hold(pointer.dtype, loads, _MOST_KEPT - self._carried):
                return [self.define(pointer.dtype, load) for load in loads]
            if any(np.ptp(run.places) > 4 * len(run.places) for run in runs):
                self.scattered.add(pointer.text)
        return self.read(pointer.text, pointer.dtype, indices)

    def _exchange(self, runs: Collection[_Run]) -> list[Scalar]:
        """Write each register that the runs need as a row of shared memory, and read the runs."""
        numbers = np.unique(np.concatenate([run.places for run in runs]) // _SPAN)
        registers = [self._sources[number].scalar for number in numbers]
        # Lanes that read down the rows would all meet in one bank, unless the rows are longer.
        is_transposed = any(np.ptp(x) and not np.ptp(x % _SPAN) for _, x in runs)
        pitch = self.lanes + 1 if is_transposed else self.lanes
        dtype = registers[0].dtype
        with self._fill_scratch(dtype, len(registers) * pitch) as pointer:
            for row, register in enumerate(registers):
                self.write(f"{pointer}[{row * pitch} + lane] = {register};")
        self.spend(len(registers))
        indices = [
            self.write_index(numbers.searchsorted(places // _SPAN) * pitch + places % _SPAN, first)
            for first, places in runs
        ]
        return [self.define(dtype, f"{pointer}[{index}]") for index in indices]

    @contextmanager
    def _fill_scratch(self, dtype: np.dtype, size: int) -> Iterator[str]:
        """Give a pointer to the path's shared memory, for writes that all its lanes then see."""
        self._scratch = max(self._scratch, size * dtype.itemsize)
        paths = max(WARP // self.lanes, 1)
        require_at_most(_MOST_SHARED_BYTES, paths * self.scratch, "its threads exchange {} bytes")
        # Under a new name, no read is taken for an earlier one.
        pointer, c_type = next(self._names), C_TYPES[dtype]
        self.write(f"{c_type}* {pointer} = ({c_type}*)scratch;")
        self.write("SYNC();  // The earlier reads have ended.")
        yield pointer
        self.write("SYNC();  // The writes have ended.")

    def _store_columns(self, memory: Memory, registers: Sequence[Scalar]) -> None:
        columns = self.deal(np.reshape(memory.list_offsets(), memory.shape))
        for register, offsets in zip(registers, columns, strict=True):
            guard = f"if (lane < {len(offsets)}) " if len(offsets) < self.lanes else ""
            self.write(f"{guard}{memory.pointer}[{self.write_index(offsets)}] = {register};")

    # What the finished text needs

    @property
    def scratch(self) -> int:
        """A path's bytes of shared memory. The paths of a warp start in different banks."""
        return -(-self._scratch // 128) * 128 + max(4 * min(self.lanes, WARP), 16)

    def decides_on(self, pointers: Collection[str]) -> bool:
        """Whether any branch or loop may depend on what these pointers lead to."""
        reads = defaultdict(list)
        for name, expression in re.findall(r"(\w+) = (.*);", self.text):
            reads[name].append(expression)
        reached = {x.text for x in self.decisions}
        unread = list(reached)
        while unread:
            names = set(re.findall(r"\w+", " ".join(reads[unread.pop()]))) - reached
            reached |= names
            unread += names
        # What has been through shared memory could have come from anywhere.
        return not reached.isdisjoint([*pointers, "scratch"])
