"""The random stream: which bits belong to which path, time and coordinate.

One Philox call, on the counter (block, path, coordinate, 4 · channel + call), serves one coordinate
for the four times of a block. Nothing else enters, so no tiling can change a path.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array, namespace
from ...core.fusion import in_one_pass
from ...core.inputs import brief
from . import variates

BLOCK = 4  # Block k covers the times 4k + 1, …, 4k + 4.
CHANNEL_ERROR, CHANNEL_START = 2, 3  # The noise has channels 0 and 1.
_CALLS_PER_CHANNEL = 4


def key_words(key: Any) -> Array:
    """Philox's two key words, from a JAX key. Two words are taken as they are."""
    if getattr(key, "shape", None) == (2,) and key.dtype == np.uint32:
        return namespace(key).asarray(key)
    try:
        words = jax.random.key_data(key)
    except TypeError:
        words = None
    if words is None or words.ndim != 1:
        raise ValueError(f"key is {brief(key)}; give one key, such as jax.random.key(0)")
    if len(words) != 2:
        words = jax.random.bits(key, (2,), jnp.uint32)
    return namespace(words).asarray(words)


class BlockStream(NamedTuple):
    """One block's random numbers. Each method returns four arrays, with paths on the last axis."""

    key: Array
    block: Array
    paths: Array
    approximate: bool = False  # whether normals use a card's special-function unit

    def words(self, channel: int, size: int, call: int = 0) -> tuple[Array, ...]:
        coordinates = jnp.arange(size, dtype=jnp.uint32)[:, None]
        use = np.uint32(_CALLS_PER_CHANNEL * channel + call)
        # The first round multiplies words 0 and 2, which are the same for all paths.
        return in_one_pass(variates.philox(self.key, (self.block, self.paths, coordinates, use)))

    def normal(self, channel: int, size: int) -> list[Array]:
        a, b, c, d = self.words(channel, size)
        pair = variates.approximate_normal_pair if self.approximate else variates.normal_pair
        return in_one_pass([*pair(a, b), *pair(c, d)])

    def signs(self, channel: int, size: int) -> list[Array]:
        return [variates.sign(word) for word in self.words(channel, size)]

    def student_t(self, channel: int, size: int, df: Array) -> list[Array]:
        calls = zip(*(self.words(channel, size, call) for call in range(3)), strict=True)
        return in_one_pass([variates.student_t(a, b, c, df) for a, b, c in calls])

    def keys(self, channel: int) -> list[Array]:
        words = self.words(channel, 2, call=_CALLS_PER_CHANNEL - 1)
        return [jax.random.wrap_key_data(pair.T, impl="threefry2x32") for pair in words]
