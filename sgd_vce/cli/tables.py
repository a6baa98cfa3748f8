"""Results as tables for a terminal."""

import math
from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..sweeps.cell import Cell

_MOST_COORDINATES = 5


def show_cell(cell: Cell, with_history: bool) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    burn_in = f", burn-in {cell.burn_in:,}" if cell.burn_in else ""
    console.print(f"{cell.paths:,} paths of {cell.steps:,} steps{burn_in}, seed {cell.seed}")
    if with_history:
        console.print(_table(("t", "mse_last", "mse_average", "mse_error"), _history_rows(cell)))
    console.print(_table(("", "estimate ± standard error", "limit"), _final_rows(cell)))
    if (p := cell.history.bias_average.shape[1]) > _MOST_COORDINATES:
        console.print(f"Showing {_MOST_COORDINATES} of {p} coordinates; --json has them all.")
    if cell.divergence_note:
        console.print(f"No estimates: {cell.divergence_note}.", style="bold red")
    if cell.limit_note:
        console.print(f"No limit: {cell.limit_note}.")
    console.print(
        f"{cell.device}, {cell.dtype}: {cell.path_steps_per_second / 1e6:,.1f} million "
        f"path-steps a second ({cell.run_seconds:.2f} s, after {cell.compile_seconds:.1f} s "
        "of compiling)"
    )


def with_error(value: float, se: float) -> str:
    """A value and its standard error, both rounded to the error's second digit."""
    if not math.isfinite(value):
        return "n/a"
    if not 0 < se < math.inf:
        return f"{value:.6g} ± {'0' if se == 0 else 'n/a'}"
    exponent = math.floor(math.log10(max(abs(value), se)))
    exponent = 0 if -3 < exponent < 5 else exponent
    value, se = value / 10**exponent, se / 10**exponent
    decimals = min(max(1 - math.floor(math.log10(se)), 0), 9)
    pair = f"{value:.{decimals}f} ± {se:.{decimals}f}"
    return f"({pair})e{exponent}" if exponent else pair


def _table(headers: tuple[str, ...], rows: Iterator[tuple[str, ...]]) -> Table:
    first, *others = headers
    # In a narrow terminal, a number goes on to the next line. It is never cut short.
    columns = [Column(header, justify="right", overflow="fold") for header in others]
    table = Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    return table


def _estimate(cell: Cell, name: str, *index: int, factor: int = 1) -> str:
    value, se = (getattr(cell.history, name + suffix)[index] for suffix in ("", "_se"))
    return with_error(factor * float(value), factor * float(se))


def _history_rows(cell: Cell) -> Iterator[tuple[str, ...]]:
    for row, t in enumerate(cell.history.t):
        names = ("mse_last", "mse_average", "mse_error")
        yield f"{t:,}", *(_estimate(cell, name, row) for name in names)


def _final_rows(cell: Cell) -> Iterator[tuple[str, ...]]:
    p, averaged = cell.history.bias_average.shape[1], cell.steps - cell.burn_in
    limit = np.full((p, p), np.nan) if cell.limit_covariance is None else cell.limit_covariance
    shown = range(min(p, _MOST_COORDINATES))

    def row(label: str, estimate: str, limit: float = np.nan) -> tuple[str, ...]:
        return label, estimate, "" if np.isnan(limit) else f"{limit:#.4g}"

    yield row("mse_last", _estimate(cell, "mse_last", -1))
    yield row("mse_average", _estimate(cell, "mse_average", -1))
    scaled = _estimate(cell, "mse_average", -1, factor=averaged)
    yield row(f"mse_average × {averaged:,}", scaled, limit.trace())
    for i in shown:
        yield row(f"bias_average[{i}]", _estimate(cell, "bias_average", -1, i))
    for i, j in combinations_with_replacement(shown, 2):
        yield row(f"scaled_cov[{i}, {j}]", _estimate(cell, "scaled_cov", -1, i, j), limit[i, j])
