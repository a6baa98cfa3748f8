"""Two changes to what XLA compiles for a CPU: one for speed, and one against a hang.

`compute_together` makes XLA compute several arrays in one loop. `prevent_lapack_deadlock` splits
large batches of matrices on JAX 0.10. Each has its reasons above its code.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib.version
import numpy as np
from jax import lax

from .arrays import Array, Tree
from .jax_internals import Primitive, ad, batching, get_cpu_lowering_rules, mlir

# Computing several arrays in one loop
#
# XLA:CPU emits a loop for each output and repeats the work that the outputs share, so the four
# words of a Philox call would cost four calls. A variadic `reduce` is the one operation whose
# outputs it fills together. `optimization_barrier` does not have this effect.

_FUSED_DTYPES = jnp.uint32, jnp.int32, jnp.float32, jnp.float64

_in_one_pass = Primitive("in_one_pass")
_in_one_pass.multiple_results = True


def compute_together(tree: Tree) -> Tree:
    """Return the tree unchanged. A CPU computes leaves of one shape and dtype in one loop."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda leaf: isinstance(leaf, ad.Zero))
    chosen = [k for k, leaf in enumerate(leaves) if _can_fuse(leaf)]
    fused = dict(zip(chosen, _in_one_pass.bind(*(leaves[k] for k in chosen)), strict=True))
    return jax.tree.unflatten(structure, [fused.get(k, leaf) for k, leaf in enumerate(leaves)])


def _can_fuse(leaf: Any) -> bool:
    return not isinstance(leaf, ad.Zero) and leaf.dtype in _FUSED_DTYPES


def _fuse(*arrays: Array) -> list[Array]:
    """Return the same arrays, with those of one shape and dtype as the results of one `reduce`."""
    groups = defaultdict[tuple, dict](dict)
    for k, array in enumerate(arrays):
        groups[array.shape, array.dtype][k] = array
    fused = {}
    for group in groups.values():
        fused.update(_pass_through_reduce(group))
    return [fused[k] for k in range(len(arrays))]


def _pass_through_reduce(arrays: dict[int, Array]) -> dict[int, Array]:
    """Stack each array on zeros, and add the two layers together again."""
    zeros = {k: np.array(-0.0).astype(x.dtype) for k, x in arrays.items()}  # −0 + (−0) is −0.
    # XLA fuses a square root or a division into a `pad`, but not into a broadcast.
    stacked = {
        k: lax.pad(x[None], zeros[k], [(0, 1, 0)] + [(0, 0, 0)] * x.ndim) for k, x in arrays.items()
    }
    return lax.reduce(stacked, zeros, lambda xs, ys: jax.tree.map(lax.add, xs, ys), (0,))


def _jvp(arrays: Sequence, tangents: Sequence) -> tuple[list, list]:
    return compute_together(list(arrays)), compute_together(list(tangents))


_in_one_pass.def_impl(lambda *arrays: arrays)
_in_one_pass.def_abstract_eval(lambda *arrays: arrays)
ad.primitive_jvps[_in_one_pass] = _jvp
ad.primitive_transposes[_in_one_pass] = lambda cotangents, *arrays: [
    cotangent if ad.is_undefined_primal(array) else None
    for cotangent, array in zip(cotangents, arrays, strict=True)
]
batching.primitive_batchers[_in_one_pass] = lambda arrays, axes: (_in_one_pass.bind(*arrays), axes)
mlir.register_lowering(_in_one_pass, lambda context, *arrays: arrays)
mlir.register_lowering(_in_one_pass, mlir.lower_fun(_fuse), platform="cpu")


# Keeping batched LAPACK calls from hanging on JAX 0.10, the last release for Python 3.11
#
# XLA runs a CPU program on a pool with one thread for each core. In jaxlib 0.10, a LAPACK call on a
# large batch queues parts of the batch on that same pool, and blocks its thread until they are
# done. Once every thread of the pool is inside such a call, none is left to do the parts.
#
# A small batch, or a single matrix, stays on the calling thread. So a large batch is lowered here
# as a loop over small ones. From 0.11 on, jaxlib itself keeps every batch on the calling thread.

