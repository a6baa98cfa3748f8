"""The fourth stage of `fit`: from the pilot and the one pass to an estimate, or to a refusal.

`compute_outcome` runs those two stages, for a first call or for an update, takes the correcting
step and makes the checks. `Fit` presents the outcome. It asks for the bias and the covariance of
the plain average, at the end of this file, only when the user does.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, PyTree
from ..core.host import show_progress
from ..model.covariance import cholesky
from ..model.gains import GainProcess
from ..model.schedules import StepSize
from . import rows
from .newton import resolution, solve
from .one_pass import AllRows, Descent, Pass, PassSettings
from .pilot import RowCounts, SampleNoise, find_pilot, solve_last_pilot, stack_noise
from .rows import FitError
from .sample import Means, Point, Terms
from .source import SeenChunks, Source
from .tallies import BRIDGE_LIMIT, REMEDY, Z_LIMIT, Spread
from .whitening import whiten

_LARGEST_BIAS = _LARGEST_PULL = 3  # standard errors
_QUIET_SECONDS = 1  # before a progress bar shows unasked
_TIMES_A_CALL = 4096  # of the backward recursion


class Pulled(FitError):
    """Outliers pull the estimate so far that only a second look at all the rows can give it."""


class Options(NamedTuple):
    """What the user asked of `fit`, which holds for every update too."""

    step_size: StepSize | None
    error: GainProcess | None
    burn_in: int
    seed: int | None  # of the shuffle, if there is one
    progress: bool | None


class Estimate(NamedTuple):
    """The solution on all the rows. Its matrices are means, in the pilot's coordinates."""

    point: Point
    H: np.ndarray
    noise: SampleNoise
    counts: RowCounts
    is_pulled: bool = False  # whether outliers took it far from where the tangents were taken

    @property
    def to_theta(self) -> np.ndarray:
        """H⁻¹, from a gradient in the pilot's coordinates to a change in θ itself."""
        return np.linalg.solve(self.H.T, self.point.basis.T).T

    def sandwich(self, covariance: np.ndarray) -> np.ndarray:
        """Return H⁻¹ covariance H⁻ᵀ, for θ itself."""
        return self.to_theta @ covariance @ self.to_theta.T

    def deviations(self, covariance: np.ndarray) -> np.ndarray:
        """Return each coefficient's standard deviation, for one row with this covariance."""
        return np.sqrt(abs(self.sandwich(covariance).diagonal()))

    def row_deviations(self, n: int) -> np.ndarray:
        """Return the deviations for one of the n rows, kept above rounding."""
        # The floors serve where there is no noise, or where ξ and Mε cancel entirely.
        floor = n * np.diag(resolution(self.point) ** 2)
        return self.deviations(self.noise.total + 1e-12 * self.noise.apart + floor)


class Outcome(NamedTuple):
    """All that a `Fit` shows, and that an update goes on from."""

    run: Pass
    estimate: Estimate
    seen: SeenChunks


def compute_outcome(
    source: Source, options: Options, data: Any, chunks: Iterator, earlier: Outcome | None = None
) -> Outcome:
    """Return the outcome of the `chunks` of `data`, after an earlier one that stays as it is."""
    in_memory = rows.is_in_memory(data)
    seed = options.seed if in_memory else None
    total = rows.count_rows(data) if in_memory else None
    # An update's rows are shuffled among themselves, but may still differ from the earlier ones.
    shuffled = seed is not None and earlier is None

    def read(chunks: Iterable, make_pass: Callable[[Iterator[PyTree]], Pass]) -> Outcome:
        seen = SeenChunks() if earlier is None else earlier.seen.copy()
        with ExitStack() as stack:
            pieces = source.read(chunks, seed, seen)
            run = make_pass(_show_progress(pieces, total, options.progress, stack))
            return Outcome(run, _estimate_and_check(run, options, shuffled), seen)

    if earlier is not None and earlier.run.descent is not None:
        return read(chunks, partial(earlier.run.extend, shuffled=shuffled))
    # An offline fit still holds all its rows, so its update starts again from them.
    held = [] if earlier is None else earlier.run.pilot.sample.pieces

    def run_one_pass(pieces: Iterator[PyTree]) -> Pass:
        pilot, rest = find_pilot(source, chain(held, pieces), in_memory, shuffled)
        if rest is None:
            return Pass.start(source, pilot)
        settings = PassSettings(
            options.step_size or pilot.choose_step_size(),
            options.error or pilot.choose_gain(),
            burn_in=max(options.burn_in, pilot.n),
        )
        return Pass.start(source, pilot, settings).extend(rest, shuffled)

    def solve_offline(pieces: Iterator[PyTree]) -> Pass:
        pilot = solve_last_pilot(source, rows.join(*held, *pieces), None, shuffled)
        return Pass.start(source, pilot)

    if not in_memory:
        return read(chunks, run_one_pass)
    # Where outliers pull the estimate away, data in memory can be read a second time.
    with suppress(Pulled):
        outcome = read(chunks, run_one_pass)
        if not outcome.estimate.is_pulled:
            return outcome
    return read([data], solve_offline)


