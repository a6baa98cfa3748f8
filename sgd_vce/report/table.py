"""A sweep's results as a table for a paper, in LaTeX or Markdown.

The results are first laid out as a grid of plain text, and everything in that is then escaped.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby, product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from ..core import inputs
from ..core.inputs import format_number, format_with_error
from ..sweeps.dataset import RESULT, list_estimate_titles, read_burn_in, select_horizon
from ..sweeps.grid import as_text

BOUNDS = {"theorem1_bound": "Theorem 1's bound", "recursive_bound": "recursive bound"}
# What a paper calls an axis, by the last part of its name.
_SYMBOLS = {
    "alpha": "α",
    "beta": "β",
    "gamma": "γ",
    "delta": "δ",
    "rho": "ρ",
    "tau": "τ",
    "sigma": "σ",
    "theta1": "θ₁",
    "C0": "C₀",
    "offset": "t₀",
    "steps": "T",
    "burn_in": "burn-in",
    "step_size": "step size",
}
_LATEX = {
    **{letter: "\\" + letter for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[*"},  # A line break would take them as arguments.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{letter: f"$_{k}$" for k, letter in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    "×": r"$\times$",
    "‖": r"$\|$",
    "−": "$-$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "²": "$^2$",
    "∞": r"$\infty$",
    "√": r"$\surd$",
    "λ": r"$\lambda$",
    "Λ": r"$\Lambda$",
    **{x: f"$\\{unicodedata.name(x).split()[-1].lower()}$" for x in "αβγδεζηθικμνξπρστυφχψω"},
    **{x: f"$\\{unicodedata.name(x).split()[-1].title()}$" for x in "ΓΔΘΞΠΣΦΨΩ"},
}
_MOST_ENTRIES = 100_000


class _Number(str):
    """Text that `format_with_error` or `format_number` wrote, which LaTeX sets as mathematics."""


class _Grid(NamedTuple):
    """A table as plain text."""

    stubs: Sequence[str]  # the headings of the columns that label the rows
    headings: Sequence[Sequence[str]]  # of each other column, from the outermost level in
    rows: Sequence[tuple[Sequence[str], Sequence[str]]]  # the labels, and the entries


def table(
    results: xr.Dataset,
    names: str | Sequence[str] = ("mse_last", "mse_average"),
    *,
    rows: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    power: float = 0,
    format: str = "latex",  # noqa: A002
) -> str:
    """Tabulate a sweep's results, each rounded to the second digit of its standard error.

    Args:
        results: a sweep's Dataset. Choose the values that it shows with `results.sel`.
        names: the results to show, such as "mse_average", "coverage" or "exact_mse_last".
        rows: the dimensions that run down the table, from the outermost in: axes, "t", "i", "j",
            "interval", or "result" for the names. By default, all that `columns` leaves.
        columns: those that run across it. By default the names, after all that `rows` leaves.
            Unless one of the two has "t", each cell is at its horizon.
        power: multiply by n to this power, where n is t less the burn-in.
        format: "latex", which needs the package booktabs, or "markdown".

    Returns:
        The table as text.

    Raises:
        ValueError: for an unknown name, dimension or format, or over 100,000 entries.
    """
    if not isinstance(results, xr.Dataset) or "p" not in results:
        raise ValueError(f"results is {inputs.abridge(results)}; give a sweep's Dataset")
    if RESULT in results.dims:
        raise ValueError(f"results has an axis named {RESULT}; rename it with results.rename")
    if format not in list(FORMATS):  # a list, as the user's value may be unhashable
        raise ValueError(f"format is {inputs.abridge(format)}; give latex or markdown")
    names = _list_choices("names", names, list(map(str, results)))
    if not names:
        raise ValueError("names is empty; give a result such as mse_average")
    chosen = _select_and_scale(results, names, float(inputs.as_scalar("power", power)))
    known = [*map(str, chosen.dims), RESULT]
    down = _list_choices("rows", rows, known)
    across = _list_choices("columns", columns, known)
    shared = set(down) & set(across)
    if shared:
        raise ValueError(f"{shared.pop()} is in both rows and columns; take it out of one")

    if "t" not in down + across:
        chosen = select_horizon(chosen)
        # In a folder where only some cells were extended, each must say how far it has run.
        if "t" in chosen.coords and "steps" not in chosen.dims and np.ptp(chosen.t.values):
            chosen = chosen.drop_vars("steps").assign(steps=chosen.t.variable)
            names = ["steps", *names]

    # Place the dimensions that the user left out. A single coordinate of θ needs no label.
    dims = dict.fromkeys(str(dim) for name in ("p", *names) for dim in chosen[name].dims)
    rest = [x for x in dims if x not in down + across and (chosen.sizes[x] > 1 or x not in "ij")]
    side = across if columns is None and rows is not None else down
    side.extend(rest)
    if RESULT not in down + across:  # A single title spans the table.
        across.insert(len(across) if len(names) > 1 else 0, RESULT)
    titles = {name: _write_title(results, name, power) for name in names}
    return FORMATS[format](_lay_out(chosen, titles, down, across))


def choose_symbols(axes: Iterable[str]) -> dict[str, str]:
    """Return what a paper calls each axis, such as α for step_size.alpha."""
    last_parts = {axis: axis.rpartition(".")[2] for axis in axes}
    symbols = {axis: _SYMBOLS.get(name, name) for axis, name in last_parts.items()}
    # Two axes that would share a symbol keep their names.
    counts = Counter(symbols.values())
    return {axis: symbol if counts[symbol] == 1 else axis for axis, symbol in symbols.items()}


def _list_choices(argument: str, given: Any, known: list[str]) -> list[str]:
    """Return an argument's names without repeats, and raise if one is not known."""
    if given is None:
        return []
    names = given if isinstance(given, list | tuple) else [given]
    for name in names:
        if name not in known:
            choices = ", ".join(x for x in known if not x.endswith("_se"))
            raise ValueError(f"{argument} has {inputs.abridge(name)}; give some of {choices}")
    return list(dict.fromkeys(names))


