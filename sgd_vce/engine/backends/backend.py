"""What a back end does."""

from abc import abstractmethod
from typing import ClassVar

import equinox as eqx

from ...core.arrays import Array
from ..state import Dynamics, Paths


class Backend(eqx.Module):
    """It decides how the steps are executed, and never what they are."""

    name: ClassVar[str]

    @abstractmethod
    def advance(
        self, dynamics: Dynamics, paths: Paths, start: Array, stop: Array, burn_in: Array
    ) -> Paths:
        """The paths at time `stop`, from those at `start`."""
