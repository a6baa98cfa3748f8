"""Fill in the theory: computed beside the simulation, shared among processes, and stored."""

import time
from collections import defaultdict

import numpy as np

from ..store.blocks import Block
from ..store.layouts import Layouts
from ..store.store import Store
from .checkpoints import Session
from .dataset import THEORY, Sheet, write_rows
from .predictions import find_refusals, plan_questions
from .team import Message
from .work import as_plain_arrays


class Theory:
    """The theory of some cells, on process 0. The workers compute what is not stored."""

    def __init__(self, session: Session, sheet: Sheet, store: Store | None) -> None:
        self.session, self.sheet, self.store = session, sheet, store
        self._keys: dict[int, str] = {}
        self._unsaved: list[int] = []
        self._awaited = 0

    def start(self, cells: np.ndarray, layouts: Layouts) -> None:
        crew, sheet = self.session.crew, self.sheet
        if self.store is not None and len(cells):
            self._keys = self.store.list_theory_keys(sheet, cells.tolist())
            cells = self._read_stored(self.store)
        for refused, notes in find_refusals(sheet.spec.grid, cells):
            write_rows(sheet.arrays, refused, notes)
            self._unsaved += refused.tolist()
        cells = np.setdiff1d(cells, self._unsaved).astype(int)
        self._awaited = len(cells)
        if not self._awaited:
            return

        questions, orders = plan_questions(crew.worker.linearised, cells, layouts), []
        for rank in range(crew.team.size):
            # A process takes consecutive cells, so that it compiles for few structures.
            share, first, its_questions = crew.team.share(range(len(cells)), rank), 0, []
            for question in questions:
                its_cells = question.cells[max(share.start - first, 0) : max(share.stop - first, 0)]
                first += len(question.cells)
                if its_cells:
                    its_questions.append(question._replace(cells=its_cells))
            orders.append(Message({"questions": its_questions}, {}))
        crew.order("start_theory", orders)

    def collect(self) -> None:
        """Wait for every cell, and write it into the sheet."""
        session, saved_at = self.session, time.monotonic()
        session.meter.begin("Computing the theory", self._awaited)
        while self._awaited:
            for reply in session.crew.order_all("take_theory", {}):
                cells = reply.header["cells"]
                write_rows(self.sheet.arrays, np.array(cells, int), reply.arrays)
                self._unsaved += cells
                self._awaited -= len(cells)
                session.meter.advance(len(cells))
            if time.monotonic() - saved_at > session.checkpoint_seconds:
                self._save()
                saved_at = time.monotonic()
        self._save()

    def _save(self) -> None:
        cells, self._unsaved = self._unsaved, []
        if self.store is not None and cells:
            rows = as_plain_arrays({name: self.sheet.arrays[name][cells] for name in THEORY})
            self.store.blocks.save(Block(keys=[self._keys[cell] for cell in cells]), rows)

    def _read_stored(self, store: Store) -> np.ndarray:
        """Fill in the cells that are stored, and return the others."""
        held, lacking = defaultdict[Block, list[int]](list), list[int]()
        for cell, key in self._keys.items():
            blocks = store.blocks.of[key]
            (held[blocks[0]] if blocks else lacking).append(cell)
        for block, cells in held.items():
            arrays = store.blocks.load(block)
            if arrays is None:
                lacking += cells
                continue
            rows = [block.rows[self._keys[cell]] for cell in cells]
            write_rows(self.sheet.arrays, cells, {name: x[rows] for name, x in arrays.items()})
        return np.array(sorted(lacking), int)
