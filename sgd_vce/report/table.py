"""A sweep's results as a table for a paper: what runs down it and across it, and its rounding."""

import re
from collections.abc import Sequence
from itertools import product
from math import isfinite, prod
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from ..core import inputs
from ..core.inputs import format_number, format_with_error
from ..sweeps.dataset import RESULT, list_axes, read_burn_in, select_horizon
from .markup import FORMATS, Grid, Markup
from .words import ENTRIES, choose_symbols, join_symbol, write_label, write_title

_MOST_ENTRIES = 100_000
_LARGEST_FIXED = 1e6  # A larger number gets a power of ten, whatever `digits` is.
_ERROR_FORMS = {True: "{} ± {}", False: "{}", "parentheses": "{} ({})"}


class _Result(NamedTuple):
    """How one of the names is shown."""

    name: str
    power: float
    percent: bool
    digits: int | None
    form: str  # one of the `_ERROR_FORMS`


def table(
    results: xr.Dataset,
    names: str | Sequence[str] = ("mse_last", "mse_average"),
    *,
    rows: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    power: float = 0,
    digits: int | Sequence[int] | None = None,
    percent: bool | str | Sequence[str] = False,
    standard_errors: bool | Literal["parentheses"] = True,
    escape: bool = True,
    format: str = "latex",  # noqa: A002
) -> str:
    r"""Tabulate a sweep's results, ready for a paper.

    Args:
        results: a sweep's Dataset. Choose the values that it shows with `results.sel`, and the
            heading of any axis but `steps` and `burn_in` with `results.rename`.
        names: the results to show, such as "mse_average", "coverage" or "exact_mse_last".
        rows: the dimensions that run down the table, from the outermost in: axes, "t", "i", "j",
            "contrast", "interval", or "result" for the names. By default, all that `columns`
            leaves. An axis with one value is left out, unless it is named here or there.
        columns: those that run across it. By default the names, after all that `rows` leaves.
            Unless one of the two has "t", each cell is at its horizon.
        power: multiply all but "coverage" by n to this power, where n is t less the burn-in.
        digits: the decimal places, or a list of them with one for each name. By default, an
            estimate is rounded to the second significant digit of its standard error.
        percent: the names to show as percentages. True means "coverage", or all if that is absent.
        standard_errors: True for 0.95 ± 0.01, "parentheses" for 0.95 (0.01), or False for 0.95.
        escape: if False, a label with a $ or a \ is your own LaTeX, and is left as it is. Other
            labels stay text.
        format: "latex", which needs the package booktabs, or "markdown".

    Returns:
        The table as text.

    Raises:
        ValueError: for an unknown name, dimension or format, or over 100,000 entries.
    """
    if not isinstance(results, xr.Dataset) or "p" not in results:
        raise ValueError(f"results is {inputs.abridge(results)}; give a sweep's Dataset")
    if RESULT in results.dims:
        raise ValueError(f"results has an axis named {RESULT}; rename it with results.rename")
    markup = _choose_markup(format, escape)
    names = _list_choices("names", names, list(map(str, results)))
    if not names:
        raise ValueError("names is empty; give a result such as mse_average")
    shown = _describe_results(names, power, digits, percent, standard_errors)
    chosen = _select_and_scale(results, shown)
    known = [*map(str, chosen.dims), RESULT]
    down = _list_choices("rows", rows, known)
    across = _list_choices("columns", columns, known)
    shared = set(down) & set(across)
    if shared:
        raise ValueError(f"{shared.pop()} is in both rows and columns; take it out of one")

    if "t" not in down + across:
        chosen = select_horizon(chosen)
        # In a folder where only some cells were extended, each must say how far it has run.
        if "t" in chosen.coords and "steps" not in chosen.dims and np.ptp(chosen.t.values):
            chosen = chosen.drop_vars("steps").assign(steps=chosen.t.variable)
            shown.insert(0, _Result("steps", 0, False, None, "{}"))

    # Place the dimensions that the user left out.
    dims = dict.fromkeys(str(dim) for name in ("p", *names) for dim in chosen[name].dims)
    rest = [dim for dim in dims if dim not in down + across]
    side = across if columns is None and rows is not None else down
    side.extend(dim for dim in rest if chosen.sizes[dim] != 1)
    # Of those with one label, such as a lone interval, only the axes and entries go unsaid.
    unsaid = [*list_axes(chosen), *ENTRIES]
    across[:0] = [dim for dim in rest if chosen.sizes[dim] == 1 and dim not in unsaid]
    if RESULT not in down + across:  # A single title spans the table.
        across.insert(len(across) if len(shown) > 1 else 0, RESULT)
    titles = [_write_heading(results, result, markup) for result in shown]
    return markup.write_table(_lay_out(chosen, shown, titles, down, across, markup))


