"""From rows to an estimate: the pilot, the pass, the checks, and how an update goes on."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any, NamedTuple

from ..core.arrays import PyTree
from ..core.meter import metering
from ..model.gains import GainProcess
from ..model.schedules import StepSize
from .data import rows
from .data.failure import FitError
from .data.repeats import Seen
from .data.source import Source
from .estimate import Correction, Pulled, check_order, corrected_estimate, offline_estimate
from .one_pass.descent import PassSettings
from .one_pass.one_pass import Pass
from .pilot.pilot import find_pilot, last_pilot

_QUIET_SECONDS = 1


class Options(NamedTuple):
    step_size: StepSize | None
    error: GainProcess | None
    burn_in: int
    seed: int | None  # of the shuffle, if there is one
    progress: bool | None


class Outcome(NamedTuple):
    run: Pass
    estimate: Correction
    seen: Seen


def outcome_of(
    source: Source, options: Options, data: Any, chunks: Iterator[Any], earlier: Outcome | None
) -> Outcome:
    """Of the `chunks` of `data`, after the rows of an earlier outcome, which stays as it is."""
    in_memory = rows.in_memory(data)
    seed, total = (options.seed, rows.size(data)) if in_memory else (None, None)
    shuffled = seed is not None and earlier is None

    def reading(chunks: Iterable[Any], work: Callable[[Iterator[PyTree]], Pass]) -> Outcome:
        seen = Seen() if earlier is None else earlier.seen.copy()
        with ExitStack() as stack:
            run = work(_shown(source.pieces(chunks, seed, seen), total, options.progress, stack))
            return Outcome(run, _checked_estimate(run, options, shuffled), seen)

    if earlier is not None and earlier.run.descent is not None:
        return reading(chunks, lambda pieces: earlier.run.through(pieces, shuffled))
    held = [] if earlier is None else list(earlier.run.pilot.sample.pieces())

    def in_one_pass(pieces: Iterator[PyTree]) -> Pass:
        pilot, rest = find_pilot(source, chain(held, pieces), in_memory, shuffled)
        if rest is None:
            return Pass.start(source, pilot, None)
        step_size, error = options.step_size or pilot.step_size(), options.error or pilot.gain()
        schedule = PassSettings(step_size, error, max(options.burn_in, pilot.n))
        return Pass.start(source, pilot, schedule).through(rest, shuffled)

    def offline(pieces: Iterator[PyTree]) -> Pass:
        pilot = last_pilot(source, rows.joined(*held, *pieces), None, shuffled)
        return Pass.start(source, pilot, None)

    if not in_memory:
        return reading(chunks, in_one_pass)
    with suppress(Pulled):
        if not (outcome := reading(chunks, in_one_pass)).estimate.pulled:
            return outcome
    return reading([data], offline)


def _checked_estimate(run: Pass, options: Options, shuffled: bool) -> Correction:
    """Rows that were shuffled here are in random order, and a test could only be wrong."""
    descent, pilot = run.descent, run.pilot
    if not shuffled:
        run.order.check(run.source.layout)
    estimate = offline_estimate(run) if descent is None else corrected_estimate(run)
    if not shuffled:
        check_order(run, estimate)
    if descent is None:
        return estimate
    if options.burn_in > pilot.n > descent.batches.n:
        raise FitError(
            f"too few rows: {descent.batches.n} follow the burn-in of {options.burn_in}, and "
            f"{pilot.n} are needed; give more rows, or a smaller burn_in"
        )
    if options.step_size or options.error:
        descent.check_stable(pilot, run.t)
    return estimate


def _shown(
    pieces: Iterable[PyTree], total: int | None, shown: bool | None, stack: ExitStack
) -> Iterator[PyTree]:
    """The same pieces, with a progress bar once they have taken a while. The stack closes it."""
    due, meter, read = time.monotonic() + _QUIET_SECONDS * (not shown), None, 0
    for piece in pieces:
        if meter is None and time.monotonic() >= due:
            meter = stack.enter_context(metering("fitting", shown))
        read += rows.length(piece)
        if meter is not None:
            meter.reach(f"fitting, {read:,} rows read", read, total)
        yield piece
