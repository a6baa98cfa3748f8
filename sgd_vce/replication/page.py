"""The replication's report."""

from typing import Any

from ..core.formatting import number
from ..report.page import Badge, Link, Picture, Section, Table, formula, render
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


def replication_page(document: dict[str, Any], pictures: dict[str, bytes]) -> str:
    claims, explorations = document["claims"], document["explorations"]
    rows = [(Link(each["id"], each["id"]), each["title"], Badge(each["passed"])) for each in claims]
    summary = (
        f"{sum(each['passed'] for each in claims)} of {len(claims)} claims passed, at the "
        f"{document['scale']} scale with seed {document['seed']}, on {document['device']} with "
        f"JAX {document['jax_version']}. "
    )
    sections = [
        Section("Verdicts", summary + _METHOD, table=Table(("id", "claim", "verdict"), rows)),
        Section("The model", _MODEL, formulas=[formula(each) for each in _UPDATE]),
    ]
    sections += [_section(each, pictures[each["id"]]) for each in claims]
    if explorations:
        sections += [Section("Exploration", _EXPLORATION)]
        sections += [_section(each, pictures[each["id"]]) for each in explorations]
    return render("SGD with a vanishing, correlated error: the claims, checked", sections, True)


def _section(outcome: dict[str, Any], svg: bytes) -> Section:
    claim = (CLAIMS | EXPLORATIONS)[outcome["id"]]
    headers = "check", "verdict", "measured", "", "predicted", "tolerance", "from", "rules out"
    rows = [_row(check) for check in outcome.get("checks", [])]
    sizes = "; ".join(outcome["simulations"])
    return Section(
        claim.title if rows else f"Exploration: {claim.title[0].lower()}{claim.title[1:]}",
        claim.statement,
        formulas=[formula(each) for each in claim.formulas],
        pictures=[Picture(svg, claim.setting + f" Simulated: {sizes}." * bool(sizes))],
        table=Table(headers, rows) if rows else None,
        command=outcome["command"],
        anchor=claim.id,
    )


def _row(check: dict[str, Any]) -> tuple:
    measured, predicted, tolerance = (
        number(check[name][check["closest"]], digits) or "n/a"
        for name, digits in (("measured", 5), ("predicted", 5), ("tolerance", 2))
    )
    rival = check["rival"]["name"] if check["rival"] and check["rival"]["rejected"] else ""
    values = measured, check["relation"], predicted, tolerance
    return check["name"], Badge(check["passed"]), *values, check["basis"], rival