def _select_and_scale(results: xr.Dataset, names: list[str], power: float) -> xr.Dataset:
    """Return these results and their standard errors, times n^power, together with p."""
    variables = [x for name in names for x in (name, f"{name}_se") if x in results]
    chosen = results[list(dict.fromkeys([*variables, "p"]))]
    if not power:
        return chosen
    n = results.t - read_burn_in(results)
    for name in variables:
        if chosen[name].dtype.kind != "f":
            raise ValueError(f"{name} cannot be multiplied by a power of n; leave power out")
        chosen[name] = chosen[name] * n.where(n > 0) ** power
    return chosen


def _write_title(results: xr.Dataset, name: str, power: float) -> str:
    if name == "steps":
        return "T"
    titles = list_estimate_titles(results)
    kind = "linearised" if np.any(results.get("linearised", False)) else "exact"
    titles |= {f"exact_{x}": f"{title}, {kind}" for x, title in titles.items()} | BOUNDS
    factor = {0: "", 0.5: "√n × ", 1: "n × "}.get(power, f"n^{power:g} × ")
    return factor + titles.get(name, name)


def _lay_out(
    chosen: xr.Dataset, titles: dict[str, str], down: list[str], across: list[str]
) -> _Grid:
    """Return the results as a grid of text, with these dimensions down it and across it."""
    dims = down + across
    symbols = choose_symbols(dims)
    labels = {dim: list(map(_write_label, chosen[dim].values)) for dim in dims if dim != RESULT}
    labels[RESULT] = list(titles.values())
    count = prod(map(len, labels.values()))
    if count > _MOST_ENTRIES:
        raise ValueError(f"the table would have {count:,} entries; select fewer with .sel")
    # Plain arrays, as xarray is slow to index one entry at a time.
    arrays = {name: (x.dims, x.values) for name, x in chosen.items()}
    names = list(titles)

    def write_entry(index: tuple[int, ...]) -> str:
        place = dict(zip(dims, index, strict=True))

        def look_up(name: str) -> Any:
            array_dims, values = arrays[name]
            return values[tuple(place.get(str(dim), 0) for dim in array_dims)]

        if not look_up("p"):  # a gap in a folder's grid
            return ""
        name = names[place[RESULT]]
        value = look_up(name)
        if f"{name}_se" in arrays:
            return _Number(format_with_error(value, look_up(f"{name}_se")))
        return _Number(format_number(value) or "n/a") if isinstance(value, float) else str(value)

    def write_heading(dim: str, k: int) -> str:
        label = labels[dim][k]
        return f"{symbols[dim]} = {label}" if isinstance(label, _Number) else label

    def list_indices(side: list[str]) -> list[tuple[int, ...]]:
        return list(product(*(range(len(labels[dim])) for dim in side)))

    columns = list_indices(across)
    rows = []
    for row in list_indices(down):
        entries = [write_entry(row + column) for column in columns]
        if any(entries):
            rows.append(([labels[dim][k] for dim, k in zip(down, row, strict=True)], entries))
    headings = [list(map(write_heading, across, column)) or [""] for column in columns]
    stubs = ["" if dim == RESULT else symbols[dim] for dim in down]
    return _Grid(stubs, headings, rows)


