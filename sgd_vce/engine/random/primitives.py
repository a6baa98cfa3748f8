"""Operations that the kernel writes as single instructions, and XLA in the ordinary way."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array
from ...core.unstable import Primitive, batching, mlir, xla

_high_word, _approximate = Primitive("high_word"), Primitive("approximate")


def high_word(multiplier: int, word: Array) -> Array:
    """Of a 32-bit product."""
    return _high_word.bind(word, multiplier=multiplier)


def approximate(function: str, x: Array) -> Array:
    """ "log2", "sqrt", "sin" or "cos" of float32, which a card may compute to 21 bits."""
    return _approximate.bind(x, function=function)


def _lower(context: Any, word: Any, multiplier: int) -> Any:
    def widened(word: Array) -> Array:
        return (word.astype(jnp.uint64) * np.uint64(multiplier) >> 32).astype(jnp.uint32)

    with jax.enable_x64(True):  # Otherwise the 64-bit product would be truncated.
        return mlir.lower_fun(widened, multiple_results=False)(context, word)


def _lower_natively(context: Any, word: Any, multiplier: int) -> Any:
    def native(word: Array) -> Array:
        return jax.lax.mulhi(word, jnp.full_like(word, multiplier))

    return mlir.lower_fun(native, multiple_results=False)(context, word)


for primitive in _high_word, _approximate:
    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda x, **settings: x)
    batching.defvectorized(primitive)
mlir.register_lowering(_high_word, _lower)
# It triples Philox's speed with AVX2. Before JAX 0.12 it fails to compile for several devices.
if jax.__version_info__ >= (0, 12):
    mlir.register_lowering(_high_word, _lower_natively, platform="cpu")
mlir.register_lowering(
    _approximate, mlir.lower_fun(lambda x, function: getattr(jnp, function)(x), False)
)
