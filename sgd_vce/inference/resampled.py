"""A user's data as the rows of a `DataProblem`."""

from contextlib import suppress
from typing import Any

from ..core import inputs
from ..core.arrays import PyTree, is_traced
from ..core.shapes import Data
from ..model.data.rows import HeldRows
from .data import rows, tables


class Resampled(HeldRows):
    """Rows that are drawn with replacement from a data set, which is then the population.

    Args:
        data: an array, a DataFrame or a dict of columns, or a tuple such as (X, y), as for `fit`.
            From a single table, columns with text or missing values are left out.

    Raises:
        ValueError: if the data is empty or is not in memory.
    """

    def __init__(self, data: Data) -> None:
        if not rows.in_memory(data) or rows.size(data) == 0:
            raise ValueError(
                f"data is {inputs.brief(data)}; give an array, a DataFrame or a tuple such as "
                "(X, y), with at least one row"
            )
        if is_traced(data):
            self.data = data
        elif (columns := tables.named_columns(data)) is None:
            self.data = _read(data, None)
        else:
            usable = []
            for key in columns:
                with suppress(ValueError):
                    usable += _read(data, (key,))
            self.data = _read(data, tuple(usable))


def _read(data: Any, keys: tuple | None) -> PyTree:
    return rows.joined(*rows.pieces(data, rows.Layout.of(data, keys), None))
