"""What the innovations after an early time add to the summaries, in O(log² T)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...core.arrays import Array
from ...model.gains import GainProcess
from ..chains.evolution import Chain, ChainMoments, evolve
from ..chains.maps import MEAN, Map
from ..linear import PowerLaw

_NAMES = "bcdz"


class Tail(NamedTuple):
    """Sums over the times s after the head, at each horizon T."""

    k: Array  # Σ k_{T,s}
    k_squared: Array
    unevenness: Array  # Σ (k_{T,s} − 1)²
    w_squared: Array  # Σ w_{T,s}²
    later: Array  # the weight of z at the end of the head in z_T, and in the sum of the later z


class _Sums(Chain):
    """z for unit innovations, and the sums b of z, c of ε and d of z − ε.

    It begins at a fixed z = 1, so its means hold that z's weights, and its covariances the ε's.
    """

    error: PowerLaw

    def start(self) -> ChainMoments:
        zero = jnp.zeros((1, 1, 1))
        cov = {(i, j): zero for i in _NAMES for j in _NAMES if i <= j}
        return ChainMoments({(i, MEAN): zero + (i == "z") for i in _NAMES}, cov)

    def schedule(self, t: Array) -> Array:
        return self.error.gain_at(t + 1)[None, None]

    def step(self, gain: Array) -> Map:
        shares = {"b": gain, "c": jnp.ones_like(gain), "d": gain - 1, "z": gain}
        cov = {(i, j): shares[i] * shares[j] for i in _NAMES for j in _NAMES if i <= j}
        return Map({("b", "z"): 1 - gain, ("d", "z"): 1 - gain, ("z", "z"): -gain}, {}, cov)


def tail_of(error: GainProcess, times: np.ndarray, head: int) -> Tail:
    """For a gain that is a power law, and so has no scale."""
    law = error.power_law()
    assert law is not None
    rows = evolve(_Sums(PowerLaw.of(error, law)), np.maximum(times, head), smooth=True, start=head)
    return _read(rows, times > head)


@jax.jit
def _read(rows: ChainMoments, reached: Array) -> Tail:
    k, k_squared, unevenness, w_squared = (
        rows.cov[i, j].ravel() for i, j in ("bc", "bb", "dd", "zz")
    )
    later = jnp.stack([rows.mean[i, MEAN].ravel() for i in "zb"], axis=1)
    return Tail(k, k_squared, unevenness, w_squared, later * reached[:, None])
