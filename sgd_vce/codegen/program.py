"""TODO"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from itertools import compress
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array
from ..core.jax_internals import ClosedJaxpr, Jaxpr, Literal, ShapedArray, is_batched, jaxpr_as_fun
from .values import (
    C_TYPES,
    MOST_BUFFERS,
    Body,
    Memory,
    Unsupported,
    held_as,
    require_at_most,
    strides_of,
)
from .writer import Writer, live

# SECTION: A function of one thread, the grid that it runs on, and the text of the two together.

FULL_CARD = 2**15  # threads that keep a card busy
_PRELUDE = (files(__package__) / "prelude.h").read_text()


class KernelText(NamedTuple):
    """The text of a kernel named `run`.

    Its arguments are the operands that it `reads`, then the `constants`, then the results that it
    `writes`. The others are unused or empty.
    """

    text: str
    reads: list[bool]
    constants: list[Any]
    writes: list[bool]
    registers: int


class _Buffer(NamedTuple):
    """An argument of the kernel. `start` is added to its address, to find a thread's `view`."""

    view: Memory
    start: str = ""
    qualifier: str = "const "


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """`jaxpr` for each thread of a grid.

    The grid's last axis is the paths, and each `vmap` puts an axis of groups in front. `varies`
    says, for each operand, along which of these axes it varies. An operand has the groups that it
    varies along, then its shape in `jaxpr`, then the paths if it varies along them. A result has
    them all.
    """

    jaxpr: ClosedJaxpr
    grid: tuple[int, ...]
    varies: tuple[tuple[bool, ...], ...]

    def __repr__(self) -> str:
        return f"Program(grid={self.grid})"

    @property
    def threads(self) -> int:
        return prod(self.grid)

    @property
    def block(self) -> int:
        """Threads in a block. Small blocks spread a small grid over all the multiprocessors."""
        return 32 if self.threads < FULL_CARD else 128

    @property
    def results(self) -> list[ShapedArray]:
        *groups, paths = self.grid
        return [
            ShapedArray((*groups, *x.shape, paths), x.dtype, weak_type=x.weak_type)
            for x in self.jaxpr.out_avals
        ]

    def by_xla(self, *operands: Array) -> list[Array]:
        """The same results with no kernel."""
        function = jaxpr_as_fun(self.jaxpr)
        for axis in reversed(range(len(self.grid))):
            position = -1 if axis == len(self.grid) - 1 else 0
            axes = tuple(position if varies[axis] else None for varies in self.varies)
            function = jax.vmap(function, axes, position, axis_size=self.grid[axis])
        return function(*operands)

    @cached_property
    def source(self) -> KernelText:
        """Raises `Unsupported` if the kernel cannot be written."""
        if self.jaxpr.effects:
            raise Unsupported("it has an effect, such as printing, which the kernel cannot write")
        writes = [x.size > 0 for x in self.jaxpr.out_avals]
        code, part = Body(), live(self.jaxpr, writes)
        operands = zip(self.jaxpr.in_avals, self.varies, part.needs, strict=True)
        inputs = [
            self._buffer(f"in{k}", x, varies) if needed else None
            for k, (x, varies, needed) in enumerate(operands)
        ]
        outputs = {
            k: self._buffer(f"out{k}", aval, (True,) * len(self.grid))._replace(qualifier="")
            for k, aval in enumerate(self.jaxpr.out_avals)
            if writes[k]
        }
        writer = Writer(code, _find_destinations(part.jaxpr, outputs))
        with np.errstate(all="ignore"):  # Folded integers wrap.
            results = writer.trace(part, [x and x.view for x in inputs])

        reads = [x is not None and x.view.size > 0 for x in inputs]
        constants = [(value, view) for value, view in writer.constants.values() if view.size]
        buffers = [x for x in compress(inputs, reads) if x] + [_Buffer(x) for _, x in constants]
        for k, output in outputs.items():
            buffers.append(output)
            already_stored = isinstance(results[k], Memory) and results[k] == output.view
            if not already_stored:
                code.store(output.view, results[k])
        require_at_most(MOST_BUFFERS, len(buffers), "it reads and writes {} arrays")
        text = self._text(buffers, code.text)
        return KernelText(text, reads, [value for value, _ in constants], writes, code.registers)

    def _buffer(self, name: str, aval: Any, varies: Sequence[bool]) -> _Buffer:
        paths = self.grid[-1] if varies[-1] else 1
        groups = list(compress(self.grid[:-1], varies))
        strides = (*strides_of(groups, aval.size * paths), 1)
        axes = compress(range(len(self.grid)), varies)
        start = "".join(f" + at{axis} * {n}" for axis, n in zip(axes, strides, strict=False))
        view = Memory(name, held_as(aval.dtype), aval.shape, strides_of(aval.shape, paths))
        return _Buffer(view, start)

    def _text(self, buffers: Sequence[_Buffer], body: str) -> str:
        parameters, pointers = [], []
        for view, start, qualifier in buffers:
            kind, name = f"{qualifier}{C_TYPES[view.dtype]}*", view.pointer
            parameters.append(f"{kind} __restrict__ {name}_")
            pointers.append(f"  {kind} {name} = ({kind})ALIGNED({name}_){start};")
        places = [
            f"  i64 at{axis} = thread / {stride} % {self.grid[axis]};"
            for axis, stride in enumerate(strides_of(self.grid))
        ]
        lines = [
            _PRELUDE,
            f"#define BUFFERS {len(buffers)}",
            f"KERNEL({self.block}) run({', '.join(parameters)}) {{",
            f"EACH_THREAD({'u32' if self.threads < 2**31 else 'u64'}, {self.threads}) {{",
            *places,
            *pointers,
            body,
            "}}\n",
        ]
        return "\n".join(lines)


