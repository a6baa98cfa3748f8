import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import sgd_vce as vce

LINEAR, LOGISTIC = vce.AggregatedLinear(), vce.AggregatedLogistic()
PLAIN = vce.PlugInModel(lambda theta, _, row: row[0] * (jax.nn.sigmoid(row[0] @ theta) - row[1]))
N = 6000
RNG = np.random.default_rng(0)
X = np.c_[np.ones(N), RNG.normal(size=(N, 2))]
Y = X @ [0.5, 1, -1] + RNG.logistic(size=N)
LABELS = 1.0 * (Y > 0)
COUNTS = np.random.default_rng(1).poisson(1, N)
TABLE = pd.DataFrame(X, columns=["const", "a", "b"])


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def streamed(order, y=Y):
    return iter([(TABLE.iloc[part], y[part]) for part in np.array_split(order, 7)])


def model(gradient):
    return vce.PlugInModel(lambda theta, _, row: gradient(theta, *row))


FIT_ERRORS = {
    "data has none": (LINEAR, iter([])),
    "singular in a, b:": (LINEAR, (TABLE.assign(b=2 * TABLE.a), Y)),
    "singular in const, a, b:": (LOGISTIC, (TABLE.assign(b=np.float32(TABLE.a / 3 + 1)), LABELS)),
    "singular in b:": (LINEAR, (TABLE.assign(b=0), Y)),
    "along theta.0.. The labels may be all alike": (PLAIN, (X, 0 * Y), np.zeros(3)),
    "along theta.1.. .* separated by a column": (PLAIN, (X, X[:, 1] > 0), np.zeros(3)),
    "along theta.2.. .* separated": (
        PLAIN,
        (changed(X, (slice(None), 2), LABELS * (X[:, 2] > 0)), LABELS),
        np.zeros(3),
    ),
    r"along const, a\.": (LOGISTIC, (TABLE[:500], X[:500, 1] > 1)),
    r"along a, b\.": (LOGISTIC, (TABLE[:500] * [1, 1, 1e6], X[:500, 1] > X[:500, 2])),
    r"along b\.": (vce.Poisson(), (TABLE.assign(b=X[:, 2] > 1), 1e9 * LABELS * (X[:, 2] < 1))),
    "singular in const, b:": (vce.Quantile(), (TABLE.assign(b=3), Y)),
    "rows tie at the quantile": (vce.Quantile(), (X, COUNTS)),
    r"errors of theta\[0\]; it may jump": (
        model(lambda theta, x, y: (theta - y) * (abs(theta - y) < 1) + (theta - y) / 9),
        (X, Y),
        0,
    ),
    "gradient's sign": (model(lambda theta, x, y: x * (y - x @ theta)), (X, Y), np.zeros(3)),
    "no curvature": (model(lambda theta, x, y: jnp.sign(theta - y)), (X, Y), 0),
    "may jump|no minimum": (model(lambda theta, x, y: jnp.sign(theta - y) + theta / 9), (X, Y), 0),
    "errors of the nuisance": (
        vce.PlugInModel(lambda theta, nu, y: theta - (y < nu), jnp.positive),
        Y,
        0,
    ),
    "not finite": (model(lambda theta, x, y: theta - jnp.log(y)), (X, Y), 0),
    r"mean of data\[1\] drifts": (LOGISTIC, streamed(LABELS.argsort(kind="stable"), LABELS)),
    "mean of column 'a' drifts": (LINEAR, streamed(X[:, 1].argsort())),
    "spread of column 'b' drifts": (LINEAR, streamed(abs(X[:, 2]).argsort())),
    "from one row to the next": (LINEAR, streamed(np.arange(N) // 2)),
    "settled: a drifts": (LINEAR, streamed(np.arange(N), Y - 2 * X[:, 1] * (np.arange(N) > N / 2))),
    "first rows differ in a": (
        LINEAR,
        streamed(np.arange(N), Y - 2 * X[:, 1] * (np.arange(N) < 256)),
    ),
}


@pytest.mark.parametrize("message", FIT_ERRORS)
def test_data_that_supports_no_interval(message):
    with pytest.raises(vce.FitError, match=message):
        vce.fit(*FIT_ERRORS[message])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((LINEAR, (X, Y)), {"step_size": vce.StepSize(5, 0)}, "diverged"),
        ((LINEAR, (X, Y)), {"step_size": vce.StepSize(300, 0.9)}, "diverged"),
        ((LINEAR, (X, Y)), {"error": vce.PowerGain(3, 0)}, "diverged"),
        ((LINEAR, (X, Y)), {"burn_in": N}, "0 follow the burn-in"),
    ],
)
def test_runs_that_support_no_interval(arguments, options, message):
    with pytest.raises(vce.FitError, match=message):
        vce.fit(*arguments, **options)


