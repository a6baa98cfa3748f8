"""The one pass over the rows, and all that it keeps."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from ..core import inputs
from ..core.arrays import PyTree
from .data import rows
from .data.order import Order
from .data.source import Source
from .descent import Descent, Schedule
from .pilot.pilot import Pilot
from .pilot.sample import block_size
from .tangent import Tangent


class Pass(NamedTuple):
    """After t rows. Where the pilot took them all, there is no descent."""

    source: Source
    pilot: Pilot
    t: int
    order: Order
    tangent: Tangent
    descent: Descent | None

    @classmethod
    def start(cls, source: Source, pilot: Pilot, schedule: Schedule | None) -> "Pass":
        order = Order.of(rows.joined(*pilot.sample.pieces()))
        descent = None if schedule is None else Descent.start(pilot, schedule)
        return cls(source, pilot, pilot.n, order, Tangent.empty(pilot), descent)

    def through(self, pieces: Iterable[PyTree], shuffled: bool) -> "Pass":
        """With more rows. `shuffled` says that all the rows, old and new, are in random order."""
        source, pilot, t, order, tangent, descent = self
        assert descent is not None
        size, to_pilot = block_size(len(source.theta1), 8192), np.linalg.inv(pilot.point.basis)
        for group in rows.regrouped(pieces, _lengths(t, size, descent.schedule.burn_in)):
            if t.bit_count() == 1:
                if not shuffled:
                    order.check(source.layout)
                tangent = tangent.renewed(pilot, t)
            block, count = rows.padded(group, size), rows.length(group)
            terms = tangent.terms(pilot, block, count)
            outlying = tangent.standing_out(leverages := terms.leverages())
            # A longer step than 1 / leverage overshoots. SGD runs while the host does the rest.
            longest = np.full(count, np.inf)
            longest[outlying] = np.nan_to_num(1 / leverages[outlying])
            launched = descent.launch(pilot, t, block, count, longest)
            tangent, order = tangent.add(pilot, block, terms, outlying), order.add(group)
            descent = descent.after(launched, to_pilot, t, count)
            t = inputs.whole_number("the number of rows", t + count, 1, inputs.MAX_STEPS)
        descent = descent._replace(carry=jax.device_get(descent.carry))
        return Pass(source, pilot, t, order, tangent, descent)


def _lengths(t: int, size: int, burn_in: int) -> Iterator[int]:
    """Of the blocks after t rows. They also end at the burn-in and at each power of two."""
    while True:
        stop = min(t - t % size + size, 1 << t.bit_length(), burn_in if t < burn_in else 2 * t)
        yield stop - t
        t = stop