def _find_destinations(jaxpr: Jaxpr, outputs: dict[int, _Buffer]) -> dict[Any, Memory]:
    """For each variable that is a result, or is transposed into one, its view of that result."""
    destinations: dict[Any, Memory] = {
        jaxpr.outvars[k]: output.view
        for k, output in outputs.items()
        if not isinstance(jaxpr.outvars[k], Literal)
    }
    # `vmap` of a scan transposes its stacked outputs, to put the batch first.
    for equation in reversed(jaxpr.eqns):
        if equation.primitive.name != "transpose":
            continue
        (operand,), (result,) = equation.invars, equation.outvars
        if result in destinations and not isinstance(operand, Literal):
            inverse = np.argsort(equation.params["permutation"]).tolist()
            destinations[operand] = destinations[result].transpose(inverse)
    return destinations


# SECTION: `vmap` of a kernel. A thread takes a group of the batch, and does its common work once.

LARGEST_GROUP = 8
_REGISTERS = 200  # of a thread's 255. The rest are for a step's own working.


class Grouping:
    """How a batch is split into `groups` of `width`, and the `program` that runs them.

    `batched` says which operands have the batch, and `results` which results do.
    """

    def __init__(self, single: Program, batched: Sequence[bool], size: int) -> None:
        self.single, self.batched, self.size = single, batched, size
        width = max(min(size, LARGEST_GROUP), 1)
        whole, differ = _vmapped(single.jaxpr, batched, width)
        self.results = [x or size == 0 for x in differ]  # No thread is there to find a common one.
        # Splitting a batch of tangents would repeat the work of their primal.
        common = compress(whole.out_avals, [not x for x in differ])
        if size > width or not any(jnp.issubdtype(x.dtype, jnp.floating) for x in common):
            groups_to_fill = -(-FULL_CARD // max(single.threads, 1))
            width = min(width, max(size // groups_to_fill, 1))
        # A batch that is a multiple of LARGEST_GROUP for each card then divides among the cards.
        while size % LARGEST_GROUP == 0 and size % width:
            width -= 1
        while True:
            self.groups = -(-size // width)
            self.width = -(-size // self.groups) if size else 1  # the least padding
            if self.width == 1:
                self.program = self._on_grid(single.jaxpr)
                return
            same = self.width == min(size, LARGEST_GROUP)
            jaxpr = whole if same else _vmapped(single.jaxpr, batched, self.width)[0]
            self.program = self._on_grid(jaxpr)
            if _fits(self.program):
                return
            width = -(-self.width // 2)

    def _on_grid(self, jaxpr: ClosedJaxpr) -> Program:
        varies = tuple((x, *rest) for x, rest in zip(self.batched, self.single.varies, strict=True))
        return Program(jaxpr, (self.groups, *self.single.grid), varies)

    def split(self, operand: Array, axis: int, varies: Sequence[bool]) -> Array:
        """Lay a batched operand out for the program."""
        operand = jnp.moveaxis(operand, axis, 0)
        if self.groups * self.width > self.size:  # Zeros might never leave a loop. Copies do.
            operand = operand[np.minimum(np.arange(self.groups * self.width), self.size - 1)]
        if self.width == 1:
            return operand
        grouped = operand.reshape(self.groups, self.width, *operand.shape[1:])
        return jnp.moveaxis(grouped, 1, 1 + sum(varies[:-1]))

    def merge(self, result: Array, batched: bool) -> Array:
        """A result of the program, with the batch in front if it has one."""
        if not batched:
            return result[0]
        if self.width == 1:
            return result
        grouped = jnp.moveaxis(result, len(self.single.grid), 1)
        return grouped.reshape(self.groups * self.width, *grouped.shape[2:])[: self.size]


def _fits(program: Program) -> bool:
    try:
        return program.source.registers <= _REGISTERS
    except Unsupported:
        return False


def _vmapped(
    jaxpr: ClosedJaxpr, batched: Sequence[bool], width: int
) -> tuple[ClosedJaxpr, list[bool]]:
    """The trace for a group, and which of its results differ within the group."""
    differ: list[bool] = []

    def member(*operands: Array) -> tuple[list[Array], list[Array]]:
        results = jaxpr_as_fun(jaxpr)(*operands)
        differ.extend(map(is_batched, results))
        return list(compress(results, differ)), list(compress(results, [not x for x in differ]))

    def group(*operands: Array) -> list[Array]:
        axes = tuple(0 if x else None for x in batched)
        own, common = map(iter, jax.vmap(member, axes, (0, None))(*operands))
        return [next(own if x else common) for x in differ]

    shapes = [
        jax.ShapeDtypeStruct((width,) * has + x.shape, x.dtype, weak_type=x.weak_type)
        for x, has in zip(jaxpr.in_avals, batched, strict=True)
    ]
    return jax.make_jaxpr(group)(*shapes), differ