def _choose_markup(name: str, escape: bool) -> Markup:
    if name not in list(FORMATS):  # a list, as the user's value may be unhashable
        raise ValueError(f"format is {inputs.abridge(name)}; give latex or markdown")
    markup = FORMATS[name]
    if inputs.as_flag("escape", escape):
        return markup

    def write_text(text: str) -> str:
        # A label such as running_mean or t^-0.6 would stop LaTeX, so it stays text.
        return text if "$" in text or "\\" in text else markup.write_text(text)

    return markup._replace(write_text=write_text)


def _list_choices(argument: str, given: Any, known: list[str]) -> list[str]:
    """Return an argument's names without repeats, and raise if one is not known."""
    if given is None:
        return []
    names = given if isinstance(given, list | tuple) else [given]
    for name in names:
        if name not in known:
            choices = ", ".join(x for x in known if not x.endswith("_se"))
            raise ValueError(f"{argument} has {inputs.abridge(name)}; give some of {choices}")
    return list(dict.fromkeys(names))


def _describe_results(
    names: list[str], power: Any, digits: Any, percent: Any, standard_errors: Any
) -> list[_Result]:
    """Return how each name is shown, after checking the options of `table` that say so."""
    power = float(inputs.as_scalar("power", power))
    if standard_errors not in list(_ERROR_FORMS):
        given = inputs.abridge(standard_errors)
        raise ValueError(f'standard_errors is {given}; give True, False or "parentheses"')
    form = _ERROR_FORMS[standard_errors]

    if percent is True:
        percent = "coverage" if "coverage" in names else names
    percentages = _list_choices("percent", None if percent is False else percent, names)

    digits = list(digits) if isinstance(digits, list | tuple) else [digits]
    if len(digits) == 1:
        digits *= len(names)
    if len(digits) != len(names):
        raise ValueError(f"digits is {digits}; give one, or one for each of {', '.join(names)}")
    places = [x if x is None else inputs.as_whole_number("digits", x, 0, 15) for x in digits]
    return [
        _Result(name, 0 if name == "coverage" else power, name in percentages, place, form)
        for name, place in zip(names, places, strict=True)
    ]


def _select_and_scale(results: xr.Dataset, shown: list[_Result]) -> xr.Dataset:
    """Return these results and their standard errors as they are shown, together with p."""
    chosen = {"p": results.p}
    for result in shown:
        factor: Any = 100 if result.percent else 1
        if result.power:
            n = results.t - read_burn_in(results)
            factor = factor * n.where(n > 0) ** result.power
        is_scaled = result.power or result.percent
        if is_scaled and results[result.name].dtype.kind != "f":
            option = "power" if result.power else "percent"
            raise ValueError(f"{result.name} cannot be scaled; leave {option} out")
        for name in result.name, f"{result.name}_se":
            if name in results:
                chosen[name] = results[name] * factor if is_scaled else results[name]
    return xr.Dataset(chosen)


def _write_heading(results: xr.Dataset, result: _Result, markup: Markup) -> str:
    """Return a result's title, with what it is multiplied by."""
    heading = markup.write_text(write_title(results, result.name))
    if result.percent:
        heading += markup.write_text(" (%)")
    if not result.power:
        return heading
    factor = "√n" if result.power == 0.5 else f"n^{result.power:g}"
    factor = "n" if result.power == 1 else markup.write_maths(factor)
    return factor + markup.write_text(" × ") + heading


