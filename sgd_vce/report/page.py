"""An HTML page of sections, with its pictures inside it.

Everything that goes in is text, and is escaped. The markup is in `page.html`.
"""

import re
import warnings
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from typing import Any, NamedTuple

import jinja2
import matplotlib
from markupsafe import Markup, escape
from matplotlib import mathtext
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

STYLE: Any = {"font.size": 9, "legend.fontsize": "small"}
# In an SVG, the browser's fonts draw the text, so a label may be in any script.
_SAVING: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "savefig.dpi": 130}
# What may follow ^ or _: text in parentheses, which may nest once, text in braces, or one word.
_INDEX = r"\(((?:[^()]|\([^()]*\))*)\)|\{([^}]*)\}|(−?[\w.]*\w)"


class Link(NamedTuple):
    text: str
    anchor: str


class Badge(NamedTuple):
    passed: bool


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Link | Badge]]
    wraps: bool = True  # If not, each row keeps to one line, and the table scrolls sideways.


class Picture(NamedTuple):
    svg: bytes
    caption: str

    @property
    def source(self) -> str:
        """The picture as the address of an <img>, in which nothing can run."""
        return "data:image/svg+xml;base64," + b64encode(self.svg).decode()


class Section(NamedTuple):
    heading: str
    text: str = ""
    pictures: Sequence[Picture] = ()
    table: Table | None = None
    formulas: Sequence[Picture] = ()
    command: str = ""
    anchor: str = ""


def render(title: str, sections: Sequence[Section], indices: bool = False) -> str:
    """Return the page as HTML.

    With `indices`, ^ and _ raise and lower what follows them, which does not suit a user's text.
    """
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["prose"] = _mark_up_indices if indices else escape
    return environment.get_template("page.html").render(title=title, sections=sections)


def export_figure(figure: Figure, form: str) -> bytes:
    """Return the figure as the bytes of a file, in a format such as "svg"."""
    buffer = BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context(STYLE | _SAVING):
        warnings.filterwarnings("ignore", "Glyph")  # The browser may have what Matplotlib lacks.
        figure.savefig(buffer, format=form)
    figure.set_layout_engine("none")  # Another format need not work the layout out again.
    return buffer.getvalue()


def typeset(latex: str) -> Picture:
    """Return the formula typeset as outlines, which need no script and no font."""
    buffer = BytesIO()
    font = FontProperties(size=14, math_fontfamily="cm")
    displayed = latex.replace(r"\frac", r"\dfrac")
    mathtext.math_to_image(f"${displayed}$", buffer, font, format="svg")
    return Picture(buffer.getvalue(), latex)


def _mark_up_indices(text: str) -> Markup:
    def mark_up(match: re.Match) -> str:
        tag = "sup" if match[1] == "^" else "sub"
        index = match[2] or match[3] or match[4]
        return f"<{tag}>{index}</{tag}>"

    return Markup(re.sub(rf"([\^_])(?:{_INDEX})", mark_up, escape(text)))
