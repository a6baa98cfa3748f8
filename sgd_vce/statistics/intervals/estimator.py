"""What an online estimator of an interval does."""

from abc import abstractmethod
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp

from ...core.arrays import Array, PyTree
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

    def next_end(self, averaged: Array) -> Array | None:
        return None

    @abstractmethod
    def intervals(self, online: PyTree, path: Observation) -> dict[str, Interval]:
        """Under their names."""


class Known(Estimator):
    """The interval of one who knows the variances of √n · θ̄ in the limit."""

    variances: Array
    quantile: Array

    def intervals(self, online: None, path: Observation) -> dict[str, Interval]:
        radius = self.quantile * jnp.sqrt(self.variances / jnp.maximum(path.averaged, 1))
        return {"oracle": Interval(path.mean_deviation, radius, path.averaged > 0)}
