"""The random stream: which bits belong to which path, time and coordinate.

One Philox call, on the counter (block, path, coordinate, 4 · channel + call), serves one coordinate
for the four times of a block. Nothing else enters, so no tiling can change a path.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array, Tree, namespace
from ...core.inputs import brief
from ..fusion import in_one_pass
from . import variates

BLOCK = 4  # Block k covers the times 4k + 1, …, 4k + 4.
CHANNEL_ERROR, CHANNEL_START = 2, 3  # The noise has channels 0 and 1.
_CALLS_PER_CHANNEL = 4


def key_words(key: Any) -> Array:
    """Philox's two key words, from a JAX key."""
    try:
        words = jax.random.key_data(key)
    except TypeError:
        words = None
    if words is None or words.ndim != 1:
        raise ValueError(f"key is {brief(key)}; give one key, such as jax.random.key(0)")
    if len(words) != 2:
        words = jax.random.bits(key, (2,), jnp.uint32)
    return namespace(words).asarray(words)


def count_blocks(start: Array, stop: Array) -> Array:
    """How many blocks the steps from time `start` to time `stop` draw on."""
    return jnp.where(stop > start, (stop - 1) // BLOCK - start // BLOCK + 1, 0)


class BlockStream(NamedTuple):
    """One block's random numbers. Each method returns four arrays, with paths on the last axis."""

    key: Array
    block: Array
    paths: Array
    accelerated: bool = False

    def words(self, channel: int, size: int, call: int = 0) -> tuple[Array, ...]:
        coordinates = jnp.arange(size, dtype=jnp.uint32)[:, None]
        use = np.uint32(_CALLS_PER_CHANNEL * channel + call)
        # The first round multiplies words 0 and 2, which are the same for all paths.
        return self._fused(variates.philox(self.key, (self.block, self.paths, coordinates, use)))

    def normal(self, channel: int, size: int) -> list[Array]:
        a, b, c, d = self.words(channel, size)
        return self._fused([*variates.normal_pair(a, b), *variates.normal_pair(c, d)])

    def signs(self, channel: int, size: int) -> list[Array]:
        return [variates.sign(word) for word in self.words(channel, size)]

    def student_t(self, channel: int, size: int, df: Array) -> list[Array]:
        calls = zip(*(self.words(channel, size, call) for call in range(3)), strict=True)
        return self._fused([variates.student_t(a, b, c, df) for a, b, c in calls])

    def keys(self, channel: int) -> list[Array]:
        words = self.words(channel, 2, call=_CALLS_PER_CHANNEL - 1)
        return [jax.random.wrap_key_data(pair.T, impl="threefry2x32") for pair in words]

    def _fused(self, arrays: Tree) -> Tree:
        """XLA:GPU fills several outputs in one kernel unasked."""
        return arrays if self.accelerated else in_one_pass(arrays)
