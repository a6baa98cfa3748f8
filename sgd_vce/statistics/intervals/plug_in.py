"""The intervals that plug in the path's own estimates of H, M, S, Q and C0. Each is O((p + q)²)."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ...core.arrays import Array
from ...core.sums import Sum
from ...model.data.plug_in import kernel_bandwidth
from ..moments import root
from ..statistic import Move, Observation, Probe, Segment
from .estimator import Estimator, Interval, scale_for_burn_in

Terms = dict[str, Array]


class Tally(NamedTuple):
    """Sums over the rows, each of which was evaluated at a point of its own."""

    closed: dict[str, Sum]  # of the segments that have ended
    open: Terms
    spread: Array  # follows the median distance to a jump of the gradient

    @classmethod
    def empty(cls, shapes: dict[str, tuple[int, ...]], dtype: jnp.dtype) -> "Tally":
        zeros = {name: jnp.zeros(shape, dtype) for name, shape in shapes.items()}
        return cls({name: Sum.of(x) for name, x in zeros.items()}, zeros, jnp.zeros((), dtype))

    def add(self, terms: Terms) -> "Tally":
        """With these terms in the open sums. Those that it does not sum are ignored."""
        sums = {name: x + terms[name] if name in terms else x for name, x in self.open.items()}
        return self._replace(open=sums)

    def close(self, terms: Terms) -> "Tally":
        """With these terms in the closed sums, and nothing in the open ones."""
        closed = {name: total.add(terms[name]) for name, total in self.closed.items()}
        return self._replace(closed=closed, open=jax.tree.map(jnp.zeros_like, self.open))

    def means(self) -> tuple[Array, Terms]:
        count = self.closed["count"].value
        divisor = jnp.where(count > 0, count, 1)
        return count, {name: x.value / divisor for name, x in self.closed.items()}


class WeightFactors(NamedTuple):
    """Theorem 2's limits for the gain, and its `rate` for `scale_for_burn_in`."""

    square: Array = 0.0
    mean: Array = 0.0
    rate: Array = 1.0


class Sandwich(Estimator):
    """H⁻¹ Σ H⁻ᵀ / n around the average, from means at the iterates (Chen et al., 2020).

    "sandwich" has Σ = S, and "effective" has Σ_eff. A `q` of 0 leaves the nuisance out.
    """

    quantile: Array
    q: int = eqx.field(static=True)
    factors: WeightFactors = WeightFactors()

    def init(self, theta: Array) -> Tally:
        return Tally.empty(list_shapes(len(theta), self.q), theta.dtype)

    def track(self, online: Tally, move: Move) -> Tally:
        probe, g = move.probe, move.gradient
        if probe is None:
            return online
        online, terms = add_slopes(online, move.step.t, probe, move.before, probe.z)
        eps = probe.at(move.before, probe.z)[1]
        return online.add(terms | {"count": 1, "g": g, "eps": eps} | multiply_noises(g, eps))

    def fold(self, online: Tally, segment: Segment) -> Tally:
        return online.close(jax.tree.map(segment.kept, online.open))

    def intervals(self, online: Tally, path: Observation) -> dict[str, Interval]:
        count, means = online.means()
        if self.q:  # ε is centred at its own mean, since a path does not know ν*.
            means["Q"] -= jnp.outer(means["eps"], means["eps"])
            means["C0"] -= jnp.outer(means["g"], means["eps"])
        inverse = invert(means["H"], count)
        centre, n = path.mean_deviation, path.averaged
        return {
            "sandwich": make_interval(centre, self.quantile, inverse, means["S"], n),
            "effective": make_effective(self.quantile, inverse, means, self.factors, path),
        }


def list_shapes(p: int, q: int) -> dict[str, tuple[int, ...]]:
    """The shapes of the terms that every plug-in interval sums."""
    nuisance = {"M": (p, q), "eps": (q,), "Q": (q, q), "C0": (p, q)} if q else {}
    return {"count": (), "g": (p,), "H": (p, p), "S": (p, p)} | nuisance


def add_slopes(
    tally: Tally, t: Array, probe: Probe, deviation: Array, z: Array | None
) -> tuple[Tally, Terms]:
    """The tally with the row's distance to a jump, and the row's slopes H, M and J = ∂ε/∂θ."""
    spread, distance = tally.spread, probe.distance(deviation, z)
    if distance is not None:
        spread = jnp.where(spread > 0, spread, distance)
        spread *= 1 + t**-0.5 * jnp.sign(distance - spread)
    bandwidth = kernel_bandwidth(jnp.where(spread > 0, spread, 1), probe.rows * t)
    H, J = jax.jacfwd(probe.at)(deviation, z, bandwidth)
    slopes = {"H": H, "J": J}
    if "M" in tally.open:
        slopes["M"] = jax.jacfwd(probe.at, 1)(deviation, z, bandwidth)[0]
    return tally._replace(spread=spread), slopes


def multiply_noises(g: Array, eps: Array) -> Terms:
    return {"S": jnp.outer(g, g), "Q": jnp.outer(eps, eps), "C0": jnp.outer(g, eps)}


def load_noise(means: Terms, square: Array, mean: Array) -> Array:
    """square · MQMᵀ + mean · (C0Mᵀ + MC0ᵀ), or 0 with no nuisance."""
    if "M" not in means:
        return 0
    M = means["M"]
    crossed = means["C0"] @ M.T
    return square * M @ means["Q"] @ M.T + mean * (crossed + crossed.T)


def make_effective(
    quantile: Array, inverse: Array, means: Terms, factors: WeightFactors, path: Observation
) -> Interval:
    """The interval around the average, with Σ_eff for the path's burn-in."""
    scale, is_known = scale_for_burn_in(factors.rate, path)
    noise = means["S"] + scale * load_noise(means, factors.square, factors.mean)
    interval = make_interval(path.mean_deviation, quantile, inverse, noise, path.averaged)
    return interval._replace(defined=interval.defined & is_known)


def make_interval(
    centre: Array, quantile: Array, inverse: Array, noise: Array, n: Array
) -> Interval:
    """The interval whose covariance is inverse · noise · inverseᵀ / n."""
    variances = ((inverse @ noise) * inverse).sum(axis=1) / jnp.maximum(n, 1)
    return Interval(centre, quantile * root(variances), inverse.any())


def invert(H: Array, count: Array) -> Array:
    """H⁻¹, or zero where H is singular, with a finite derivative even there."""
    identity = jnp.eye(len(H), dtype=H.dtype)
    # Rounding hides that too few rows leave H singular.
    regular = (count > len(H)) & jnp.isfinite(jnp.linalg.inv(jax.lax.stop_gradient(H))).all()
    return jnp.where(regular, jnp.linalg.inv(jnp.where(regular, H, identity)), 0)