def test_a_biased_average_is_refused_and_the_estimate_stands():
    result = vce.fit(LOGISTIC, (X, LABELS), step_size=vce.StepSize(0.1, 0))
    assert list(result.estimate) == list(vce.fit(LOGISTIC, (X, LABELS)).estimate)
    with pytest.raises(vce.FitError, match="too large to correct"):
        result.conf_int(method="finite_horizon")


MALFORMED = {
    r"column 2 of data\[0\] has a missing .* row 4321,": (
        LINEAR,
        (changed(X, (4321, 2), np.nan), Y),
    ),
    r"data\[1\] has a missing or infinite value in row 7,": (LINEAR, (X, changed(Y, 7, np.inf))),
    "missing .* row 5999,": (LINEAR, streamed(np.arange(N), changed(Y, -1, np.nan))),
    "missing .* row 3,": (LINEAR, (X, np.ma.masked_array(Y, np.arange(N) == 3))),
    "missing .* row 0,": (LINEAR, (X, [None, *Y[1:]])),
    "column 'b' has a missing": (LINEAR, (TABLE.assign(b=pd.array([None] + [1] * (N - 1))), Y)),
    "column 'b' holds 'red'": (LINEAR, (TABLE.assign(b="red"), Y)),
    "not a number": (LINEAR, (X, Y + 1j)),
    "has 10 rows and data": (LINEAR, (X, Y[:10])),
    "different pandas indexes": (LINEAR, (TABLE, pd.Series(Y).sort_values())),
    "same columns": (LINEAR, [(TABLE, Y), (TABLE.rename(columns={"b": "c"}), Y)]),
    "a tuple such as": (LINEAR, [X, Y]),
    "data is 'rows.csv'": (LINEAR, "rows.csv"),
    r"give the data as \(X, y\)": (LINEAR, TABLE),
    "the label -1": (LOGISTIC, (X, 2 * LABELS - 1)),
    "1 or 3 entries": (vce.ControlVariateMean(), (Y, X, Y)),
    "theta1 has 2 entries, but the model has 3": (LINEAR, (X, Y), [0, 0]),
    "theta1 has the order": (LINEAR, (TABLE, Y), {"a": 0, "b": 0, "const": 0}),
    "theta1 is missing": (PLAIN, (X, LABELS)),
    "reads past the end": (model(lambda theta, x, y: theta - y * theta[1]), (X, Y), 0),
    r"gradient returns shape \(3,\)": (model(lambda theta, x, y: x * theta), (X, Y), 0),
    r"reads row\['c'\]": (vce.PlugInModel(lambda theta, _, row: theta - row["c"]), TABLE, 0),
    "out of scope": (model(lambda theta, x, y: theta + theta[0] - y), (X, Y), [0, 0]),
    "index 2 is out of bounds": (
        model(lambda theta, x, y: theta - theta[::-1][y.astype(int)] / 9),
        (X, changed(LABELS, 99, 2)),
        [0, 0],
    ),
    "needs .astype": (model(lambda theta, x, y: theta[y]), (X, LABELS), [0, 0]),
    "theta has 2 entries, and a row": (PLAIN, (X, LABELS), [0, 0]),
    "single rows": (vce.PlugInModel(lambda theta, _, x: theta - x), iter(X), np.zeros(3)),
    "give a PlugInModel": (print, (X, Y)),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_input(message):
    with pytest.raises(ValueError, match=message):
        vce.fit(*MALFORMED[message])


def test_bad_options():
    result = vce.fit(LINEAR, (X, Y))
    scaled = vce.CustomGain(lambda t: 1 / t, scale=lambda t: t)
    for call, message in (
        (lambda: result.conf_int(95), "level is 95"),
        (lambda: result.conf_int(method="bootstrap"), "give one of corrected"),
        (lambda: vce.fit(LINEAR, (X, Y), error=scaled), "a scale or a remainder"),
        (lambda: vce.fit(LINEAR, (X, Y), step_size=0.1), "give a StepSize"),
        (lambda: jax.jit(lambda y: vce.fit(LINEAR, (X, y)))(Y), "outside jit"),
        (lambda: vce.PlugInModel(statistic=abs), "a gradient or a loss"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_refused_update_leaves_the_result_whole():
    result, more = vce.fit(LINEAR, (X[:3000], Y[:3000])), (X[3000:], Y[3000:])
    before = result.update(more).estimate
    with pytest.raises(vce.FitError, match="drifts"):
        result.update([more, (X, Y + 1)])
    assert list(result.update(more).estimate) == list(before)
