"""The one pass over the rows, and all that it keeps."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from ...core import inputs
from ...core.arrays import PyTree
from ..data import rows
from ..data.order import Order
from ..data.source import Source
from ..pilot.pilot import Pilot
from ..pilot.sample import block_size
from ..pilot.terms import launch, terms_of
from .descent import Descent, PassSettings, Portion
from .tangent import Tangent

_SAMPLE = 4096


class Pass(NamedTuple):
    """After t rows. Where the pilot took them all, there is no descent."""

    source: Source
    pilot: Pilot
    t: int
    order: Order
    tangent: Tangent
    descent: Descent | None

    @classmethod
    def start(cls, source: Source, pilot: Pilot, schedule: PassSettings | None) -> "Pass":
        order = Order.of(rows.joined(*pilot.sample.pieces()))
        descent = None if schedule is None else Descent.start(pilot, schedule)
        return cls(source, pilot, pilot.n, order, Tangent.empty(pilot), descent)

    def through(self, pieces: Iterable[PyTree], shuffled: bool) -> "Pass":
        """With more rows. `shuffled` says that all the rows, old and new, are in random order."""
        source, pilot, t, order, tangent, descent = self
        assert descent is not None
        size, to_pilot = block_size(len(source.theta1), 8192), np.linalg.inv(pilot.point.basis)
        behind = None  # SGD is a block behind, so that XLA runs it while the host takes the sums.
        for group in rows.regrouped(pieces, _lengths(t, size, descent.schedule.burn_in)):
            if t.bit_count() == 1:
                if not shuffled:
                    order.check(source.layout)
                tangent = tangent.renewed(pilot, t)
            block, count = rows.padded(group, size), rows.length(group)
            arguments = source.model, tangent.stages[-1].point, block, count
            of_terms, of_descent = launch(*arguments), behind and descent.launch(pilot, behind)
            # Of shuffled rows, a sample is enough to compare an update's rows with.
            order = order if shuffled and t >= _SAMPLE else order.add(group)
            terms = terms_of(*arguments, of_terms)
            outlying = tangent.standing_out(leverages := terms.leverages())
            tangent = tangent.add(pilot, block, terms, outlying)
            if behind and of_descent:
                descent = descent.after(behind, of_descent, to_pilot)
            # A step that is longer than 1 / leverage overshoots.
            behind = Portion(t, block, count, np.full(size, np.inf))
            behind.longest[:count][outlying] = np.nan_to_num(1 / leverages[outlying])
            t = inputs.whole_number("the number of rows", t + count, 1, inputs.MAX_STEPS)
        if behind:
            descent = descent.after(behind, descent.launch(pilot, behind), to_pilot)
        descent = descent._replace(carry=jax.device_get(descent.carry))
        return Pass(source, pilot, t, order, tangent, descent)


def _lengths(t: int, size: int, burn_in: int) -> Iterator[int]:
    """Of the blocks after t rows. They also end at the burn-in and at each power of two."""
    while True:
        stop = min(t - t % size + size, 1 << t.bit_length(), burn_in if t < burn_in else 2 * t)
        yield stop - t
        t = stop
