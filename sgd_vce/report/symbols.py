"""What a paper calls the axes and the bounds, such as α for step_size.alpha."""

from collections import Counter
from collections.abc import Iterable

BOUNDS = {"theorem1_bound": "Theorem 1's bound", "recursive_bound": "recursive bound"}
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
    "step_size": "step size",
}


def symbols_of(axes: Iterable[str]) -> dict[str, str]:
    """Two axes that would share a symbol keep their names."""
    last = {axis: axis.rpartition(".")[2] for axis in axes}
    symbols = {axis: _SYMBOLS.get(name, name) for axis, name in last.items()}
    counts = Counter(symbols.values())
    return {axis: symbol if counts[symbol] == 1 else axis for axis, symbol in symbols.items()}