def _write_entry(value: Any, se: Any, result: _Result, markup: Markup) -> str:
    """Return one value, with its standard error unless that is None."""
    if not isinstance(value, np.floating):
        return markup.write_text(str(value))
    if np.isnan(value):
        return "n/a"
    form = "{}" if se is None else result.form
    if result.digits is not None and abs(value) < _LARGEST_FIXED:
        pair = (value, np.nan if se is None else se)
        texts = (f"{float(x):z.{result.digits}f}" if isfinite(x) else "n/a" for x in pair)
        return markup.write_maths(form.format(*texts))
    if se is None or not isfinite(value):
        return markup.write_maths(format_number(float(value)))

    is_share = result.percent or result.name == "coverage"
    text = format_with_error(float(value), float(se), plain=is_share)
    scaled = re.fullmatch(r"\((.*)\)(e.*)", text)  # such as (9.3 ± 1.5)e-3
    if not scaled:
        text = form.format(*text.split(" ± "))
    elif "±" not in form:  # Only a sum needs the brackets before its power of ten.
        text = form.format(*scaled[1].split(" ± ")) + scaled[2]
    return markup.write_maths(text)


def _write_labels(axis: xr.DataArray, symbol: str | None, markup: Markup) -> list[str]:
    """Return a dimension's labels. Across the table, a number needs its `symbol`."""
    dim = str(axis.name)
    labels = []
    for value in axis.values:
        label = write_label(dim, value)
        if not isinstance(value, np.number):
            labels.append(markup.write_text(label))
        elif symbol is None:
            labels.append(markup.write_maths(label))
        else:
            number = markup.write_maths(label) if "-" in label or "e" in label else label
            labels.append(join_symbol(dim, symbol, number))
    return labels


def _lay_out(
    chosen: xr.Dataset,
    shown: list[_Result],
    titles: list[str],
    down: list[str],
    across: list[str],
    markup: Markup,
) -> Grid:
    """Return the pieces of the table, with these dimensions down it and across it."""
    dims = down + across
    sizes = {dim: len(shown) if dim == RESULT else chosen.sizes[dim] for dim in dims}
    count = prod(sizes.values())
    if not count:
        raise ValueError("the table would be empty; select more with .sel")
    if count > _MOST_ENTRIES:
        raise ValueError(f"the table would have {count:,} entries; select fewer with .sel")
    symbols = {dim: markup.write_text(symbol) for dim, symbol in choose_symbols(dims).items()}
    labels = {
        dim: _write_labels(chosen[dim], symbols[dim] if dim in across else None, markup)
        for dim in dims
        if dim != RESULT
    }
    labels[RESULT] = titles
    # Plain arrays, as xarray is slow to index one entry at a time.
    arrays = {name: (x.dims, x.values) for name, x in chosen.items()}

    def write_entry(index: tuple[int, ...]) -> str:
        place = dict(zip(dims, index, strict=True))

        def look_up(name: str) -> Any:
            array_dims, values = arrays[name]
            return values[tuple(place.get(str(dim), 0) for dim in array_dims)]

        if not look_up("p"):  # a gap in a folder's grid
            return ""
        result = shown[place[RESULT]]
        se = look_up(f"{result.name}_se") if f"{result.name}_se" in arrays else None
        return _write_entry(look_up(result.name), se, result, markup)

    def list_labels(side: list[str], index: tuple[int, ...]) -> list[str]:
        return [labels[dim][k] for dim, k in zip(side, index, strict=True)]

    def list_indices(side: list[str]) -> list[tuple[int, ...]]:
        return list(product(*(range(sizes[dim]) for dim in side)))

    columns = list_indices(across)
    rows = []
    for row in list_indices(down):
        entries = [write_entry(row + column) for column in columns]
        if any(entries):
            rows.append((list_labels(down, row), entries))
    headings = [list_labels(across, column) or [""] for column in columns]
    stubs = ["" if dim == RESULT else symbols[dim] for dim in down]
    return Grid(stubs, headings, rows)
