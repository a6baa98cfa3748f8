"""From a run's tallies to its matrices and its bias, or to the reason why it cannot be trusted."""

from typing import NamedTuple

import numpy as np

from ..model.covariance import cholesky
from .descent import DIVERGED, Descent
from .newton import check_symmetric, resolution
from .order import BRIDGE_LIMIT, REMEDY, Z_LIMIT
from .pilot import total
from .sample import Point
from .source import FitError

_LARGEST_CORRECTION = 3  # standard errors


class Estimate(NamedTuple):
    """In the pilot's whitened coordinates."""

    H: np.ndarray
    noise: np.ndarray  # Cov(ξ, Mε)
    bias: np.ndarray
    bias_covariance: np.ndarray


def settled_estimate(descent: Descent) -> Estimate:
    pilot, spread = descent.pilot, descent.spread
    (p, q), point = pilot.M.shape, pilot.point
    if spread.n < pilot.n:
        raise FitError(
            f"too few rows: {spread.n} follow the burn-in of {descent.schedule.burn_in}, and "
            f"{pilot.n} are needed; give more rows, or a smaller burn_in"
        )
    descent.order.check(descent.source.layout)
    floor = np.diag(resolution(point) ** 2)
    squared_distance = spread.covariance[:p, :p].trace() + spread.mean[:p] @ spread.mean[:p]
    if not squared_distance < 10 * (pilot.noise.trace() + floor.trace()):
        raise FitError(f"the run diverged: θ strays further than one row's noise; {DIVERGED}")

    H, M = (summed / spread.n for summed in descent.carry.jacobians)
    check_symmetric(H, pilot.skew_squares, spread.n)
    # A row's ξ is its gradient, less what the errors of θ and ν explain.
    to_noise = np.block([[-H, -M, np.eye(p), 0 * M], [0 * H, 0 * M, 0 * H, M]])
    noise, H = to_noise @ spread.covariance @ to_noise.T, (H + H.T) / 2
    if not (np.isfinite(H).all() and np.linalg.eigvalsh(H)[0] > 0):
        raise FitError(f"the run has not settled: the loss is not convex along it; {DIVERGED}")

    # The mean gradient along the path is that at the path's mean, plus ½ ∇²g : Cov(θ_t, ν_t).
    u, z = spread.mean[:p], spread.mean[p : p + q]
    centre = Point(point.theta + point.basis @ u, point.nu + z, point.basis)
    remainder = pilot.sample.remainder(centre, cholesky(spread.covariance[: p + q, : p + q]))
    inverse = np.linalg.inv(H)
    estimate = Estimate(
        H, noise, -inverse @ remainder.mean, inverse @ remainder.covariance @ inverse / remainder.n
    )
    _check_settled(descent, estimate, to_noise[:p] + to_noise[p:], floor)
    return estimate


def _check_settled(
    descent: Descent, estimate: Estimate, to_influence: np.ndarray, floor: np.ndarray
) -> None:
    """Each test is in the units of a coefficient's standard error."""
    pilot, spread, names = descent.pilot, descent.spread, descent.source.names
    basis, p = pilot.point.basis, len(names)
    to_theta = basis @ np.linalg.inv(estimate.H)

    def deviation(covariance: np.ndarray, through: np.ndarray = to_theta) -> np.ndarray:
        return np.sqrt(abs(np.diag(through @ (covariance + descent.t * floor) @ through.T)))

    # Where ξ and Mε cancel, what is left of them at the ends of the run still counts.
    apart = estimate.noise[:p, :p] + estimate.noise[p:, p:]
    of_row = deviation(total(estimate.noise) + apart * descent.t**-0.5)
    wander = abs(descent.batches.wander() @ (to_theta @ to_influence).T).max(axis=0)
    shift = abs(basis @ spread.mean[:p]) / np.maximum(of_row, deviation(total(pilot.noise), basis))
    for failed, cause in (
        (wander / of_row > BRIDGE_LIMIT, "{} drifts along the rows; " + REMEDY),
        (
            ~(abs(basis @ estimate.bias) * np.sqrt(spread.n) <= _LARGEST_CORRECTION * of_row),
            "the bias of {} is too large to correct; use a smaller step_size or gain",
        ),
        (shift * np.sqrt(pilot.n / 2) > Z_LIMIT, "the first rows differ in {}; " + REMEDY),
    ):
        if failed.any():
            raise FitError("the run has not settled: " + cause.format(names[failed.argmax()]))
