"""The intervals that plug in the path's own estimates of H, M, S, Q and C0.

Each takes O((p + q)²) for a step. `Sandwich` takes its means at the iterates. `Corrected` finds the
root of the rows' gradients, each linearised at an anchor. The anchor is that interval's own
estimate, so the step size and the gain hardly matter. It moves at the end of each stage, and the
stages grow by at most an eighth.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, Number, PyTree, Scalar, Tree, Vector, get_namespace
from ..model.coupling import find_limit
from .baselines import normal_quantile
from .from_iterates import scale_for_burn_in
from .intervals import BuiltInInterval, Span
from .moments import root
from .statistic import Move, Observation, Segment, Time
from .tally import Tally, Terms, list_shapes, measure_slopes, multiply_noises

# How many of each there are while the time doubles.
_STAGES = 8
_BATCHES = 32
_SHORTEST_STAGE = 16
# The first anchors are poor, so the end of a stage lowers the weight of all earlier rows. That
# lasts for about this many rows for each coordinate, and is sharp while the anchor is far off.
_EARLY_ROWS = 32
_FAR_WEIGHT = 1 / 8
_SQUARES = "S", "Q", "C0", "count_of_squares"  # They take a row's weight twice.
_POWERS = (2 ** np.arange(1, 32)).astype(np.uint32)


class WeightFactors(NamedTuple):
    """Theorem 2's limits for the gain, and its `rate` for `scale_for_burn_in`."""

    square: Number = 0.0
    mean: Number = 0.0
    rate: Number = 1.0


class JointFactors(eqx.Module):
    """What stands for `WeightFactors` where `Joint` has stacked ν under θ."""

    rate: Number  # the limit of t · γ_t
    p: int = eqx.field(static=True)


Factors = WeightFactors | JointFactors


