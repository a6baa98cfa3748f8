"""Every example in the manual runs, and prints what its page says.

A `print` states its output in a comment, up to any colon, or in the `text` block after its example.
A number must match to its last stated digit. Seeds are fixed, so this holds for simulated numbers
too, but one with a stated standard error may be off by a quarter of that.
"""

import io
import re
import sys
from collections import defaultdict
from decimal import Decimal

import pytest

from sgd_vce.config.experiment import read_experiment

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan\b|inf\b)")


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def outputs(page):
    """Run a page's examples in turn. Yield each stated output with the printed one."""
    printed = defaultdict(io.StringIO)

    def record(*values):
        print(*values, file=printed[sys._getframe(1).f_lineno])

    names = {"__name__": __name__, "print": record}
    for code, block in EXAMPLE.findall(page.read_text(encoding="utf-8")):
        printed.clear()
        exec(code, names)
        rest = ""
        for number, line in enumerate(code.splitlines(), 1):
            if "print(" in line and (comment := line.partition("  # ")[2]):
                yield comment.partition(":")[0], printed[number].getvalue()
            else:
                rest += printed[number].getvalue()
        if rest or block:
            yield block, rest


def tolerance(number):
    """Just over half of a stated number's last digit, since machines round a run differently."""
    error = re.match(rf" (?:±|\\pm) ({NUMBER.pattern})", number.string[number.end() :])
    digit = 10.0 ** Decimal(number[0]).as_tuple().exponent
    return max(0.6 * digit, float(error[1]) / 4 if error else 0)


def agrees(stated, printed):
    """Whether the numbers are the stated ones, and the stated words were printed."""
    claimed, found = list(NUMBER.finditer(stated)), NUMBER.findall(printed)
    words = set(re.findall(r"[A-Za-z_]{2,}", stated)) - {"and"}
    if not (claimed or words) or len(claimed) != len(found):
        return False
    return all(word in printed for word in words) and all(
        abs(float(x[0]) - float(y)) <= tolerance(x) for x, y in zip(claimed, found, strict=True)
    )


@pytest.mark.parametrize(
    "stated, printed, expected",
    [
        ("3.04 and 1.2e12", "[[3.0412]] 1234567890123", True),
        ("3.04", "3.05", False),
        ("3.04 ± 0.20", "3.08 0.20", True),
        ("3.04 ± 0.20", "3.10 0.20", False),
        ("3.04", "-3.04", False),
        ("3.04", "nan", False),
        ("3.04", "3.04 1.0", False),
        ("boundary", "converged", False),
        ("", "3.04", False),
    ],
)
def test_only_the_printed_values_agree(stated, printed, expected):
    assert agrees(stated, printed) == expected


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, "python")], ids=lambda p: p.name)
def test_examples_print_what_the_page_states(page):
    pairs = list(outputs(page))
    assert pairs
    assert [pair for pair in pairs if not agrees(*pair)] == []


def test_the_documented_experiment_reads(tmp_path):
    (text,), (sweep,) = (
        examples(ROOT / f"docs/{x}.md", "toml") for x in ("experiment-file", "sweeps")
    )
    (tmp_path / "experiment.toml").write_text(text + sweep)
    grid = read_experiment(tmp_path / "experiment.toml").grid
    assert (grid.count, grid.problem(11).error.rho) == (12, 0.6)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
