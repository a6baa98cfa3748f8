"""The exact minimum of a quantile regression's loss, by a primal-dual interior point method.

This is the Frisch–Newton method of Portnoy and Koenker (1997), with Mehrotra's corrector. Unlike
Newton's method on a smoothed loss, it needs neither a start nor a bandwidth.
"""

from typing import NamedTuple

import numpy as np

from ..data.failure import FitError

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
