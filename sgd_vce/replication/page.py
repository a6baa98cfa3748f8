"""The replication's report."""

from typing import Any

from ..report.page import Badge, Link, Picture, Section, Table, render, typeset
from .claims import CLAIMS, EXPLORATIONS

_METHOD = (
    "Simulations are compared with exact moments, and exact moments with limits. A tolerance is "
    "float64's rounding, a multiple of the standard error that allows for the number of "
    "comparisons, or what a stated rate of convergence leaves at the last horizon. Where a figure "
    "has bands, its dots are simulated, and the bands span two standard errors each way. Where a "
    "check has several values, its row shows the one nearest to failing; claims.json has them all."
)
_MODEL = (
    "SGD on F, with minimizer θ* and Hessian H there, takes fresh noise ξ and an error b that "
    "reuses past innovations ε. S and Q are the covariances of ξ and ε, and C0 is that between "
    "them. A gain γ makes b the average z of ε. Γ and K are the limits of Γ_T, the covariance of "
    "the error's sum over T, and of the mean total weight of an innovation. F is μ-strongly convex "
    "and L-smooth, and E‖ξ‖² ≤ σ². Theorem 1 starts at a time n with MSE a_n, and c₀ = μD / (2 − "
    "2α). On an axis, n is the number of iterates averaged."
)
_UPDATE = (
    r"\theta_{t+1} = \theta_t - \eta_t\,[\nabla F(\theta_t) + \xi_{t+1} + b_t],"
    r" \qquad \eta_t = D\,t^{-\alpha}, \qquad e_t = \theta_t - \theta^*",
    r"b_t = \sum_{s \leq t} W_{t,s}\,\varepsilon_s + \delta_t,"
    r" \qquad z_t = z_{t-1} + \gamma_t\,(\varepsilon_t - z_{t-1})",
)
_EXPLORATION = "This goes past the theorems. Nothing here is predicted, so there are no verdicts."


_TITLE = "SGD with a vanishing, correlated error: the claims, checked"
_HEADERS = "check", "verdict", "measured", "", "predicted", "tolerance", "from", "rules out"


def render_page(document: dict[str, Any], pictures: dict[str, bytes]) -> str:
    """The HTML for the contents of claims.json, given each claim's figure as an SVG."""
    model = Section("The model", _MODEL, formulas=[typeset(latex) for latex in _UPDATE])

    def describe(outcomes: list[dict[str, Any]]) -> list[Section]:
        return [_describe_outcome(outcome, pictures[outcome["id"]]) for outcome in outcomes]

    sections = [_list_verdicts(document), model, *describe(document["claims"])]
    if document["explorations"]:
        sections += [Section("Exploration", _EXPLORATION), *describe(document["explorations"])]
    return render(_TITLE, sections, indices=True)


def _list_verdicts(document: dict[str, Any]) -> Section:
    claims = document["claims"]
    passed = sum(claim["passed"] for claim in claims)
    summary = (
        f"{passed} of {len(claims)} claims passed, at the {document['scale']} scale with seed "
        f"{document['seed']}, on {document['device']} with JAX {document['jax_version']}. "
    )
    rows = [
        (Link(claim["id"], claim["id"]), claim["title"], Badge(claim["passed"])) for claim in claims
    ]
    return Section("Verdicts", summary + _METHOD, table=Table(("id", "claim", "verdict"), rows))


def _describe_outcome(outcome: dict[str, Any], svg: bytes) -> Section:
    claim = (CLAIMS | EXPLORATIONS)[outcome["id"]]
    caption = claim.setting
    if outcome["simulations"]:
        caption += f" Simulated: {'; '.join(outcome['simulations'])}."
    table = None
    if "checks" in outcome:
        heading = claim.title
        table = Table(_HEADERS, [_format_check(check) for check in outcome["checks"]])
    else:
        heading = f"Exploration: {claim.title[0].lower()}{claim.title[1:]}"
    return Section(
        heading,
        claim.statement,
        formulas=[typeset(latex) for latex in claim.formulas],
        pictures=[Picture(svg, caption)],
        table=table,
        command=outcome["command"],
        anchor=claim.id,
    )


def _format_check(check: dict[str, Any]) -> tuple:
    """A row of the table, with the value that is nearest to failing."""

    def format_value(name: str, digits: int) -> str:
        value = check[name][check["closest"]]
        return "n/a" if value is None else f"{value:.{digits}g}"

    rival = check["rival"]
    return (
        check["name"],
        Badge(check["passed"]),
        format_value("measured", 5),
        check["relation"],
        format_value("predicted", 5),
        format_value("tolerance", 2),
        check["basis"],
        rival["name"] if rival and rival["rejected"] else "",
    )
