"""Share a launch among the devices of a mesh. Left alone, XLA would run all of it on each."""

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

from ....core.arrays import Array
from ....core.unstable import ArrayMapping, SdyShardingRule, custom_partitioning
from .program import Program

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
