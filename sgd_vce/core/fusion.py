"""Make XLA:CPU compute several arrays in one loop.

It emits a loop for each output and repeats the work that the outputs share, so the four words of a
Philox call would cost four calls. A variadic `reduce` is the one operation whose outputs it fills
together. `optimization_barrier` does not have this effect.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .arrays import Array, Tree
from .unstable import Primitive, ad, batching, mlir

_in_one_pass = Primitive("in_one_pass")
_in_one_pass.multiple_results = True


def in_one_pass(tree: Tree) -> Tree:
    """The identity. On a CPU, leaves of one shape and dtype are computed in one loop."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda leaf: isinstance(leaf, ad.Zero))
    chosen = [k for k, leaf in enumerate(leaves) if _fuses(leaf)]
    fused = dict(zip(chosen, _in_one_pass.bind(*(leaves[k] for k in chosen)), strict=True))
    return jax.tree.unflatten(structure, [fused.get(k, leaf) for k, leaf in enumerate(leaves)])


def _fuses(leaf: Any) -> bool:
    return not isinstance(leaf, ad.Zero) and leaf.dtype in (
        jnp.uint32,
        jnp.int32,
        jnp.float32,
        jnp.float64,
    )


def _fused(*arrays: Array) -> list[Array]:
    groups = defaultdict[tuple, dict](dict)
    for k, array in enumerate(arrays):
        groups[array.shape, array.dtype][k] = array
    fused = {k: x for group in groups.values() for k, x in _reduced(group).items()}
    return [fused[k] for k in range(len(arrays))]


def _reduced(arrays: dict[int, Array]) -> dict[int, Array]:
    """Stack each array on zeros, and add the two layers together again."""
    zeros = {k: np.array(-0.0).astype(x.dtype) for k, x in arrays.items()}  # −0 + (−0) is −0.
    # XLA fuses a square root or a division into a `pad`, but not into a broadcast.
    stacked = {
        k: lax.pad(x[None], zeros[k], [(0, 1, 0)] + [(0, 0, 0)] * x.ndim) for k, x in arrays.items()
    }
    return lax.reduce(stacked, zeros, lambda xs, ys: jax.tree.map(lax.add, xs, ys), (0,))


def _jvp(arrays: Sequence, tangents: Sequence) -> tuple[list, list]:
    return in_one_pass(list(arrays)), in_one_pass(list(tangents))


_in_one_pass.def_impl(lambda *arrays: arrays)
_in_one_pass.def_abstract_eval(lambda *arrays: arrays)
ad.primitive_jvps[_in_one_pass] = _jvp
ad.primitive_transposes[_in_one_pass] = lambda cotangents, *arrays: [
    cotangent if ad.is_undefined_primal(array) else None
    for cotangent, array in zip(cotangents, arrays, strict=True)
]
batching.primitive_batchers[_in_one_pass] = lambda arrays, axes: (_in_one_pass.bind(*arrays), axes)
mlir.register_lowering(_in_one_pass, lambda context, *arrays: arrays)
mlir.register_lowering(_in_one_pass, mlir.lower_fun(_fused), platform="cpu")
