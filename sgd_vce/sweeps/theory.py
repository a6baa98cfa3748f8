"""Fill in the theory: shared among processes, and stored at checkpoints."""

import time
from collections import defaultdict

import numpy as np

from .dataset import THEORY, Sheet
from .pieces import Session
from .predictions import predict
from .store.blocks import Block, Blocks
from .store.description import digest
from .store.packing import pack, unpack


def add_theory(sheet: Sheet, cells: list[int], keys: list[str], session: Session) -> None:
    """For the cells with these indices. The processes take one each, in turn."""
    spec, team, blocks = sheet.spec, session.team, session.blocks
    # The notes depend on the paths, and the arrays' shapes on the largest cell and the names.
    setting = repr((spec.paths, spec.times.tolist(), sheet.sizes["i"], sorted(THEORY)))
    own = {k: digest(f"{keys[k]} {sheet.steps[k]} {setting}".encode()) for k in cells if keys}
    if blocks is not None:
        cells = _not_stored(sheet, own, blocks)
    session.meter.begin("Computing the theory", len(cells))
    unsaved, saved_at = [], time.monotonic()

    def is_due() -> bytes:
        return b"due" * (time.monotonic() - saved_at > session.checkpoint_seconds)

    for first in range(0, len(cells), team.size):
        turn = cells[first : first + team.size]
        mine = [pack(**predict([spec.grid.cells[k]], spec)[0]) for k in turn[team.rank :][:1]]
        for k, packed in zip(turn, team.gather(b"".join(mine), to_all=True), strict=False):
            sheet.fill(k, unpack(packed))
        session.meter.advance(len(turn))
        unsaved += turn
        if blocks is not None and (turn[-1] == cells[-1] or team.leader(is_due)):
            rows = {name: sheet.arrays[name][unsaved] for name in THEORY}
            rows = {name: x.astype(str) if x.dtype == object else x for name, x in rows.items()}
            blocks.save(Block(keys=[own[k] for k in unsaved]), rows)
            unsaved, saved_at = [], time.monotonic()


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