def _show_progress(
    pieces: Iterable[PyTree], total: int | None, progress: bool | None, stack: ExitStack
) -> Iterator[PyTree]:
    """Yield the same pieces, with a bar once they have taken a while. The stack closes the bar."""
    due = time.monotonic() + (0 if progress else _QUIET_SECONDS)
    meter = None
    count = 0
    for piece in pieces:
        if meter is None and time.monotonic() >= due:
            meter = stack.enter_context(show_progress("fitting", progress))
        count += rows.length(piece)
        if meter is not None:
            meter.reach(f"fitting, {count:,} rows read", count, total)
        yield piece


def _estimate_and_check(run: Pass, options: Options, shuffled: bool) -> Estimate:
    descent, pilot = run.descent, run.pilot
    # Rows that were shuffled here are in random order, and a test of that could only be wrong.
    if not shuffled:
        run.order.check(run.source.layout)
    if descent is None:
        estimate = Estimate(pilot.point, pilot.means.H, pilot.noise, pilot.count_rows())
    else:
        estimate = _take_correcting_step(run)
    if not shuffled:
        _check_drift(run, estimate)
    if descent is None:
        return estimate
    if options.burn_in > pilot.n > descent.batches.n:
        raise FitError(
            f"too few rows: {descent.batches.n} follow the burn-in of {options.burn_in}, and "
            f"{pilot.n} are needed; give more rows, or a smaller burn_in"
        )
    if options.step_size or options.error:
        descent.check_stable(pilot, run.t)
    return estimate


def _take_correcting_step(run: Pass) -> Estimate:
    """Return the root of the mean gradient, where the tangent stands for the rows that are gone."""
    pilot, tangent, n = run.pilot, run.tangent, run.t
    basis = pilot.point.basis
    # The root of the tangents alone leaves out the held rows. Newton's method takes them in.
    all_rows = AllRows(pilot, tangent)
    offset, H = tangent.find_root(pilot)
    unpulled = pilot.point.move(offset)
    near = unpulled._replace(basis=basis @ whiten(H)[0])
    point = solve(all_rows, run.source, near)._replace(basis=basis)
    terms = list(all_rows.held.iterate_terms(point))
    means = all_rows.add_tangent(point, Means.from_terms(terms, all_rows.held.n))

    def stack(terms: Terms) -> np.ndarray:
        return stack_noise(terms, pilot.loading)

    def to_noise(products: np.ndarray) -> SampleNoise:
        return SampleNoise.from_columns(products / n, pilot.loading, means.M)

    # The noise of all the rows. At the root, the other rows' mean balances that of the held ones.
    held = Spread.from_pieces(map(stack, terms))
    other_mean = -held.mean * held.n / max(tangent.n, 1)
    other_products = np.sum([stage.noise.products for stage in tangent.stages], axis=0)
    products = held.merge(Spread(tangent.n, other_mean, other_products)).products
    estimate = Estimate(point, means.H, to_noise(products), RowCounts.unlimited(all_rows.p))
    se = estimate.row_deviations(n) / np.sqrt(n)

    # The held rows' pull is judged by standard errors that leave those rows out.
    usual = estimate._replace(noise=to_noise(pilot.spread.products + other_products))
    usual_se = usual.row_deviations(n) / np.sqrt(n)
    if tangent.held and (abs(point.theta - unpulled.theta) > _LARGEST_PULL * usual_se).any():
        # The other rows' gradients have moved too, as the pilot's show.
        after = map(stack, pilot.sample.iterate_terms(point))
        before = map(stack, pilot.sample.iterate_terms(unpulled))
        moves = Spread.from_pieces(map(np.subtract, after, before))
        noise = to_noise(products + tangent.n * moves.covariance)
        estimate = estimate._replace(noise=noise, is_pulled=True)

    # Unless some row stands out, or this is a quantile, many rows inform every coefficient.
    if tangent.held or pilot.leverage > n / 32 or pilot.sample.tau is not None:
        total = estimate.noise.total
        counts = RowCounts.from_sample(all_rows.held, point, means.H, means.M, total, n)
        estimate = estimate._replace(counts=counts)

    bias = estimate.to_theta @ tangent.remainder(pilot, all_rows.find_offset(point)) / n
    if estimate.is_pulled and not (abs(bias) <= _LARGEST_BIAS * se).all():
        raise Pulled(
            "a few outlying rows pull the estimate too far for one pass to follow; drop them, or "
            "give all the data in memory to one call"
        )
    return estimate._replace(point=point._replace(theta=point.theta - bias))


