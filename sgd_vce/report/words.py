"""What tables and plots call a sweep's dimensions, labels and results."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from ..sweeps.dataset import list_estimate_titles
from ..sweeps.grid import as_text

BOUNDS = {"theorem1_bound": "Theorem 1's bound", "recursive_bound": "recursive bound"}
# The dimensions that count the entries of a vector or a matrix.
ENTRIES = {"i": "coordinate", "j": "second coordinate", "contrast": "contrast"}
# What a paper calls an axis, by the last part of its name.
_SYMBOLS = {
    "alpha": "α",
    "beta": "β",
    "gamma": "γ",
    "delta": "δ",
    "rho": "ρ",
    "tau": "τ",
    "sigma": "σ",
    "theta1": "θ₁",
    "C0": "C₀",
    "offset": "t₀",
    "steps": "T",
    "burn_in": "burn-in",
}
_INTERVALS = {
    "random_scaling": "random scaling",
    "batch_means": "batch means",
    "t_statistic": "t-statistic",
    "hulc": "HulC",
}
_TITLES = BOUNDS | {
    "length": "length",
    "steps": "T",
    "p": "dimension",
    "diverged": "diverged paths",
    "path_count": "paths",
    "limit_covariance": "limiting covariance",
}


def choose_symbols(dims: Iterable[str]) -> dict[str, str]:
    """Return what a paper calls each dimension, such as α for step_size.alpha."""
    owners, symbols = {}, {}
    for dim in dims:
        if not dim.replace(".", "_").isidentifier():  # The user has renamed it for print.
            owners[dim], symbols[dim] = "", dim
            continue
        owners[dim], _, name = dim.rpartition(".")
        symbols[dim] = ENTRIES.get(dim) or _SYMBOLS.get(name) or _as_words(name)
    # Two axes that would share a symbol say whose it is.
    counts = Counter(symbols.values())
    return {
        dim: symbol if counts[symbol] == 1 else f"{_as_words(owners[dim])} {symbol}".strip()
        for dim, symbol in symbols.items()
    }


def write_label(dim: str, value: Any) -> str:
    """Return a label as text. A built-in interval gets the name that a paper gives it."""
    text = as_text(value)
    return _INTERVALS.get(text, text) if dim == "interval" else text


def join_symbol(dim: str, symbol: str, number: str) -> str:
    """Return a number on a dimension with its symbol, such as "α = 0.6" or "coordinate 1"."""
    return f"{symbol} {number}" if dim in ENTRIES else f"{symbol} = {number}"


def write_title(results: xr.Dataset, name: str) -> str:
    """Return a result's name in words, such as "MSE of the average, exact"."""
    kind = "linearised" if np.any(results.get("linearised", False)) else "exact"
    titles = list_estimate_titles(results) | _TITLES
    for estimate, title in list(titles.items()):
        titles[f"exact_{estimate}"] = f"{title}, {kind}"
        titles[f"{estimate}_se"] = f"{title}, standard error"
    return titles.get(name) or _as_words(name.replace("theorem1", "Theorem 1's"))


def as_one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _as_words(name: str) -> str:
    return name.replace("_", " ").replace(".", " ")
