"""Keep batched LAPACK calls from hanging on JAX 0.10, the last release for Python 3.11.

XLA runs a CPU program on a pool with one thread for each core. In jaxlib 0.10, a LAPACK call on a
large batch queues parts of the batch on that same pool, and blocks its thread until they are done.
Once every thread of the pool is inside such a call, none is left to do the parts.

A small batch, or a single matrix, stays on the calling thread. So a large batch is lowered here as
a loop over small ones. From 0.11 on, jaxlib itself keeps every batch on the calling thread.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jaxlib.version
from jax import lax

from .arrays import Array
from .unstable import Primitive, cpu_lowering_rules, mlir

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
        for primitive, rule in cpu_lowering_rules().items():
            if primitive.name in _COST_FACTORS:
                mlir.register_lowering(primitive, partial(_lower, primitive, rule), platform="cpu")
        _is_pending = False


def _lower(
    primitive: Primitive, jax_rule: Callable, context: Any, *operands: Any, **params: Any
) -> Sequence:
    """The results of `jax_rule`, from a loop over small batches if the whole would be queued."""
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
    routine: Callable, batch_shape: tuple[int, ...], most: int, *operands: Array
) -> Any:
    """The results of `routine` on the whole batch, from equal parts of at most `most` matrices."""
    count = math.prod(batch_shape)
    parts = math.ceil(count / most)
    size = math.ceil(count / parts)

    def split(operand: Array) -> Array:
        flat = lax.collapse(operand, 0, len(batch_shape))
        spare = flat[: parts * size - count]  # They fill up the last part.
        return lax.concatenate([flat, spare], 0).reshape(parts, size, *flat.shape[1:])

    def join(result: Array) -> Array:
        return lax.collapse(result, 0, 2)[:count].reshape(batch_shape + result.shape[2:])

    results = lax.map(lambda part: routine(*part), [split(operand) for operand in operands])
    return jax.tree.map(join, results)
