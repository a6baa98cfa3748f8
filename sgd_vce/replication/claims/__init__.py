"""The claims, in the order of the report. Each module has one subject."""

from types import ModuleType

from ..lab import Claim
from . import exploration, harmonic, hypotheses, learned, outside, sharp, theorem1, theorem2


def _collect_claims(*modules: ModuleType) -> dict[str, Claim]:
    """The modules' claims by id. A setting of "As in" an earlier claim becomes that claim's."""
    values = [value for module in modules for value in vars(module).values()]
    claims = [value for value in values if isinstance(value, Claim)]
    settings = {f"As in {claim.id}.": claim.setting for claim in claims}
    return {
        claim.id: claim._replace(setting=settings.get(claim.setting, claim.setting))
        for claim in claims
    }


CLAIMS = _collect_claims(theorem1, theorem2, harmonic, sharp, hypotheses, learned, outside)
EXPLORATIONS = _collect_claims(exploration)
