"""θ* and the matrices there, where a built-in model matches built-in Gaussian rows."""

from typing import NamedTuple

import jax.scipy.special
import numpy as np
from scipy import special

from ..core.arrays import Array, as_matrix, is_traced, namespace
from . import ready_made
from .plug_in import PlugInModel
from .rows import GaussianRows, LinearRows, LogisticRows, Rows

# The trapezoid rule for a standard normal. A sigmoid is right to 1e-7 up to a slope of 40.
_NODES = np.linspace(-8, 8, 513)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


class Solution(NamedTuple):
    """θ* and ν*, and one row's matrices there. With no nuisance, ν* is one zero."""

    theta: Array
    nu: Array
    H: Array
    M: Array
    S: Array
    Q: Array
    C0: Array
    variance: Array | None = None  # of each coordinate of `theta`, if that was estimated


def closed_form(model: PlugInModel, rows: Rows) -> Solution | None:
    """A subclass may compute something else, so only the classes themselves match."""
    pair = type(model), type(rows)
    if not isinstance(rows, GaussianRows):
        return None
    if pair in ((ready_made.LeastSquares, LinearRows), (ready_made.Logistic, LogisticRows)):
        return _regression(_Design.of(rows))
    if pair in (
        (ready_made.AggregatedLinear, LinearRows),
        (ready_made.AggregatedLogistic, LogisticRows),
    ):
        return _aggregated(_Design.of(rows))
    if pair == (ready_made.CentredRegression, LinearRows) and not rows.intercept:
        return _centred(_Design.of(rows))
    if pair == (ready_made.Quantile, LinearRows):
        return _quantile(_Design.of(rows), model.tau)  # type: ignore[attr-defined]
    return None


class _Design(NamedTuple):
    """x = mean + along · z + the rest, where z ~ N(0, 1) decides x·θ, apart from the rest."""

    rows: GaussianRows
    mean: Array
    along: Array
    rest: Array  # its covariance
    index: Array  # x·θ at each node of z

    @classmethod
    def of(cls, rows: GaussianRows) -> "_Design":
        xp, theta, size = namespace(rows), rows.theta, rows.features
        cov = xp.pad(as_matrix(rows.cov, size, size), (int(rows.intercept), 0))
        mean, variance = np.eye(len(theta))[0] * rows.intercept, theta @ cov @ theta
        spread = xp.sqrt(xp.where(variance > 0, variance, 1))
        along, index = cov @ theta / spread, mean @ theta + variance / spread * _NODES
        return cls(rows, mean, along, cov - xp.outer(along, along), index)

    def vector(self, weight: Array) -> Array:
        """E[weight · x], for a weight that is given at the nodes."""
        return (_WEIGHTS * weight) @ self._points()

    def matrix(self, weight: Array) -> Array:
        """E[weight · x xᵀ]."""
        points, weights = self._points(), _WEIGHTS * weight
        return points.T @ (weights[:, None] * points) + weights.sum() * self.rest

    def curvature(self) -> Array:
        """H for the loss that matches the rows."""
        logistic = isinstance(self.rows, LogisticRows)
        return self.matrix(self.rows.label_moments(self.index)[1] if logistic else 1)

    def _points(self) -> Array:
        return self.mean[None] + _NODES[:, None] * self.along[None]


def _without_nuisance(theta: Array, H: Array, S: Array) -> Solution:
    none = np.zeros((len(theta), 1))
    return Solution(theta, none[0], H, none, S, none[:1], none)


def _regression(x: _Design) -> Solution:
    variance = x.rows.label_moments(x.index)[1]
    return _without_nuisance(x.rows.theta, x.curvature(), x.matrix(variance))


def _aggregated(x: _Design) -> Solution:
    mean, variance = x.rows.label_moments(x.index)
    nu = x.vector(mean)
    S = x.matrix(mean**2) - namespace(nu).outer(nu, nu)
    return Solution(x.rows.theta, nu, x.curvature(), -np.eye(len(nu)), S, S + x.matrix(variance), S)


def _centred(x: _Design) -> Solution:
    xp, slopes, cov = namespace(x), x.rows.theta, x.matrix(1)
    first = np.eye(len(slopes) + 1)[0]
    H, M = xp.pad(cov, (1, 0)) + np.outer(first, first), -xp.outer(first, slopes)
    S = x.rows.label_moments(0.0)[1] * H
    return Solution(xp.pad(slopes, (1, 0)), np.zeros(len(slopes)), H, M, S, cov, 0 * M)


def _quantile(x: _Design, tau: Array) -> Solution | None:
    """With no intercept to take up the shift, only the median is linear in x."""
    rows, xp = x.rows, namespace((x, tau))
    assert isinstance(rows, LinearRows)
    if not rows.intercept and (is_traced(tau) or tau != 0.5):
        return None
    z = (jax.scipy.special if is_traced(tau) else special).ndtri(tau)
    density = xp.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5 / rows.noise
    theta = rows.theta + x.mean * rows.noise * z
    return _without_nuisance(theta, density * x.matrix(1), tau * (1 - tau) * x.matrix(1))
