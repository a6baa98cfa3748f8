"""A grid of text as a LaTeX or a Markdown table. Everything that goes in is escaped."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple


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
