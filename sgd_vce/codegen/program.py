"""A function of one thread, the grid that it runs on, and the kernel's text for the two together.

Under `vmap`, a thread takes a bundle of the batch's members, and does their common work once.
`Bundling` chooses how many.
"""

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
from ..core.jax_internals import ClosedJaxpr, Jaxpr, Literal, ShapedArray, jaxpr_as_fun
from .values import (
    C_TYPES,
    MOST_BUFFERS,
    Body,
    Memory,
    Unsupported,
    compute_strides,
    get_entry_type,
    require_at_most,
)
from .writer import Writer, prune

FULL_CARD = 2**15  # threads that keep a card busy
_WIDEST_BUNDLE = 8
_REGISTERS = 200  # of a thread's 255. The rest are for intermediate results.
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
    """A `jaxpr` that each thread of a grid runs.

    The grid's last axis is the one that `per_thread` maps over, and each `vmap` puts an axis of
    bundles in front. `varies` says, for each operand, along which of these axes it varies.

    An operand's axes are the front ones that it varies along, then its axes in `jaxpr`, and then
    the grid's last if it varies along that. So neighbouring threads read neighbouring addresses.
    A result has all of the grid's axes, in the same order.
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
    def group_size(self) -> int:
        """The size of a thread group, which CUDA calls a block."""
        # Small groups spread a small grid over all the multiprocessors.
        return 32 if self.threads < FULL_CARD else 128

    @property
    def results(self) -> list[ShapedArray]:
        *front, last = self.grid
        return [
            ShapedArray((*front, *x.shape, last), x.dtype, weak_type=x.weak_type)
            for x in self.jaxpr.out_avals
        ]

    def run_by_xla(self, *operands: Array) -> list[Array]:
        """Return the same results with no kernel, from one `vmap` for each axis of the grid."""
        function = jaxpr_as_fun(self.jaxpr)
        for axis in reversed(range(len(self.grid))):
            position = -1 if axis == len(self.grid) - 1 else 0
            axes = tuple(position if varies[axis] else None for varies in self.varies)
            function = jax.vmap(function, axes, position, axis_size=self.grid[axis])
        return function(*operands)

    @cached_property
    def source(self) -> KernelText:
        """The kernel's text. It raises `Unsupported` if that cannot be written."""
        if self.jaxpr.effects:
            raise Unsupported("it has an effect, such as printing, which the kernel cannot write")
        writes = [x.size > 0 for x in self.jaxpr.out_avals]
        trace = prune(self.jaxpr, writes)
        inputs = {
            k: self._make_buffer(f"in{k}", aval, self.varies[k])
            for k, aval in enumerate(self.jaxpr.in_avals)
            if trace.needs[k]
        }
        everywhere = [True] * len(self.grid)
        outputs = {
            k: self._make_buffer(f"out{k}", aval, everywhere)._replace(qualifier="")
            for k, aval in enumerate(self.jaxpr.out_avals)
            if writes[k]
        }

        code = Body()
        writer = Writer(code, _find_destinations(trace.jaxpr, outputs))
        operands = [inputs[k].view if k in inputs else None for k in range(len(self.varies))]
        with np.errstate(all="ignore"):  # Folded integers wrap.
            results = writer.write(trace, operands)
        for k, output in outputs.items():
            is_stored = isinstance(results[k], Memory) and results[k] == output.view  # by a scan
            if not is_stored:
                code.store(output.view, results[k])

        # Empty arrays are not passed.
        reads = [view is not None and view.size > 0 for view in operands]
        constants = [(value, view) for value, view in writer.constants.values() if view.size]
        buffers = [buffer for k, buffer in inputs.items() if reads[k]]
        buffers += [_Buffer(view) for _, view in constants]
        buffers += outputs.values()
        require_at_most(MOST_BUFFERS, len(buffers), "it reads and writes {} arrays")
        text = self._write_text(buffers, code.text)
        return KernelText(text, reads, [value for value, _ in constants], writes, code.registers)

    def _make_buffer(self, name: str, aval: Any, varies: Sequence[bool]) -> _Buffer:
        """Return an argument, with the C that finds a thread's part from its place in the grid."""
        spacing = self.grid[-1] if varies[-1] else 1  # between a thread's entries
        front = list(compress(self.grid[:-1], varies))
        strides = (*compute_strides(front, aval.size * spacing), 1)
        axes = compress(range(len(self.grid)), varies)
        start = "".join(f" + at{axis} * {n}" for axis, n in zip(axes, strides, strict=False))
        view = Memory(
            name, get_entry_type(aval.dtype), aval.shape, compute_strides(aval.shape, spacing)
        )
        return _Buffer(view, start)

    def _write_text(self, buffers: Sequence[_Buffer], body: str) -> str:
        parameters, pointers = [], []
        for view, start, qualifier in buffers:
            c_type, name = f"{qualifier}{C_TYPES[view.dtype]}*", view.pointer
            parameters.append(f"{c_type} __restrict__ {name}_")
            pointers.append(f"  {c_type} {name} = ({c_type})ALIGNED({name}_){start};")
        places = [
            f"  i64 at{axis} = thread / {stride} % {self.grid[axis]};"
            for axis, stride in enumerate(compute_strides(self.grid))
        ]
        lines = [
            _PRELUDE,
            f"#define BUFFERS {len(buffers)}",
            f"KERNEL({self.group_size}) run({', '.join(parameters)}) {{",
            f"EACH_THREAD({'u32' if self.threads < 2**31 else 'u64'}, {self.threads}) {{",
            *places,
            *pointers,
            body,
            "}}\n",
        ]
        return "\n".join(lines)


