"""TODO"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from itertools import compress
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.arrays import Array, Tree
from ..core.jax_internals import (
    ArrayMapping,
    Primitive,
    SdyShardingRule,
    ad,
    batching,
    custom_partitioning,
    equations_of,
    is_partitioned,
    jvp_jaxpr,
    mlir,
    prim_requires_devices_during_lowering,
    without_constants,
    xla,
)
from . import compilers as cuda
from . import compilers as host
from .compilers import compile_cuda
from .program import Grouping, Program
from .values import KernelWarning, Unsupported, is_key

# SECTION: Share a launch among the devices of a mesh. Left alone, XLA would run all of it on each.

# For each axis of an array, the axis of the grid that it runs along, or None.
GridAxes = tuple[int | None, ...]


def mesh_launcher(
    launcher: Callable[..., Any], program: Program, results: Sequence[jax.ShapeDtypeStruct]
) -> Callable[..., Any]:
    """`launcher(program, results)`, for a program that spans several devices."""
    return partial(_launch_on_mesh, launcher, program, results)


def _launch_on_mesh(
    launcher: Callable[..., Any],
    program: Program,
    results: Sequence[jax.ShapeDtypeStruct],
    *inputs: Array,
) -> list[Array]:
    """The kernel's results, of which each device computes its own part of the grid."""
    # The devices' kernels are written only once XLA compiles. Without this unused operand, JAX's
    # disk cache could not tell two programs apart by their kernels.
    digest = np.frombuffer(sha256(program.source.text.encode()).digest(), np.uint32)
    input_axes = [(None,), *_find_input_axes(program, inputs)]
    result_axes = _find_result_axes(program, results)

    def launch(part: Program, shapes: Sequence, _digest: Array, *inputs: Array) -> list[Array]:
        return list(launcher(part, shapes)(*inputs))

    def partition(mesh: jax.sharding.Mesh, _inputs: Any, proposed: Sequence) -> tuple:
        grid, mesh_axes = _divide_grid(program.grid, result_axes[0], proposed[0].sharding)

        def sharding_of(axes: GridAxes) -> jax.NamedSharding:
            return jax.NamedSharding(mesh, jax.P(*(mesh_axes.get(axis) for axis in axes)))

        shardings = [sharding_of(axes) for axes in result_axes]
        shapes = [
            jax.ShapeDtypeStruct(sharding.shard_shape(x.shape), x.dtype)
            for x, sharding in zip(results, shardings, strict=True)
        ]
        launch_part = partial(launch, replace(program, grid=grid), shapes)
        return mesh, launch_part, shardings, tuple(map(sharding_of, input_axes))

    shared = custom_partitioning(lambda *operands: launch(program, results, *operands))
    shared.def_partition(partition, sharding_rule=_write_rule(input_axes, result_axes))
    return shared(jnp.asarray(digest), *inputs)


def _find_input_axes(program: Program, inputs: Sequence[Array]) -> list[GridAxes]:
    """The grid's axes in each operand that the kernel reads, and then in each constant."""
    operands = zip(program.jaxpr.in_avals, program.varies, strict=True)
    leading = [_place_axes(*operand) for operand in compress(operands, program.source.reads)]
    leading += [()] * len(program.source.constants)
    return [_pad_axes(axes, x.ndim) for axes, x in zip(leading, inputs, strict=True)]


def _find_result_axes(program: Program, results: Sequence[Any]) -> list[GridAxes]:
    """The grid's axes in each result that the kernel writes."""
    everywhere = [True] * len(program.grid)
    avals = compress(program.jaxpr.out_avals, program.source.writes)
    leading = [_place_axes(aval, everywhere) for aval in avals]
    return [_pad_axes(axes, x.ndim) for axes, x in zip(leading, results, strict=True)]


