"""TODO"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.arrays import Array, PyTree
from ..core.host import metering
from ..model.covariance import cholesky
from ..model.gains import GainProcess
from ..model.schedules import StepSize
from . import rows
from .newton import resolution, solve
from .one_pass import AllRows, Pass, PassSettings
from .pilot import Informing, SampleNoise, columns, find_pilot, last_pilot
from .rows import FitError
from .sample import Point, means_of, spread_of
from .source import Seen, Source
from .tallies import BRIDGE_LIMIT, REMEDY, Z_LIMIT, Spread
from .whitening import whitening

# SECTION: From what the pass kept to an estimate, or to the reason why there is none to trust.

_LARGEST_BIAS = _LARGEST_PULL = 3  # standard errors


class Correction(NamedTuple):
    """The point's basis is the pilot's, and the matrices are means in those coordinates."""

    point: Point
    H: np.ndarray
    noise: SampleNoise
    informing: Informing
    pulled: bool  # whether outliers took it far from where the tangents were taken

    def deviations(self, covariance: np.ndarray) -> np.ndarray:
        """Of each coefficient, for one row whose gradient has this covariance."""
        return np.sqrt(abs(self.sandwich(covariance).diagonal()))

    def sandwich(self, covariance: np.ndarray) -> np.ndarray:
        """H⁻¹ covariance H⁻ᵀ, for θ itself."""
        return self.to_theta @ covariance @ self.to_theta.T

    @property
    def to_theta(self) -> np.ndarray:
        return np.linalg.solve(self.H.T, self.point.basis.T).T


def offline_estimate(run: Pass) -> Correction:
    """Where the pilot took all the rows."""
    pilot = run.pilot
    return Correction(pilot.point, pilot.means.H, pilot.noise, pilot.informing(), False)


def corrected_estimate(run: Pass) -> Correction:
    """The root of the mean gradient, with the tangent standing for the rows that are gone."""
    pilot, tangent, n = run.pilot, run.tangent, run.t
    everything, (offset, H) = AllRows(pilot, tangent), tangent.root(pilot)
    basis, unpulled = pilot.point.basis, pilot.point.moved(offset)
    near = unpulled._replace(basis=basis @ whitening(H)[0])
    point = solve(everything, run.source, near)._replace(basis=basis)

    terms = list(everything.held.terms(point))
    _, _, H, M = everything.with_tangent(point, means_of(terms, everything.held.n))
    of_held = spread_of(columns(each, pilot.loading) for each in terms)
    of_others = np.sum([stage.noise.products for stage in tangent.stages], axis=0)
    # At the root, the other rows' mean balances that of the held ones.
    balance = -of_held.mean * of_held.n / max(tangent.n, 1)
    products = of_held.merged(Spread(tangent.n, balance, of_others)).products
    noise = SampleNoise.of(products / n, pilot.loading, M)
    estimate = Correction(point, H, noise, Informing.plenty(len(H)), False)
    se = _row_deviations(estimate, n) / np.sqrt(n)

    usual = SampleNoise.of((pilot.spread.products + of_others) / n, pilot.loading, M)
    usual_se = _row_deviations(estimate._replace(noise=usual), n) / np.sqrt(n)
    if tangent.held and (abs(point.theta - unpulled.theta) > _LARGEST_PULL * usual_se).any():
        # The other rows' gradients have moved too, as the pilot's show.
        pairs = zip(*map(pilot.sample.terms, (point, unpulled)), strict=True)
        moved = spread_of(columns(a, pilot.loading) - columns(b, pilot.loading) for a, b in pairs)
        products = products + tangent.n * moved.covariance
        estimate = estimate._replace(
            noise=SampleNoise.of(products / n, pilot.loading, M), pulled=True
        )
    if tangent.held or pilot.leverage > n / 32 or pilot.sample.tau is not None:
        informing = Informing.of(everything.held, point, H, M, estimate.noise.total, n)
        estimate = estimate._replace(informing=informing)
    bend = estimate.to_theta @ tangent.remainder(pilot, everything.offset_of(point)) / n
    if estimate.pulled and not (abs(bend) <= _LARGEST_BIAS * se).all():
        raise Pulled(
            "a few outlying rows pull the estimate too far for one pass to follow; drop them, or "
            "give all the data in memory to one call"
        )
    return estimate._replace(point=point._replace(theta=point.theta - bend))


class Pulled(FitError):
    """Only a second look at all the rows can give the estimate."""


def check_order(run: Pass, estimate: Correction) -> None:
    """That no coefficient drifts along the rows. Each test is in its standard errors."""
    batches, pilot, to_theta = run.tangent.batches, run.pilot, estimate.to_theta
    of_row = _row_deviations(estimate, run.t)
    of_pilot = np.maximum(of_row, estimate.deviations(pilot.noise.total))
    later = to_theta @ batches.sums.sum(axis=0) / batches.n
    for excess, cause in (
        (
            abs(batches.wander() @ to_theta.T).max(0) / of_row / BRIDGE_LIMIT,
            "{} drifts along the rows",
        ),
        (abs(later) * np.sqrt(pilot.n / 2) / of_pilot / Z_LIMIT, "the first rows differ in {}"),
    ):
        if not excess.max() <= 1:
            name = run.source.names[excess.argmax()]
            raise FitError(f"the run has not settled: {cause.format(name)}; {REMEDY}")


def bias_of_average(run: Pass, estimate: Correction) -> tuple[np.ndarray, np.ndarray]:
    """A bending gradient sees the spread of the iterates. This is the bias, and its covariance."""
    assert run.descent is not None
    pilot, path = run.pilot, run.descent.spread
    remainder = pilot.sample.remainder(pilot.point.moved(path.mean), cholesky(path.covariance))
    return -estimate.to_theta @ remainder.mean, estimate.sandwich(remainder.covariance) / pilot.n


def check_bias(run: Pass, estimate: Correction, bias: np.ndarray) -> None:
    assert run.descent is not None
    excess = abs(bias) * np.sqrt(run.descent.batches.n) / _row_deviations(estimate, run.t)
    if not excess.max() <= _LARGEST_BIAS:
        raise FitError(
            f"the average's bias in {run.source.names[excess.argmax()]} is too large to correct; "
            "use the default interval, or change step_size or the gain"
        )


def _row_deviations(estimate: Correction, n: int) -> np.ndarray:
    """Kept above rounding, where there is no noise or where ξ and Mε cancel entirely."""
    noise, floor = estimate.noise, n * np.diag(resolution(estimate.point) ** 2)
    return estimate.deviations(noise.total + 1e-12 * noise.apart + floor)


# SECTION: The exact covariance of the linearised run's average: its pilot, burn-in and horizon included.
#
# Along each eigenvector of H, the average is Σ_t (a_t ξ_t + c_t Mε_t) with numbers a_t and c_t. A
# backward recursion finds them in O(p) a row, where `exact_moments` would take O(p³).

_BLOCK = 4096


class _Adjoint(NamedTuple):
    """The coefficients of θ_t − θ* and of M(ν_t − ν*) in the sum of the averaged iterates."""

    of_theta: Array
    of_nuisance: Array


def covariance_of_average(
    H: np.ndarray, noise: np.ndarray, schedule: PassSettings, pilot: int, steps: int
) -> np.ndarray:
    """`noise` is Cov(ξ, Mε)."""
    (curvatures, axes), p = np.linalg.eigh(H), len(H)
    adjoint, products = _Adjoint(np.ones(p), np.zeros(p)), np.zeros((2 * p, 2 * p))
    for last in range(steps, pilot, -_BLOCK):
        adjoint, products = _back(curvatures, schedule, adjoint, products, last, pilot)
    # The pilot's θ is off by −H⁻¹ times its rows' mean of ξ + Mε, and its ν by their mean of ε.
    through_theta = -np.asarray(adjoint.of_theta) / curvatures
    of_pilot = np.concatenate([through_theta, through_theta + adjoint.of_nuisance])
    products = (np.asarray(products) + np.outer(of_pilot, of_pilot) / pilot) / (
        steps - schedule.burn_in
    ) ** 2

    both = np.kron(np.eye(2), axes)
    terms = (products * (both.T @ noise @ both)).reshape(2, p, 2, p)
    return axes @ terms.sum(axis=(0, 2)) @ axes.T


@jax.jit
def _back(
    curvatures: Array,
    schedule: PassSettings,
    adjoint: _Adjoint,
    products: Array,
    last: Array,
    pilot: Array,
) -> tuple[_Adjoint, Array]:
    """Undo the rows from `last` downwards, and add up the products of their coefficients."""
    t = last - jnp.arange(_BLOCK)
    real, counted = t > pilot, t - 1 > schedule.burn_in
    t = jnp.maximum(t, 2).astype(float)
    etas = jnp.where(real, jax.vmap(schedule.step_size.__call__)(t - 1), 0)
    gains = jnp.where(real, jax.vmap(schedule.error.gain_at)(t), 0)

    def step(later: _Adjoint, given: tuple) -> tuple[_Adjoint, Array]:
        eta, gain, counted = given
        of_xi, of_eps = -eta * later.of_theta, gain * later.of_nuisance
        earlier = _Adjoint(
            counted + later.of_theta + curvatures * of_xi, later.of_nuisance - of_eps + of_xi
        )
        return earlier, jnp.concatenate([of_xi, of_eps])

    adjoint, coefficients = lax.scan(step, adjoint, (etas, gains, counted.astype(float)))
    return adjoint, products + coefficients.T @ coefficients


# SECTION: From rows to an estimate: the pilot, the pass, the checks, and how an update goes on.

_QUIET_SECONDS = 1


class Options(NamedTuple):
    step_size: StepSize | None
    error: GainProcess | None
    burn_in: int
    seed: int | None  # of the shuffle, if there is one
    progress: bool | None


class Outcome(NamedTuple):
    run: Pass
    estimate: Correction
    seen: Seen


def outcome_of(
    source: Source, options: Options, data: Any, chunks: Iterator[Any], earlier: Outcome | None
) -> Outcome:
    """Of the `chunks` of `data`, after the rows of an earlier outcome, which stays as it is."""
    in_memory = rows.in_memory(data)
    seed, total = (options.seed, rows.size(data)) if in_memory else (None, None)
    shuffled = seed is not None and earlier is None

    def reading(chunks: Iterable[Any], work: Callable[[Iterator[PyTree]], Pass]) -> Outcome:
        seen = Seen() if earlier is None else earlier.seen.copy()
        with ExitStack() as stack:
            run = work(_shown(source.pieces(chunks, seed, seen), total, options.progress, stack))
            return Outcome(run, _checked_estimate(run, options, shuffled), seen)

    if earlier is not None and earlier.run.descent is not None:
        return reading(chunks, lambda pieces: earlier.run.through(pieces, shuffled))
    held = [] if earlier is None else list(earlier.run.pilot.sample.pieces())

    def in_one_pass(pieces: Iterator[PyTree]) -> Pass:
        pilot, rest = find_pilot(source, chain(held, pieces), in_memory, shuffled)
        if rest is None:
            return Pass.start(source, pilot, None)
        step_size, error = options.step_size or pilot.step_size(), options.error or pilot.gain()
        schedule = PassSettings(step_size, error, max(options.burn_in, pilot.n))
        return Pass.start(source, pilot, schedule).through(rest, shuffled)

    def offline(pieces: Iterator[PyTree]) -> Pass:
        pilot = last_pilot(source, rows.joined(*held, *pieces), None, shuffled)
        return Pass.start(source, pilot, None)

    if not in_memory:
        return reading(chunks, in_one_pass)
    with suppress(Pulled):
        if not (outcome := reading(chunks, in_one_pass)).estimate.pulled:
            return outcome
    return reading([data], offline)


def _checked_estimate(run: Pass, options: Options, shuffled: bool) -> Correction:
    """Rows that were shuffled here are in random order, and a test could only be wrong."""
    descent, pilot = run.descent, run.pilot
    if not shuffled:
        run.order.check(run.source.layout)
    estimate = offline_estimate(run) if descent is None else corrected_estimate(run)
    if not shuffled:
        check_order(run, estimate)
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


def _shown(
    pieces: Iterable[PyTree], total: int | None, shown: bool | None, stack: ExitStack
) -> Iterator[PyTree]:
    """The same pieces, with a progress bar once they have taken a while. The stack closes it."""
    due, meter, read = time.monotonic() + _QUIET_SECONDS * (not shown), None, 0
    for piece in pieces:
        if meter is None and time.monotonic() >= due:
            meter = stack.enter_context(metering("fitting", shown))
        read += rows.length(piece)
        if meter is not None:
            meter.reach(f"fitting, {read:,} rows read", read, total)
        yield piece
