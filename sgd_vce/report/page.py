"""TODO"""

import re
import warnings
from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
from markupsafe import Markup, escape
from matplotlib import mathtext
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

# SECTION: A page ends in its own checksum, which tells it from one that somebody wrote or edited.


def signed(page: bytes) -> bytes:
    return page + f"\n<!-- sgd-vce {sha256(page).hexdigest()} -->\n".encode()


def may_replace(path: Path) -> bool:
    """Whether nothing is there, or a page just as `signed` left it."""
    try:
        content = path.read_bytes()
    except OSError:
        return not path.exists()
    return content == signed(content[: -len(signed(b""))])


# SECTION: A page of sections. Everything that goes in is text, and is escaped.

STYLE: Any = {"font.size": 9, "legend.fontsize": "small"}
# In an SVG, the browser's fonts draw the text, so a label may be in any script.
_SAVING: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "savefig.dpi": 130}


class Link(NamedTuple):
    text: str
    anchor: str


class Badge(NamedTuple):
    passed: bool


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str | Link | Badge]]


class Picture(NamedTuple):
    svg: bytes
    caption: str

    @property
    def source(self) -> str:
        """For an <img>, in which nothing can run."""
        return "data:image/svg+xml;base64," + b64encode(self.svg).decode()


class Section(NamedTuple):
    heading: str
    text: str = ""
    pictures: Sequence[Picture] = ()
    table: Table | None = None
    formulas: Sequence[Picture] = ()
    command: str = ""
    anchor: str = ""


def saved(figure: Figure, form: str) -> bytes:
    buffer = BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context(STYLE | _SAVING):
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(buffer, format=form)
    figure.set_layout_engine("none")  # Another format need not work the layout out again.
    return buffer.getvalue()


def formula(latex: str) -> Picture:
    """Typeset as outlines, which need no script and no font."""
    buffer, font = BytesIO(), FontProperties(size=14, math_fontfamily="cm")
    mathtext.math_to_image(
        "$" + latex.replace(r"\frac", r"\dfrac") + "$", buffer, font, format="svg"
    )
    return Picture(buffer.getvalue(), latex)


def render(title: str, sections: Sequence[Section], indices: bool = False) -> str:
    """With `indices`, ^ and _ raise and lower what follows. It is not for a user's text."""
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["prose"] = _with_indices if indices else escape
    return environment.get_template("page.html").render(title=title, sections=sections)


def _with_indices(text: str) -> Markup:
    def placed(match: re.Match) -> str:
        tag, index = "sup" if match[1] == "^" else "sub", match[2] or match[3] or match[4]
        return f"<{tag}>{index}</{tag}>"

    index = r"\(((?:[^()]|\([^()]*\))*)\)|\{([^}]*)\}|(−?[\w.]*\w)"
    return Markup(re.sub(rf"([\^_])(?:{index})", placed, escape(text)))
