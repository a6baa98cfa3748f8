"""A progress bar with the time left, on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.progress import Progress


class Meter:
    def __init__(self, bar: Progress, description: str) -> None:
        self.bar, self.task, self.total = bar, bar.add_task(description, total=None), 0.0

    def begin(self, description: str, total: float) -> None:
        self.total = total
        self.bar.reset(self.task, description=description, total=total)

    def advance(self, work: float) -> None:
        self.bar.advance(self.task, work)

    def reach(self, description: str, work: float, total: float | None) -> None:
        self.bar.update(self.task, description=description, completed=work, total=total)

    def skip(self, work: float) -> None:
        """Stored work leaves the total. Counted as done, it would flatter the time left."""
        self.total -= work
        self.bar.update(self.task, total=self.total)


@contextmanager
def metering(description: str, shown: bool | None = None) -> Iterator[Meter]:
    """By default it shows on a terminal, and in a notebook that has widgets."""
    console = Console(stderr=True, force_terminal=shown or None)
    if shown is None:
        shown = sys.stderr.isatty() or (console.is_jupyter and bool(find_spec("ipywidgets")))
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not shown) as bar:
        yield Meter(bar, description)