def _check_drift(run: Pass, estimate: Estimate) -> None:
    """Raise if a coefficient drifts along the rows, or differs between the pilot and the rest."""
    batches, pilot, to_theta = run.tangent.batches, run.pilot, estimate.to_theta
    deviations = estimate.row_deviations(run.t)
    drift = abs(batches.bridge @ to_theta.T).max(0) / deviations
    # The pilot's rows sum to zero at its point, so this mean is due to the later ones.
    later = to_theta @ batches.sums.sum(axis=0) / batches.n
    pilot_deviations = np.maximum(deviations, estimate.deviations(pilot.noise.total))
    difference = abs(later) * np.sqrt(pilot.n / 2) / pilot_deviations
    for excess, cause in (
        (drift / BRIDGE_LIMIT, "{} drifts along the rows"),
        (difference / Z_LIMIT, "the first rows differ in {}"),
    ):
        if not excess.max() <= 1:  # NaN fails too.
            name = run.source.names[excess.argmax()]
            raise FitError(f"the run has not settled: {cause.format(name)}; {REMEDY}")


# The plain average


def estimate_bias(run: Pass, descent: Descent, estimate: Estimate) -> tuple[np.ndarray, np.ndarray]:
    """Return the average's bias, and the covariance of this estimate of it."""
    # Where the gradient bends, the spread of the iterates shifts its mean.
    pilot, path = run.pilot, descent.spread
    remainder = pilot.sample.remainder(pilot.point.move(path.mean), cholesky(path.covariance))
    return -estimate.to_theta @ remainder.mean, estimate.sandwich(remainder.covariance) / pilot.n


def check_bias(run: Pass, descent: Descent, estimate: Estimate, bias: np.ndarray) -> None:
    excess = abs(bias) * np.sqrt(descent.batches.n) / estimate.row_deviations(run.t)
    if not excess.max() <= _LARGEST_BIAS:
        raise FitError(
            f"the average's bias in {run.source.names[excess.argmax()]} is too large to correct; "
            "use the default interval, or change step_size or the gain"
        )


class _Adjoint(NamedTuple):
    """The coefficients of θ_t − θ* and of M(ν_t − ν*) in the sum of the averaged iterates."""

    theta: Array
    nuisance: Array


def covariance_of_average(
    H: np.ndarray, noise: np.ndarray, settings: PassSettings, pilot_rows: int, steps: int
) -> np.ndarray:
    """Return the exact covariance of the linearised run's average, where `noise` is Cov(ξ, Mε).

    It allows for the pilot, the burn-in and the horizon. Along each eigenvector of H, the average
    is Σ_t (a_t ξ_t + c_t Mε_t) with numbers a_t and c_t. A backward recursion finds them in O(p) a
    row, where `exact_moments` would take O(p³).
    """
    p = len(H)
    curvatures, axes = np.linalg.eigh(H)
    adjoint = _Adjoint(np.ones(p), np.zeros(p))
    products = np.zeros((2 * p, 2 * p))  # the sum over t of (a_t, c_t)(a_t, c_t)ᵀ
    for last in range(steps, pilot_rows, -_TIMES_A_CALL):
        adjoint, products = _step_back(curvatures, settings, adjoint, products, last, pilot_rows)

    # The pilot's θ is off by −H⁻¹ times its rows' mean of ξ + Mε, and its ν by their mean of ε.
    through_theta = -np.asarray(adjoint.theta) / curvatures
    for_pilot = np.concatenate([through_theta, through_theta + adjoint.nuisance])
    products = np.asarray(products) + np.outer(for_pilot, for_pilot) / pilot_rows
    products /= (steps - settings.burn_in) ** 2

    both_axes = np.kron(np.eye(2), axes)
    terms = (products * (both_axes.T @ noise @ both_axes)).reshape(2, p, 2, p)
    return axes @ terms.sum(axis=(0, 2)) @ axes.T


@jax.jit
def _step_back(
    curvatures: Array,
    settings: PassSettings,
    adjoint: _Adjoint,
    products: Array,
    last: Array,
    pilot_rows: Array,
) -> tuple[_Adjoint, Array]:
    """Undo the rows from `last` downwards, and add up the products of their coefficients."""
    t = last - jnp.arange(_TIMES_A_CALL)
    is_averaged = t - 1 > settings.burn_in
    # The last call runs on into the pilot's times, where a step and a gain of 0 change nothing.
    is_after_pilot = t > pilot_rows
    t = jnp.maximum(t, 2).astype(float)
    etas = jnp.where(is_after_pilot, jax.vmap(settings.step_size.__call__)(t - 1), 0)
    gains = jnp.where(is_after_pilot, jax.vmap(settings.error.gain_at)(t), 0)

    def step(later: _Adjoint, schedule: tuple) -> tuple[_Adjoint, Array]:
        eta, gain, weight = schedule
        a = -eta * later.theta
        c = gain * later.nuisance
        earlier = _Adjoint(weight + later.theta + curvatures * a, later.nuisance - c + a)
        return earlier, jnp.concatenate([a, c])

    adjoint, coefficients = lax.scan(step, adjoint, (etas, gains, is_averaged.astype(float)))
    return adjoint, products + coefficients.T @ coefficients
