"""Sums over a path's rows of their gradients, their slopes, and the products of their noises.

A `Tally` adds each row's matrices as the row comes. For wide ones, the scan on a CPU puts a
`Collector` in its place until the segment ends, and sums many rows with one matrix product.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..core.arrays import Array, PyTree
from ..core.low_rank import factor_jacobian
from ..core.sums import Sum
from ..model.plug_in import smoothing_bandwidth
from .statistic import Probe

Terms = dict[str, PyTree]  # arrays, by the names in `list_shapes` and `Corrected.init`

_LEAST_COLLECTED = 33  # coordinates. With fewer, it is quicker to add the matrices one by one.
_COORDINATES_A_FACTOR = 4  # A Hessian of a higher rank than p over this is added as a matrix.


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

    def add_noises(self, g: Array, eps: Array) -> "Tally":
        """Add a row's S, Q and C0 to the open sums."""
        return self.add(multiply_noises(g, eps))

    def factor_hessian(self, gradient: Callable, deviation: Array) -> "Tally":
        """Return the tally as it is, since it takes H as a matrix."""
        return self

    def close(self, terms: Terms) -> "Tally":
        """Add these terms to the closed sums, and empty the open ones."""
        closed = {name: total.add(terms[name]) for name, total in self.closed.items()}
        return self._replace(closed=closed, open=jax.tree.map(jnp.zeros_like, self.open))

    def average(self) -> tuple[Array, Terms]:
        """Return the count of rows in the closed sums, and the means of their terms."""
        count = self.closed["count"].value
        divisor = jnp.where(count > 0, count, 1)
        return count, {name: x.value / divisor for name, x in self.closed.items()}


class Vectors(NamedTuple):
    """What stands for some rows' matrices. Each field has its vectors along the first axis."""

    left: Array  # H is leftᵀ · right.
    right: Array
    g: PyTree = None  # These two are None if the tally does not take their products row by row.
    eps: PyTree = None

    def multiply(self) -> Terms:
        """Return the sums of those matrices."""
        left, right, g, eps = self
        pairs = {"H": (left, right), "S": (g, g), "Q": (eps, eps), "C0": (g, eps)}
        return {name: a.T @ b for name, (a, b) in pairs.items() if b is not None}


class Collector(NamedTuple):
    """Takes one step's terms as a `Tally` does. If H has thin factors, it keeps `vectors` instead.

    Any other H is added as a matrix, and the noises' products then cost little more that way.
    """

    closed: dict[str, Sum]
    open: Terms
    spread: Array
    vectors: Vectors | None = None

    @property
    def tally(self) -> Tally:
        """The sums, without what the vectors stand for."""
        return Tally(self.closed, self.open, self.spread)

    def add(self, terms: Terms) -> "Collector":
        if self.vectors is not None:
            terms = {name: x for name, x in terms.items() if name != "H"}
        return self._replace(open=self.tally.add(terms).open)

    def add_noises(self, g: Array, eps: Array) -> "Collector":
        if self.vectors is None:
            return self.add(multiply_noises(g, eps))
        vectors = self.vectors._replace(g=g[None], eps=eps[None] if "Q" in self.open else None)
        return self._replace(vectors=vectors)

    def factor_hessian(self, gradient: Callable, deviation: Array) -> "Collector":
        """Keep the factors of the gradient's slope, if its rank is low. `add` then ignores H."""
        factors = factor_jacobian(gradient, deviation, len(deviation) // _COORDINATES_A_FACTOR)
        return self if factors is None else self._replace(vectors=Vectors(*factors))


def is_wide_tally(node: PyTree) -> bool:
    """Whether this is a tally that a CPU sums more quickly through a `Collector`."""
    return isinstance(node, Tally) and node.open["g"].shape[0] >= _LEAST_COLLECTED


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

    tally = tally.factor_hessian(lambda at: probe.evaluate(at, z, bandwidth)[0], deviation)
    H, J = jax.jacfwd(probe.evaluate)(deviation, z, bandwidth)
    slopes = {"H": H, "J": J}
    if "M" in tally.open:
        slopes["M"], _ = jax.jacfwd(probe.evaluate, 1)(deviation, z, bandwidth)
    return tally._replace(spread=spread), slopes


def multiply_noises(g: PyTree, eps: PyTree) -> Terms:
    return {"S": jnp.outer(g, g), "Q": jnp.outer(eps, eps), "C0": jnp.outer(g, eps)}
