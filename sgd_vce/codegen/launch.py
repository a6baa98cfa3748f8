"""`per_thread`: a `vmap` that runs a whole function, loops included, as one kernel.

It binds a JAX primitive, whose rules are here. Each private name of JAX's is imported in the
function that uses it, so that this module loads without them.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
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
from ..core.jax_internals import ClosedJaxpr, Primitive, ad, batching, mlir, walk_equations, xla
from .compilers import Launcher, compile_cuda, prepare_on_card, prepare_on_host
from .program import Bundling, Program, choose_lanes
from .values import KernelWarning, Unsupported, is_key

__all__ = ["KernelWarning", "Unsupported", "compile_cuda", "list_sources", "per_thread"]

# For each axis of an array, the axis of the grid that it runs along, or None.
_GridAxes = tuple[int | None, ...]

_per_thread = Primitive("per_thread")
_per_thread.multiple_results = True


def per_thread(
    function: Callable[[Tree, Tree], Tree], shared: Tree, own: Tree, lanes: int | None = None
) -> Tree:
    """Return `jax.vmap(function, (None, -1), -1)(shared, own)`, with threads for each member.

    It works under `jit`, `vmap`, `jvp` and `shard_map`, but not in reverse mode. On a CPU the
    host's C++ compiler takes the same text. Where a kernel fails later than this call, XLA does
    the work instead, with a `KernelWarning`.

    Args:
        function: Of `shared` and one thread's part of `own`. Arrays that it closes over are passed
            like `shared`. Python's own numbers are written into the text.
        shared: Arrays that all the threads read. They stay in memory, so a large one costs
            nothing if it is only sliced or indexed.
        own: Arrays with the threads on their last axis, such as a simulation's paths.
        lanes: The threads that share a member's arrays, a power of two up to 256. By default the
            function's sizes decide. The number of members never does, as this changes rounding.

    Returns:
        The results of `function`, with the threads on their last axis.

    Raises:
        Unsupported: The results depend on something that a kernel cannot do, or are too wide.
    """
    counts = {jnp.shape(leaf)[-1:] for leaf in jax.tree.leaves(own)}
    if len(counts) != 1 or () in counts:
        raise ValueError("own must hold arrays whose last axes, the paths, have one length")

    def get_shape(leaf: Array, axes: slice) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(aval.shape[axes], aval.dtype, weak_type=aval.weak_type)

    shapes = (
        jax.tree.map(partial(get_shape, axes=slice(None)), shared),
        jax.tree.map(partial(get_shape, axes=slice(-1)), own),
    )
    closed, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
    common = [*closed.consts, *jax.tree.leaves(shared)]
    separate = jax.tree.leaves(own)
    varies = ((False,),) * len(common) + ((True,),) * len(separate)
    program = Program(_lift_constants(closed), counts.pop(), varies, lanes or choose_lanes(closed))
    _ = program.source  # Refuse now, while the caller can choose another way.
    leaves = _per_thread.bind(*common, *separate, program=program)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _lift_constants(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Return the same trace, which takes its constants as its first arguments."""
    try:
        from jax._src.interpreters.partial_eval import convert_constvars_jaxpr
    except ImportError as error:
        raise Unsupported(f"this version of JAX lacks a function ({error})") from error
    return ClosedJaxpr(convert_constvars_jaxpr(closed.jaxpr), ())


def list_programs(jaxpr: Any) -> list[Program]:
    """Return every kernel in an open or closed jaxpr, in its calls and loops too."""
    equations = walk_equations(getattr(jaxpr, "jaxpr", jaxpr))
    return [x.params["program"] for x in equations if x.primitive is _per_thread]


def list_sources(jaxpr: Any) -> list[str]:
    """Return the text of each of those kernels."""
    return [program.source.text for program in list_programs(jaxpr)]


# The primitive's rules


