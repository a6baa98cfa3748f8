"""Tables for a terminal, and those of `check` and `tune`."""

import sys
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..core.formatting import number
from ..model.data.problem import AnyProblem
from ..theory.checks.findings import Assumptions
from ..tuning.region import value_of
from ..tuning.tune import Tuning


def new_console() -> Console:
    width = None if sys.stdout.isatty() else 1000  # A file or a pipe keeps a row on one line.
    return Console(width=width, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_assumptions(report: Assumptions) -> None:
    console, findings = new_console(), report.findings
    console.print(f"Theorem 1 (the MSE bound): {report.theorem1}")
    console.print(f"Theorem 2 (the central limit theorem): {report.theorem2}")
    rows = (
        (f.hypothesis, ", ".join(map(str, f.theorems)), f.verdict, number(f.figure))
        for f in findings
    )
    console.print(table(("hypothesis", "theorem", "verdict", "figure"), rows))
    for finding in filter(lambda finding: finding.remark, findings):
        console.print(f"{finding.name}: {finding.remark}")


def show_tuning(result: Tuning, problem: AnyProblem, steps: int, target: str) -> None:
    console = new_console()
    rows = [
        (name, number(value_of(problem, name), 6), number(value, 6))
        for name, value in result.values.items()
    ]
    for label, factor in (target, 1), (f"{target} × {steps:,}", steps):
        rows.append((label, number(factor * result.before), number(factor * result.after)))
    console.print(table(("", "before", "after"), rows))
    verdicts = {
        "converged": "Converged",
        "boundary": f"Stopped at the boundary of {' and '.join(result.at_boundary)}",
        "unfinished": "Stopped before converging",
        "unchanged": "No admissible point is better than the start",
    }
    console.print("; ".join([verdicts[result.status], *result.caveats]) + ".")


def table(headers: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Table:
    first, *others = headers
    # In a narrow terminal, a number goes on to the next line. It is never cut short.
    columns = [Column(header, justify="right", overflow="fold") for header in others]
    made = Table(
        Column(first, overflow="fold"),
        *columns,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in rows:
        made.add_row(*row)
    return made