class Sandwich(BuiltInInterval):
    """H⁻¹ Σ H⁻ᵀ / n around the average, from means at the iterates (Chen et al., 2020).

    "sandwich" has Σ = S, and "effective" has Σ_eff. A `q` of 0 leaves the nuisance out.
    """

    q: int = eqx.field(static=True)
    factors: Factors = WeightFactors()
    name = "sandwich"
    _applies_contrast: ClassVar = True

    def init(self, theta: Vector) -> Tally:
        return Tally.empty(list_shapes(len(theta), self.q), theta.dtype)

    def track(self, online: Tally, move: Move) -> Tally:
        if move.departure is None:
            return online
        _, deviation, g, probe = move.departure
        online, slopes = measure_slopes(online, move.step.t, probe, deviation, probe.z)
        _, eps = probe.evaluate(deviation, probe.z)
        return online.add(slopes | {"count": 1, "g": g, "eps": eps}).add_noises(g, eps)

    def fold(self, online: Tally, segment: Segment) -> Tally:
        return online.close(jax.tree.map(segment.drop_burn_in, online.open))

    def spans(
        self, online: Tally, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        count, means = online.average()
        if self.q:  # ε is centred at its own mean, since a path does not know ν*.
            means["Q"] -= jnp.outer(means["eps"], means["eps"])
            means["C0"] -= jnp.outer(means["g"], means["eps"])
        inverse = _invert(means["H"], count)
        sandwich = _Estimate(path.mean_deviation, inverse, means["S"], path.averaged)
        return {
            "sandwich": sandwich.make_span(level, contrast),
            "effective": _estimate_effective(inverse, means, self.factors, path).make_span(
                level, contrast
            ),
        }


def _load_noise(means: Terms, square: Number, mean: Number) -> Number:
    """Return square · MQMᵀ + mean · (C0Mᵀ + MC0ᵀ), or 0 with no nuisance."""
    if "M" not in means:
        return 0
    M = means["M"]
    crossed = means["C0"] @ M.T
    return square * M @ means["Q"] @ M.T + mean * (crossed + crossed.T)


class _Estimate(NamedTuple):
    """An estimate of θ − θ*, whose covariance is inverse · noise · inverseᵀ / n."""

    centre: Array
    inverse: jax.Array  # or zero, where there is none
    noise: Array
    n: Array

    def make_span(self, level: float, contrast: Array | None) -> Span:
        """Return the normal interval for θ − θ*, or for its contrasts."""
        centre, rows = self.centre, self.inverse
        if contrast is not None:
            centre, rows = contrast @ centre, jnp.matmul(contrast, rows)
        variances = ((rows @ self.noise) * rows).sum(axis=1) / jnp.maximum(self.n, 1)
        return Span(centre, normal_quantile(level) * root(variances), defined=self.inverse.any())


def _estimate_effective(
    inverse: jax.Array, means: Terms, factors: Factors, path: Observation
) -> _Estimate:
    """Return the average, with Σ_eff for the path's burn-in."""
    if isinstance(factors, JointFactors):
        return _estimate_coupled(inverse.any(), means, factors, path)
    scale, is_known = scale_for_burn_in(factors.rate, path)
    noise = means["S"] + scale * _load_noise(means, factors.square, factors.mean)
    return _Estimate(path.mean_deviation, jnp.where(is_known, inverse, 0), noise, path.averaged)


def _estimate_coupled(
    is_regular: Array, means: Terms, factors: JointFactors, path: Observation
) -> _Estimate:
    """Return θ's average, with the limit that the joint H and S give. Zeros stand for ν's part."""
    p, size = factors.p, len(means["H"])
    identity = jnp.eye(size, dtype=path.t.dtype)
    limit = find_limit(jnp.where(is_regular, means["H"], identity), means["S"], p, factors.rate)
    scale, _ = scale_for_burn_in(limit.rate, path)
    cov = jnp.pad(limit.add_up(scale), (0, size - p))
    inverse = jnp.where(is_regular & limit.exists, identity, 0)
    return _Estimate(path.mean_deviation, inverse, cov, path.averaged)


def _invert(H: Array, count: Array) -> jax.Array:
    """Return H⁻¹, or zero where H is singular, with a finite derivative even there."""
    identity = jnp.eye(len(H), dtype=H.dtype)
    # Rounding hides that too few rows leave H singular.
    is_regular = (count > len(H)) & jnp.isfinite(jnp.linalg.inv(lax.stop_gradient(H))).all()
    return jnp.where(is_regular, jnp.linalg.inv(jnp.where(is_regular, H, identity)), 0)


# The corrected interval


class Anchor(NamedTuple):
    """The point at which the rows of the present stage are linearised."""

    deviation: Array  # θ − θ*
    z: PyTree  # ν − ν*: the mean of the statistic, with weights ∝ t. It is None with no nuisance.
    reach: Array  # the longest move that it may make
    last_move: Array
    last_noise: Array  # `_sum_noise` at the start of the stage


class Anchored(NamedTuple):
    """What the corrected interval carries along a path."""

    tally: Tally
    anchor: Anchor
    iterate: Array  # the path's latest θ − θ*
    batch: Terms | None  # the sums of g and ε over the current batch of dependent rows


class Corrected(BuiltInInterval):
    """Gives "corrected". On dependent rows it also gives "effective", if it has the `factors`.

    The covariances of dependent rows are long-run ones, from sums over batches. They need an anchor
    too: at the iterates, SGD's feedback would cancel such sums.
    """

    p: int = eqx.field(static=True)
    q: int = eqx.field(static=True)  # 0 with no nuisance
    reads_theta: bool = eqx.field(static=True)
    independent: bool = eqx.field(static=True)
    factors: Factors | None = None
    name = "corrected"
    _applies_contrast: ClassVar = True

    def init(self, theta: Vector) -> Anchored:
        p, q = self.p, self.q
        # "deviation" and "z" are the anchor's, and "H_anchor" is a row's H times that point.
        shapes = list_shapes(p, q) | {"count_of_squares": (), "deviation": (p,), "H_anchor": (p,)}
        shapes |= {"iterate": (p,), "g_iterate": (p,)}
        if q:
            shapes |= {"z": (q,), "M_anchor": (p,)}
        if q and self.reads_theta:
            shapes |= {"J": (q, p), "J_anchor": (q,)}
        zeros = jnp.zeros_like(theta)
        z = jnp.zeros(q, theta.dtype)
        anchor = Anchor(
            deviation=zeros,
            z=z if q else None,
            reach=zeros[0],
            last_move=zeros,
            last_noise=jnp.zeros(2, theta.dtype),
        )
        batch = None if self.independent else {"g": zeros, "eps": z}
        return Anchored(Tally.empty(shapes, theta.dtype), anchor, zeros, batch)

    def next_end(self, t: Time, burn_in: Time) -> Array:
        if self.independent:
            return self._find_stage_end(t)
        xp = get_namespace((t, burn_in))
        batch_end = burn_in + _round_up(xp.maximum(t, burn_in) - burn_in, _BATCHES, least=1)
        return xp.minimum(self._find_stage_end(t), batch_end)

    def _find_stage_end(self, t: Time) -> Array:
        # A stage has at least 2p rows, rounded up to a power of 2.
        return _round_up(t, _STAGES, least=max(2 ** (2 * self.p - 1).bit_length(), _SHORTEST_STAGE))

    def track(self, online: Anchored, move: Move) -> Anchored:
        t, anchor = move.step.t, online.anchor
        if move.departure is None:  # The first anchor is the path's start.
            anchor = anchor._replace(deviation=move.deviation, z=move.step.eps if self.q else None)
            return online._replace(anchor=anchor, iterate=move.deviation)
        _, iterate, _, probe = move.departure
        tally, terms = measure_slopes(online.tally, t, probe, anchor.deviation, anchor.z)
        g, eps = probe.evaluate(anchor.deviation, anchor.z)
        if self.q:
            eps = eps - anchor.z
            terms |= {"z": anchor.z, "M_anchor": terms["M"] @ anchor.z}
            anchor = anchor._replace(z=anchor.z + 2 / (t + 1) * eps)
        g_iterate, _ = probe.evaluate(iterate, online.anchor.z)
        terms |= {"count": 1, "g": g, "eps": eps, "iterate": iterate, "g_iterate": g_iterate}
        if self.independent:
            tally = tally.add_noises(g, eps)
        return Anchored(tally.add(terms), anchor, move.deviation, online.batch)

    def fold(self, online: Anchored, segment: Segment) -> Anchored:
        # Rows in the burn-in guide the anchor, and are dropped when the average begins.
        begins = (segment.count > 0) & (segment.count == segment.averaged)
        online = _weigh(online, jnp.where(begins, 0, 1).astype(segment.t.dtype))
        has_rows = online.tally.open["count"] > 0
        before = segment.t.astype(jnp.uint32) - 1
        ends_stage = self._find_stage_end(before) == before + 1
        online = _close_segment(online)
        if not self.independent:
            last = jnp.maximum(segment.averaged, 1) - 1
            ends_batch = _round_up(last, _BATCHES, least=1) == segment.averaged
            online = _choose(ends_stage | ends_batch, _close_batch(online), online)

        def end_stage(online: Anchored) -> Anchored:
            # A run that goes on from here folds an empty segment first.
            return _choose(has_rows, _move_anchor(online, segment.t, self.p), online)

        return lax.cond(ends_stage, end_stage, lambda online: online, online)

    def spans(
        self, online: Anchored, path: Observation, level: float, contrast: Array | None
    ) -> dict[str, Span]:
        rows, means = _average(online.tally if self.independent else _close_batch(online).tally)
        slope, offset = _linearise(means)
        inverse = _invert(slope, jnp.where(path.averaged > 0, rows, 0))
        corrected = _Estimate(inverse @ offset, inverse, _total_noise(means), rows)
        made = {"corrected": corrected.make_span(level, contrast)}
        if self.factors is not None:
            made["effective"] = _estimate_effective(inverse, means, self.factors, path).make_span(
                level, contrast
            )
        return made


def _round_up(t: Time, parts: int, least: int) -> Array:
    """Return the next time after t, on a grid that cuts each doubling into equal parts."""
    xp = get_namespace(t)
    octave = np.uint32(1) << xp.sum(t >= _POWERS, dtype=np.uint32)
    size = xp.maximum(octave // parts, np.uint32(least))
    return (t // size + 1) * size


def _close_segment(online: Anchored) -> Anchored:
    """Move the segment's sums into the closed ones."""
    anchor = online.anchor
    # The anchor's θ is fixed within a segment, so its products are taken once, here.
    terms = dict(online.tally.open)
    terms["count_of_squares"] = terms["count"]
    terms["deviation"] = terms["count"] * anchor.deviation
    for name in "H", "J":
        if name in terms:
            terms[f"{name}_anchor"] = terms[name] @ anchor.deviation

    # An anchor may leave the model's domain, or overflow it. It then goes back to the iterate.
    is_lost = ~jnp.isfinite(terms["g"].sum() + terms["H"].sum() + terms["S"].sum())
    terms = {name: jnp.where(is_lost, 0, x) for name, x in terms.items()}
    at_iterate = anchor._replace(deviation=online.iterate, reach=anchor.reach / 4)
    batch = online.batch
    if batch is not None:
        batch = {name: x + terms.get(name, 0) for name, x in batch.items()}
    anchor = _choose(is_lost, at_iterate, anchor)
    return Anchored(online.tally.close(terms), anchor, online.iterate, batch)


def _close_batch(online: Anchored) -> Anchored:
    """Add the products of the batch's sums to S, Q and C0, and start a new batch."""
    assert online.batch is not None
    products = multiply_noises(**online.batch)
    closed = online.tally.closed
    closed = closed | {name: closed[name].add(x) for name, x in products.items() if name in closed}
    batch = jax.tree.map(jnp.zeros_like, online.batch)
    return online._replace(tally=online.tally._replace(closed=closed), batch=batch)


def _move_anchor(online: Anchored, t: Scalar, p: int) -> Anchored:
    """End a stage: move the anchor towards the root, and lower the weight of the rows so far."""
    anchor = online.anchor
    rows, means = _average(online.tally)
    proposal = _propose_move(online, means, rows, t)

    # The anchor is far off if it travels, or if the noise has just fallen.
    noise = _sum_noise(online.tally)
    seems_far = proposal.is_travelling | _has_noise_fallen(noise, anchor.last_noise)
    # Chance can look like either sign, so late rows are dropped only on a large χ².
    is_far = (seems_far & (t < 4 * _EARLY_ROWS * p)) | (proposal.chi_squared > 2 * p + 9)
    usual_weight = jnp.maximum(1 - (_EARLY_ROWS * p / t) ** 2, 0.5)

    # SGD is the surer way in from afar, unless the gain has led it astray.
    is_sgd_nearer = _measure_gradient(means, "g_iterate") < _measure_gradient(means, "g") / 4
    move = jnp.where(is_far & is_sgd_nearer, means["iterate"] - anchor.deviation, proposal.move)
    anchor = Anchor(anchor.deviation + move, anchor.z, proposal.reach, move, noise)
    return _weigh(online._replace(anchor=anchor), jnp.where(is_far, _FAR_WEIGHT, usual_weight))


class _Proposal(NamedTuple):
    move: Array
    reach: Array  # for the next stage
    is_travelling: Array  # whether the move is over half of this stage's reach
    chi_squared: Array  # of the mean gradient at the anchor, against its noise


def _propose_move(online: Anchored, means: Terms, rows: Array, t: Scalar) -> _Proposal:
    """Return one step of Levenberg and Marquardt, with lengths in the metric of the rows' noise."""
    anchor = online.anchor
    slope, offset = _linearise(means)
    downhill = offset - slope @ anchor.deviation
    to_iterate = online.iterate - anchor.deviation
    # The noise's shape gives the columns their units. Its size changes too much with θ.
    noise = _total_noise(means)
    size = jnp.maximum(noise.trace(), jnp.finfo(t.dtype).tiny)
    metric = noise / size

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

    # A long move changes the reach: it shrinks if the last move went too far, and else it grows.
    is_travelling = length(move) > reach / 2
    has_overshot = downhill @ anchor.last_move < 0
    reach = jnp.where(is_travelling, jnp.where(has_overshot, reach / 2, 1.5 * reach), reach)
    return _Proposal(move, reach, is_travelling, rows * steepness**2 / size)


def _sum_noise(tally: Tally) -> Array:
    """Return the sums of ‖g‖² and of 1 over the rows, with the squares of their weights."""
    return jnp.stack([tally.closed["S"].value.trace(), tally.closed["count_of_squares"].value])


def _has_noise_fallen(sums: Array, sums_before: Array) -> Array:
    """Whether this stage's rows are much less noisy than all the rows, given two `_sum_noise`."""
    # Rows at a far anchor are noisier than those that follow them.
    noise, count = sums
    stage_noise, stage_count = sums - sums_before
    return stage_noise * count < _FAR_WEIGHT * noise * stage_count


def _measure_gradient(means: Terms, name: str) -> Array:
    """Return the squared size of a mean gradient, with ν at the mean of φ, in units of noise."""
    g = means[name] + means["M"] @ means["eps"] if "M" in means else means[name]
    return (g**2 / jnp.maximum(jnp.diagonal(means["S"]), jnp.finfo(g.dtype).tiny)).sum()


def _average(tally: Tally) -> tuple[Array, Terms]:
    """Return how many rows of equal weight the tally is worth, and its weighted means."""
    count, means = tally.average()
    squares = jnp.where(count > 0, means["count_of_squares"], 1)
    return count / squares, means | {k: means[k] / squares for k in _SQUARES if k in means}


def _total_noise(means: Terms) -> Array:
    """Return the second moment of g + Mε."""
    return means["S"] + _load_noise(means, square=1, mean=1)


def _linearise(means: Terms) -> tuple[Array, Array]:
    """Return the slope and the offset for which the mean gradient is slope · (θ − θ*) − offset.

    In that gradient, ν is at the statistic's mean.
    """

    def at_anchors(slope: str, anchor: str) -> Array:
        # Half a row's own slope and half the mean one: the trapezoid rule, which cancels the bend.
        return (means[f"{slope}_anchor"] + means[slope] @ means[anchor]) / 2

    slope = means["H"]
    offset = at_anchors("H", "deviation") - means["g"]
    if "M" in means:
        M = means["M"]
        offset = offset + at_anchors("M", "z") - M @ (means["z"] + means["eps"])
    if "J" in means:
        slope = slope + M @ means["J"]
        offset = offset + M @ at_anchors("J", "deviation")
    return slope, offset


def _solve(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """Return matrix⁻¹ · vector, and whether no pivot is negative. A singular direction gets 0."""
    # This is Gauss–Jordan elimination, since a kernel cannot call LAPACK.
    size = len(vector)
    tolerances = 100 * jnp.finfo(matrix.dtype).eps * abs(jnp.diagonal(matrix))

    def eliminate(k: Array, state: tuple) -> tuple:
        matrix, vector, usable, is_convex = state
        is_k = jnp.arange(size) == k
        row, column = matrix[k], matrix[:, k]
        is_usable = row[k] > tolerances[k]
        # An infinite pivot leaves everything as it is.
        factors = (column - is_k) / jnp.where(is_usable, row[k], jnp.inf)
        return (
            matrix - jnp.outer(factors, row),
            vector - factors * vector[k],
            usable | (is_k & is_usable),
            is_convex & ~(row[k] < -tolerances[k]),
        )

    start = matrix, vector, jnp.zeros(size, bool), True
    _, solved, usable, is_convex = lax.fori_loop(0, size, eliminate, start)
    return jnp.where(usable, solved, 0), is_convex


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
