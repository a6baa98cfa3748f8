"""Numbers as people and programs read them."""

import json
import math
from typing import Any

import numpy as np


def with_error(value: float, se: float) -> str:
    """A value and its standard error, both rounded to the error's second digit."""
    if not math.isfinite(value):
        return "n/a"
    if not 0 < se < math.inf:
        return f"{value:.6g} ± {'0' if se == 0 else 'n/a'}"
    exponent = math.floor(math.log10(max(abs(value), se)))
    exponent = 0 if -3 < exponent < 5 else exponent
    value, se = value / 10**exponent, se / 10**exponent
    places = min(1 - math.floor(math.log10(se)), 9)
    pair = " ± ".join(f"{round(float(x), places):z.{max(places, 0)}f}" for x in (value, se))
    return f"({pair})e{exponent}" if exponent else pair


def number(value: float | None, digits: int = 4) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.{digits}g}"


def strict_json(document: dict[str, Any]) -> str:
    """NaN and inf become null."""
    return json.dumps(_plain(document), allow_nan=False)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, float | np.number | np.bool | np.ndarray):
        return np.where(np.isfinite(np.asarray(value)), value, np.array(None)).tolist()
    return value
