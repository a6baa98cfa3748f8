"""What MkDocs adds to these pages: the README, the API reference, and typeset mathematics."""

import re
from html import unescape
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files

import sgd_vce

ROOT = Path(__file__).parent.parent

# The names on each page of the reference: the main one first, and warnings and errors last.
_PAGES = {
    "Problems and their parts": """
        Problem DataProblem minimizer hessian
        Quadratic LogCosh RidgeLogistic Objective AbstractObjective Curvature
        GaussianNoise RademacherNoise StudentTNoise SampledNoise IndependentNoise Noise Stream
        NoError RunningMean HarmonicGain PowerGain CustomGain Weights
        GainProcess ErrorProcess WeightLimits Hypothesis
        StepSize Schedule Smooth SGD Momentum Method Now GaussianStart SampledStart RandomStart
        LinearRows LogisticRows Resampled SampledRows MarkovRows Rows Rng
    """,
    "Simulating": """
        simulate Run History Trajectories init advance State
        Accumulator Step Snapshot Statistic Result Observation Segment
        Interval Bootstrap TStatistic HulC RandomScaling random_scaling_quantile BatchMeans
        explain_divergence DivergenceWarning HeavyTailWarning KernelWarning
    """,
    "Sweeps": """
        sweep open_results connect Team DamagedBlockWarning ProbedFunctionWarning SweepError
    """,
    "The theory": """
        exact_moments ExactMoments limit_covariance horizon tune Tuning
        mse_bound theorem1_bound Theorem1Bound recursive_bound cumulative_error_bound
        weights column_sums limit_kernel weight_summary WeightSummary
        check_assumptions Assumptions Finding Verdict UnprovedConstantWarning HypothesisError
    """,
    "Fitting": """
        fit Fit PlugInModel LeastSquares Logistic Poisson Quantile
        AggregatedLinear AggregatedLogistic CentredRegression ControlVariateMean TD
        linearise Linearisation averaged_sgd averaged_params track_nuisance tracked_nuisance
        scale_by_step_size carry_rounding polyak_average FitError
    """,
    "Plots and tables": """
        plot_history plot_axis plot_heat_map plot_trajectories plot_normality plot_kernel table
    """,
}
_IMPORTS = (
    "The examples assume `import sgd_vce as vce`, `import jax`, `import jax.numpy as jnp` and "
    "`import numpy as np`. In shapes, p is the size of θ and q is the size of ε. A type that ends "
    "in `Like` also takes plain numbers and lists."
)
_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def _write_reference() -> dict[str, str]:
    """Return the Markdown of each page of the reference, by its title."""
    listed = " ".join(_PAGES.values()).split()
    mismatched = set(listed) ^ set(sgd_vce.__all__)
    if mismatched:
        raise ValueError(f"_PAGES and the package's exports differ in {sorted(mismatched)}")
    pages = {}
    for title, names in _PAGES.items():
        entries = [f"::: sgd_vce.{name}" for name in names.split()]
        pages[title] = "\n\n".join([f"# {title}", _IMPORTS, *entries])
    return pages


def _address(title: str) -> str:
    return f"api/{title.lower().replace(' ', '-')}.md"


def on_config(config: Any) -> None:
    config.nav.insert(-1, {"API": [_address(title) for title in _PAGES]})


def on_files(files: Files, config: Any) -> None:
    pages = {_address(title): text for title, text in _write_reference().items()}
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
