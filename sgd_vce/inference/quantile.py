"""The solution of a quantile regression, whose gradient has no slope for Newton's method.

It takes the place of `newton` for `fit`'s pilot and its correcting step. The exact minimum comes
from a primal-dual interior point method: the Frisch–Newton method of Portnoy and Koenker (1997),
with Mehrotra's corrector. Unlike Newton's method on a smoothed loss, it needs neither a start nor
a bandwidth. H is then estimated by smoothing the residuals.
"""

from typing import NamedTuple

import numpy as np

from ..model.ready_made import LeastSquares
from . import rows
from .rows import FitError
from .sample import NORMAL_PEAK, Bandwidth, Point, Sample, squared_length
from .whitening import refuse_flat, whiten, whiten_raw

_LARGEST_JUMP = 2  # of the mean gradient where rows tie, in its standard errors
_MOST_BANDWIDTH_ROUNDS = 100
_MOST_STEPS = 1000
_SHORT_OF_THE_BOUNDARY = 0.95  # Nearer to it, the steps stall in a far tail.


def solve_quantile(sample: Sample, tau: float, names: list[str]) -> Point:
    """Return the exact solution, with a bandwidth for its H. It does not depend on θ_1."""
    data = rows.join(*sample.pieces)
    X = data[0].reshape(-1, sample.p)
    y = data[1].ravel()

    # Start from least squares, in coordinates in which the design Z is orthonormal.
    origin = _whiten_design(Sample(LeastSquares(), [data], sample.p), X, names)
    Z = (origin.basis.T @ X.T).T  # stored by columns, for speed
    for _ in range(2):  # The second round takes out what rounding left of a huge offset.
        u = (y - X @ origin.theta) @ Z / len(Z)
        origin = origin._replace(theta=origin.theta + origin.basis @ u)
    centred = y - X @ origin.theta

    g, H = sample.sum_tangents(origin)
    u, exact = _minimise_near_rows_first(Z, centred, tau, g, H)
    _check_ties(Z, exact, tau)
    basis = origin.basis @ _whiten_hessian(Z, centred - Z @ u, exact, tau)
    bandwidth = Bandwidth(origin.basis, basis, np.array(tau), np.array(sample.n, float))
    return Point(origin.theta + origin.basis @ u, origin.nu, basis, bandwidth)


def _whiten_design(least_squares: Sample, X: np.ndarray, names: list[str]) -> Point:
    """Return θ = 0, with a basis in which the mean of x xᵀ is I."""
    n, p = X.shape
    raw = Point(np.zeros(p), np.zeros(1), np.eye(p))
    basis, flat_axes = whiten_raw(least_squares, raw, X.T @ X / n)
    refuse_flat(flat_axes, names)
    Z = X @ basis
    change, _ = whiten(Z.T @ Z / n)
    return raw._replace(basis=basis @ change)


