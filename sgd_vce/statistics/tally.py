"""Sums over a path's rows of their gradients, their slopes, and the products of their noises."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..core.arrays import Array, PyTree
from ..core.sums import Sum
from ..model.plug_in import smoothing_bandwidth
from .statistic import Probe

Terms = dict[str, PyTree]  # arrays, by the names in `list_shapes` and `Corrected.init`


class Tally(NamedTuple):
    """Sums over the rows, each of which was evaluated at a point of its own."""

    closed: dict[str, Sum]  # of the segments that have ended
    open: Terms
    spread: Array  # follows the median distance to a jump of the gradient

    @classmethod
    def empty(cls, shapes: dict[str, tuple[int, ...]], dtype: jnp.dtype) -> "Tally":
        zeros = {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}
        return cls(
            {name: Sum.from_value(x) for name, x in zeros.items()}, zeros, jnp.zeros((), dtype)
        )

    def add(self, terms: Terms) -> "Tally":
        """Add these terms to the open sums. Those that it does not sum are ignored."""
        sums = {name: x + terms[name] if name in terms else x for name, x in self.open.items()}
        return self._replace(open=sums)

    def close(self, terms: Terms) -> "Tally":
        """Add these terms to the closed sums, and empty the open ones."""
        closed = {name: total.add(terms[name]) for name, total in self.closed.items()}
        return self._replace(closed=closed, open=jax.tree.map(jnp.zeros_like, self.open))

    def average(self) -> tuple[Array, Terms]:
        """Return the count of rows in the closed sums, and the means of their terms."""
        count = self.closed["count"].value
        divisor = jnp.where(count > 0, count, 1)
        return count, {name: x.value / divisor for name, x in self.closed.items()}


def list_shapes(p: int, q: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the terms that every plug-in interval sums."""
    nuisance = {"M": (p, q), "eps": (q,), "Q": (q, q), "C0": (p, q)} if q else {}
    return {"count": (), "g": (p,), "H": (p, p), "S": (p, p)} | nuisance


def measure_slopes(
    tally: Tally, t: Array, probe: Probe, deviation: Array, z: Array | None
) -> tuple[Tally, Terms]:
    """Return the tally with its `spread` updated, and the row's slopes H, M and J = ∂ε/∂θ."""
    # A gradient that jumps is smoothed first, over a width that follows the distances to its jump.
    spread = tally.spread
    distance = probe.distance(deviation, z)
    if distance is not None:
        spread = jnp.where(spread > 0, spread, distance)
        spread *= 1 + t**-0.5 * jnp.sign(distance - spread)
    bandwidth = smoothing_bandwidth(jnp.where(spread > 0, spread, 1), probe.rows * t)

    H, J = jax.jacfwd(probe.evaluate)(deviation, z, bandwidth)
    slopes = {"H": H, "J": J}
    if "M" in tally.open:
        slopes["M"], _ = jax.jacfwd(probe.evaluate, 1)(deviation, z, bandwidth)
    return tally._replace(spread=spread), slopes


def multiply_noises(g: PyTree, eps: PyTree) -> Terms:
    return {"S": jnp.outer(g, g), "Q": jnp.outer(eps, eps), "C0": jnp.outer(g, eps)}
