"""The figures of a sweep."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from ..sweeps.grid import as_text

# A label's dollar signs are not mathematics, and its letters stay letters in the SVG.
STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
TITLES = {"mse_last": "MSE of the last iterate", "mse_average": "n × MSE of the average"}
_MOST_TICKS, _MOST_WRITTEN = 12, 8


def scaled(results: xr.Dataset, name: str, form: str = "{}") -> xr.DataArray:
    """A variable as it is drawn. The average's error is multiplied by the iterates in it."""
    values = results[form.format(name)]
    return values * (results.t - results.burn_in) if name == "mse_average" else values


def curves(cells: Sequence[xr.Dataset], axis: str | None) -> Figure:
    figure = Figure((10, 3.8), layout="constrained")
    for panel, (name, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        heights = []
        for k, cell in enumerate(cells):
            value, se, exact = (scaled(cell, name, x).values for x in ("{}", "{}_se", "exact_{}"))
            value, exact = (np.where(x > 0, x, np.nan) for x in (value, exact))
            panel.plot(cell.t, value, "o", color=f"C{k}", markersize=3)
            panel.vlines(cell.t, value - 2 * se, value + 2 * se, color=f"C{k}", linewidth=1)
            panel.plot(
                cell.t, exact if np.isfinite(exact).any() else value, color=f"C{k}", linewidth=1
            )
            if name == "mse_average":
                panel.axhline(
                    np.nansum(cell.limit_covariance.values.diagonal()) or np.nan,
                    color=f"C{k}",
                    linestyle=":",
                    linewidth=1,
                )
            heights += [*value[np.isfinite(value)]]
        panel.set(title=title, xlabel="t")
        _logarithmic(panel, heights)
    if axis is not None:
        handles = [Line2D([], [], color=f"C{k}", marker="o") for k in range(len(cells))]
        labels = [_short(cell[axis].item()) for cell in cells]
        figure.legend(handles, labels, title=axis, loc="outside right center")
    return figure


def heat_maps(plane: xr.Dataset, rows: str, columns: str) -> Figure:
    """`plane` has these two axes, and each cell's own horizon as its t."""
    figure = Figure((10, 3.8), layout="constrained")
    for panel, (name, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        values = scaled(plane, name).transpose(rows, columns).values
        positive = values[values > 0]
        wide = positive.size and positive.max() > 10 * positive.min()
        image = panel.imshow(
            values, norm=LogNorm() if wide else Normalize(), aspect="auto", origin="lower"
        )
        panel.set(title=title, xlabel=columns, ylabel=rows, facecolor="0.85")
        for ticks, axis in (panel.xaxis, columns), (panel.yaxis, rows):
            shown = evenly(plane.sizes[axis], _MOST_TICKS)
            ticks.set_ticks(shown, [_short(label) for label in plane[axis].values[shown]])
        panel.tick_params("x", rotation=30)
        if max(values.shape) > _MOST_WRITTEN:
            figure.colorbar(image, format="%.3g").minorticks_off()
            continue
        for (i, j), value in np.ndenumerate(values):
            colour = "white" if value > 0 and image.norm(value) < 0.6 else "black"
            text = f"{value:.3g}" if np.isfinite(value) else "n/a"
            panel.text(j, i, text, color=colour, ha="center", va="center", fontsize=7)
    return figure


def evenly(count: int, most: int) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def _logarithmic(panel: Axes, heights: list[float]) -> None:
    if heights:
        panel.set(xscale="log", yscale="log", ylim=(min(heights) / 1.3, max(heights) * 1.3))
        for ticks in panel.xaxis, panel.yaxis:
            ticks.set_major_formatter("{x:g}")
            ticks.set_minor_formatter("")
        if max(heights) < 30 * min(heights):
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))


def _short(label: Any) -> str:
    text = f"{label:.4g}" if isinstance(label, float) else as_text(label)
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= 32 else text[:31] + "…"
