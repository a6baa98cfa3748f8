"""A fit as a table."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import pandas as pd


class Fitted(Protocol):
    """A `Fit`, of which a summary reads the public attributes alone."""

    def __getattribute__(self, name: str, /) -> Any: ...


class Text(str):
    """Shown as it is at a prompt or in a notebook, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def ratio(estimate: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return estimate / np.where(scale > 0, scale, np.nan)


def frame(fit: Fitted, level: float, p_values: np.ndarray) -> pd.DataFrame:
    (lower, upper), se = fit.conf_int(level).T, fit.standard_error
    columns = {
        "estimate": fit.estimate,
        "std err": se,
        "z": ratio(fit.estimate, se),
        "P>|z|": p_values,
    }
    columns |= {f"[{(1 - level) / 2:g}": lower, f"{(1 + level) / 2:g}]": upper}
    return pd.DataFrame(columns | {"nuisance share": fit.nuisance_share}, fit.names)


def text(fit: Fitted, level: float, tracks: bool) -> Text:
    numbers = fit.to_frame(level).iloc[:, : None if tracks else -1]
    # Enough digits to show a tenth of a standard error.
    digits = np.clip(np.nan_to_num(np.log10(abs(numbers["z"]).max() + 1)) + 3, 4, 15)
    precise = f".{int(digits)}g"
    forms = precise, ".3g", ".2f", ".3f", precise, precise, "z.0%"
    formatters = [f"{{:{form}}}".format for form in forms[: numbers.shape[1]]]
    header, *body = numbers.to_string(formatters=formatters, col_space=9).splitlines()
    rule = "─" * len(header)
    return Text(
        "\n".join([_title(fit, tracks), rule, header, rule, *body, rule, *_notes(fit, tracks)])
    )


def _title(fit: Fitted, tracks: bool) -> str:
    if fit.step_size is None or fit.error is None:
        return f"Offline estimate on {fit.rows:,} rows: the pilot needed them all, so no SGD ran"
    offset = float(fit.step_size.offset)
    gain, step = (
        f"{law[0]:.3g}·{time}^−{law[1]:.3g}" if (law := part.power_law()) else type(part).__name__
        for part, time in ((fit.error, "t"), (fit.step_size, f"(t{offset:+g})" if offset else "t"))
    )
    title = (
        f"One pass over {fit.rows:,} rows, with averaged SGD: burn-in {fit.burn_in:,}, step {step}"
    )
    return title + f", gain {gain}" * tracks


def _notes(fit: Fitted, tracks: bool) -> Iterator[str]:
    if tracks:
        yield "The nuisance share is the part of the variance due to estimating the nuisance."
    if (fit.nuisance_share < -0.005).any():
        yield "Where it is negative, the nuisance's noise cancels some of the gradient's."
    if fit.few_rows:
        listed = ", ".join(f"{name} (about {count:.0f})" for name, count in fit.few_rows.items())
        yield f"Few rows inform {listed}."
        yield "Those intervals and p-values are Student's, and fewer than 2 rows give none."
