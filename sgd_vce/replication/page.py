"""The replication's report."""

from typing import Any

from ..formatting import number
from ..report.page import Link, Picture, Section, Table, Verdict, formula, render
from .claims import CLAIMS, EXPLORATIONS

_METHOD = (
    "Simulations are compared with exact moments, and exact moments with limits. A tolerance is "
    "float64's rounding, a multiple of the standard error that allows for the number of "
    "comparisons, or what a stated rate of convergence leaves at the last horizon. Bands span two "
    "standard errors each way. Where a check has several values, its row shows the one nearest to "
    "failing; claims.json has them all."
)
_EXPLORATION = "This goes past the theorems. Nothing here is predicted, so there are no verdicts."


def replication_page(document: dict[str, Any], pictures: dict[str, bytes]) -> str:
    claims, explorations = document["claims"], document["explorations"]
    rows = [
        (Link(each["id"], each["id"]), each["title"], Verdict(each["passed"])) for each in claims
    ]
    summary = (
        f"{sum(each['passed'] for each in claims)} of {len(claims)} claims passed, at the "
        f"{document['scale']} scale with seed {document['seed']}, on {document['device']} with "
        f"JAX {document['jax_version']}. "
    )
    sections = [
        Section("Verdicts", summary + _METHOD, table=Table(("id", "claim", "verdict"), rows))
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
    return check["name"], Verdict(check["passed"]), *values, check["basis"], rival
