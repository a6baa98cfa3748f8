"""A progress bar with the time left, on standard error."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.progress import Progress


class Meter:
    def __init__(self, bar: Progress, description: str, quiet: bool) -> None:
        self.bar, self.task, self.quiet = bar, bar.add_task(description, total=None), quiet

    def begin(self, description: str, total: float) -> None:
        self.bar.reset(self.task, description=description, total=total)

    def advance(self, work: float) -> None:
        self.bar.advance(self.task, work)

    def reach(self, description: str, work: float, total: float | None) -> None:
        self.bar.update(self.task, description=description, completed=work, total=total)

    def say(self, line: str) -> None:
        if not self.quiet:
            print(line, file=sys.stderr)


@contextmanager
def metering(description: str, shown: bool | None = None) -> Iterator[Meter]:
    """By default it shows on a terminal, and in a notebook that has widgets."""
    console = Console(stderr=True, force_terminal=shown or None)
    quiet = shown is False
    if shown is None:
        shown = sys.stderr.isatty() or (console.is_jupyter and bool(find_spec("ipywidgets")))
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not shown) as bar:
        yield Meter(bar, description, quiet)
