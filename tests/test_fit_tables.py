"""Tables of each library, their columns' names, and chunks that come again."""

from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sgd_vce as vce

from .support import assert_close
from .test_fit import CENTRED, LEAST_SQUARES, chunked, outcome, regression

X, Y = regression()
LIBRARIES = pytest.mark.parametrize(
    "table", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
)


@pytest.mark.compat
def test_tables_keep_their_names():
    X, y = regression()
    table = pd.DataFrame({"id": range(5000), "größe": X[:, 0], "age": X[:, 1], "y": y, "note": "a"})
    features, plain = table[["größe", "age"]], vce.fit(LEAST_SQUARES, (X, y), [0, 0])
    result = vce.fit(LEAST_SQUARES, (features, table.y), [0, 0])
    assert (plain.names, result.names) == (["theta[0]", "theta[1]"], ["größe", "age"])
    assert vce.fit(CENTRED, (features, table[["y"]])).names == ["intercept", "größe", "age"]
    row = next(line for line in repr(result.summary(0.9)).splitlines() if line.startswith("age"))
    assert float(row.split()[5]) == pytest.approx(result.conf_int(0.9)[1, 0], abs=1e-3)
    assert list(result.to_frame().estimate) == list(plain.estimate)

    by_name = vce.PlugInModel(
        loss=lambda theta, _, row: (theta[0] * row["größe"] + theta[1] * row["age"] - row["y"]) ** 2
    )
    named = vce.fit(by_name, table, {"a": 0, "b": 0})
    assert named.names == ["a", "b"]
    assert_close(outcome(named), outcome(plain), 1e-9)


def test_a_csv_file_streams(tmp_path):
    X, y = regression()
    text = "".join(f"{a:.17g},{b:.17g}\n" for a, b in zip(X[:, 1].round(), y, strict=True))
    (tmp_path / "rows.csv").write_text("x,y\n" + text)
    model = vce.PlugInModel(loss=lambda theta, _, row: (theta[0] * row["x"] - row["y"]) ** 2)
    with pd.read_csv(tmp_path / "rows.csv", chunksize=700) as chunks:
        streamed = vce.fit(model, chunks, 0)
    whole = vce.fit(model, {"y": y, "x": jnp.asarray(X[:, 1].round())}, 0, shuffle=False)
    assert_close(outcome(streamed), outcome(whole), 1e-9)


@pytest.mark.compat
@LIBRARIES
def test_columns_are_matched_by_name(table):
    head, tail = (
        table({"a": X[:3000, 0], "b": X[:3000, 1]}),
        table({"b": X[3000:, 1], "a": X[3000:, 0]}),
    )
    labels = table({"y": Y[:3000]})["y"]
    result = vce.fit(CENTRED, (head, labels), shuffle=False).update((tail, Y[3000:]))
    assert result.names == ["intercept", "a", "b"]
    assert_close(result.conf_int(), vce.fit(CENTRED, (X, Y), shuffle=False).conf_int(), 1e-9)


@LIBRARIES
def test_columns_that_are_not_numbers(table):
    for column, message in (
        (np.arange(3).astype("datetime64[ms]"), "holds dates"),
        (np.arange(3).astype("timedelta64[ms]"), "holds dates"),
        (["1", "2", "3"], "holds '1'"),
        ([1.0, None, 3.0], "has a missing"),
        ([True, None, False], "has a missing"),
    ):
        with pytest.raises(ValueError, match=f"column 'b' {message}"):
            vce.fit(CENTRED, (table({"a": Y[:3], "b": column}), Y[:3]))


def test_categories_and_dates_outside_a_table():
    codes = pd.Categorical([1, 2, 1])
    for column in (
        codes,
        pd.Series(codes),
        pa.array(codes),
        pl.Series(list("121"), dtype=pl.Categorical),
    ):
        with pytest.raises(ValueError, match="is categorical"):
            vce.fit(CENTRED, (X[:3], column))
    for column in np.arange(3).astype("datetime64[ns]"), pd.date_range("2020", periods=3):
        with pytest.raises(ValueError, match="holds dates"):
            vce.fit(CENTRED, (X[:3], column))


def test_every_kind_of_number_is_read():
    a, b = X[:50, 0] > 1, X[:50, 1].round()
    expected = vce.fit(CENTRED, (np.c_[a, b], Y[:50])).estimate
    for table in (
        pd.DataFrame({0: pd.array(a), 1: pd.array(b, "Int8")}),
        pd.DataFrame({"a": a, "b": b}).astype(object),
        pd.DataFrame({"a": pd.arrays.SparseArray(a), "b": b}),
        pl.DataFrame({"a": a, "b": [Decimal(int(x)) for x in b]}),
    ):
        assert_close(vce.fit(CENTRED, (table, Y[:50])).estimate, expected, 1e-12)


def test_a_column_names_only_its_own_coefficient():
    model = vce.PlugInModel(loss=lambda theta, _, row: (theta[::-1] @ row[0] - row[1]) ** 2 / 2)
    result = vce.fit(model, (pd.DataFrame(X[:50], columns=["a", "b"]), Y[:50]), [0, 0])
    assert result.names == ["theta[0]", "theta[1]"]


def test_a_chunk_that_comes_again_is_refused():
    result = vce.fit(CENTRED, (X, Y))
    for again in (
        lambda: result.update((X, Y)),
        lambda: result.update((X[::-1], Y[::-1])),
        lambda: vce.fit(CENTRED, (X[:50], Y[:50])).update((X[:50], Y[:50])),
        lambda: vce.fit(CENTRED, [*chunked((X, Y), 16)] * 2),
    ):
        with pytest.raises(vce.FitError, match="repeat an earlier chunk"):
            again()


def test_rows_that_repeat_by_chance_or_within_a_table_are_accepted():
    rng = np.random.default_rng(0)
    assert vce.fit(CENTRED, (np.tile(X, (2, 1)), np.tile(Y, 2))).rows == 10_000
    few = rng.integers(6, size=3000)
    for size in 3, 100:
        assert vce.fit(CENTRED, chunked((X[few], Y[few]), size)).rows == 3000
