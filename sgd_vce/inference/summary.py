"""A fit as a table."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import stats

if TYPE_CHECKING:
    from .fit import Fit


class Text(str):
    """Shown as it is at a prompt or in a notebook, without quotes."""

    def __repr__(self) -> str:
        return str(self)


def frame(fit: "Fit", level: float) -> pd.DataFrame:
    (lower, upper), se = fit.conf_int(level).T, fit.standard_error
    z = fit.estimate / np.where(se > 0, se, np.nan)
    columns = {"estimate": fit.estimate, "std err": se, "z": z, "P>|z|": 2 * stats.norm.sf(abs(z))}
    columns |= {f"[{(1 - level) / 2:g}": lower, f"{(1 + level) / 2:g}]": upper}
    return pd.DataFrame(columns | {"nuisance share": fit.nuisance_share}, fit.names)


def text(fit: "Fit", level: float, tracks: bool) -> Text:
    numbers = frame(fit, level).iloc[:, : None if tracks else -1]
    # Enough digits to show a tenth of a standard error.
    digits = np.clip(np.nan_to_num(np.log10(abs(numbers["z"]).max() + 1)) + 3, 4, 15)
    precise = f".{int(digits)}g"
    forms = precise, ".3g", ".2f", ".3f", precise, precise, "z.0%"
    formatters = [f"{{:{form}}}".format for form in forms[: numbers.shape[1]]]
    header, *body = numbers.to_string(formatters=formatters, col_space=9).splitlines()
    offset = float(fit.step_size.offset)
    gain, step = (
        f"{law[0]:.3g}·{time}^−{law[1]:.3g}" if (law := part.power_law()) else type(part).__name__
        for part, time in ((fit.error, "t"), (fit.step_size, f"(t{offset:+g})" if offset else "t"))
    )
    rule = "─" * len(header)
    title = f"Averaged SGD on {fit.rows:,} rows: burn-in {fit.burn_in:,}, step {step}"
    lines = [title + f", gain {gain}" * tracks, rule, header, rule, *body, rule]
    if tracks:
        lines.append(
            "The nuisance share is the part of the variance due to estimating the nuisance."
        )
    if (fit.nuisance_share < -0.005).any():
        lines.append("Where it is negative, the nuisance's noise cancels some of the gradient's.")
    return Text("\n".join(lines))
