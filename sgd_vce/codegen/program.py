"""A function of one thread, the grid that it runs on, and the kernel's text for the two together.

A wide function gets several threads, or lanes, for each place in the grid. `choose_lanes` says how
many. Under `vmap`, a thread takes a bundle of the batch's members, and does their common work once.
`Bundling` chooses how many.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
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
from .arrays import REDUCTIONS, VIEWS
from .lanes import WARP, Lanes, count_registers
from .values import (
    C_TYPES,
    LARGEST_HELD,
    MOST_BUFFERS,
    Memory,
    Unsupported,
    compute_strides,
    count_words,
    get_entry_type,
    require_at_most,
)
from .writer import IDENTITIES, Live, Writer, count_scan_operands, prune

FULL_CARD = 2**15  # threads that keep a card busy
_WIDEST_BUNDLE = 8
_REGISTERS = 200  # of a thread's 255. The rest are for intermediate results.
_LANE_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)  # A larger group would have fewer registers each.
_LIVE_ARRAYS = 4  # A step has about this many arrays like its largest, such as a quad's draws.
_LANES_PRELUDE = (files(__package__) / "lanes.h").read_text()
_PRELUDE = (files(__package__) / "prelude.h").read_text()


class KernelText(NamedTuple):
    """The text of a kernel named `run`.

    Its arguments are the operands that it `reads`, then the `constants`, then the results that it
    `writes`. The others are unused or empty. It takes the operands whose numbers are in
    `transposed` with their last two axes swapped.
    """

    text: str
    reads: list[bool]
    constants: list[Any]
    writes: list[bool]
    registers: int
    transposed: Collection[int]


class _Buffer(NamedTuple):
    """An argument of the kernel. `start` is added to its address, to find a thread's `view`."""

    view: Memory
    start: str = ""
    qualifier: str = "const "
    is_per_path: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A `jaxpr` that each thread of a grid runs.

    The grid's last axis is the one that `per_thread` maps over, and each `vmap` puts an axis of
    bundles in front. `varies` says, for each operand, along which of these axes it varies.

    An operand's axes are the front ones that it varies along, then its axes in `jaxpr`, and then
    the grid's last if it varies along that. So neighbouring threads read neighbouring addresses.
    A result has all of the grid's axes, in the same order.

    Each place in the grid has `lanes` threads.
    """

    jaxpr: ClosedJaxpr
    grid: tuple[int, ...]
    varies: tuple[tuple[bool, ...], ...]
    lanes: int

    def __repr__(self) -> str:
        return f"Program(grid={self.grid})"

    @property
    def threads(self) -> int:
        return prod(self.grid) * self.lanes

    @property
    def group_size(self) -> int:
        """The size of a thread group, which CUDA calls a block."""
        if self.lanes > 1:
            return max(self.lanes, WARP)
        # Small groups spread a small grid over all the multiprocessors.
        return WARP if self.threads < FULL_CARD else 128

    @property
    def groups(self) -> int:
        if self.lanes == 1:
            return -(-self.threads // self.group_size)
        return prod(self._grid_of_groups)

    @property
    def _grid_of_groups(self) -> tuple[int, ...]:
        # A group keeps to one bundle, so that its paths differ only by what varies with the path.
        *front, last = self.grid
        return *front, -(-last * self.lanes // self.group_size)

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
        return self._write(transposed=())

    def _write(self, transposed: Collection[int]) -> KernelText:
        writes = [x.size > 0 for x in self.jaxpr.out_avals]
        trace = prune(self.jaxpr, writes)
        inputs = {
            k: self._make_buffer(f"in{k}", aval, self.varies[k])
            for k, aval in enumerate(self.jaxpr.in_avals)
            if trace.needs[k]
        }
        for k in transposed:
            inputs[k] = inputs[k]._replace(view=_transpose_storage(inputs[k].view))
        everywhere = [True] * len(self.grid)
        outputs = {
            k: self._make_buffer(f"out{k}", aval, everywhere)._replace(qualifier="")
            for k, aval in enumerate(self.jaxpr.out_avals)
            if writes[k]
        }

        code = Lanes(self.lanes)
        writer = Writer(code, _find_destinations(trace.jaxpr, outputs))
        operands = [inputs[k].view if k in inputs else None for k in range(len(self.varies))]
        with np.errstate(all="ignore"):  # Folded integers wrap.
            results = writer.write(trace, operands)
        for k, output in outputs.items():
            is_stored = isinstance(results[k], Memory) and results[k] == output.view  # by a scan
            if not is_stored:
                code.store(output.view, results[k])

        # A card reads a matrix several times faster if neighbouring lanes read neighbours.
        matrices = [
            k for k, x in inputs.items() if len(x.view.shape) > 1 and not self.varies[k][-1]
        ]
        scattered = [k for k in matrices if inputs[k].view.pointer in code.scattered]
        if scattered and not transposed:
            return self._write(scattered)

        # Empty arrays are not passed.
        reads = [view is not None and view.size > 0 for view in operands]
        constants = [(value, view) for value, view in writer.constants.values() if view.size]
        buffers = [buffer for k, buffer in inputs.items() if reads[k]]
        buffers += [_Buffer(view) for _, view in constants]
        buffers += outputs.values()
        require_at_most(MOST_BUFFERS, len(buffers), "it reads and writes {} arrays")
        text = self._write_text(buffers, code)
        values = [value for value, _ in constants]
        return KernelText(text, reads, values, writes, code.registers, transposed)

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
        return _Buffer(view, start, is_per_path=varies[-1])

    def _write_text(self, buffers: Sequence[_Buffer], code: Lanes) -> str:
        parameters, pointers = [], []
        for view, start, qualifier, _ in buffers:
            c_type, name = f"{qualifier}{C_TYPES[view.dtype]}*", view.pointer
            # A lane may read a result that another has stored.
            promise = " __restrict__" if qualifier or self.lanes == 1 else ""
            parameters.append(f"{c_type}{promise} {name}_")
            pointers.append(f"  {c_type} {name} = ({c_type})ALIGNED({name}_){start};")
        head = f"KERNEL({self.group_size}) run({', '.join(parameters)}) {{"
        if self.lanes == 1:
            each = f"EACH_THREAD({'u32' if self.threads < 2**31 else 'u64'}, {self.threads}) {{"
            opening = [head, each, *_write_places("thread", self.grid)]
        else:
            opening = [*self._write_lanes_prelude(buffers, code), head, *self._open_lanes()]
        lines = [_PRELUDE, f"#define BUFFERS {len(buffers)}", *opening, *pointers, code.text]
        return "\n".join([*lines, "};}\n"])

    def _write_lanes_prelude(self, buffers: Sequence[_Buffer], code: Lanes) -> list[str]:
        # A warp is quicker if it may assume that all its paths take the same branches.
        may_part = code.decides_on([x.view.pointer for x in buffers if x.is_per_path])
        return [
            f"#define LANES {self.lanes}",
            f"#define GROUP {self.group_size}",
            f"#define TOGETHER {'LANES' if may_part else 'GROUP'}",
            f"#define SCRATCH {code.scratch}",
            _LANES_PRELUDE,
            *(text.replace("NAME", name) for text, name in code.tables.items()),
        ]

    def _open_lanes(self) -> list[str]:
        path, last = f"at{len(self.grid) - 1}", self.grid[-1] - 1
        return [
            f"EACH_LANE({self.groups}) {{",
            "  i32 lane = member % LANES;",
            "  char* scratch = shared + member / LANES * SCRATCH;",
            *_write_places("group", self._grid_of_groups),
            # Spare threads repeat the last path, since the others would wait for them.
            f"  {path} = smaller({path} * (GROUP / LANES) + member / LANES, {last}ll);",
        ]


def _write_places(number: str, grid: Sequence[int]) -> list[str]:
    """Return the C that finds a place in the grid from its number."""
    strides = enumerate(compute_strides(grid))
    return [f"  i64 at{axis} = {number} / {stride} % {grid[axis]};" for axis, stride in strides]


def _transpose_storage(view: Memory) -> Memory:
    """Return the view of the same array, if it is stored with its last two axes swapped."""
    return replace(view, strides=(*view.strides[:-2], 1, view.shape[-2]))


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


def choose_lanes(jaxpr: ClosedJaxpr) -> int:
    """Return the fewest lanes whose registers would hold the work, judged by its shapes alone."""
    equations = list(_walk(prune(jaxpr)))
    states = [_list_carried(equation, inner) for equation, inner in equations if inner]
    computed = {x for equation, inner in equations if not inner for x in _list_computed(equation)}

    def estimate_load(lanes: int) -> float:
        """Return a lane's registers or its largest array, as a share of what it can take."""

        def count(aval: Any) -> int:
            return count_registers(aval.shape, lanes) * count_words(aval.dtype)

        carried = max((sum(map(count, state)) for state in states), default=0)
        largest = max(map(count, computed), default=0)
        return max((carried + _LIVE_ARRAYS * largest) / _REGISTERS, largest / LARGEST_HELD)

    loads = {lanes: estimate_load(lanes) for lanes in _LANE_COUNTS}
    # If no count is enough, lanes that would hardly help are left out.
    allowed = max(1, 1.1 * min(loads.values()))
    return min(lanes for lanes, load in loads.items() if load <= allowed)


def _walk(trace: Live) -> Iterator[tuple[Any, Sequence[Live]]]:
    """Yield each equation that matters, at any depth, with the traces inside it."""
    for equation, _, inner in trace.equations:
        yield equation, inner
        for part in inner:
            yield from _walk(part)


def _list_carried(equation: Any, inner: Sequence[Live]) -> list[Any]:
    """Return the types of what a loop carries. A call or a branch carries nothing."""
    results = equation.outvars
    if equation.primitive.name == "scan":
        results = results[: count_scan_operands(equation)[1]]
    elif equation.primitive.name != "while":
        return []
    return [x.aval for x in compress(results, inner[-1].wanted)]


def _list_computed(equation: Any) -> list[Any]:
    """Return the types of an equation's arrays that pass through registers."""
    name = equation.primitive.name
    if name in VIEWS or name in IDENTITIES or name == "dynamic_slice":
        return []
    reads_all = name in REDUCTIONS or name in ("dot_general", "argmax", "argmin")
    atoms = [*equation.invars, *equation.outvars] if reads_all else equation.outvars
    return [x.aval for x in atoms if x.aval.dtype != jax.dtypes.float0]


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
            self.program = Program(jaxpr, (self.count, *single.grid), varies, single.lanes)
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
