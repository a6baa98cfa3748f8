"""TODO"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, Tree, namespace
from ..core.sums import Sum
from ..model.plug_in import kernel_bandwidth
from .intervals import Estimator, Interval, scale_for_burn_in
from .moments import root
from .statistic import Move, Observation, Probe, Segment

# SECTION: The intervals that plug in the path's own estimates of H, M, S, Q and C0. Each is O((p + q)²).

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


# SECTION: The corrected interval: the root of the rows' gradients, each linearised at an anchor.
#
# The anchor is the interval's own estimate, so the step size and the gain hardly matter. It moves at
# the end of each stage, and the stages grow by at most an eighth.

# How many of each there are while the time doubles.
_STAGES, _BATCHES = 8, 32
_SHORTEST_STAGE = 16
# The first anchors are poor, so the end of a stage lowers the weight of all earlier rows. That
# lasts for about this many rows for each coordinate, and is sharp while the anchor is far off.
_EARLY_ROWS, _FAR_WEIGHT = 32, 1 / 8
_SQUARES = "S", "Q", "C0", "count_of_squares"  # They take a row's weight twice.
_POWERS = (2 ** np.arange(1, 32)).astype(np.uint32)


class Anchor(NamedTuple):
    deviation: Array  # θ − θ*
    z: Array | None  # ν − ν*: the mean of the statistic, with weights ∝ t
    reach: Array  # the longest move that it may make
    last_move: Array
    last_noise: Array  # `_sum_noise` at the start of the stage


class Anchored(NamedTuple):
    tally: Tally
    anchor: Anchor
    iterate: Array  # the path's latest θ − θ*
    batch: Terms | None  # the sums of g and ε over the current batch of dependent rows


class Corrected(Estimator):
    """It gives "corrected". On dependent rows it also gives "effective", if it has the `factors`.

    The covariances of dependent rows are long-run ones, from sums over batches. They need an anchor
    too: at the iterates, SGD's feedback would cancel such sums.
    """

    quantile: Array
    p: int = eqx.field(static=True)
    q: int = eqx.field(static=True)  # 0 with no nuisance
    reads_theta: bool = eqx.field(static=True)
    independent: bool = eqx.field(static=True)
    factors: WeightFactors | None = None

    def init(self, theta: Array) -> Anchored:
        p, q, zeros = self.p, self.q, jnp.zeros_like(theta)
        shapes = list_shapes(p, q) | {"count_of_squares": (), "deviation": (p,), "H_anchor": (p,)}
        shapes |= {"iterate": (p,), "g_iterate": (p,)}
        if q:
            shapes |= {"z": (q,), "M_anchor": (p,)}
        if q and self.reads_theta:
            shapes |= {"J": (q, p), "J_anchor": (q,)}
        anchor = Anchor(
            zeros,
            jnp.zeros(q, theta.dtype) if q else None,
            zeros[0],
            zeros,
            jnp.zeros(2, theta.dtype),
        )
        batch = None if self.independent else {"g": zeros, "eps": jnp.zeros(q, theta.dtype)}
        return Anchored(Tally.empty(shapes, theta.dtype), anchor, zeros, batch)

    def next_end(self, t: Array, burn_in: Array) -> Array:
        if self.independent:
            return self._end_stage(t)
        xp = namespace((t, burn_in))
        of_batch = burn_in + _round_up(xp.maximum(t, burn_in) - burn_in, _BATCHES, least=1)
        return xp.minimum(self._end_stage(t), of_batch)

    def _end_stage(self, t: Array) -> Array:
        return _round_up(t, _STAGES, least=max(2 ** (2 * self.p - 1).bit_length(), _SHORTEST_STAGE))

    def track(self, online: Anchored, move: Move) -> Anchored:
        t, probe, anchor = move.step.t, move.probe, online.anchor
        if probe is None:
            anchor = anchor._replace(deviation=move.deviation, z=move.step.eps if self.q else None)
            return online._replace(anchor=anchor, iterate=move.deviation)
        tally, terms = add_slopes(online.tally, t, probe, anchor.deviation, anchor.z)
        g, eps = probe.at(anchor.deviation, anchor.z)
        if self.q:
            eps = eps - anchor.z
            terms |= {"z": anchor.z, "M_anchor": terms["M"] @ anchor.z}
            anchor = anchor._replace(z=anchor.z + 2 / (t + 1) * eps)
        terms |= {"count": 1, "g": g, "eps": eps}
        terms |= {"iterate": move.before, "g_iterate": probe.at(move.before, online.anchor.z)[0]}
        if self.independent:
            terms |= multiply_noises(g, eps)
        return Anchored(tally.add(terms), anchor, move.deviation, online.batch)

    def fold(self, online: Anchored, segment: Segment) -> Anchored:
        # Rows in the burn-in guide the anchor, and are dropped when the average begins.
        begins = (segment.count > 0) & (segment.count == segment.averaged)
        online = _weigh(online, jnp.where(begins, 0, 1).astype(segment.t.dtype))
        has_rows, before = online.tally.open["count"] > 0, segment.t.astype(jnp.uint32) - 1
        ends_stage = self._end_stage(before) == before + 1
        online = self._close_segment(online)
        if not self.independent:
            last = jnp.maximum(segment.averaged, 1) - 1
            ends_batch = _round_up(last, _BATCHES, least=1) == segment.averaged
            online = _choose(ends_stage | ends_batch, _close_batch(online), online)

        # A run that goes on from here folds an empty segment first.
        def end_stage(online: Anchored) -> Anchored:
            return _choose(has_rows, self._move_anchor(online, segment.t), online)

        return lax.cond(ends_stage, end_stage, lambda online: online, online)

    def _close_segment(self, online: Anchored) -> Anchored:
        anchor, terms = online.anchor, dict(online.tally.open)
        terms |= {
            "count_of_squares": terms["count"],
            "deviation": terms["count"] * anchor.deviation,
        }
        for name in {"H", "J"} & terms.keys():
            terms[f"{name}_anchor"] = terms[name] @ anchor.deviation
        # An anchor may leave the model's domain, or overflow it. It then goes back to the iterate.
        is_lost = ~jnp.isfinite(terms["g"].sum() + terms["H"].sum() + terms["S"].sum())
        terms = {name: jnp.where(is_lost, 0, x) for name, x in terms.items()}
        returned = anchor._replace(deviation=online.iterate, reach=anchor.reach / 4)
        batch = online.batch and {k: x + terms.get(k, 0) for k, x in online.batch.items()}
        anchor = _choose(is_lost, returned, anchor)
        return Anchored(online.tally.close(terms), anchor, online.iterate, batch)

    def _move_anchor(self, online: Anchored, t: Array) -> Anchored:
        """One step of Levenberg and Marquardt, with lengths in the metric of the rows' noise."""
        anchor, (rows, means) = online.anchor, _average(online.tally)
        (slope, level), second = _linearise(means), _total_noise(means)
        downhill, to_iterate = level - slope @ anchor.deviation, online.iterate - anchor.deviation
        # The noise's shape gives the columns their units. Its size changes too much with θ.
        size = jnp.maximum(second.trace(), jnp.finfo(t.dtype).tiny)
        metric = second / size

        def length(move: Array) -> Array:
            return root(move @ metric @ move)

        # How far SGD went in the first stage is the one length that any model has.
        reach = jnp.where(anchor.reach > 0, anchor.reach, length(to_iterate))
        reach = jnp.where(reach > 0, reach, 1)
        # With this damping a move is no longer than the reach, and near the root it is Newton's.
        steepness = root(downhill @ _solve(metric, downhill)[0])
        move, is_convex = _solve(slope + steepness / reach * metric, downhill)
        # Just after the burn-in, few rows are left, and they move it less.
        move = jnp.where(is_convex, move, to_iterate) * jnp.minimum(16 * rows / t, 1)

        is_travelling = length(move) > reach / 2
        has_overshot = downhill @ anchor.last_move < 0
        reach = jnp.where(is_travelling, jnp.where(has_overshot, reach / 2, 1.5 * reach), reach)

        # Rows at a far anchor are also noisier than those that follow them.
        noise, count = totals = _sum_noise(online.tally)
        stage_noise, stage_count = totals - anchor.last_noise
        was_far = stage_noise * count < _FAR_WEIGHT * noise * stage_count
        # Chance can look like either sign, so late rows are dropped only on a large χ².
        is_far = (is_travelling | was_far) & (t < 4 * _EARLY_ROWS * self.p)
        is_far |= rows * steepness**2 / size > 2 * self.p + 9
        usual = jnp.maximum(1 - (_EARLY_ROWS * self.p / t) ** 2, 0.5)

        # SGD is the surer way in from afar, unless the gain has led it astray.
        own, of_iterates = (_measure_gradient(means, name) for name in ("g", "g_iterate"))
        move = jnp.where(
            is_far & (of_iterates < own / 4), means["iterate"] - anchor.deviation, move
        )
        moved = Anchor(anchor.deviation + move, anchor.z, reach, move, totals)
        return _weigh(online._replace(anchor=moved), jnp.where(is_far, _FAR_WEIGHT, usual))

    def intervals(self, online: Anchored, path: Observation) -> dict[str, Interval]:
        rows, means = _average(online.tally if self.independent else _close_batch(online).tally)
        (slope, level), noise = _linearise(means), _total_noise(means)
        inverse = invert(slope, jnp.where(path.averaged > 0, rows, 0))
        found = {"corrected": make_interval(inverse @ level, self.quantile, inverse, noise, rows)}
        if self.factors is not None:
            found["effective"] = make_effective(self.quantile, inverse, means, self.factors, path)
        return found


