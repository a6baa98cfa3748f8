"""Results as tables for a terminal."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import combinations_with_replacement

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..sweeps.cell import Cell
from ..sweeps.experiment import Experiment
from ..theory.checks.findings import Assumptions
from ..tuning.region import value_of
from ..tuning.tune import Tuning

_MOST_COORDINATES = 5
_console = partial(Console, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_cell(cell: Cell, with_history: bool) -> None:
    console, exact = _console(), cell.theory.exact
    burn_in = f", burn-in {cell.burn_in:,}" if cell.burn_in else ""
    reduced = ", with a control variate" if cell.control_variate else ""
    console.print(
        f"{cell.paths:,} paths of {cell.steps:,} steps{burn_in}, seed {cell.seed}{reduced}"
    )
    if with_history:
        console.print(_table(("t", "mse_last", "mse_average", "mse_error"), _history_rows(cell)))
    label = "linearised" if exact is not None and exact.linearised else "exact"
    console.print(_table(("", "estimate ± std. error", label, "z", "limit"), _final_rows(cell)))
    if cell.divergence_note:
        console.print(f"No estimates: {cell.divergence_note}.", style="bold red")
    for line in _notes(cell):
        console.print(f"{line}.")
    console.print(
        f"{cell.device}, {cell.dtype}: {cell.path_steps_per_second / 1e6:,.1f} million "
        f"path-steps a second ({cell.run_seconds:.2f} s, after {cell.compile_seconds:.1f} s "
        "of compiling)"
    )


def show_assumptions(report: Assumptions) -> None:
    console, findings = _console(), report.findings
    console.print(f"Theorem 1 (the MSE bound): {report.theorem1}")
    console.print(f"Theorem 2 (the central limit theorem): {report.theorem2}")
    rows = (
        (f.hypothesis, ", ".join(map(str, f.theorems)), f.verdict, _number(f.figure))
        for f in findings
    )
    console.print(_table(("hypothesis", "theorem", "verdict", "figure"), rows))
    for finding in filter(lambda finding: finding.remark, findings):
        console.print(f"{finding.name}: {finding.remark}")


def show_tuning(result: Tuning, experiment: Experiment, target: str) -> None:
    console = _console()
    rows = [
        (name, _number(value_of(experiment.problem, name), 6), _number(value, 6))
        for name, value in result.values.items()
    ]
    for label, factor in (target, 1), (f"{target} × {experiment.steps:,}", experiment.steps):
        rows.append((label, _number(factor * result.before), _number(factor * result.after)))
    console.print(_table(("", "before", "after"), rows))
    verdicts = {
        "converged": "Converged",
        "boundary": f"Stopped at the boundary of {' and '.join(result.at_boundary)}",
        "unfinished": "Stopped before converging",
        "unchanged": "No admissible point is better than the start",
    }
    console.print("; ".join([verdicts[result.status], *result.caveats]) + ".")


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


def _number(value: float | None, digits: int = 4) -> str:
    return "" if value is None or np.isnan(value) else f"{value:.{digits}g}"


def _table(headers: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Table:
    first, *others = headers
    # In a narrow terminal, a number goes on to the next line. It is never cut short.
    columns = [Column(header, justify="right", overflow="fold") for header in others]
    table = Table(
        Column(first, overflow="fold"),
        *columns,
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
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
    shown, limit = range(min(p, _MOST_COORDINATES)), cell.theory.limit_covariance
    limit = np.full((p, p), np.nan) if limit is None else limit

    def row(name: str, *index: int, factor: int = 1, limit: float = np.nan) -> tuple[str, ...]:
        label = f"{name}{list(index) or ''}" if factor == 1 else f"{name} × {factor:,}"
        exact, z = factor * cell.exact(name)[index], cell.z_score(name)[index]
        estimate = _estimate(cell, name, -1, *index, factor=factor)
        return label, estimate, _number(exact), "" if np.isnan(z) else f"{z:+.1f}", _number(limit)

    yield from (row("mse_last"), row("mse_average"))
    if averaged > 1:
        yield row("mse_average", factor=averaged, limit=limit.trace())
    yield from (row("bias_average", i) for i in shown)
    for i, j in combinations_with_replacement(shown, 2):
        yield row("scaled_cov", i, j, limit=limit[i, j])


def _notes(cell: Cell) -> Iterator[str]:
    theory, bound = cell.theory, cell.theory.theorem1
    if (p := cell.history.bias_average.shape[1]) > _MOST_COORDINATES:
        yield f"Showing {_MOST_COORDINATES} of {p} coordinates; --json has them all"
    if theory.exact is None:
        yield f"No exact values: {theory.exact_note}"
    elif theory.exact.linearised:
        yield "The linearised values are approximations, so z may be large"
    if theory.limit_note:
        yield f"No limit: {theory.limit_note}"
    if bound is None:
        yield f"No bound: {theory.theorem1_note}"
    elif cell.steps < bound.n:
        yield f"Theorem 1 gives no bound yet: it applies from t = {bound.n:,.12g}"
    else:
        form = f", in its t^-{bound.beta:.3g} form" if bound.beta < 1 else ""
        caveats = f" (not proved: {', and '.join(bound.caveats)})" if bound.caveats else ""
        start = f"it applies from t = {bound.n:,.0f}{form}"
        yield f"Theorem 1: mse_last <= {bound.value:.4g}; {start}{caveats}"
    if theory.recursive_bound is not None:
        caveats = " (not proved)" if theory.recursive_bound_note else ""
        yield f"Recursive bound: mse_last <= {theory.recursive_bound:.4g}{caveats}"
