"""What an online estimator of an interval does."""

from abc import abstractmethod
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp

from ...core.arrays import Array, PyTree
from ..moments import root
from ..statistic import Move, Observation, Segment


class Interval(NamedTuple):
    """For each coordinate, measured from θ*. It is finite even where it is not `defined`."""

    centre: Array
    radius: Array
    defined: Array


class Estimator(eqx.Module):
    """Its functions are those of a `Statistic`, for one path."""

    def init(self, theta: Array) -> PyTree:
        return None

    def track(self, online: PyTree, move: Move) -> PyTree:
        return online

    def fold(self, online: PyTree, segment: Segment) -> PyTree:
        return online

    def next_end(self, t: Array, burn_in: Array) -> Array | None:
        return None

    @abstractmethod
    def intervals(self, online: PyTree, path: Observation) -> dict[str, Interval]:
        """Under their names."""


class Known(Estimator):
    """The interval of one who knows the variances of √n · θ̄ in the limit.

    Attributes:
        plain: those variances with no error.
        added: what the error adds to them with no burn-in.
        rate: as for `scale_for_burn_in`.
    """

    plain: Array
    added: Array
    rate: Array
    quantile: Array

    def intervals(self, online: None, path: Observation) -> dict[str, Interval]:
        scale, is_known = scale_for_burn_in(self.rate, path)
        variances = (self.plain + scale * self.added) / jnp.maximum(path.averaged, 1)
        radius = self.quantile * root(variances)
        return {"oracle": Interval(path.mean_deviation, radius, is_known & (path.averaged > 0))}


def scale_for_burn_in(rate: Array, path: Observation) -> tuple[Array, Array]:
    """κ, by which a burn-in multiplies Σ_eff − S, and whether it is known.

    With the gain c/t and the share f left out, κ = 1 + (f^c − f) / ((c − 1)(1 − f)). The `rate` is
    c. It is very large for a gain that falls more slowly, and NaN for an unknown one.
    """
    has_burn_in = (path.averaged > 0) & (path.averaged < path.t)
    kept = jnp.where(has_burn_in, path.averaged / path.t, 0.5)
    log_f = jnp.log1p(-kept)
    x = (jnp.nan_to_num(rate) - 1) * log_f
    # (eˣ − 1) / x, which has no pole at c = 1.
    is_small = abs(x) < 1e-3
    growth = jnp.where(is_small, 1 + x / 2 + x**2 / 6, jnp.expm1(x) / jnp.where(is_small, 1, x))
    scale = 1 + (1 - kept) * log_f * growth / kept
    return jnp.where(has_burn_in, scale, 1), ~(has_burn_in & jnp.isnan(rate))