def _round_up(t: Array, parts: int, least: int) -> Array:
    """The next time after t, on a grid that cuts each doubling into equal parts."""
    xp = namespace(t)
    octave = np.uint32(1) << xp.sum(t >= _POWERS, dtype=np.uint32)
    size = xp.maximum(octave // parts, np.uint32(least))
    return (t // size + 1) * size


def _average(tally: Tally) -> tuple[Array, Terms]:
    """How many rows of equal weight the tally is worth, and its weighted means."""
    count, means = tally.means()
    squares = jnp.where(count > 0, means["count_of_squares"], 1)
    return count / squares, means | {k: means[k] / squares for k in _SQUARES if k in means}


def _measure_gradient(means: Terms, name: str) -> Array:
    """The squared size of a mean gradient, with ν at the mean of φ, in units of the noise."""
    g = means[name] + means["M"] @ means["eps"] if "M" in means else means[name]
    return (g**2 / jnp.maximum(jnp.diagonal(means["S"]), jnp.finfo(g.dtype).tiny)).sum()


def _sum_noise(tally: Tally) -> Array:
    """The sums of ‖g‖² and of 1 over the rows, with the squares of their weights."""
    return jnp.stack([tally.closed["S"].value.trace(), tally.closed["count_of_squares"].value])


def _total_noise(means: Terms) -> Array:
    """The second moment of g + Mε."""
    return means["S"] + load_noise(means, square=1, mean=1)


def _linearise(means: Terms) -> tuple[Array, Array]:
    """The mean gradient, with ν at the statistic's mean, as slope · (θ − θ*) − level."""

    def at_anchors(slope: str, anchor: str) -> Array:
        # Half a row's own slope and half the mean one: the trapezoid rule, which cancels the bend.
        return (means[f"{slope}_anchor"] + means[slope] @ means[anchor]) / 2

    slope, level = means["H"], at_anchors("H", "deviation") - means["g"]
    if "M" in means:
        M = means["M"]
        level = level + at_anchors("M", "z") - M @ (means["z"] + means["eps"])
    if "J" in means:
        slope, level = slope + M @ means["J"], level + M @ at_anchors("J", "deviation")
    return slope, level


def _solve(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """matrix⁻¹ · vector, and whether no pivot is negative. A singular direction gets 0.

    This is Gauss–Jordan elimination, since a kernel cannot call LAPACK.
    """
    size = len(vector)
    tolerances = 100 * jnp.finfo(matrix.dtype).eps * abs(jnp.diagonal(matrix))

    def eliminate(k: Array, state: tuple) -> tuple:
        matrix, vector, usable, is_convex = state
        is_k = jnp.arange(size) == k
        row = jnp.where(is_k[:, None], matrix, 0).sum(axis=0)
        column = jnp.where(is_k[None], matrix, 0).sum(axis=1)
        is_usable = (is_k & (row > tolerances)).any()
        pivot = jnp.where(is_usable, jnp.where(is_k, row, 0).sum(), jnp.inf)
        factors = (column - is_k) / pivot
        return (
            matrix - jnp.outer(factors, row),
            vector - factors * jnp.where(is_k, vector, 0).sum(),
            usable | (is_k & is_usable),
            is_convex & ~(is_k & (row < -tolerances)).any(),
        )

    start = matrix, vector, jnp.zeros(size, bool), True
    _, solved, usable, is_convex = lax.fori_loop(0, size, eliminate, start)
    return jnp.where(usable, solved, 0), is_convex


def _close_batch(online: Anchored) -> Anchored:
    assert online.batch is not None
    products, closed = multiply_noises(**online.batch), online.tally.closed
    closed = closed | {name: closed[name].add(x) for name, x in products.items() if name in closed}
    batch = jax.tree.map(jnp.zeros_like, online.batch)
    return online._replace(tally=online.tally._replace(closed=closed), batch=batch)


def _weigh(online: Anchored, weight: Array) -> Anchored:
    """Multiply the weight of the rows in the segments that have ended."""

    def scale(sums: Tree, factor: Array) -> Tree:
        return jax.tree.map(lambda x: factor * x, sums)

    closed = {
        name: scale(total, weight**2 if name in _SQUARES else weight)
        for name, total in online.tally.closed.items()
    }
    anchor = online.anchor._replace(last_noise=weight**2 * online.anchor.last_noise)
    tally = online.tally._replace(closed=closed)
    return Anchored(tally, anchor, online.iterate, scale(online.batch, weight))


def _choose(condition: Array, chosen: Tree, other: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
