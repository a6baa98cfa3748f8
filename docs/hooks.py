"""What MkDocs adds to these pages: the README, the API reference, and typeset mathematics."""

import ast
import re
from collections import defaultdict
from html import unescape
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent

# The page of the reference that each part of the package goes on.
_PAGES = {
    "model": "Problems and their parts",
    "simulation": "Simulating",
    "engine": "Simulating",
    "codegen": "Simulating",
    "statistics": "Simulating",
    "sweeps": "Sweeps",
    "store": "Sweeps",
    "theory": "The theory",
    "tuning": "The theory",
    "inference": "Fitting",
    "report": "Plots and tables",
}
_IMPORTS = (
    "The examples assume `import sgd_vce as vce`, `import jax`, `import jax.numpy as jnp` and "
    "`import numpy as np`. In shapes, p is the size of θ and q is the size of ε. A type that ends "
    "in `Like` also takes plain numbers and lists."
)
_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def _reference() -> dict[str, str]:
    """Each page's Markdown, which lists every name that the package exports."""
    names = defaultdict(list)
    for line in ast.parse((ROOT / "sgd_vce/__init__.pyi").read_text(encoding="utf-8")).body:
        assert isinstance(line, ast.ImportFrom) and line.module
        names[_PAGES[line.module.partition(".")[0]]] += [alias.name for alias in line.names]
    return {
        title: f"# {title}\n\n{_IMPORTS}\n\n"
        + "\n\n".join(f"::: sgd_vce.{x}" for x in names[title])
        for title in dict.fromkeys(_PAGES.values())
    }


def _address(title: str) -> str:
    return f"api/{title.lower().replace(' ', '-')}.md"


def on_config(config: Any) -> None:
    config.nav.insert(-1, {"API": [_address(title) for title in _reference()]})


def on_files(files: Files, config: Any) -> None:
    pages = {_address(title): text for title, text in _reference().items()}
    for address, name in ("index.md", "README.md"), ("changelog.md", "CHANGELOG.md"):
        pages[address] = (ROOT / name).read_text(encoding="utf-8").replace("](docs/", "](")
    for address, text in pages.items():
        files.append(File.generated(config, address, content=text))
    for path in *ROOT.glob("examples/**/*.*"), *ROOT.glob("notebooks/*.ipynb"):
        address = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, address, abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """The examples and the notebooks lie beside the docs in the repository, and in the site."""
    markdown = markdown.replace("](../README.md", "](index.md")
    return re.sub(r"\]\(\.\./(examples|notebooks)/", r"](\1/", markdown)


def on_page_content(html: str, **_: Any) -> str:
    """As MathML, a formula needs no script and no network."""

    def typeset(found: re.Match) -> str:
        return convert(unescape(found[2]), display="block" if found[1] == "div" else "inline")

    return _FORMULA.sub(typeset, html)
