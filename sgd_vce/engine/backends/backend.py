"""What a back end does."""

from abc import abstractmethod
from typing import ClassVar

import equinox as eqx

from ...core.arrays import Array
from ..state import Dynamics, Paths


class Backend(eqx.Module):
    """It decides how the steps are executed, and never what they are."""

    name: ClassVar[str]
    most_stops: ClassVar[int]  # in one call of `advance`

    @abstractmethod
    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stops: Array, burn_in: Array
    ) -> tuple[Paths, Array]:
        """The paths at each of `stops`, stacked on a leading axis, and the times that they reached.

        The paths are at time `start`, and the stops never decrease. A back end may halt early, at
        the end of a segment. It then gives that time, and those paths, for all the later stops.
        """