def _jvp(primals: Sequence[Array], tangents: Sequence, *, program: Program) -> tuple:
    """Return the results and their tangents, from one kernel that computes both."""
    from jax._src.interpreters.ad import jvp_jaxpr

    moving = [not isinstance(x, ad.Zero) and x.dtype != jax.dtypes.float0 for x in tangents]
    jaxpr, has_tangent = jvp_jaxpr(program.jaxpr, moving, False)
    varies = (*program.varies, *compress(program.varies, moving))
    # Tangents may need more lanes. But a bundle's width, which follows the grid, must not decide.
    lanes = program.lanes if len(program.grid) > 1 else max(program.lanes, choose_lanes(jaxpr))
    both = replace(program, jaxpr=jaxpr, varies=varies, lanes=lanes)
    outputs = _per_thread.bind(*primals, *compress(tangents, moving), program=both)
    results = outputs[: len(has_tangent)]
    rest = iter(outputs[len(results) :])
    return results, [
        next(rest) if nonzero else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x, nonzero in zip(results, has_tangent, strict=True)
    ]


def _vmap(operands: Sequence[Array], axes: Sequence[int | None], *, program: Program) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    bundling = Bundling(program, [axis is not None for axis in axes], size)
    bundles = [
        x if axis is None else bundling.split(x, axis, varies)
        for x, axis, varies in zip(operands, axes, program.varies, strict=True)
    ]
    results = _per_thread.bind(*bundles, program=bundling.program)
    result_axes = [0 if x else None for x in bundling.results]
    return list(map(bundling.merge, results, bundling.results)), result_axes


def _as_numbers(x: Array) -> Array:
    return jax.random.key_data(x) if is_key(x.dtype) else jnp.asarray(x)


def _launch(launcher: Launcher, *operands: Array, program: Program) -> list[Array]:
    """Launch the kernel. Keys cross to it and back as their words."""
    source = program.source
    if not (program.threads and any(source.writes)):  # There is nothing to compute.
        return program.run_by_xla(*operands)
    shapes = [jax.eval_shape(_as_numbers, x) for x in program.results]
    launch = launcher(program, list(compress(shapes, source.writes)))
    stored = [x.swapaxes(-1, -2) if k in source.transposed else x for k, x in enumerate(operands)]
    inputs = [*compress(stored, source.reads), *source.constants]
    written = iter(launch(*map(_as_numbers, inputs)))
    results = [
        next(written) if writes else jnp.zeros(x.shape, x.dtype)
        for x, writes in zip(shapes, source.writes, strict=True)
    ]
    return [
        jax.random.wrap_key_data(x, dtype=aval.dtype) if is_key(aval.dtype) else x
        for x, aval in zip(results, program.results, strict=True)
    ]


def _launch_or_fall_back(launcher: Launcher, *operands: Array, program: Program) -> list[Array]:
    try:
        return _launch(launcher, *operands, program=program)
    except Unsupported as reason:
        warnings.warn(f"running without a kernel, because {reason}", KernelWarning, stacklevel=2)
        return program.run_by_xla(*operands)


def _lower(launcher: Launcher, context: Any, *operands: Any, program: Program) -> Any:
    """Lower the primitive for the platform that `launcher` serves."""
    if _is_partitioned(context):
        launcher = partial(_prepare_on_mesh, launcher)
    rule = mlir.lower_fun(partial(_launch_or_fall_back, launcher))
    return rule(context, *operands, program=program)


def _refuse_device(*_: Any) -> Any:
    raise Unsupported("the device is neither an NVIDIA card nor a CPU")


# Sharing a launch among the devices of a mesh. Left alone, XLA would run all of it on each.


def _is_partitioned(context: Any) -> bool:
    """Whether XLA will divide what is being lowered among a mesh's devices, by Shardy's rules."""
    mesh = getattr(context.module_context.axis_context, "abstract_mesh", None)
    return mesh is not None and mesh.size > 1 and jax.config.jax_use_shardy_partitioner


def _prepare_on_mesh(launcher: Launcher, program: Program, results: Sequence) -> Callable:
    """Return `launcher(program, results)`, for a program that spans several devices."""
    return partial(_launch_on_mesh, launcher, program, results)


