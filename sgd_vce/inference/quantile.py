"""TODO"""

from typing import NamedTuple

import numpy as np

from ..model.ready_made import LeastSquares
from . import rows
from .rows import FitError
from .sample import Bandwidth, Point, Sample, kernel
from .whitening import first_whitening, refuse_flat, whitening

# SECTION: The exact minimum of a quantile regression's loss, by a primal-dual interior point method.
#
# This is the Frisch–Newton method of Portnoy and Koenker (1997), with Mehrotra's corrector. Unlike
# Newton's method on a smoothed loss, it needs neither a start nor a bandwidth.

_MOST_STEPS = 1000
_SHORT_OF_THE_BOUNDARY = 0.95  # Nearer to it, the steps stall in a far tail.


class _State(NamedTuple):
    """A residual is above − below, and the loss's slope in it is τ − under, where under + over = 1.

    At the minimum, above · under and below · over are 0 in every row.
    """

    theta: np.ndarray
    above: np.ndarray
    below: np.ndarray
    under: np.ndarray
    over: np.ndarray

    def gap(self) -> float:
        return (self.above @ self.under + self.below @ self.over) / len(self.above)

    def advance(self, step: "_State") -> "_State":
        """The state after as much of the step as keeps every part positive."""
        primal = _reach(step.above / self.above, step.below / self.below)
        dual = _reach(step.under / self.under, step.over / self.over)
        shares = primal, primal, primal, dual, dual
        return _State(*(x + share * dx for x, share, dx in zip(self, shares, step, strict=True)))


