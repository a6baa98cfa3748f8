"""A random order of n rows that takes no memory: any part of it can be computed alone."""

import numpy as np

_ROUNDS = 6
_MIXER = np.uint32(0x9E3779B1)


def shuffled(positions: np.ndarray, n: int, seed: int) -> np.ndarray:
    """The rows at these positions of a permutation of range(n), for n ≤ 2³²."""
    keys = np.random.SeedSequence(seed).generate_state(_ROUNDS)
    rows = positions.astype(np.uint32)
    pending = np.arange(len(rows))
    # A permutation of the next power of two, applied until it leads back below n.
    while len(pending):
        rows[pending] = walked = _feistel(rows[pending], max(n - 1, 2).bit_length(), keys)
        pending = pending[walked >= n]
    return rows.astype(np.intp)


def _feistel(words: np.ndarray, bits: int, keys: np.ndarray) -> np.ndarray:
    low_bits = bits // 2
    for key in keys:
        low, high_bits = words & (2**low_bits - 1), bits - low_bits
        mixed = (low ^ key) * _MIXER
        mixed = (mixed ^ (mixed >> 15)) * _MIXER
        words = low << high_bits | (words >> low_bits) ^ (mixed >> (32 - high_bits))
        low_bits = high_bits
    return words
