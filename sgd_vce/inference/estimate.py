"""From what the pass kept to an estimate, or to the reason why there is none to trust."""

from typing import NamedTuple

import numpy as np

from ..model.covariance import cholesky
from .data.failure import FitError
from .data.order import BRIDGE_LIMIT, REMEDY, Z_LIMIT
from .one_pass.one_pass import Pass
from .one_pass.tallies import Spread
from .one_pass.tangent import AllRows
from .pilot.newton import resolution, solve
from .pilot.noise import Informing, SampleNoise, columns
from .pilot.sample import means_of, spread_of
from .pilot.terms import Point
from .pilot.whitening import whitening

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
