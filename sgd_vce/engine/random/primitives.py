"""The high word of a 32-bit product.

`lax.mulhi` fails to compile for several devices on JAX 0.10 and 0.11. A plain 64-bit product would
be truncated while x64 is off, so it is written in a primitive's lowering, with x64 on.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array
from ...core.unstable import Primitive, batching, mlir, xla

_high_word = Primitive("high_word")


def high_word(multiplier: int, word: Array) -> Array:
    return _high_word.bind(word, multiplier=multiplier)


def _lower(context: Any, word: Any, multiplier: int) -> Any:
    def widened(word: Array) -> Array:
        return (word.astype(jnp.uint64) * np.uint64(multiplier) >> 32).astype(jnp.uint32)

    with jax.enable_x64(True):
        return mlir.lower_fun(widened, multiple_results=False)(context, word)


_high_word.def_impl(partial(xla.apply_primitive, _high_word))
_high_word.def_abstract_eval(lambda word, multiplier: word)
batching.defvectorized(_high_word)
mlir.register_lowering(_high_word, _lower)