# jaxlib queues a batch if it estimates this many operations or more.
_QUEUED_OPERATIONS = 200_000
# Its estimate for one real matrix is at most this factor times the cube of the longer side.
_COST_FACTORS = {
    "cholesky": 1,
    "eig": 10,
    "eigh": 5,
    "geqp3": 4,
    "geqrf": 4,
    "hessenberg": 4,
    "householder_product": 4,
    "lu": 1,
    "ormqr": 4,
    "schur": 5,
    "svd": 32,
    "triangular_solve": 1,
    "tridiagonal": 4,
    "tridiagonal_solve": 5,
}
_COMPLEX_FACTOR = 3

_lock = threading.Lock()
_is_pending = jaxlib.version.__version_info__ < (0, 11)


def prevent_lapack_deadlock() -> None:
    """Make the CPU programs that are lowered from now on split their large LAPACK batches.

    It lasts for the whole process, since a traced call is lowered by its caller, after it has
    returned. Other operations and other devices are lowered as before. A second call does nothing,
    and neither does any call on JAX 0.11 or later.
    """
    global _is_pending
    with _lock:
        if not _is_pending:
            return
        for primitive, rule in get_cpu_lowering_rules().items():
            if primitive.name in _COST_FACTORS:
                mlir.register_lowering(primitive, partial(_lower, primitive, rule), platform="cpu")
        _is_pending = False


def _lower(
    primitive: Primitive, jax_rule: Callable, context: Any, *operands: Any, **params: Any
) -> Sequence:
    """Lower by `jax_rule`, inside a loop over small batches if the whole would be queued."""
    if not all(map(_can_be_sliced, context.avals_in)):
        return jax_rule(context, *operands, **params)

    # Some routines also take vectors. All operands have the same batch axes in front.
    shapes = [aval.shape for aval in context.avals_in]
    batch_shape = max(shapes, key=len)[:-2]
    side = max(length for shape in shapes for length in shape[len(batch_shape) :])
    operations = _COST_FACTORS[primitive.name] * max(side, 1) ** 3
    if context.avals_in[0].dtype.kind == "c":
        operations *= _COMPLEX_FACTOR
    safe_size = max((_QUEUED_OPERATIONS - 1) // operations, 1)
    if math.prod(batch_shape) <= safe_size:
        return jax_rule(context, *operands, **params)

    loop = partial(_map_in_batches, partial(primitive.bind, **params), batch_shape, safe_size)
    return mlir.lower_fun(loop, multiple_results=primitive.multiple_results)(context, *operands)


def _can_be_sliced(aval: Any) -> bool:
    """Whether an array has a fixed shape, and no axis that is explicitly split among devices."""
    is_fixed = all(isinstance(length, int) for length in aval.shape)
    return is_fixed and all(axis is None for axis in aval.sharding.spec)


def _map_in_batches(
    routine: Callable, batch_shape: tuple[int, ...], most: int, *operands: jax.Array
) -> Any:
    """Return `routine`'s results on the whole batch, from equal parts of up to `most` matrices."""
    count = math.prod(batch_shape)
    parts = math.ceil(count / most)
    size = math.ceil(count / parts)

    def split(operand: jax.Array) -> Array:
        flat = lax.collapse(operand, 0, len(batch_shape))
        spare = flat[: parts * size - count]  # They fill up the last part.
        return lax.concatenate([flat, spare], 0).reshape(parts, size, *flat.shape[1:])

    def join(result: jax.Array) -> Array:
        return lax.collapse(result, 0, 2)[:count].reshape(batch_shape + result.shape[2:])

    results = lax.map(lambda part: routine(*part), list(map(split, operands)))
    return jax.tree.map(join, results)
