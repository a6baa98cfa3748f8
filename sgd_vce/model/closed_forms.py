"""θ* and the matrices there, where a built-in model matches built-in Gaussian rows."""

from typing import NamedTuple

import jax.scipy.special
import numpy as np
from scipy import special

from ..core.arrays import Array, Number, as_matrix, get_namespace, is_traced
from .plug_in import PlugInModel
from .ready_made import (
    AggregatedLinear,
    AggregatedLogistic,
    CentredRegression,
    LeastSquares,
    Logistic,
    Quantile,
)
from .rows import GaussianRows, LinearRows, LogisticRows, Rows

# The trapezoid rule for a standard normal. A sigmoid is right to 1e-7 up to a slope of 40.
_NODES = np.linspace(-8, 8, 513)
_WEIGHTS = np.exp(-(_NODES**2) / 2)
_WEIGHTS /= _WEIGHTS.sum()


class Solution(NamedTuple):
    """θ* and ν*, and one row's matrices there. With no nuisance, ν* is one zero."""

    theta: Array
    nu: Array
    H: Array  # the slope of the mean gradient in θ
    M: Array  # and in ν
    S: Array  # the covariance of a row's gradient
    Q: Array  # that of its ε = −h, which is φ − ν* for a statistic
    C0: Array  # and that between the two
    variance: Array | None = None  # of each coordinate of `theta`, if that was estimated
    A: Array | None = None  # the slope of the mean of h in ν, or None for a statistic's I
    B: Array | None = None  # and in θ, or None for 0


def find_closed_form(model: PlugInModel, rows: Rows) -> Solution | None:
    """Return the solution, or None if this model on these rows has no closed form."""
    # A subclass may compute something else, so only the classes themselves match.
    if type(rows) is LinearRows:
        if type(model) is LeastSquares:
            return _solve_regression(rows)
        if type(model) is AggregatedLinear:
            return _solve_aggregated(rows)
        if type(model) is CentredRegression and not rows.intercept:
            return _solve_centred(rows)
        if type(model) is Quantile:
            return _solve_quantile(rows, model.tau)
    if type(rows) is LogisticRows:
        if type(model) is Logistic:
            return _solve_regression(rows)
        if type(model) is AggregatedLogistic:
            return _solve_aggregated(rows)
    return None


class _Features:
    """The law of x, split so that a mean over x and y is a sum over the nodes of one normal.

    x = mean + along · z + the rest, where z ~ N(0, 1) decides x·θ and is independent of the rest.
    """

    def __init__(self, rows: GaussianRows) -> None:
        xp, theta = get_namespace(rows), rows.theta
        # An intercept is a first entry with the mean 1 and no variance.
        cov = xp.pad(as_matrix(rows.cov, rows.features, rows.features), (int(rows.intercept), 0))
        self.mean = np.eye(len(theta))[0] if rows.intercept else np.zeros(len(theta))
        variance = theta @ cov @ theta
        spread = xp.sqrt(xp.where(variance > 0, variance, 1))
        along = cov @ theta / spread
        self.rest_cov = cov - xp.outer(along, along)

        # At each node: the mean of x, and the mean and the variance of y.
        self.points = self.mean[None] + _NODES[:, None] * along[None]
        predictor = self.mean @ theta + variance / spread * _NODES
        self.label_mean, self.label_variance = rows.label_moments(predictor)
        # The loss that matches the rows has this second derivative in x·θ.
        self.curvature = self.label_variance if isinstance(rows, LogisticRows) else 1

    def first_moment(self, weight: Array) -> Array:
        """Return E[weight · x], for a weight that is given at the nodes."""
        return (_WEIGHTS * weight) @ self.points

    def second_moment(self, weight: Number = 1) -> Array:
        """Return E[weight · x xᵀ], for a weight that is given at the nodes."""
        weights = _WEIGHTS * weight
        return self.points.T @ (weights[:, None] * self.points) + weights.sum() * self.rest_cov


def _solve_regression(rows: GaussianRows) -> Solution:
    x = _Features(rows)
    return _pad_solution(
        rows.theta, H=x.second_moment(x.curvature), S=x.second_moment(x.label_variance)
    )


def _solve_aggregated(rows: GaussianRows) -> Solution:
    x = _Features(rows)
    nu = x.first_moment(x.label_mean)
    # The gradient's noise is that of x · E[y | x]. The statistic x · y has the label's on top.
    S = x.second_moment(x.label_mean**2) - get_namespace(nu).outer(nu, nu)
    Q = S + x.second_moment(x.label_variance)
    return Solution(rows.theta, nu, x.second_moment(x.curvature), -np.eye(len(nu)), S, Q, C0=S)


def _solve_centred(rows: LinearRows) -> Solution:
    xp, slopes = get_namespace(rows), rows.theta
    cov = _Features(rows).second_moment()
    # The model puts an intercept before the slopes. Its true value is 0, as is the mean of x.
    intercept = np.eye(len(slopes) + 1)[0]
    H = xp.pad(cov, (1, 0)) + np.outer(intercept, intercept)
    M = -xp.outer(intercept, slopes)
    S = rows.noise**2 * H
    return Solution(xp.pad(slopes, (1, 0)), np.zeros(len(slopes)), H, M, S, Q=cov, C0=0 * M)


def _solve_quantile(rows: LinearRows, tau: Array) -> Solution | None:
    # With no intercept to take up the shift, only the median is linear in x.
    if not rows.intercept and (is_traced(tau) or tau != 0.5):
        return None
    x = _Features(rows)
    z = jax.scipy.special.ndtri(tau) if is_traced(tau) else special.ndtri(tau)
    density = get_namespace((rows, tau)).exp(-(z**2) / 2) / (2 * np.pi) ** 0.5 / rows.noise
    theta = rows.theta + x.mean * rows.noise * z
    moment = x.second_moment()
    return _pad_solution(theta, H=density * moment, S=tau * (1 - tau) * moment)


def _pad_solution(theta: Array, H: Array, S: Array) -> Solution:
    """Return the solution of a model with no nuisance, which has zeros for all that concerns ν."""
    zeros = np.zeros((len(theta), 1))
    return Solution(theta, nu=zeros[0], H=H, M=zeros, S=S, Q=zeros[:1], C0=zeros)