def _place_axes(aval: Any, varies: Sequence[bool]) -> GridAxes:
    """The groups, a thread's own axes and the paths, as `Program` lays them out."""
    *groups, paths = range(len(varies))
    axes = (*compress(groups, varies), *[None] * aval.ndim)
    return (*axes, paths) if varies[paths] else axes


def _pad_axes(axes: GridAxes, ndim: int) -> GridAxes:
    """`axes`, and None for each later axis, such as that of a key's words."""
    return (*axes, *[None] * (ndim - len(axes)))


def _divide_grid(
    grid: tuple[int, ...], axes: GridAxes, sharding: jax.NamedSharding
) -> tuple[tuple[int, ...], dict[int | None, Any]]:
    """One device's grid, and the mesh's axes for each divided axis, from one result's sharding."""
    lengths = list(grid)
    mesh_axes: dict[int | None, Any] = {}
    for axis, names in zip(axes, sharding.spec, strict=False):
        if axis is None or names is None:
            continue
        listed = [names] if isinstance(names, str) else names
        devices = prod(sharding.mesh.shape[name] for name in listed)
        # XLA would pad an uneven part with any numbers, on which a thread might never finish.
        if grid[axis] % devices == 0:
            lengths[axis] //= devices
            mesh_axes[axis] = names
    return tuple(lengths), mesh_axes


def _write_rule(inputs: list[GridAxes], results: list[GridAxes]) -> SdyShardingRule:
    """The rule that tells XLA to divide all arrays alike along the grid, and along nothing else."""
    mappings = []
    whole: list[str] = []  # a name for each axis that no device may divide
    for axes in [*inputs, *results]:
        factors = []
        for axis in axes:
            if axis is None:
                whole.append(f"whole{len(whole)}")
                factors.append(whole[-1])
            else:
                factors.append(f"grid{axis}")
        mappings.append(ArrayMapping(*factors))
    return SdyShardingRule(
        tuple(mappings[: len(inputs)]),
        tuple(mappings[len(inputs) :]),
        need_replication_factors=tuple(whole),
    )


# SECTION: `per_thread`: a `vmap` over paths that runs a whole function, loops included, as one kernel.

__all__ = ["KernelWarning", "Unsupported", "compile_cuda", "per_thread", "sources_of"]

_per_thread = Primitive("per_thread")
_per_thread.multiple_results = True


def per_thread(function: Callable[[Tree, Tree], Tree], shared: Tree, own: Tree) -> Tree:
    """`jax.vmap(function, (None, -1), -1)(shared, own)`, with a thread for each path.

    It works under `jit`, `vmap`, `jvp` and `shard_map`, but not in reverse mode. On a CPU the
    host's C++ compiler takes the same text. Where a kernel fails later than this call, XLA does
    the work instead, with a `KernelWarning`.

    Args:
        function: Of `shared` and one path's part of `own`. Arrays that it closes over are passed
            like `shared`. Python's own numbers are written into the text.
        shared: Arrays that all the paths read. They stay in memory, so a large one costs nothing
            if it is only sliced or indexed.
        own: Arrays with the paths on their last axis.

    Returns:
        The results of `function`, with the paths on their last axis.

    Raises:
        Unsupported: The results depend on something that a kernel cannot do, or are too wide.
    """
    counts = {jnp.shape(leaf)[-1:] for leaf in jax.tree.leaves(own)}
    if len(counts) != 1 or () in counts:
        raise ValueError("own must hold arrays whose last axes, the paths, have one length")

    def shape_of(leaf: Array, axes: slice) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(aval.shape[axes], aval.dtype, weak_type=aval.weak_type)

    shapes = (
        jax.tree.map(partial(shape_of, axes=slice(None)), shared),
        jax.tree.map(partial(shape_of, axes=slice(-1)), own),
    )
    closed, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    common, each = [*closed.consts, *jax.tree.leaves(shared)], jax.tree.leaves(own)
    varies = ((False,),) * len(common) + ((True,),) * len(each)
    program = Program(without_constants(closed), counts.pop(), varies)
    _ = program.source  # Refuse now, while the caller can choose another way.
    leaves = _per_thread.bind(*common, *each, program=program)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def sources_of(jaxpr: Any) -> list[str]:
    """The text of every kernel in an open or a closed jaxpr, inside its calls and loops too."""
    equations = equations_of(getattr(jaxpr, "jaxpr", jaxpr))
    return [x.params["program"].source.text for x in equations if x.primitive is _per_thread]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, program: Program) -> tuple:
    moving = [not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0 for x in tangents]
    jaxpr, moved = jvp_jaxpr(program.jaxpr, moving, False)
    varies = (*program.varies, *compress(program.varies, moving))
    both = replace(program, jaxpr=jaxpr, varies=varies)
    found = _per_thread.bind(*primals, *compress(tangents, moving), program=both)
    results, rest = found[: len(moved)], iter(found[len(moved) :])
    return results, [
        next(rest) if nonzero else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x, nonzero in zip(results, moved, strict=True)
    ]


