"""A page of sections. Everything that goes in is text, and is escaped."""

import warnings
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


class Picture(NamedTuple):
    svg: str  # in base 64, for an <img>, in which nothing can run
    caption: str

    @classmethod
    def of(cls, figure: Figure, caption: str) -> "Picture":
        buffer = BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        return cls(b64encode(buffer.getvalue()).decode(), caption)


class Section(NamedTuple):
    heading: str
    text: str = ""
    pictures: Sequence[Picture] = ()
    table: Table | None = None


def render(title: str, sections: Sequence[Section]) -> str:
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(title=title, sections=sections)
