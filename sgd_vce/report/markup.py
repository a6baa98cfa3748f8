"""LaTeX and Markdown: how each writes text and numbers, and how it makes a table of them."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from .words import as_one_line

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


class Grid(NamedTuple):
    """The pieces of a table, each of which is marked up already."""

    stubs: Sequence[str]  # the headings of the columns that label the rows
    headings: Sequence[Sequence[str]]  # of each other column, from the outermost level in
    rows: Sequence[tuple[Sequence[str], Sequence[str]]]  # the labels, and the entries


class Markup(NamedTuple):
    """A format's three functions."""

    write_text: Callable[[str], str]
    write_maths: Callable[[str], str]  # for our own numbers and powers, such as "1e-3" or "√n"
    write_table: Callable[[Grid], str]


def _write_latex_text(text: str) -> str:
    return "".join(_LATEX.get(letter, letter) for letter in as_one_line(text))


def _write_latex_maths(text: str) -> str:
    text = re.sub(r" ± n/a| \(n/a\)", "", text)
    text = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)
    text = re.sub(r"^n\^(.*)", r"n^{\1}", text)
    for plain, latex in ("±", r"\pm"), ("inf", r"\infty"), ("√n", r"\sqrt{n}"), (" (", r"\ ("):
        text = text.replace(plain, latex)
    return f"${text}$"


def _write_latex_table(grid: Grid) -> str:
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
            spans.append(rf"\multicolumn{{{width}}}{{c}}{{{outer[-1]}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + width - 1}}}"
            first += width
        lines += join(spans), rules
    lines += join([*grid.stubs, *(heading[-1] for heading in grid.headings)]), r"\midrule"

    above: Sequence[str] = ()
    for labels, entries in grid.rows:
        # Outer labels that repeat the row above are left blank, and a new group gets a gap.
        repeated = next((k for k, x in enumerate(above) if x != labels[k]), 0)
        if above and stubs > 1 and not repeated:
            lines.append(r"\addlinespace")
        blanks = [""] * repeated
        lines.append(join([*blanks, *labels[repeated:], *entries]))
        above = labels
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _write_markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", as_one_line(text))


def _write_markdown_table(grid: Grid) -> str:
    def join(entries: Sequence[str]) -> str:
        return f"| {' | '.join(entries)} |"

    # Markdown has one line of headings, so the levels share it.
    head = join([*grid.stubs, *map(", ".join, grid.headings)])
    rule = "|" + ":--|" * len(grid.stubs) + "--:|" * len(grid.headings)
    body = (join([*labels, *entries]) for labels, entries in grid.rows)
    return "\n".join([head, rule, *body])


FORMATS = {
    "latex": Markup(_write_latex_text, _write_latex_maths, _write_latex_table),
    "markdown": Markup(_write_markdown_text, str, _write_markdown_table),
}
