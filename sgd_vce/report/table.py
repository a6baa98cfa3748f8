"""TODO"""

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
from ..core.inputs import number, with_error
from ..sweeps.dataset import RESULT, at_horizon, estimates_of
from ..sweeps.grid import as_text

# SECTION: What a paper calls the axes and the bounds, such as α for step_size.alpha.

BOUNDS = {"theorem1_bound": "Theorem 1's bound", "recursive_bound": "recursive bound"}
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


def symbols_of(axes: Iterable[str]) -> dict[str, str]:
    """Two axes that would share a symbol keep their names."""
    last = {axis: axis.rpartition(".")[2] for axis in axes}
    symbols = {axis: _SYMBOLS.get(name, name) for axis, name in last.items()}
    counts = Counter(symbols.values())
    return {axis: symbol if counts[symbol] == 1 else axis for axis, symbol in symbols.items()}


# SECTION: A grid of text as a LaTeX or a Markdown table. Everything that goes in is escaped.


class Number(str):
    """As `with_error` or `number` writes it."""


class TableLayout(NamedTuple):
    stubs: Sequence[str]  # the headings of the columns that label the rows
    headings: Sequence[Sequence[str]]  # of each other column, from the outermost level in
    rows: Sequence[tuple[Sequence[str], Sequence[str]]]  # the labels, and the entries