def _find_destinations(jaxpr: Jaxpr, outputs: dict[int, _Buffer]) -> dict[Any, Memory]:
    """Return a view of a result for each variable that is one, or is transposed into one."""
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


class Bundling:
    """How `vmap` splits a batch of `size` members into bundles, one for each thread.

    Attributes:
        single: the program for one member.
        results: which results have the batch, as `batched` says which operands do.
        count: how many bundles there are.
        width: the members in each. The last bundle is padded.
        program: the program for the bundles.
    """

    def __init__(self, single: Program, batched: Sequence[bool], size: int) -> None:
        self.single = single
        self.size = size
        widest = max(min(size, _WIDEST_BUNDLE), 1)
        widest_trace, differ = _trace_bundle(single.jaxpr, batched, widest)
        self.results = [x or size == 0 for x in differ]  # No thread is there to find a common one.

        # Narrow the bundles until there are enough to fill a card. But a small batch with a common
        # float is likely to be of tangents, and splitting it would repeat the work of their primal.
        width = widest
        common = compress(widest_trace.out_avals, [not x for x in differ])
        if size > width or not any(jnp.issubdtype(x.dtype, jnp.floating) for x in common):
            enough = -(-FULL_CARD // max(single.threads, 1))
            width = min(width, max(size // enough, 1))
        # A batch that is a multiple of _WIDEST_BUNDLE for each card then divides among the cards.
        while size % _WIDEST_BUNDLE == 0 and size % width:
            width -= 1

        # Halve the width until a bundle fits in a thread's registers.
        while True:
            self.count = -(-size // width)
            self.width = -(-size // self.count) if size else 1  # the least padding
            if self.width == 1:
                jaxpr = single.jaxpr
            elif self.width == widest:
                jaxpr = widest_trace
            else:
                jaxpr, _ = _trace_bundle(single.jaxpr, batched, self.width)
            varies = tuple((x, *rest) for x, rest in zip(batched, single.varies, strict=True))
            self.program = Program(jaxpr, (self.count, *single.grid), varies)
            if self.width == 1 or _fits_in_registers(self.program):
                return
            width = -(-self.width // 2)

    def split(self, operand: Array, axis: int, varies: Sequence[bool]) -> Array:
        """Lay a batched operand out for the program."""
        operand = jnp.moveaxis(operand, axis, 0)
        if self.count * self.width > self.size:  # Zeros might never leave a loop. Copies do.
            operand = operand[np.minimum(np.arange(self.count * self.width), self.size - 1)]
        if self.width == 1:
            return operand
        bundles = operand.reshape(self.count, self.width, *operand.shape[1:])
        # The members' axis belongs to a thread, so it goes after the grid's front axes.
        return jnp.moveaxis(bundles, 1, 1 + sum(varies[:-1]))

    def merge(self, result: Array, batched: bool) -> Array:
        """Return a result of the program, with the batch in front if it has one."""
        if not batched:
            return result[0]
        if self.width == 1:
            return result
        bundles = jnp.moveaxis(result, len(self.single.grid), 1)
        return bundles.reshape(self.count * self.width, *bundles.shape[2:])[: self.size]


def _fits_in_registers(program: Program) -> bool:
    try:
        return program.source.registers <= _REGISTERS
    except Unsupported:
        return False


def _trace_bundle(
    jaxpr: ClosedJaxpr, batched: Sequence[bool], width: int
) -> tuple[ClosedJaxpr, list[bool]]:
    """Return the trace for a bundle, and which of its results differ between the members."""
    differ: list[bool] = []

    # `vmap` would broadcast the common results, so they are returned apart.
    def run_member(*operands: Array) -> tuple[list, list]:
        results = jaxpr_as_fun(jaxpr)(*operands)
        differ.extend(map(_is_batched, results))
        return list(compress(results, differ)), list(compress(results, [not x for x in differ]))

    def run_bundle(*operands: Array) -> list[Array]:
        axes = tuple(0 if x else None for x in batched)
        separate, common = map(iter, jax.vmap(run_member, axes, (0, None))(*operands))
        return [next(separate if x else common) for x in differ]

    shapes = []
    for aval, has_batch in zip(jaxpr.in_avals, batched, strict=True):
        shape = (width, *aval.shape) if has_batch else aval.shape
        shapes.append(jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type))
    return jax.make_jaxpr(run_bundle)(*shapes), differ


def _is_batched(value: Any) -> bool:
    """Whether a value inside `vmap`, with no other transformation within, varies over the batch."""
    return getattr(value, "batch_dim", None) is not None  # a private attribute of JAX's tracer
