"""The claims, in the order of the report. Each module is one section of it."""

from types import ModuleType

from ..lab import Claim
from . import (
    edges,
    exploration,
    harmonic,
    identities,
    regimes,
    running_mean,
    sharp,
    theorem1,
    theorem2,
)


def _claims_in(module: ModuleType) -> list[Claim]:
    return [value for value in vars(module).values() if isinstance(value, Claim)]


_MODULES = theorem1, theorem2, identities, running_mean, harmonic, sharp, regimes, edges
CLAIMS = {claim.id: claim for module in _MODULES for claim in _claims_in(module)}
EXPLORATIONS = {claim.id: claim for claim in _claims_in(exploration)}