def _launch_on_mesh(
    launcher: Launcher,
    program: Program,
    results: Sequence[jax.ShapeDtypeStruct],
    *inputs: Array,
) -> list[Array]:
    """Return the kernel's results, for which each device computes its part of the grid."""
    from jax.experimental.custom_partitioning import custom_partitioning

    # The devices' kernels are written only once XLA compiles. Without this unused operand, JAX's
    # disk cache could not tell two programs apart by their kernels.
    digest = np.frombuffer(sha256(program.source.text.encode()).digest(), np.uint32)
    input_axes = [(None,), *_find_input_axes(program, inputs)]
    result_axes = _find_result_axes(program, results)

    def launch(part: Program, shapes: Sequence, _digest: Array, *inputs: Array) -> list[Array]:
        return list(launcher(part, shapes)(*inputs))

    def partition(mesh: jax.sharding.Mesh, _inputs: Any, proposed: Sequence) -> tuple:
        """Return one device's launch, and the shardings that follow from XLA's proposal."""
        grid, mesh_axes = _divide_grid(program.grid, result_axes[0], proposed[0].sharding)

        def make_sharding(axes: _GridAxes) -> jax.NamedSharding:
            return jax.NamedSharding(mesh, jax.P(*(mesh_axes.get(axis) for axis in axes)))

        shardings = [make_sharding(axes) for axes in result_axes]
        shapes = [
            jax.ShapeDtypeStruct(sharding.shard_shape(x.shape), x.dtype)
            for x, sharding in zip(results, shardings, strict=True)
        ]
        launch_part = partial(launch, replace(program, grid=grid), shapes)
        return mesh, launch_part, shardings, tuple(map(make_sharding, input_axes))

    shared = custom_partitioning(lambda *operands: launch(program, results, *operands))
    shared.def_partition(partition, sharding_rule=_write_rule(input_axes, result_axes))
    return shared(jnp.asarray(digest), *inputs)


def _find_input_axes(program: Program, inputs: Sequence[Array]) -> list[_GridAxes]:
    """Return the grid's axes in each operand that the kernel reads, and then in each constant."""
    operands = zip(program.jaxpr.in_avals, program.varies, strict=True)
    leading = [_place_axes(*operand) for operand in compress(operands, program.source.reads)]
    leading += [()] * len(program.source.constants)
    return [_pad_axes(axes, x.ndim) for axes, x in zip(leading, inputs, strict=True)]


def _find_result_axes(program: Program, results: Sequence[Any]) -> list[_GridAxes]:
    """Return the grid's axes in each result that the kernel writes."""
    everywhere = [True] * len(program.grid)
    avals = compress(program.jaxpr.out_avals, program.source.writes)
    leading = [_place_axes(aval, everywhere) for aval in avals]
    return [_pad_axes(axes, x.ndim) for axes, x in zip(leading, results, strict=True)]


def _place_axes(aval: Any, varies: Sequence[bool]) -> _GridAxes:
    """Return the grid's axes in one array, as `Program` lays them out."""
    *front, last = range(len(varies))
    axes = (*compress(front, varies), *[None] * aval.ndim)
    return (*axes, last) if varies[last] else axes


def _pad_axes(axes: _GridAxes, ndim: int) -> _GridAxes:
    """Return `axes`, and None for each later axis, such as that of a key's words."""
    return (*axes, *[None] * (ndim - len(axes)))


def _divide_grid(
    grid: tuple[int, ...], axes: _GridAxes, sharding: jax.NamedSharding
) -> tuple[tuple[int, ...], dict[int | None, Any]]:
    """Return one device's grid, and the mesh's axes for each divided axis."""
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


def _write_rule(inputs: list[_GridAxes], results: list[_GridAxes]) -> Any:
    """Return the rule by which XLA divides all arrays alike along the grid, and only there."""
    from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule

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


def _register_rules() -> None:
    _per_thread.def_impl(partial(xla.apply_primitive, _per_thread))
    _per_thread.def_abstract_eval(lambda *operands, program: program.results)
    ad.primitive_jvps[_per_thread] = _jvp
    batching.primitive_batchers[_per_thread] = _vmap
    mlir.register_lowering(_per_thread, partial(_lower, _refuse_device))
    mlir.register_lowering(_per_thread, partial(_lower, prepare_on_host), "cpu")
    mlir.register_lowering(_per_thread, partial(_lower, prepare_on_card), "cuda")
    # `custom_partitioning` must be told the devices, so only a launch on a mesh needs this.
    with suppress(ImportError):
        from jax._src.dispatch import prim_requires_devices_during_lowering

        prim_requires_devices_during_lowering.add(_per_thread)


_register_rules()
