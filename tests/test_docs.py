import re

import pytest

from sgd_vce.config.experiment import read_experiment

from .support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, "python")], ids=lambda p: p.name)
def test_python_examples_print_numbers(page, capsys):
    exec("\n".join(examples(page, "python")), {"__name__": __name__})
    output = capsys.readouterr().out
    assert re.search(r"\d", output)
    assert "nan" not in output


def test_the_documented_experiment_reads(tmp_path):
    (text,), (sweep,) = (
        examples(ROOT / f"docs/{x}.md", "toml") for x in ("experiment-file", "sweeps")
    )
    (tmp_path / "experiment.toml").write_text(text + sweep)
    cells = read_experiment(tmp_path / "experiment.toml").grid.cells
    assert (len(cells), cells[-1].problem.error.rho) == (12, 0.6)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
