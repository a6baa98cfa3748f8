"""Rounding is never reported as a result, and neither is a standard error that does not exist."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgd_vce as vce
from sgd_vce.cli import main
from sgd_vce.model.minimum import resolution
from sgd_vce.statistics.statistic import Custom

from .support import KEY, RESULTS, ROOT, approx, assert_close, unit_problem

FAR = 1e7 + 0.3  # float32 has only whole numbers there
ROUNDS = "float32 rounds θ by about"


def square(centre, theta):
    return ((theta - centre) ** 2).sum() / 2


def at(centre):
    """The unit problem, moved to the centre, with a gradient that is taken at θ itself."""
    objective = vce.Objective(jax.tree_util.Partial(square, np.array(centre)))
    return unit_problem(objective=objective, theta1=centre)


def estimates(run):
    return [getattr(run, name + se) for name in RESULTS for se in ("", "_se")]


@pytest.mark.optimized
@pytest.mark.slow
def test_the_default_becomes_float64_only_where_float32_cannot_resolve_the_problem():
    near, far = (vce.simulate(at(centre), KEY, 1000, 64) for centre in (0.0, FAR))
    assert (near.last.dtype, far.last.dtype) == (np.float32, np.float64)
    assert_close(estimates(far), estimates(near), 1e-4)
    assert_close((far.last - FAR, far.average - FAR), (near.last, near.average), 1e-4)


@pytest.mark.parametrize(("reward", "dtype"), [(1.0, np.float32), (FAR, np.float64)])
@pytest.mark.slow
def test_a_chains_far_states_take_float64_only_if_they_need_it(reward, dtype):
    """The forecast meets only the first states of this ring, and the reward is at the last."""
    rewards, ring = np.array([0, 0, 0, 0, 0, reward]), np.roll(np.eye(6), 1, axis=1)
    truth = np.linalg.solve(np.eye(6) - 0.5 * ring, rewards)

    def step(rng, state):
        here, there = (jax.nn.one_hot(x % 6, 6) for x in (state, state + 1))
        return (state + 1) % 6, (here, here @ rewards + rng.normal(), there)

    rows, step_size = vce.MarkovRows(0, step), vce.StepSize(0.5, 0.6)
    problem = vce.DataProblem(vce.TD(0.5), rows, step_size, theta1=truth, truth=truth)
    run = vce.simulate(problem, KEY, 100, 16)
    assert run.last.dtype == dtype
    assert np.isfinite(run.mse_average)


@pytest.mark.optimized
def test_an_explicit_float32_gives_nan_and_the_cause():
    with pytest.warns(vce.DivergenceWarning, match=ROUNDS):
        run = vce.simulate(at(FAR), KEY, 1000, 64, dtype="float32")
    assert all(np.isnan(x).all() for x in (*estimates(run), run.last, run.average))
    assert run.history.mse_last[0] == 0


@pytest.mark.slow
def test_a_traced_call_gives_nan_with_a_nan_derivative():
    def mse(S, centre):
        problem = dataclasses.replace(at(0.0), noise=vce.GaussianNoise(S), theta1=centre)
        objective = vce.Objective(jax.tree_util.Partial(square, centre))
        run = vce.simulate(dataclasses.replace(problem, objective=objective), KEY, 100, 16)
        return run.mse_average, run

    both = jax.jit(jax.value_and_grad(mse, has_aux=True))
    (value, run), slope = both(1.0, 1e7)
    assert np.isnan([value, slope]).all()
    assert ROUNDS in vce.explain_divergence(run)
    (value, run), slope = both(1.0, 3.0)
    assert np.isfinite([value, slope]).all()
    assert vce.explain_divergence(run) is None


@pytest.mark.optimized
def test_advance_changes_to_float64_when_it_needs_to():
    straight = vce.simulate(at(0.0), KEY, 1000, 64)
    early = vce.advance(vce.init(at(1e4), KEY, 64), 5)
    late, far = vce.advance(early.state, 1000), vce.advance(vce.init(at(FAR), KEY, 64), 1000)
    assert (early.last.dtype, late.last.dtype) == (np.float32, np.float64)
    assert_close(late.average - 1e4, straight.average, 1e-3)
    assert_close(estimates(far), estimates(straight), 1e-4)


@pytest.mark.parametrize("offset", [0.0, 1e3, 1e7])
@pytest.mark.optimized
def test_rounding_inside_an_objective_is_measured(offset):
    def fn(offset, theta):
        return (jax.lax.optimization_barrier(theta[0] + offset) - offset) ** 2 + theta[1] ** 4

    objective = vce.Objective(jax.tree_util.Partial(fn, np.float32(offset)))
    inner, plain = resolution(objective, np.zeros(2, np.float32))
    gap = np.spacing(np.float32(offset)) * (offset > 0)
    assert gap / 8 <= inner <= 2 * gap
    assert plain < 1e-9


@pytest.mark.optimized
@pytest.mark.slow
def test_the_control_variate_keeps_differences_and_paths_keep_their_spread():
    def run(centre, **options):
        problem = unit_problem(objective=vce.LogCosh(1.0, minimizer=centre), theta1=centre)
        return vce.simulate(problem, KEY, 1000, 1024, control_variate=True, **options)

    near, far = run(0.0), run(FAR)
    with pytest.warns(vce.DivergenceWarning, match="each path's own iterates are NaN"):
        single = run(FAR, dtype="float32")
    assert_close(estimates(single), estimates(near), 1e-4)
    assert np.isnan(single.average).all()
    assert_close((estimates(far), far.average - FAR), (estimates(near), near.average), 1e-3)


@pytest.mark.optimized
def test_a_function_of_time_gets_every_t_past_2_to_the_24():
    problem = unit_problem(error=vce.NoError(remainder=lambda t: 1 - 2 * (t % 2)))
    state = dataclasses.replace(vce.init(problem, KEY, 4), t=2**24)
    run = vce.advance(state, 2**24 + 1000)
    assert run.state.paths.error_sum.value.tolist() == [[-1] * 4]  # b_1, and pairs that cancel
    with pytest.raises(ValueError, match="float32 rounds the t that your functions get"):
        vce.simulate(problem, KEY, 2**24 + 1, 4, dtype="float32")
    with pytest.raises(ValueError, match="float32 rounds the t that your functions get"):
        jax.jit(lambda: vce.simulate(problem, KEY, 2**24 + 1, 4))()


@pytest.mark.optimized
def test_a_long_plain_sum_is_taken_in_float64():
    tenths = vce.Accumulator(0.0, lambda total, step: total + 0.1)
    run = vce.simulate(unit_problem(), KEY, 10**6, 2, accumulator=tenths)
    assert run.statistic == approx(1e5, rel=1e-9)
    with pytest.raises(ValueError, match="float32 loses an accumulator's sum"):
        vce.simulate(unit_problem(), KEY, 10**6, 2, accumulator=tenths, dtype="float32")


@pytest.mark.parametrize(
    ("initial", "update", "plain"),
    [
        (0.0, lambda x, step: jnp.where(step.t > 5, x + step.b[0], x), True),
        (0.0, lambda x, step: jnp.where(step.t > 5, jnp.maximum(x, step.b[0] + 1), x), False),
        (vce.RandomScaling.empty(1), lambda x, step: x.add(step.theta), False),
    ],
)
def test_only_arithmetic_on_what_is_carried_counts_as_a_plain_sum(initial, update, plain):
    custom = Custom(vce.Accumulator(initial, update))
    assert custom.sums_plainly(1, 1, np.dtype("f")) == plain


def swept(**options):
    options = {"steps": 300, "paths": 16, "theory": False} | options
    return vce.sweep(at, KEY, {"centre": [0.0, FAR]}, **options)


@pytest.mark.slow
def test_a_sweep_chooses_its_precision_and_a_stored_one_keeps_it(tmp_path):
    results = swept()
    assert results.attrs["dtype"] == "float64"
    assert_close(*results.mse_average.values, 1e-5)
    for dtype in "float32", None:
        with pytest.warns(vce.DivergenceWarning, match="1 of 2 cells"):
            stored = swept(dtype=dtype, out=tmp_path)
        assert stored.attrs["dtype"] == "float32"
        assert_close(stored.mse_average[0].values, results.mse_average[0].values)
        assert np.isnan(stored.mse_average[1, 1:]).all()
        assert ROUNDS in stored.divergence_note[1].item()
    near = vce.sweep(at(3.0), KEY, {}, steps=300, paths=16, theory=False)
    assert near.attrs["dtype"] == "float32"


@pytest.mark.slow
def test_a_format_1_folder_gives_nan_for_what_its_blocks_cannot_resolve(tmp_path):
    """Release 0.1.0 stored numbers for the far cell. They are not served, and are no damage."""
    folder = shutil.copytree(ROOT / "tests/data/format-1-rounded", tmp_path / "stored")
    before, old = (folder / "results.nc").read_bytes(), vce.open_results(folder)

    def problem(centre):
        noise = vce.StudentTNoise(df=4)
        return unit_problem(objective=vce.LogCosh(1.0, centre), noise=noise, theta1=centre)

    options = {"steps": 100, "paths": 16, "control_variate": True, "out": folder}
    for _ in "from the blocks", "from results.nc":
        with pytest.warns(vce.HeavyTailWarning), pytest.warns(vce.DivergenceWarning):
            results = vce.sweep(problem, KEY, {"centre": [0.0, 1e7]}, **options)
        assert (results.attrs["dtype"], results.run_seconds) == ("float32", old.run_seconds)
        assert_close(results.mse_average[0].values, old.mse_average[0].values, 1e-6)
        assert np.isnan([results.mse_average[1, -1], results.mse_average_se[0, -1]]).all()
        assert ROUNDS in results.divergence_note[1].item()
        assert (folder / "results.nc").read_bytes() == before


@pytest.mark.slow
def test_an_experiment_file_is_read_again_in_float64(tmp_path, capsys):
    (tmp_path / "f.py").write_text(
        f"import jax.numpy as jnp\nc = jnp.array({FAR})\ndef f(x): return (x - c) ** 2 / 2\n"
    )
    file = tmp_path / "e.toml"
    file.write_text(
        f"steps = 100\npaths = 64\ntheta1 = {FAR}\ntheory = false\n"
        'noise = {}\nerror.kind = "none"\n'
        'objective = { kind = "python", target = "f.py:f" }\nstep_size = { D = 1, alpha = 0.6 }'
    )
    for _ in "new", "stored":
        assert main(["run", str(file), "--json", "--out", str(tmp_path / "out")]) == 0
        (cell,) = json.loads(capsys.readouterr().out)["cells"]
        assert (cell["dtype"], cell["history"]["mse_last"][0]) == ("float64", 0)


@pytest.mark.slow
def test_tune_simulates_in_float64():
    options = {"over": "step_size.alpha", "target": "simulated_mse_average", "paths": 16}
    near, far = (vce.tune(at(centre), 30, **options) for centre in (0.0, FAR))
    assert (far.before, far.after) == approx((near.before, near.after), rel=1e-4)


@pytest.mark.parametrize(
    ("fn", "wrong"),
    [
        (lambda x: x @ x / 2 + jnp.sqrt(1 + x * x).sum(), lambda x: x + abs(x) / jnp.hypot(1, x)),
        (lambda x: 1e5 * x[0] ** 2 + x[1] ** 2, lambda x: jnp.array([2e5, 1]) * x),
    ],
    ids=["on one side", "beside a steep coordinate"],
)
def test_a_wrong_gradient_is_refused_at_once(fn, wrong):
    with pytest.raises(ValueError, match=r"not the gradient of fn.*autodiff gives"):
        vce.minimizer(unit_problem(objective=vce.Objective(fn, wrong), theta1=[0, 0]))


def test_a_gradient_is_checked_as_far_as_the_paths_go():
    def run(S):
        objective = vce.Objective(lambda x: optax.huber_loss(x, delta=3.0).sum(), lambda x: x)
        noise = vce.GaussianNoise(S, S)
        return vce.simulate(unit_problem(objective=objective, noise=noise), KEY, 100, 64)

    assert np.isfinite(run(0.01).mse_last)
    with pytest.raises(ValueError, match="not the gradient of fn"):
        run(9.0)


def test_a_standard_error_that_does_not_exist_is_nan():
    with pytest.warns(vce.HeavyTailWarning, match="no fourth moment"):
        run = vce.simulate(unit_problem(noise=vce.StudentTNoise(df=4)), KEY, 100, 64)
    for name in "mse_last", "mse_average", "scaled_cov", "mse_error", "error_sum_cov":
        assert np.isfinite(getattr(run, name)).all()
        assert np.isnan(getattr(run, f"{name}_se")).all()
    assert run.bias_average_se > 0
    assert run.history.mse_last_se[0] == 0
    assert vce.simulate(unit_problem(noise=vce.StudentTNoise(df=4.1)), KEY, 100, 64).mse_last_se > 0


def test_closed_forms_that_a_user_overrides_keep_what_they_computed():
    c = 1.0

    class Bowl(vce.Quadratic):
        def known_minimizer(self):
            return jnp.array([FAR * c])

        def constant_hessian(self):
            return self.H * c

    class Noise(vce.GaussianNoise):
        def covariances(self, p, q):
            return tuple(c * x for x in super().covariances(p, q))

    class Start(vce.GaussianStart):
        def moments(self):
            return self.mean, self.cov * c

    class Roomy(vce.Weights):
        def reserve(self, state, steps):
            return super().reserve(state, steps) * c

    def build():
        return unit_problem(
            objective=Bowl(1.0), noise=Noise(), error=Roomy(lambda t, s: 1 / t), theta1=Start(0.0)
        )

    old, c = build(), 2.0
    for problem, value in (old, 1), (build(), 2):
        assert vce.minimizer(problem, np.float64) == FAR * value
        assert problem.objective.constant_hessian() == value
        assert problem.noise.covariances(1, 1)[0] == value
        assert problem.theta1.moments()[1] == value
    assert build().error.reserve(jnp.ones((1, 1)), 5)[0] == 2
    with pytest.raises(ValueError, match="has changed since the model was built"):
        old.error.reserve(jnp.ones((1, 1)), 5)


class Tally(vce.ErrorProcess):
    def init(self, eps, theta, key):
        return eps

    def step(self, total, t, eps, theta, key):
        return total + eps, abs(theta) ** 0.5


@pytest.mark.parametrize("part", [{"error": Tally()}, {"method": optax.scale_by_rss()}])
def test_a_plain_state_is_not_carried_for_long_in_float32(part):
    with pytest.raises(ValueError, match="float32 blurs your error's or method's state"):
        vce.simulate(unit_problem(**part), KEY, 2**20 + 1, 2, dtype="float32")


@pytest.mark.slow
def test_an_error_that_reads_theta_is_judged_with_theta_moving():
    report = vce.check_assumptions(unit_problem(error=Tally()))
    assert report["beta"].figure == approx(0.3, abs=0.02)  # E|θ_t| is of order t^(−α/2)


@pytest.mark.optimized
def test_a_traced_call_keeps_the_digits_of_a_concrete_start():
    problem = unit_problem(objective=vce.Quadratic(1, 1e6 + 0.01), theta1=1e6 + 0.04)
    first = jax.jit(lambda: vce.init(problem, KEY, 2).paths.iterate.deviation.value)()
    assert_close(first, [[0.03, 0.03]])


def test_a_variance_of_zero_has_no_derivative_and_spoils_no_other():
    def size(S, Q):
        factor = vce.GaussianNoise(S, Q).prepare(1, 1)
        return sum(factor.correlate(jnp.ones(1), jnp.ones(1))).sum()

    slopes = jax.jit(jax.grad(size, (0, 1)))
    np.testing.assert_allclose([slopes(4.0, 0.0), slopes(4.0, 1.0)], [[0.25, np.nan], [0.25, 0.5]])