def _minimise_near_rows_first(
    Z: np.ndarray, y: np.ndarray, tau: float, g: np.ndarray, H: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return what `_minimise` does, but from fewer rows if g and H locate the minimum."""
    if np.linalg.matrix_rank(H) == len(H):
        residuals = y + Z @ np.linalg.solve(H, g)
        near = abs(residuals) <= np.quantile(abs(residuals), min(tau, 1 - tau))
        # While a row stays on its side, its loss is linear.
        far_slopes = np.where(residuals < 0, 1 - tau, -tau)
        far_gradient = np.where(near, 0, far_slopes) @ Z
        u, exact = _minimise(Z[near], y[near], tau, g + far_gradient, H)
        kept_side = residuals * (y - Z @ u) > 0
        if (near | kept_side).all():
            near[near] = exact  # No far row is fitted exactly.
            return u, near
    return _minimise(Z, y, tau, g, H)


def _check_ties(Z: np.ndarray, exact: np.ndarray, tau: float) -> None:
    """Raise if so many rows lie on the fit that the mean gradient jumps there."""
    n, p = Z.shape
    count = exact.sum()
    if count <= p:
        return
    # Any fit may pass through p rows. Each further one widens the gradient's jump.
    jump = (count - p) * np.linalg.norm(Z[exact], axis=1).mean() / p
    if jump > _LARGEST_JUMP * np.sqrt(n * tau * (1 - tau)):
        raise FitError(
            f"{count:,} rows tie at the quantile, so the noise has no density there, and no "
            "interval is valid; add noise to y, as wide as its rounding"
        )


def _whiten_hessian(
    Z: np.ndarray, residuals: np.ndarray, exact: np.ndarray, tau: float
) -> np.ndarray:
    """Return the basis that whitens H, where H is estimated with the bandwidths that it implies."""
    n, p = Z.shape
    bandwidth = Bandwidth(np.eye(p), np.eye(p), np.array(tau), np.array(n, float))
    probabilities = bandwidth.probability(Z)
    lengths = n * bandwidth.leverage(Z)
    # At first, all the rows have one width.
    sizes = abs(residuals[~exact & (residuals != 0)])
    widths = np.full(n, np.quantile(sizes, 2.5 * probabilities.mean()) if len(sizes) else 1.0)
    rates = np.full(n, 0.5)
    earlier_errors = np.zeros(n)
    for _ in range(_MOST_BANDWIDTH_ROUNDS):
        masses = NORMAL_PEAK * np.exp(-((residuals / widths) ** 2) / 2)
        # The small share keeps a group's H above 0 while its window is too narrow to hold a row.
        masses = np.where(exact, probabilities, masses + probabilities / 100)
        change = _whiten_rows(Z, masses / widths)
        implied_widths = probabilities * squared_length(Z @ change) / lengths
        errors = np.log(implied_widths / widths)
        if abs(errors).max() < 0.1:
            break
        # With few rows in its window, a width swings to and fro unless its steps shrink.
        rates = np.where(errors * earlier_errors < 0, rates / 2, np.minimum(1.2 * rates, 0.5))
        widths = widths * np.exp(rates * errors)
        earlier_errors = errors
    return change


def _whiten_rows(Z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the basis that whitens the weighted mean of z zᵀ, however far apart the weights."""
    curvatures, axes = np.linalg.eigh((Z.T * weights) @ Z / len(Z))
    return axes / np.sqrt(np.maximum(curvatures, 1e-15 * curvatures[-1]))


# The interior point method


class _State(NamedTuple):
    """The variables of the interior point method, or a step in them.

    A row's residual is above − below, and the loss's slope in it is τ − under, where
    under + over = 1. At the minimum, above · under and below · over are 0 in every row.
    """

    theta: np.ndarray
    above: np.ndarray
    below: np.ndarray
    under: np.ndarray
    over: np.ndarray

    @property
    def gap(self) -> float:
        """The duality gap, as a mean over the rows."""
        return (self.above @ self.under + self.below @ self.over) / len(self.above)

    def advance(self, step: "_State") -> "_State":
        """Return the state after as much of the step as keeps every part positive."""
        primal = _find_safe_share(step.above / self.above, step.below / self.below)
        dual = _find_safe_share(step.under / self.under, step.over / self.over)
        shares = primal, primal, primal, dual, dual
        return _State(*(x + share * dx for x, share, dx in zip(self, shares, step, strict=True)))


def _minimise(
    X: np.ndarray, y: np.ndarray, tau: float, g: np.ndarray, H: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the θ that minimises Σ ρ_τ(y − Xθ) + g·θ + ½ θ·Hθ, and which rows it fits exactly.

    X should have orthogonal columns of one length, and y should be near 0.
    """
    n, p = X.shape
    size = abs(y).mean() or 1.0
    halves = np.full(n, 0.5)
    state = _State(np.zeros(p), np.maximum(y, 0) + size, np.maximum(-y, 0) + size, halves, halves)
    for _ in range(_MOST_STEPS):
        gap = state.gap
        if gap < 1e-11 * size:
            # Over p such rows either tie, or belong to a group on a far smaller scale.
            exact = np.minimum(state.under, state.over) > 1e-4
            if exact.sum() <= p or gap < 1e-17 * size:
                return state.theta, exact
        imbalance = (tau - state.under) @ X - g - H @ state.theta
        state = state.advance(_find_step(state, X, H, imbalance))
    raise FitError("the search for the quantile does not settle; look for huge values in the data")


def _find_step(state: _State, X: np.ndarray, H: np.ndarray, imbalance: np.ndarray) -> _State:
    """Return Newton's step towards a smaller gap, and a gradient of 0."""
    rate_above = state.above / state.under
    rate_below = state.below / state.over
    weights = 1 / (rate_above + rate_below)
    normal = (X.T * weights) @ X + H
    # Where the minimum is not unique, as with the median of an even count, this becomes singular.
    inverse = np.linalg.inv(normal + 1e-14 * normal.trace() * np.eye(len(H)))

    def aim(for_above: np.ndarray, for_below: np.ndarray) -> _State:
        """Return the step, given the changes that above and below need if the slopes stay."""
        pull = weights * (for_below - for_above)
        theta = inverse @ (imbalance + pull @ X)
        shift = pull - weights * (X @ theta)
        above = for_above + rate_above * shift
        below = for_below - rate_below * shift
        return _State(theta, above, below, -shift, shift)

    # Mehrotra's method aims first at a gap of 0. How near that comes sets the real target.
    trial = aim(-state.above, -state.below)
    gap = state.gap
    target = gap * (state.advance(trial).gap / gap) ** 3 / 2
    return aim(
        (target - trial.above * trial.under) / state.under - state.above,
        (target - trial.below * trial.over) / state.over - state.below,
    )


def _find_safe_share(*relative_changes: np.ndarray) -> float:
    """Return the largest share of a step, up to 1, that stops short of taking a part to 0."""
    steepest = -min(changes.min() for changes in relative_changes)
    return 1 / max(1, steepest / _SHORT_OF_THE_BOUNDARY)