def _vmap(operands: Sequence[Array], axes: Sequence[int | None], *, program: Program) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    batch = Grouping(program, [axis is not None for axis in axes], size)
    laid_out = [
        x if axis is None else batch.split(x, axis, varies)
        for x, axis, varies in zip(operands, axes, program.varies, strict=True)
    ]
    found = _per_thread.bind(*laid_out, program=batch.program)
    return list(map(batch.merge, found, batch.results)), [0 if x else None for x in batch.results]


def _as_numbers(x: Array) -> Array:
    return jax.random.key_data(x) if is_key(x.dtype) else jnp.asarray(x)


def _launch(launcher: Callable[..., Any], *operands: Array, program: Program) -> list[Array]:
    """Launch the kernel. Keys cross to it and back as their words."""
    source = program.source
    if not (program.threads and any(source.writes)):
        return program.by_xla(*operands)
    shapes = [jax.eval_shape(_as_numbers, x) for x in program.results]
    launch = launcher(program, list(compress(shapes, source.writes)))
    inputs = [*compress(operands, source.reads), *source.constants]
    written = iter(launch(*map(_as_numbers, inputs)))
    results = [
        next(written) if writes else jnp.zeros(x.shape, x.dtype)
        for x, writes in zip(shapes, source.writes, strict=True)
    ]
    return [
        jax.random.wrap_key_data(x, dtype=aval.dtype) if is_key(aval.dtype) else x
        for x, aval in zip(results, program.results, strict=True)
    ]


def _launch_or_fall_back(
    launcher: Callable[..., Any], *operands: Array, program: Program
) -> list[Array]:
    try:
        return _launch(launcher, *operands, program=program)
    except Unsupported as reason:
        warnings.warn(f"running without a kernel, because {reason}", KernelWarning, stacklevel=2)
        return program.by_xla(*operands)


def _lower(launcher: Callable[..., Any], context: Any, *operands: Any, program: Program) -> Any:
    """The primitive's rule for lowering to one platform."""
    if is_partitioned(context):
        launcher = partial(mesh_launcher, launcher)
    rule = mlir.lower_fun(partial(_launch_or_fall_back, launcher))
    return rule(context, *operands, program=program)


def _no_launcher(*_: Any) -> Any:
    raise Unsupported("the device is neither an NVIDIA card nor a CPU")


_per_thread.def_impl(partial(xla.apply_primitive, _per_thread))
_per_thread.def_abstract_eval(lambda *operands, program: program.results)
ad.primitive_jvps[_per_thread] = _jvp
batching.primitive_batchers[_per_thread] = _vmap
prim_requires_devices_during_lowering.add(_per_thread)  # as `custom_partitioning` does
for _platform, _launcher in (
    (None, _no_launcher),
    ("cpu", host.launcher_host),
    ("cuda", cuda.launcher),
):
    mlir.register_lowering(_per_thread, partial(_lower, _launcher), _platform)
