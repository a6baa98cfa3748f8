import pickle
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import sgd_vce as vce
from benchmarks import coverage
from benchmarks.populations import POPULATIONS, centring, control_variate, real
from sgd_vce.inference.estimate import covariance_of_average
from sgd_vce.inference.one_pass import PassSettings

from .support import Z_LIMIT, assert_close, assert_within_error, blocks, random_covariance


def squared_error(theta, nuisance, row):
    return (row[0] @ theta - row[1]) ** 2 / 2


LEAST_SQUARES = vce.PlugInModel(loss=squared_error)
CENTRED = vce.CentredRegression()


def regression(n=5000, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2)) @ [[1, 0.5], [0, 2]] + 1
    return X, X @ [1, -2] + rng.normal(size=n)


def chunked(data, size):
    return (tuple(part[i : i + size] for part in data) for i in range(0, len(data[0]), size))


def outcome(result):
    methods = "corrected", "finite_horizon", "sandwich", "random_scaling", "batch_means"
    return result.covariance, [result.conf_int(method=method) for method in methods]


def test_the_average_and_the_baselines_are_those_of_a_plain_loop():
    (X, y), T, burn_in = regression(3000), 3000, 1500
    gain, step = vce.HarmonicGain(3), vce.StepSize(0.4, 0.7)
    result = vce.fit(CENTRED, (X, y), step_size=step, error=gain, burn_in=burn_in, shuffle=False)

    nu = X[:256].mean(axis=0)
    design = np.c_[np.ones(256), X[:256] - nu]
    theta, inverse = np.linalg.lstsq(design, y[:256])[0], np.linalg.inv(design.T @ design / 256)
    path = []
    for t in range(257, T + 1):
        x = np.r_[1, X[t - 1] - nu]
        theta = theta - 0.4 * (t - 1) ** -0.7 * inverse @ x * (x @ theta - y[t - 1])
        nu = nu + 3 / t * (X[t - 1] - nu)
        if t > burn_in:
            path.append(theta)
    mean, n = np.mean(path, axis=0), len(path)
    assert_close(result.average, mean, 1e-10)
    radius = 6.747 * np.sqrt((np.cumsum(path - mean, axis=0) ** 2).sum(axis=0) / n**3)
    assert_close(np.diff(result.conf_int(method="random_scaling"))[:, 0], 2 * radius, 1e-4)
    means = np.reshape(path[: n // 32 * 32], (-1, 32, 3)).mean(axis=1)
    radius = stats.t.ppf(0.975, len(means) - 1) * stats.sem(means)
    assert_close(np.diff(result.conf_int(method="batch_means"))[:, 0], 2 * radius, 0.01)


def random_system(seed):
    rng = np.random.default_rng(seed)
    return random_covariance(rng, 2) + 0.3 * np.eye(2), random_covariance(rng, 4)


@pytest.mark.parametrize("gain", [vce.RunningMean(), vce.PowerGain(0.8, 0.6)])
def test_the_variance_is_that_of_the_dense_linear_map(gain, x64):
    (H, noise), pilot, burn_in, T = random_system(0), 5, 9, 40
    xi, eps = np.eye(4 * T).reshape(T, 2, 2, -1).swapaxes(0, 1)
    y = eps[:pilot].mean(axis=0)
    e, total = -np.linalg.solve(H, xi[:pilot].mean(axis=0) + y), 0
    a, rho = gain.power_law()
    for t in range(pilot + 1, T + 1):
        e = e - 0.5 * (t - 1) ** -0.6 * (H @ e + xi[t - 1] + y)
        y = y + a * t**-rho * (eps[t - 1] - y)
        total += e * (t > burn_in) / (T - burn_in)
    schedule = PassSettings(vce.StepSize(0.5, 0.6), gain, burn_in)
    found = covariance_of_average(H, noise, schedule, pilot, T)
    assert_close(found, total @ np.kron(np.eye(T), noise) @ total.T, 1e-12)


def test_the_variance_is_that_of_exact_moments_once_the_pilot_is_forgotten(x64):
    (H, noise), schedule = (
        random_system(1),
        PassSettings(vce.StepSize(1, 0.6), vce.PowerGain(1, 0.6), 3000),
    )
    noises = vce.GaussianNoise(*blocks(noise, 2))
    problem = vce.Problem(vce.Quadratic(H), noises, schedule.error, schedule.step_size, 0)
    exact = vce.exact_moments(problem, 10_000, 3000).scaled_cov / 7000
    assert_close(covariance_of_average(H, noise, schedule, 10, 10_000), exact, 1e-9)


def test_with_no_nuisance_it_is_averaged_sgd_with_the_usual_variance():
    X, y = regression(50_000)
    result = vce.fit(LEAST_SQUARES, (X, y), [0, 0])
    assert result.nuisance is None
    assert abs(result.bias).max() < 1e-12
    assert_close(result.estimate, np.linalg.lstsq(X, y)[0], 1e-12)
    assert_close(result.covariance, np.linalg.inv(X.T @ X), 0.05)
    assert_close(np.diff(result.conf_int()), np.diff(result.conf_int(method="sandwich")), 0.02)
    assert not result.nuisance_share.any()


def test_a_running_mean_counts_twice_in_the_average_and_once_in_the_estimate():
    data = control_variate().draw(np.random.default_rng(0), 200_000)
    result = vce.fit(vce.ControlVariateMean(), data, error=vce.RunningMean())
    y, control, fresh = data
    assert_close(result.estimate, [(y - control + fresh).mean()], 1e-12)
    assert_close(result.covariance, [[(y - control + fresh).var() / len(y)]], 1e-4)
    assert_close(result.average_covariance, [[3 / len(y)]], 0.03)
    assert result.nuisance_share == pytest.approx([1 / 2], abs=0.01)
    assert_close(result.nuisance, [data[2].mean()], 1e-12)
    lower, upper = result.conf_int(0.8)[0]
    assert (upper - lower) / 2 == pytest.approx(1.2815516 * result.standard_error[0])


def test_chunks_and_updates_equal_one_call():
    data = regression()
    whole = outcome(vce.fit(CENTRED, data, shuffle=False))
    assert_close(outcome(vce.fit(CENTRED, chunked(data, 77))), whole, 1e-9)
    assert_close(outcome(vce.fit(CENTRED, [(data[0][:0], data[1][:0]), data])), whole, 1e-9)
    head, middle, tail = chunked(data, 1700)
    first = vce.fit(CENTRED, head, shuffle=False)
    schedule = {"step_size": first.step_size, "error": first.error}
    whole = outcome(vce.fit(CENTRED, data, shuffle=False, **schedule))
    for _ in range(2):
        continued = first.update(middle).update(chunked(tail, 1)).update(iter([]))
        assert_close(outcome(continued), whole, 1e-9)
    assert (first.rows, continued.rows) == (1700, 5000)


def test_a_second_call_compiles_nothing(compilations):
    def call(n, seed, **options):
        result = vce.fit(vce.AggregatedLinear(), regression(n, seed), **options)
        return result.update(regression(100)).summary(), outcome(result)

    call(3000, 0)
    compilations.clear()
    call(7001, 1, step_size=vce.StepSize(0.2, 0.6), error=vce.PowerGain(0.5, 0.7), burn_in=999)
    assert compilations == []


def test_memory_does_not_grow_with_the_rows():
    def peak(data):
        tracemalloc.start()
        vce.fit(CENTRED, data).conf_int()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    vce.fit(CENTRED, regression()).conf_int()
    order = 8 * 320_000  # The shuffle keeps one index a row.
    assert peak(regression(400_000)) - order < 1.2 * peak(regression(80_000))
    short, long = (peak(regression(5000, seed) for seed in range(n)) for n in (16, 80))
    assert long < 1.2 * short


@pytest.mark.parametrize(("scale", "shift"), [(1e3, 0), (1, 1e3), (1e-8, 0), (1, 1e5)])
def test_units_do_not_matter(scale, shift):
    X, y = real("fair").draw(np.random.default_rng(0), 2000)
    change = np.eye(4)
    change[0, 3], change[3, 3] = shift, scale
    plain, changed = (vce.fit(vce.AggregatedLogistic(), (x, y), 1) for x in (X, X @ change))
    back = change @ changed.estimate, np.sqrt(np.diag(change @ changed.covariance @ change.T))
    assert abs((back[0] - plain.estimate) / plain.standard_error).max() < 0.01
    assert back[1] == pytest.approx(plain.standard_error, rel=0.01)


def test_a_file_sorted_by_its_label_is_shuffled():
    population = real("fair")
    X, y = population.draw(np.random.default_rng(0), 20_000)
    result = vce.fit(population.model, (X[y.argsort()], np.sort(y)))
    assert_within_error(result.estimate, result.standard_error, population.theta)


def test_rows_with_no_noise_give_the_exact_answer():
    X, _ = regression()
    result = vce.fit(LEAST_SQUARES, (X, X @ [1, -2]), [0, 0])
    assert_close(result.conf_int(), np.array([[1, 1], [-2, -2]]), 1e-12)


def test_x64_and_strict_promotion_change_nothing():
    plain = outcome(vce.fit(CENTRED, regression()))
    with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"):
        assert_close(outcome(vce.fit(CENTRED, regression())), plain, 1e-12)


@pytest.mark.slow
@pytest.mark.optimized
def test_the_bias_of_a_bending_gradient_is_corrected():
    population, rng = centring(5), np.random.default_rng(0)
    fits = [
        vce.fit(population.model, population.draw(rng, 10_000), error=vce.PowerGain(1, 0.6))
        for _ in range(200)
    ]
    slopes = np.array([(x.average[1], (x.average - x.bias)[1], x.estimate[1]) for x in fits])
    (raw, *corrected), se = slopes.mean(axis=0), stats.sem(slopes)
    assert raw < 5 - 2 * Z_LIMIT * se[0]
    assert_within_error(np.array(corrected), se[1:], 5)


def offline_interval(model, X, y):
    if isinstance(model, vce.CentredRegression):
        slopes = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC0").conf_int()[1:]
        return np.vstack([stats.norm.interval(0.95, y.mean(), stats.sem(y)), slopes])
    if isinstance(model, vce.AggregatedLogistic):
        return sm.Logit(y, X).fit(disp=0, cov_type="HC0").conf_int()
    return sm.OLS(y, X).fit(cov_type="HC0").conf_int()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["randhie, logistic", "fair, linear", "centring, slope 10"])
@pytest.mark.optimized
def test_default_intervals_cover(name):
    """A comparison with the offline interval on the same rows needs far fewer fits than a count."""
    population, rng, replications = POPULATIONS[name](), np.random.default_rng(0), 60
    ours, offline = [], []
    for _ in range(replications):
        data = population.draw(rng, population.rows)
        ours.append(vce.fit(population.model, data).conf_int())
        offline.append(offline_interval(population.model, *data))
    se = population.offline / np.sqrt(population.rows)
    # Ends that are 0.1 standard errors off change the coverage by about 1.2 points at most.
    assert (abs(np.subtract(ours, offline)).mean(axis=(0, 2)) < 0.1 * se).all()
    assert_within_error(np.mean(ours, axis=(0, 2)), se / np.sqrt(replications), population.theta)
    assert_close(np.diff(ours).mean(axis=0)[:, 0] / se, np.full(len(se), 2 * 1.96), 0.03)


@pytest.mark.slow
@pytest.mark.optimized
def test_our_intervals_cover_where_the_sandwich_does_not():
    shares = {
        "corrected": 0.95,
        "finite_horizon": 0.95,
        "sandwich": 2 * stats.norm.cdf(1.96 / 3**0.5) - 1,
    }
    found = coverage.measure(control_variate(), 400, tuple(shares), error=vce.RunningMean())
    for method, share in shares.items():
        assert_within_error(found[method].share, coverage.standard_error(share, 400), share)


def test_events_that_the_pilot_never_sees():
    events = np.random.default_rng(0).random(30_000) < 0.001
    events[:256] = False
    result = vce.fit(vce.PlugInModel(lambda theta, _, x: theta - x), events, 0, shuffle=False)
    assert result.burn_in == 256
    assert_close(
        (result.estimate, result.covariance), ([events.mean()], [[events.var() / 30_000]]), 1e-3
    )


def test_a_rare_treatment_gets_a_longer_pilot():
    rng = np.random.default_rng(0)
    treated = rng.random(20_000) < 0.02
    y = treated + rng.normal(size=20_000)
    ratio = vce.PlugInModel(
        lambda theta, share, row: theta - row[0] * row[1] / share, lambda row: row[0]
    )
    result = vce.fit(ratio, (treated, y), 0)
    assert result.burn_in > 256
    assert abs(result.estimate - y[treated].mean()) < result.standard_error


def test_a_start_with_no_curvature():
    X, y = regression()
    huber = vce.PlugInModel(lambda theta, _, row: row[0] * jnp.clip(row[0] @ theta - row[1], -1, 1))
    result = vce.fit(huber, (np.c_[np.ones(5000), X], y + 500), np.zeros(3))
    assert_within_error(result.estimate, result.standard_error, [500, 1, -2])


def test_a_changed_variable_reaches_the_model():
    offset, y = 0.0, regression()[1]
    model = vce.PlugInModel(lambda theta, _, y: theta - y - offset)
    before = vce.fit(model, y, 0)
    offset = 1.0
    assert_close(vce.fit(model, y, 0).estimate, before.estimate + 1)
    assert_close(vce.linearise(model, y, 0).theta, [y.mean() + 1])
    with pytest.raises(ValueError, match="has changed"):
        before.update(y)


def test_modules_that_hold_functions_and_rows_that_hold_indices():
    class Loss(eqx.Module):
        offset: jax.Array
        penalty: object = jnp.square

        def __call__(self, theta, nuisance, row):
            return self.penalty(theta[row[0].astype(int)] - row[1] - self.offset)

    groups, y = np.arange(5000) % 2, regression()[1]
    low, high = (
        vce.fit(vce.PlugInModel(loss=Loss(jnp.array(x))), (groups, y), [0, 0]) for x in (0.0, 1.0)
    )
    assert_close(high.estimate, low.estimate + 1)


def test_a_result_survives_pickle():
    head, tail = chunked(regression(), 3000)
    result = vce.fit(LEAST_SQUARES, head, [0, 0])
    copy = pickle.loads(pickle.dumps(result))
    assert_close(copy.update(tail).conf_int(), result.update(tail).conf_int(), 1e-12)


def test_progress_counts_the_rows(capsys):
    vce.fit(CENTRED, regression())
    assert capsys.readouterr().err == ""
    vce.fit(CENTRED, regression(), progress=True)
    assert "5,000 rows read" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["least squares, a lognormal feature", "a rare category", "median, skewed noise"]
)
def test_intervals_cover_on_awkward_data(name):
    found = coverage.measure(POPULATIONS[name](), 150)["corrected"]
    slack = Z_LIMIT * coverage.standard_error(0.95, 150)
    assert found.refused == 0
    assert (found.share > np.fmin(found.offline_share, 0.95) - slack).all()