def _write_label(value: Any) -> str:
    return _Number(as_text(value)) if isinstance(value, np.number) else str(value)


# From a grid of text to LaTeX or Markdown


def _write_latex(grid: _Grid) -> str:
    """Return a `tabular`, for a document that loads booktabs."""

    def join(entries: Iterable[str]) -> str:
        return " & ".join(entries) + r" \\"

    stubs = len(grid.stubs)
    alignment = "l" * stubs + "r" * len(grid.headings)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
    # Each outer heading spans its columns, with a rule beneath it.
    for level in range(1, len(grid.headings[0])):
        spans = [""] * stubs
        rules = ""
        first = stubs + 1
        for outer, alike in groupby(heading[:level] for heading in grid.headings):
            width = len(list(alike))
            spans.append(rf"\multicolumn{{{width}}}{{c}}{{{_escape_latex(outer[-1])}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + width - 1}}}"
            first += width
        lines += join(spans), rules
    innermost = [*grid.stubs, *(heading[-1] for heading in grid.headings)]
    lines += join(map(_escape_latex, innermost)), r"\midrule"

    above: Sequence[str] = ()
    for labels, entries in grid.rows:
        # Outer labels that repeat the row above are left blank, and a new group gets a gap.
        repeated = next((k for k, x in enumerate(above) if x != labels[k]), 0)
        if above and stubs > 1 and not repeated:
            lines.append(r"\addlinespace")
        blanks = [""] * repeated
        lines.append(join(map(_escape_latex, [*blanks, *labels[repeated:], *entries])))
        above = labels
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _write_markdown(grid: _Grid) -> str:
    def join(entries: Sequence[str]) -> str:
        return f"| {' | '.join(map(_escape_markdown, entries))} |"

    # Markdown has one line of headings, so the levels share it.
    head = join([*grid.stubs, *map(", ".join, grid.headings)])
    rule = "|" + ":--|" * len(grid.stubs) + "--:|" * len(grid.headings)
    body = (join([*labels, *entries]) for labels, entries in grid.rows)
    return "\n".join([head, rule, *body])


def _escape_latex(text: str) -> str:
    if isinstance(text, _Number) and text not in ("", "n/a"):
        text = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text.removesuffix(" ± n/a"))
        return "$" + text.replace("±", r"\pm").replace("inf", r"\infty") + "$"
    return "".join(_LATEX.get(letter, letter) for letter in as_one_line(text))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", as_one_line(text))


def as_one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


FORMATS = {"latex": _write_latex, "markdown": _write_markdown}
