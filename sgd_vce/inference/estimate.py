"""From a run's tallies to an estimate, or to the reason why there is none to trust.

The average is off in two ways that the run itself shows. A bending gradient sees the spread of the
iterates. And θ and ν lag behind their noise, which leaves a mean gradient that is not zero.
"""

from typing import NamedTuple

import numpy as np

from ..model.covariance import cholesky
from .data.order import BRIDGE_LIMIT, REMEDY, Z_LIMIT
from .data.source import FitError
from .descent import DIVERGED, Descent
from .pilot.newton import check_symmetric, resolution
from .pilot.pilot import apart, loaded, total
from .pilot.sample import Point

_LARGEST_BIAS = 3  # standard errors


class Estimate(NamedTuple):
    """In the pilot's whitened coordinates, with its θ and ν as the origin."""

    u: np.ndarray
    z: np.ndarray
    covariance: np.ndarray
    if_known: np.ndarray  # the covariance, were ν* known
    H: np.ndarray
    noise: np.ndarray  # Cov(ξ, Mε) along the run
    bias: np.ndarray  # of the average
    bias_covariance: np.ndarray


def settled_estimate(descent: Descent) -> Estimate:
    """One Newton step from the average, on the mean gradient of the pilot's rows and the run's."""
    _check_run(descent)
    pilot, spread, (p, q) = descent.pilot, descent.spread, descent.pilot.M.shape
    H, M = (summed / spread.n for summed in descent.carry.jacobians)
    check_symmetric(H, pilot.skew_squares, spread.n)
    if not (np.isfinite(H).all() and np.linalg.eigvalsh(H + H.T)[0] > 0):
        raise FitError(f"the run has not settled: the loss is not convex along it; {DIVERGED}")
    # A row's ξ is its gradient, less what the errors of θ and ν explain.
    to_joint = np.eye(p + q, 2 * (p + q), p + q)
    to_joint[:p, : p + q] = -np.hstack([H, M])
    joint, means = to_joint @ spread.covariance @ to_joint.T, to_joint @ spread.mean

    n = pilot.n + spread.n
    share = spread.n / n
    inverse = np.linalg.inv(share * H + (1 - share) * np.eye(p))
    pooled_M, z = share * M + (1 - share) * pilot.M, share * means[p:]
    u = -inverse @ (share * means[:p] + pooled_M @ z)

    # Second-order terms: of the path's spread, and of the Newton step from the path and the pilot.
    path, solution = spread.mean[: p + q], np.concatenate([u, z])
    steps = np.zeros((p + q, p + q))
    steps[:, :2] = np.transpose([share**0.5 * (solution - path), (1 - share) ** 0.5 * solution])
    theta, nu, basis = pilot.point
    centre = Point(theta + basis @ path[:p], nu + path[p:], basis)
    of_path, of_steps = (
        pilot.sample.remainder(centre, factor)
        for factor in (cholesky(spread.covariance[: p + q, : p + q]), steps)
    )
    bend = share * of_path.mean - of_steps.mean
    of_bend = (share**2 * of_path.covariance + of_steps.covariance) / pilot.n

    pooled = loaded(share * joint + (1 - share) * pilot.joint, pooled_M)
    tracked, known = (
        inverse @ (x / n + of_bend) @ inverse.T for x in (total(pooled), pooled[:p, :p])
    )
    H = (H + H.T) / 2
    bias_covariance = np.linalg.solve(H, np.linalg.solve(H, of_path.covariance).T) / pilot.n
    of_average = H, loaded(joint, M), -np.linalg.solve(H, of_path.mean), bias_covariance
    estimate = Estimate(u + inverse @ bend, z, tracked, known, *of_average)
    largest_bend = np.maximum(*(abs(basis @ inverse @ x.mean) for x in (of_path, of_steps)))
    _check_settled(descent, estimate, to_joint[:p] + M @ to_joint[p:], largest_bend)
    return estimate


def _check_run(descent: Descent) -> None:
    pilot, spread, (step_size, error, burn_in) = descent.pilot, descent.spread, descent.schedule
    if spread.n < pilot.n:
        raise FitError(
            f"too few rows: {spread.n} follow the burn-in of {burn_in}, and {pilot.n} are needed; "
            "give more rows, or a smaller burn_in"
        )
    descent.order.check(descent.source.layout)
    p, ends = len(pilot.M), np.array([[pilot.n], [descent.t]], float)
    unstable = any(step_size(t) * pilot.kurtosis > 2 or error.gain_at(t) > 2 for (t,) in ends)
    squared_distance = spread.covariance[:p, :p].trace() + spread.mean[:p] @ spread.mean[:p]
    if unstable and not squared_distance < loaded(pilot.joint_ahead, pilot.M).trace():
        raise FitError(f"the run diverged: θ strays further than one row's noise; {DIVERGED}")


def _check_settled(
    descent: Descent, estimate: Estimate, to_influence: np.ndarray, bend: np.ndarray
) -> None:
    """Each test is in the units of a coefficient's standard error."""
    pilot, spread, names = descent.pilot, descent.spread, descent.source.names
    basis, floor = pilot.point.basis, descent.t * np.diag(resolution(pilot.point) ** 2)
    to_theta = basis @ np.linalg.inv(estimate.H)

    def deviation(covariance: np.ndarray, through: np.ndarray) -> np.ndarray:
        return np.sqrt(abs(np.diag(through @ (covariance + floor) @ through.T)))

    # The second term keeps the unit above rounding where ξ and Mε cancel entirely.
    of_row = deviation(total(estimate.noise) + 1e-8 * apart(estimate.noise), to_theta)
    of_pilot = np.maximum(of_row, deviation(total(loaded(pilot.joint, pilot.M)), basis))
    wander = abs(descent.batches.wander() @ (to_theta @ to_influence).T).max(axis=0)
    for excess, cause in (
        (wander / of_row / BRIDGE_LIMIT, "{} drifts along the rows; " + REMEDY),
        (
            bend * np.sqrt(spread.n) / of_row / _LARGEST_BIAS,
            "the bias of {} is too large to correct; change step_size or the gain, or add rows",
        ),
        (
            abs(basis @ estimate.u) * np.sqrt(pilot.n / 2) / of_pilot / Z_LIMIT,
            "the first rows differ in {}; " + REMEDY,
        ),
    ):
        if not excess.max() <= 1:
            raise FitError("the run has not settled: " + cause.format(names[excess.argmax()]))