_LATEX = {
    **{letter: "\\" + letter for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "[*"},  # A line break would take them as its own.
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


def as_latex(layout: TableLayout) -> str:
    """A `tabular`, for a document that loads booktabs."""

    def line(entries: Sequence[str]) -> str:
        return " & ".join(entries) + r" \\"

    stubs, depth = len(layout.stubs), len(layout.headings[0])
    lines = [rf"\begin{{tabular}}{{{'l' * stubs}{'r' * len(layout.headings)}}}", r"\toprule"]
    for level in range(1, depth):
        spans, rules, first = [], "", stubs + 1
        for outer, alike in groupby(heading[:level] for heading in layout.headings):
            width = len(list(alike))
            spans.append(rf"\multicolumn{{{width}}}{{c}}{{{_latex(outer[-1])}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + width - 1}}}"
            first += width
        lines += line([""] * stubs + spans), rules
    innermost = [*layout.stubs, *(heading[-1] for heading in layout.headings)]
    lines += line(list(map(_latex, innermost))), r"\midrule"
    above: Sequence[str] = ()
    for labels, entries in layout.rows:
        same = next((k for k, x in enumerate(above) if x != labels[k]), 0)
        if above and stubs > 1 and not same:
            lines.append(r"\addlinespace")
        lines.append(line([""] * same + list(map(_latex, [*labels[same:], *entries]))))
        above = labels
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def as_markdown(layout: TableLayout) -> str:
    def line(entries: Sequence[str]) -> str:
        return f"| {' | '.join(map(_markdown, entries))} |"

    rule = "|" + ":--|" * len(layout.stubs) + "--:|" * len(layout.headings)
    head = line([*layout.stubs, *map(", ".join, layout.headings)])
    return "\n".join([head, rule, *(line([*labels, *entries]) for labels, entries in layout.rows)])


def _latex(text: str) -> str:
    if isinstance(text, Number) and text not in ("", "n/a"):
        text = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text.removesuffix(" ± n/a"))
        return "$" + text.replace("±", r"\pm").replace("inf", r"\infty") + "$"
    return "".join(_LATEX.get(letter, letter) for letter in _on_one_line(text))


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", _on_one_line(text))


def _on_one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


# SECTION: A sweep's results as a table for a paper.

FORMATS = {"latex": as_latex, "markdown": as_markdown}
_MOST_ENTRIES = 100_000


def table(
    results: xr.Dataset,
    names: str | Sequence[str] = ("mse_last", "mse_average"),
    *,
    rows: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    power: float = 0,
    format: str = "latex",
) -> str:
    """A table of a sweep's results, each rounded to the second digit of its standard error.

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
        raise ValueError(f"results is {inputs.brief(results)}; give a sweep's Dataset")
    if RESULT in results.dims:
        raise ValueError(f"results has an axis named {RESULT}; rename it with results.rename")
    if format not in list(FORMATS):
        raise ValueError(f"format is {inputs.brief(format)}; give latex or markdown")
    if not (names := _listed("names", names, list(map(str, results)))):
        raise ValueError("names is empty; give a result such as mse_average")
    chosen = _scaled(results, names, float(inputs.scalar("power", power)))
    known = [*map(str, chosen.dims), RESULT]
    down, across = _listed("rows", rows, known), _listed("columns", columns, known)
    for name in set(down) & set(across):
        raise ValueError(f"{name} is in both rows and columns; take it out of one")
    if "t" not in down + across:
        chosen = at_horizon(chosen)
        # In a folder where only some cells were extended, each must say how far it has run.
        if "t" in chosen.coords and "steps" not in chosen.dims and np.ptp(chosen.t.values):
            chosen = chosen.drop_vars("steps").assign(steps=chosen.t.variable)
            names = ["steps", *names]
    order = dict.fromkeys(str(dim) for name in ("p", *names) for dim in chosen[name].dims)
    rest = [x for x in order if x not in down + across and (chosen.sizes[x] > 1 or x not in "ij")]
    (across if columns is None and rows is not None else down).extend(rest)
    if RESULT not in down + across:  # A single title spans the table.
        across.insert(len(across) if len(names) > 1 else 0, RESULT)
    titles = [_title(results, name, power) for name in names]
    return FORMATS[format](_laid_out(chosen, dict(zip(names, titles, strict=True)), down, across))


def _listed(argument: str, given: Any, known: list[str]) -> list[str]:
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    for name in (name for name in listed if name not in known):
        choices = ", ".join(x for x in known if not x.endswith("_se"))
        raise ValueError(f"{argument} has {inputs.brief(name)}; give some of {choices}")
    return list(dict.fromkeys(listed))


def _title(results: xr.Dataset, name: str, power: float) -> str:
    titles = estimates_of(results)
    kind = "linearised" if np.any(results.get("linearised", False)) else "exact"
    titles |= {f"exact_{x}": f"{title}, {kind}" for x, title in titles.items()} | BOUNDS
    factor = {0: "", 0.5: "√n × ", 1: "n × "}.get(power, f"n^{power:g} × ")
    return "T" if name == "steps" else factor + titles.get(name, name)


def _scaled(results: xr.Dataset, names: list[str], power: float) -> xr.Dataset:
    numbers = [x for name in names for x in (name, f"{name}_se") if x in results]
    chosen, n = results[list(dict.fromkeys([*numbers, "p"]))], results.t - results.burn_in
    for name in numbers if power else ():
        if chosen[name].dtype.kind != "f":
            raise ValueError(f"{name} cannot be multiplied by a power of n; leave power out")
        chosen[name] = chosen[name] * n.where(n > 0) ** power
    return chosen


def _laid_out(
    chosen: xr.Dataset, titles: dict[str, str], down: list[str], across: list[str]
) -> TableLayout:
    symbols = symbols_of(down + across)
    labels = {x: list(map(_label, chosen[x].values)) for x in down + across if x != RESULT}
    labels[RESULT] = list(titles.values())
    if (count := prod(map(len, labels.values()))) > _MOST_ENTRIES:
        raise ValueError(f"the table would have {count:,} entries; select fewer with .sel")
    arrays, names = {name: (x.dims, x.values) for name, x in chosen.items()}, list(titles)

    def entry(*index: int) -> str:
        place = dict(zip(down + across, index, strict=True))

        def at(name: str) -> Any:
            dims, values = arrays[name]
            return values[tuple(place.get(str(dim), 0) for dim in dims)]

        if not at("p"):  # a gap in a folder's grid
            return ""
        value = at(name := names[place[RESULT]])
        if f"{name}_se" in arrays:
            return Number(with_error(value, at(f"{name}_se")))
        return Number(number(value) or "n/a") if isinstance(value, float) else str(value)

    def heading(dim: str, k: int) -> str:
        is_number = isinstance(label := labels[dim][k], Number)
        return f"{symbols[dim]} = {label}" if is_number else label

    lines, fields = ([*product(*(range(len(labels[x])) for x in dims))] for dims in (down, across))
    rows = [
        ([labels[x][k] for x, k in zip(down, line, strict=True)], entries)
        for line in lines
        if any(entries := [entry(*line, *field) for field in fields])
    ]
    headings = [list(map(heading, across, field)) or [""] for field in fields]
    return TableLayout(["" if x == RESULT else symbols[x] for x in down], headings, rows)


def _label(value: Any) -> str:
    return Number(as_text(value)) if isinstance(value, np.number) else str(value)