def minimise_check_loss(
    X: np.ndarray, y: np.ndarray, tau: float, g: np.ndarray, H: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The θ that minimises Σ ρ_τ(y − Xθ) + g·θ + ½ θ·Hθ, and which rows it fits exactly.

    X should have orthogonal columns of one length, and y should be near 0.
    """
    (n, p), size = X.shape, abs(y).mean() or 1.0
    above, below = np.maximum(y, 0) + size, np.maximum(-y, 0) + size
    state = _State(np.zeros(p), above, below, np.full(n, 0.5), np.full(n, 0.5))
    for _ in range(_MOST_STEPS):
        gap = state.gap()
        if gap < 1e-11 * size:
            # Over p such rows either tie, or belong to a group on a far smaller scale.
            exact = np.minimum(state.under, state.over) > 1e-4
            if exact.sum() <= p or gap < 1e-17 * size:
                return state.theta, exact
        imbalance = (tau - state.under) @ X - g - H @ state.theta
        state = state.advance(_find_step(state, X, H, imbalance))
    raise FitError("the search for the quantile does not settle; look for huge values in the data")


def _find_step(state: _State, X: np.ndarray, H: np.ndarray, imbalance: np.ndarray) -> _State:
    """Newton's step towards a smaller gap, and a gradient of 0."""
    _, above, below, under, over = state
    rate_above, rate_below = above / under, below / over
    weights = 1 / (rate_above + rate_below)
    normal = (X.T * weights) @ X + H
    # Where the minimum is not unique, as with the median of an even count, this becomes singular.
    inverse = np.linalg.inv(normal + 1e-14 * normal.trace() * np.eye(len(H)))

    def aim(for_above: np.ndarray, for_below: np.ndarray) -> _State:
        pull = weights * (for_below - for_above)
        theta = inverse @ (imbalance + pull @ X)
        shift = pull - weights * (X @ theta)
        changes = for_above + rate_above * shift, for_below - rate_below * shift
        return _State(theta, *changes, -shift, shift)

    trial, gap = aim(-above, -below), state.gap()
    target = gap * (state.advance(trial).gap() / gap) ** 3 / 2
    return aim(
        (target - trial.above * trial.under) / under - above,
        (target - trial.below * trial.over) / over - below,
    )


def _reach(*relative_changes: np.ndarray) -> float:
    steepest = -min(changes.min() for changes in relative_changes)
    return 1 / max(1, steepest / _SHORT_OF_THE_BOUNDARY)


# SECTION: The solution of a quantile regression, whose gradient has no slope for Newton's method.

_MOST_ROUNDS = 100
_LARGEST_JUMP = 2  # of the mean gradient where rows tie, in its standard errors


def solve_quantile(sample: Sample, tau: float, names: list[str]) -> Point:
    """The exact solution, with a bandwidth for its H. It does not depend on θ_1."""
    held = rows.joined(*sample.pieces())
    X, y = held[0].reshape(-1, sample.p), held[1].ravel()
    origin = _whiten_design(Sample(LeastSquares(), [held], sample.p), X, names)
    Z = (origin.basis.T @ X.T).T  # by columns, for speed
    for _ in range(2):  # The second round takes out what rounding left of a huge offset.
        fitted = (y - X @ origin.theta) @ Z / len(Z)
        origin = origin._replace(theta=origin.theta + origin.basis @ fitted)

    centred = y - X @ origin.theta
    u, exact = _minimise(Z, centred, tau, *sample.sum_tangents(origin))
    _check_ties(Z, exact, tau)
    change = _whiten_hessian(Z, centred - Z @ u, exact, tau)
    basis = origin.basis @ change
    bandwidth = Bandwidth(origin.basis, basis, np.array(tau), np.array(float(sample.n)))
    return Point(origin.theta + origin.basis @ u, origin.nu, basis, bandwidth)


def _whiten_design(squares: Sample, X: np.ndarray, names: list[str]) -> Point:
    """θ = 0, with a basis in which the mean of x xᵀ is I."""
    raw = Point(np.zeros(squares.p), np.zeros(1), np.eye(squares.p))
    basis, flat_axes = first_whitening(squares, raw, X.T @ X / len(X))
    refuse_flat(flat_axes, names)
    Z = X @ basis
    return raw._replace(basis=basis @ whitening(Z.T @ Z / len(Z))[0])


def _minimise(
    Z: np.ndarray, y: np.ndarray, tau: float, g: np.ndarray, H: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `minimise_check_loss`, but first on the rows near the minimum, if g and H locate it."""
    if np.linalg.matrix_rank(H) == len(H):
        residuals = y + Z @ np.linalg.solve(H, g)
        near = abs(residuals) <= np.quantile(abs(residuals), min(tau, 1 - tau))
        # While a row stays on its side, its loss is linear.
        of_far = np.where(near, 0, (residuals < 0) - tau) @ Z
        u, exact = minimise_check_loss(Z[near], y[near], tau, g + of_far, H)
        if (near | (residuals * (y - Z @ u) > 0)).all():
            near[near] = exact
            return u, near
    return minimise_check_loss(Z, y, tau, g, H)


def _check_ties(Z: np.ndarray, exact: np.ndarray, tau: float) -> None:
    """Any fit may pass through p rows. Each further one widens the gradient's jump."""
    (n, p), count = Z.shape, exact.sum()
    if count <= p:
        return
    jump = (count - p) * np.linalg.norm(Z[exact], axis=1).mean() / p
    if jump > _LARGEST_JUMP * np.sqrt(n * tau * (1 - tau)):
        raise FitError(
            f"{count:,} rows tie at the quantile, so the noise has no density there, and no "
            "interval is valid; add noise to y, as wide as its rounding"
        )


def _whiten_hessian(
    Z: np.ndarray, residuals: np.ndarray, exact: np.ndarray, tau: float
) -> np.ndarray:
    """The basis that whitens H, where H is estimated with the bandwidths that it implies."""
    n, identity = len(Z), np.eye(Z.shape[1])
    bandwidth = Bandwidth(identity, identity, np.array(tau), np.array(float(n)))
    probabilities, lengths = bandwidth.probability(Z), n * bandwidth.leverage(Z)
    sizes = abs(residuals[~exact & (residuals != 0)])
    widths = np.full(n, np.quantile(sizes, 2.5 * probabilities.mean()) if len(sizes) else 1.0)
    rates, earlier = np.full(n, 0.5), np.zeros(n)
    for _ in range(_MOST_ROUNDS):
        # The small share keeps a group's H above 0 while its window is too narrow to hold a row.
        masses = np.where(exact, probabilities, kernel(residuals / widths) + probabilities / 100)
        change = _whiten_rows(Z, masses / widths)
        implied = probabilities * (((Z @ change) ** 2).sum(axis=1) + 1e-100) / lengths
        errors = np.log(implied / widths)
        if abs(errors).max() < 0.1:
            break
        # With few rows in its window, a width swings to and fro unless its steps shrink.
        rates = np.where(errors * earlier < 0, rates / 2, np.minimum(1.2 * rates, 0.5))
        widths, earlier = widths * np.exp(rates * errors), errors
    return change


def _whiten_rows(Z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The basis that whitens the weighted mean of z zᵀ, even if the weights are far apart."""
    curvatures, axes = np.linalg.eigh((Z.T * weights) @ Z / len(Z))
    return axes / np.sqrt(np.maximum(curvatures, 1e-15 * curvatures[-1]))
