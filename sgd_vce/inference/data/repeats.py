"""Chunks that come again, as in a second epoch. They would shrink an interval for nothing."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

import jax
import numpy as np
from scipy import special

from ...core.arrays import PyTree
from . import rows
from .failure import FitError

_LOG_CHANCE = np.log(1e-10)
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Seen:
    """A digest of each chunk so far, which does not depend on the order of its rows."""

    def __init__(self) -> None:
        self.digests: set[int] = set()
        self.rows = 0
        self.log_chance = 0.0  # that independent rows would repeat as the latest chunks have

    def copy(self) -> "Seen":
        duplicate = Seen()
        vars(duplicate).update(vars(self), digests=set(self.digests))
        return duplicate

    def noting(self, read: Callable[[], Iterable[PyTree]]) -> Iterator[PyTree]:
        """The pieces of one chunk. Raises `FitError` after the last, if the chunk is not new."""
        digest, before = 0, self.rows
        for piece in read():
            digest = (digest + int(_hashes(piece).sum())) % 2**64
            self.rows += rows.length(piece)
            yield piece
        if digest not in self.digests:
            self.digests.add(digest)
            self.log_chance = 0.0
            return
        # Small chunks repeat by chance, but not many of them in a row.
        self.log_chance += min(_log_probability(read()) + np.log(len(self.digests)), 0)
        if self.log_chance + np.log(len(self.digests)) < _LOG_CHANCE:
            raise FitError(
                f"rows {before} to {self.rows - 1} repeat an earlier chunk; give each row once, "
                "as a second update or epoch with the same rows adds no information"
            )


def _log_probability(pieces: Iterable[PyTree]) -> float:
    """Of drawing just these rows, in any order, from the population that makes it likeliest."""
    counts = np.unique(np.concatenate(list(map(_hashes, pieces))), return_counts=True)[1]
    n, repeats = counts.sum(), special.gammaln(counts + 1).sum()
    return special.gammaln(n + 1) - repeats + counts @ np.log(counts / n)


def _hashes(piece: PyTree) -> np.ndarray:
    """One for each row. A product carries bits only upwards, so shifts bring them down first."""
    hashes = np.ones(rows.length(piece), np.uint64)
    for part in jax.tree.leaves(piece):
        words = part.reshape(len(part), -1).view(np.uint64)
        hashes += np.einsum("ni,i->n", words ^ words >> 32, _multipliers(words.shape[1]))
        hashes = (hashes ^ hashes >> 32) * _ODD
    return hashes ^ hashes >> 29


@cache
def _multipliers(count: int) -> np.ndarray:
    return np.random.SeedSequence(0).generate_state(count, np.uint64) | 1
