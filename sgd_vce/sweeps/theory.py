"""Fill in the theory: computed beside the simulation, shared among processes, and stored."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Event

import numpy as np

from ..core.arrays import Array
from ..store.blocks import Block, Blocks
from ..store.description import digest
from ..store.names import pack, unpack
from .pieces import Session
from .predictions import predict
from .results.dataset import THEORY, Sheet

_WAIT_SECONDS = 0.2


@contextmanager
def adding_theory(
    sheet: Sheet, cells: list[int], keys: dict[int, str], session: Session
) -> Iterator[None]:
    """Compute it for the cells with these indices while the body runs, and then fill it in."""
    spec, team, blocks = sheet.spec, session.team, session.blocks
    # The notes depend on the paths, and the arrays' shapes on the largest cell and the names.
    setting = repr((spec.paths, spec.times.tolist(), sheet.sizes["i"], sorted(THEORY)))
    own = {k: digest(f"{keys[k]} {sheet.steps[k]} {setting}".encode()) for k in cells if keys}
    if blocks is not None:
        cells = _not_stored(sheet, own, blocks)
    mine = [cells[k] for k in team.share(range(len(cells)))]
    ready, stopped = SimpleQueue[tuple[int, dict]](), Event()

    def work() -> None:
        for k, values in predict([spec.grid.cells[k] for k in mine], spec):
            ready.put((mine[k], values))
            if stopped.is_set():
                return

    def taken() -> list[int]:
        """Fill in what is ready, after a short wait."""
        if wait([worker], _WAIT_SECONDS).done:
            worker.result()  # It raises what the thread raised.
        done = dict(ready.get() for _ in range(ready.qsize()))
        for k, values in done.items():
            sheet.fill(k, values)
        return list(done)

    with ThreadPoolExecutor(1) as executor:
        worker = executor.submit(work)
        try:
            yield
            _collect(sheet, taken, len(cells), own, session)
        finally:
            stopped.set()


def _collect(
    sheet: Sheet, taken: Callable[[], list[int]], count: int, keys: dict[int, str], session: Session
) -> None:
    """In rounds, until every process has every cell."""
    team, blocks, unsaved, saved_at = session.team, session.blocks, list[int](), time.monotonic()
    session.meter.begin("Computing the theory", count)

    def is_due() -> bytes:
        return b"due" * (time.monotonic() - saved_at > session.checkpoint_seconds)

    def packed() -> bytes:
        cells = np.array(taken(), int)
        return pack({"cells": cells} | _rows(sheet, cells))

    while count:
        for rows in map(unpack, team.each(packed)):
            cells = rows.pop("cells").tolist()
            for name, values in rows.items():
                sheet.arrays[name][cells] = values
            unsaved, count = unsaved + cells, count - len(cells)
            session.meter.advance(len(cells))
        if blocks is not None and unsaved and (not count or team.leader(is_due)):
            blocks.save(Block(keys=[keys[k] for k in unsaved]), _rows(sheet, unsaved))
            unsaved, saved_at = [], time.monotonic()


def _rows(sheet: Sheet, cells: Array) -> dict[str, np.ndarray]:
    rows = {name: sheet.arrays[name][cells] for name in THEORY}
    return {name: x.astype(str) if x.dtype == object else x for name, x in rows.items()}


def _not_stored(sheet: Sheet, keys: dict[int, str], blocks: Blocks) -> list[int]:
    """Fill in the cells that are stored, and return the others."""
    found, lacking = defaultdict[Block, list[int]](list), list[int]()
    for cell, key in keys.items():
        (found[blocks.of[key][0]] if blocks.of[key] else lacking).append(cell)
    for block, cells in found.items():
        if (arrays := blocks.load(block)) is None:
            lacking += cells
            continue
        rows = np.array([block.rows[keys[cell]] for cell in cells])
        for name, values in arrays.items():
            sheet.arrays[name][cells] = values[rows]
    return sorted(lacking)
