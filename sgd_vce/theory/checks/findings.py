"""Verdicts on hypotheses."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np


class Verdict(StrEnum):
    """The outcome of checking a hypothesis, from best to worst.

    Attributes:
        HOLDS: it is proved.
        NOT_REFUTED: a search found nothing against it.
        SUSPECT: a constant keeps growing or vanishing as the search widens, or cannot be examined.
        VIOLATED: it is disproved.
    """

    HOLDS = "holds"  # proved
    NOT_REFUTED = "not refuted"  # a search found nothing
    SUSPECT = "suspect"  # a constant keeps growing or vanishing, or cannot be examined
    VIOLATED = "violated"


@dataclass(frozen=True)
class Finding:
    """The verdict on one hypothesis.

    Attributes:
        name: its short name, such as "alpha" or "L".
        theorems: the numbers of the theorems that need it.
        hypothesis: its statement.
        verdict: a `Verdict`.
        figure: the number on which the verdict rests, if there is one.
        detail: more about the verdict, in words.
        witness: the θ, of shape (p,), at which a search met that figure, if there is one.
    """

    name: str
    theorems: tuple[int, ...]
    hypothesis: str
    verdict: Verdict
    figure: float | None = None
    detail: str = ""
    witness: np.ndarray | None = None

    @property
    def remark(self) -> str:
        point = None if self.witness is None else ", ".join(f"{x:.4g}" for x in self.witness)
        return "; ".join(filter(None, [self.detail, point and f"witness [{point}]"]))


def proved(holds: object) -> Verdict:
    return Verdict.HOLDS if holds else Verdict.VIOLATED


def searched(suspect: object) -> Verdict:
    return Verdict.SUSPECT if suspect else Verdict.NOT_REFUTED


@dataclass(frozen=True)
class Assumptions:
    """The result of `check_assumptions`. `report[name]` is the `Finding` with that name.

    Attributes:
        findings: one for each hypothesis.
        theorem1: the worst verdict among Theorem 1's hypotheses.
        theorem2: the worst verdict among Theorem 2's.
    """

    findings: tuple[Finding, ...]

    @property
    def theorem1(self) -> Verdict:
        return self._worst(1)

    @property
    def theorem2(self) -> Verdict:
        return self._worst(2)

    def __getitem__(self, name: str) -> Finding:
        return {finding.name: finding for finding in self.findings}[name]

    def __str__(self) -> str:
        lines = [f"Theorem 1: {self.theorem1}", f"Theorem 2: {self.theorem2}"]
        for finding in self.findings:
            figure = "" if finding.figure is None else f" ({finding.figure:.4g})"
            detail = f"; {finding.remark}" if finding.remark else ""
            lines.append(f"  {finding.hypothesis}: {finding.verdict}{figure}{detail}")
        return "\n".join(lines)

    def _worst(self, theorem: int) -> Verdict:
        verdicts = (finding.verdict for finding in self.findings if theorem in finding.theorems)
        return max(verdicts, key=list(Verdict).index)
