"""Match the words of an experiment file to the known ones, whatever their case and hyphens."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from ..core.inputs import brief


def _bare(word: str) -> str:
    return re.sub(r"[\s_-]", "", word).casefold()


def _match(word: str, known: Collection[str]) -> str | None:
    return next((name for name in known if _bare(name) == _bare(word)), None)


def _remedy(word: str, known: Collection[str]) -> str:
    names = {_bare(name): name for name in known}
    close = get_close_matches(_bare(word), names, n=1)
    return f"did you mean {names[close[0]]}?" if close else f"use one of {', '.join(known)}"


def choice(key: str, value: Any, known: Collection[str]) -> str:
    """The known word that `value` spells."""
    if value is None:
        raise ValueError(f"{key} is missing; use one of {', '.join(known)}")
    if name := _match(str(value), known):
        return name
    raise ValueError(f"{key} is {brief(value)}; {_remedy(str(value), known)}")


def entry(table: Mapping[str, Any], name: str, default: Any) -> Any:
    return next((value for key, value in table.items() if _match(key, [name])), default)


def without(table: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if not _match(key, names)}


def entries(
    prefix: str, table: Mapping[str, Any], known: Collection[str], outer: Collection[str] = ()
) -> dict[str, Any]:
    """The table under its keys' known names. The `outer` keys belong at the top of the file."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        name = _match(key, known)
        if name is None:
            remedy = "move it above the first table" if _match(key, outer) else _remedy(key, known)
            raise ValueError(f"{prefix}{key} is not a known key; {remedy}")
        if name in found:
            raise ValueError(f"{prefix}{name} is given twice; remove one")
        found[name] = value
    return found


def require(prefix: str, table: Mapping[str, Any], required: Collection[str]) -> None:
    if missing := [prefix + name for name in required if name not in table]:
        verb, pronoun = ("is", "it") if len(missing) == 1 else ("are", "them")
        raise ValueError(f"{', '.join(missing)} {verb} missing; add {pronoun}")
