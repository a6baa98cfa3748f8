"""The claims, in the order of the report. Each module is one section of it."""

from types import ModuleType

from ..lab import Claim
from . import (
    edges,
    exploration,
    harmonic,
    identities,
    outside,
    regimes,
    running_mean,
    sharp,
    theorem1,
    theorem2,
)


def _claims_in(module: ModuleType) -> list[Claim]:
    """A setting of "As in" another claim becomes that claim's."""
    claims = [value for value in vars(module).values() if isinstance(value, Claim)]
    settings = {f"As in {claim.id}.": claim.setting for claim in claims}
    return [claim._replace(setting=settings.get(claim.setting, claim.setting)) for claim in claims]


_MODULES = theorem1, theorem2, identities, running_mean, harmonic, sharp, regimes, edges, outside
CLAIMS = {claim.id: claim for module in _MODULES for claim in _claims_in(module)}
EXPLORATIONS = {claim.id: claim for claim in _claims_in(exploration)}
