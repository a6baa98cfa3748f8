"""A user's function is what it computes."""

import copy
import gc
import pickle
import sys
import weakref
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.tree_util import Partial

import sgd_vce as vce
from sgd_vce.config.components import FunctionLoader
from sgd_vce.core.tracing import Trace

from .support import KEY, approx, assert_close, unit_problem

structure = jax.tree.structure
ONE = np.ones(1, np.float32)


def with_objective(fn, **parts):
    return unit_problem(objective=vce.Objective(fn), **parts)


def slope(problem):
    """F'(1), through a program that every test here shares."""
    return _slope(problem.objective).item()


@jax.jit
def _slope(objective):
    return objective.grad(jnp.ones(1))


def holders():
    """Pairs of a reader and a writer of one number."""

    class Settings:
        h = 1.0

    table, entries, options, array = [pd.DataFrame({"h": [1.0]})], [1], Namespace(h=1), np.ones(1)
    return {
        "DataFrame": (
            lambda: table[0]["h"].to_numpy(),  # noqa: PLW0108
            lambda h: table.__setitem__(0, pd.DataFrame({"h": [h]})),
        ),
        "list": (lambda: entries[0], lambda h: entries.__setitem__(0, int(h))),
        "class attribute": (lambda: Settings.h, partial(setattr, Settings, "h")),
        "Namespace": (lambda: options.h, partial(setattr, options, "h")),
        "array in place": (lambda: array, array.fill),
    }


@pytest.mark.parametrize("holder", holders())
def test_a_problem_keeps_what_its_function_computed_when_it_was_built(holder):
    (read, write), problems = holders()[holder], []

    def loss(theta):
        return (read() * theta**2).sum() / 2

    for h in 1.0, 4.0, 1.0:
        write(h)
        problems.append(with_objective(loss))
    write(7.0)
    assert list(map(slope, problems)) == [1, 4, 1]
    assert structure(problems[0]) == structure(problems[2]) != structure(problems[1])
    with jax.enable_x64(True):
        assert problems[1].objective(jnp.ones(1)) == 2


@pytest.mark.compat
def test_every_function_of_a_problem_has_its_identity():
    c = Namespace()

    class Own(vce.ErrorProcess):
        def init(self, eps, theta, key):
            return 0

        def step(self, state, t, eps, theta, key):
            return state + eps, c.x * eps

    class Gain(vce.GainProcess):
        def gain_at(self, t):
            return c.x / t

    class Paced(vce.StepSize):
        def __call__(self, t):
            return c.x * super().__call__(t)

    class Tilted(vce.Quadratic):
        def grad_near(self, minimizer, deviation):
            return c.x * deviation

    class Wide(vce.GaussianNoise):
        def unit_variates(self, stream, channel, size):
            return [c.x * each for each in stream.normal(channel, size)]

    class Loss(eqx.Module):
        scale: float

        def __call__(self, theta):
            return c.x * self.scale * theta @ theta

    parts = [
        ("objective", lambda: vce.Objective(Loss(2.0))),
        ("objective", lambda: vce.Objective(Partial(lambda a, x: c.x * a * x @ x, 2.0))),
        ("objective", lambda: vce.Objective(jnp.sum, lambda x: c.x * x)),
        ("objective", lambda: Tilted(1.0)),
        ("noise", lambda: vce.SampledNoise(lambda key, t, x: (c.x * x, t))),
        ("noise", Wide),
        ("error", lambda: vce.CustomGain(lambda t: c.x / t)),
        ("error", lambda: vce.CustomGain(jnp.reciprocal, lambda t: c.x)),
        ("error", lambda: vce.NoError(remainder=lambda t: c.x / t)),
        ("error", lambda: vce.Weights(lambda t, s: c.x / t)),
        ("error", Own),
        ("error", Gain),
        ("step_size", lambda: Paced(1.0, 0.6)),
        ("theta1", lambda: lambda key: c.x),
    ]
    for name, build in parts:
        structures = []
        for c.x in 1.0, 2.0, 1.0:
            structures.append(structure(unit_problem(**{name: build()})))
        assert structures[0] == structures[2] != structures[1], structures[0]


@pytest.mark.compat
def test_parts_built_in_a_loop_differ():
    def helper(theta):
        return h * theta

    gains = [vce.CustomGain(lambda t: c / t) for c in (0.75, 4.0)]  # noqa: B023
    assert [gain.gain_at(jnp.ones(())) for gain in gains] == [0.75, 4]
    loss, objectives = lambda theta: helper(theta) @ theta / 2, []
    jitted = jax.jit(loss)
    for h in 1.0, 4.0:  # noqa: B007
        objectives += [vce.Objective(jitted), vce.Objective(loss, jax.grad(loss))]
    assert [slope(unit_problem(objective=x)) for x in objectives] == [1, 1, 4, 4]


def test_methods_that_exchange_their_numbers_differ():
    class Gain(vce.GainProcess):
        def gain_at(self, t):
            return t**-rho

        def scale_at(self, t):
            return t**-kappa

    gain_at_4 = jax.jit(lambda problem: problem.error.gain_at(jnp.float32(4)))
    for rho, kappa in (0.5, 1.0), (1.0, 0.5):  # noqa: B007
        assert gain_at_4(unit_problem(error=Gain())) == approx(4**-rho)


@pytest.mark.slow
def test_the_names_and_nesting_of_a_result_are_part_of_the_function():
    def run(pack):
        def statistic(at):
            return pack(at.theta[0], at.average[0])

        return vce.simulate(unit_problem(), KEY, 3, 1, statistic=statistic).statistic

    last, average = run(lambda x, y: (x, y))
    assert run(lambda x, y: {"a": x, "b": y}) == {"a": last, "b": average}
    assert run(lambda x, y: {"b": x, "c": y}) == {"b": last, "c": average}
    assert run(lambda x, y: [x, [y]]) == [last, [average]]


def test_a_function_that_draws_with_numpy_is_refused():
    draw = np.random.default_rng(0).normal

    class Noisy(vce.GainProcess):
        def gain_at(self, t):
            return abs(draw()) / t

    rows = vce.SampledRows(lambda rng: (rng.normal(1), draw()))
    for build in (
        lambda: vce.DataProblem(vce.LeastSquares(), rows, vce.StepSize(1.0, 0.6)),
        lambda: unit_problem(noise=vce.SampledNoise(lambda key, t, x: (draw(size=1), x))),
        lambda: with_objective(lambda x: draw() * x @ x),
        lambda: unit_problem(error=Noisy()),
        lambda: unit_problem(theta1=lambda key: draw(size=1)),
        lambda: vce.simulate(unit_problem(), KEY, 3, 1, statistic=lambda at: draw() * at.theta),
    ):
        with pytest.raises(ValueError, match="draws with NumPy"):
            build()


def test_a_subclass_keeps_its_numbers_and_an_outer_array_serves_both_precisions():
    centre = np.array([0.1])

    class Pull(vce.ErrorProcess):
        def init(self, eps, theta, key):
            return None

        def step(self, state, t, eps, theta, key):
            return None, theta - centre

    problem = unit_problem(error=Pull(), noise=vce.GaussianNoise(0.0, 0.0))
    centre[0] = 5
    assert vce.simulate(problem, KEY, 2, 1).last.item() == np.float32(0.1)
    with jax.enable_x64(True):
        step = jax.jit(lambda x: problem.error.step(None, x[0], x, x, KEY)[1])
        assert step(jnp.zeros(1)).item() == -0.1
    assert "_code" not in repr(problem)


def test_a_changed_function_is_refused_at_shapes_that_were_not_traced():
    c = Namespace(h=1.0)
    problem = with_objective(lambda theta: c.h * theta @ theta / 2)
    assert replace(problem, theta1=[0, 0]).objective(jnp.ones(2)) == 1
    c.h = 4.0
    with pytest.raises(ValueError, match="has changed since the model was built"):
        replace(problem, theta1=[0, 0]).objective(jnp.ones(2))
    assert slope(replace(problem, theta1=3.0)) == 1


@pytest.mark.compat
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_derivative_is_part_of_the_function(kind):
    c = Namespace(h=1.0)
    if kind == "jvp":
        loss = jax.custom_jvp(lambda x: x.sum())
        loss.defjvps(lambda dx, _, x: c.h * dx.sum())
    else:
        loss = jax.custom_vjp(lambda x: x.sum())
        loss.defvjp(lambda x: (x.sum(), x), lambda x, g: (c.h * g * x,))
    first, c.h = with_objective(loss), 4.0
    assert slope(with_objective(loss)) == 4
    with pytest.raises(ValueError, match="has changed"):
        slope(first)


def test_callbacks_that_differ_only_in_python_differ():
    def calling(h):
        return lambda t: jax.pure_callback(lambda t: h * t, t, t)

    assert structure(vce.CustomGain(calling(1))) != structure(vce.CustomGain(calling(2)))


def test_a_function_may_close_over_a_tracer():
    def value(h):
        return slope_of(with_objective(lambda theta: h**2 * theta @ theta / 2))

    def slope_of(problem):
        return _slope(problem.objective)[0]

    assert [jax.grad(value)(h) for h in (1.0, 3.0)] == [2, 6]
    assert jax.jit(jax.vmap(value))(jnp.array([1.0, 3.0])).tolist() == [1, 9]


@pytest.mark.slow
def test_a_statistic_and_an_accumulator_are_read_at_each_run(compilations):
    c = Namespace(x=1.0)
    counting = vce.Accumulator(0.0, lambda total, step: total + c.x)

    def run():
        options = {"statistic": lambda at: c.x * at.accumulated, "accumulator": counting}
        return vce.simulate(unit_problem(), KEY, 3, 1, **options).statistic

    assert run() == 3
    compilations.clear()
    run()
    assert not compilations
    c.x = 2.0
    assert run() == 12


def test_the_cells_of_a_sweep_trace_a_shared_function_once(monkeypatch):
    sampler = vce.SampledNoise(lambda key, t, theta: (theta, t))
    problem = with_objective(lambda x: x @ x, noise=sampler, error=vce.CustomGain(jnp.reciprocal))
    monkeypatch.setattr(Trace, "__init__", lambda *_: pytest.fail("it was traced again"))
    assert structure(replace(problem, step_size=vce.StepSize(2.0, 0.7))) == structure(problem)


def test_a_modules_numbers_can_be_read_differentiated_and_swept():
    class Loss(eqx.Module):
        scale: float

        def __call__(self, theta):
            return self.scale * theta @ theta

    objective = with_objective(Loss(2.0)).objective
    assert jax.grad(lambda objective: objective(3 * ONE))(objective).fn.scale == 9
    assert "scale=2.0" in repr(objective)
    problem = unit_problem(objective=objective, noise=vce.GaussianNoise(0, 0), theta1=1.0)
    results = vce.sweep(problem, KEY, {"objective.fn.scale": [3.0]}, steps=2, paths=2, theory=False)
    assert results.mse_last[0, -1] == (1 - 6) ** 2


SETTINGS = Namespace(h=2.0)


def module_loss(theta):
    return SETTINGS.h * theta @ theta / 2


class ModuleGain(vce.GainProcess):
    def gain_at(self, t):
        return SETTINGS.h / t


@pytest.mark.compat
def test_a_problem_can_be_pickled_and_copied(monkeypatch):
    problem = with_objective(module_loss, error=ModuleGain())
    loaded = pickle.loads(pickle.dumps(problem))
    assert structure(loaded) == structure(problem) == structure(copy.deepcopy(problem))
    assert loaded.objective(ONE) == loaded.error.gain_at(2 * ONE[0]) == 1
    assert "module_loss" in repr(loaded)
    monkeypatch.setattr(SETTINGS, "h", 3.0)
    with pytest.raises(ValueError, match="has changed"):
        loaded.objective(ONE)


def test_a_fit_runs_the_function_that_its_model_reads():
    y = np.random.default_rng(0).normal(size=5000)

    def gradient(theta, nuisance, y):
        return theta - link(y)

    link = jnp.sin
    models = [vce.PlugInModel(gradient)]
    link = jnp.cos
    models.append(vce.PlugInModel(gradient))
    means = [vce.linearise(model, y, 0).theta[0] for model in models]
    assert means == approx([np.sin(y).mean(), np.cos(y).mean()])


def test_function_files_get_the_neighbours_in_their_own_folder(tmp_path):
    source = "from params import H\ndef f(x):\n    from late.one import K\n    return H * K * x\n"
    for name, h in ("a", 2), ("b", 3):
        (tmp_path / name / "late").mkdir(parents=True)
        (tmp_path / name / "params.py").write_text(f"H = {h}")
        (tmp_path / name / "late/one.py").write_text("from params import H as K")
        (tmp_path / name / "f.py").write_text(source)
    load, path = FunctionLoader(tmp_path), list(sys.path)
    functions = [load("target", f"{name}/f.py:f") for name in "abab"]
    assert_close([f(1) for f in functions], [4, 9, 4, 9])
    assert sys.path == path
    assert "params" not in sys.modules


WEIGHTS = np.array([1.5])


@jax.jit
def weighted_loss(theta):
    return (WEIGHTS * theta * theta).sum() / 2


@jax.tree_util.register_dataclass
@dataclass
class Registered:
    scale: float

    @jax.jit
    def loss(self, theta):
        return self.scale * (WEIGHTS * theta * theta).sum()

    def call_outside(self, theta):
        return weighted_loss(theta)


REGISTERED = Registered(0.5)


class Helpers:
    @staticmethod
    @jax.jit
    def loss(theta):
        return (WEIGHTS * theta * theta).sum() / 2

    @partial(jax.jit, static_argnums=0)
    def method(self, theta):
        return (WEIGHTS * theta * theta).sum() / 2


class HelpedObjective(Helpers, vce.AbstractObjective):
    minimizer: None = None

    def __call__(self, theta):
        return self.loss(theta)


@pytest.mark.parametrize(
    "build",
    [
        lambda: vce.Objective(lambda theta: Helpers.loss(theta)),  # noqa: PLW0108
        lambda: vce.Objective(lambda theta, helpers=Helpers(): helpers.method(theta)),  # noqa: B008
        HelpedObjective,
        lambda: vce.Objective(lambda theta: REGISTERED.loss(theta)),  # noqa: PLW0108
        lambda: vce.Objective(lambda theta: REGISTERED.call_outside(theta)),  # noqa: PLW0108
    ],
)
def test_a_jitted_helper_in_a_class_runs_in_both_precisions(build):
    objective = unit_problem(objective=build()).objective
    for dtype in "f4", "f8":
        with jax.enable_x64(dtype == "f8"):
            assert_close(objective.grad(jnp.full(1, 2, dtype)), np.array([3.0]))


def make_hidden_helpers(read):
    """Functions that multiply by `read()`, in a helper whose trace JAX remembers."""

    @jax.jit
    def multiply(theta):
        return read() * theta

    class Pair(NamedTuple):
        def apply(self, theta):
            return multiply(theta)

    class Scaler:
        def __call__(self, theta):
            return multiply(theta)

        @staticmethod
        def body(theta, _):
            return read() * theta, None

        @staticmethod
        def update(_, theta):
            return read() * theta

    return {
        "NamedTuple": lambda theta: Pair().apply(theta),
        "callable object": Scaler(),
        "scan's body": lambda theta: jax.lax.scan(Scaler.body, theta, length=1)[0],
        "loop's body": lambda theta: jax.lax.fori_loop(0, 1, Scaler.update, theta),
        "checkpoint": lambda theta: jax.checkpoint(Scaler.body)(theta, None)[0],
    }


@pytest.mark.parametrize("holder", ["list", "array in place"])
@pytest.mark.parametrize("helper", make_hidden_helpers(None))
def test_a_new_problem_sees_what_a_hidden_helper_reads(helper, holder):
    read, write = holders()[holder]
    multiply = make_hidden_helpers(read)[helper]
    users_own = jax.make_jaxpr(multiply)(ONE)  # While it lives, JAX keeps the array in float32.
    for h in 1, 3:
        write(h)
        problem = with_objective(lambda theta: (theta * multiply(theta)).sum() / 2)
        assert slope(problem) == h
        assert_close(vce.hessian(problem), np.array([[h]]))
        assert problem.objective(jnp.ones(2)) == h  # It was not traced for this shape.
    del users_own


def test_building_problems_leaves_nothing_in_the_caches_of_jax():
    from jax._src.interpreters.partial_eval import trace_to_jaxpr

    tables = {}
    multiply = make_hidden_helpers(lambda: tables["now"])["callable object"]

    def build(value):
        tables["now"] = np.full(1, value)
        with_objective(lambda theta: jax.nn.softplus(multiply(theta)).sum())
        table = weakref.ref(tables.pop("now"))
        gc.collect()
        return table(), trace_to_jaxpr.cache_info().currsize

    _, entries = build(1.0)
    assert build(2.0) == (None, entries)


def test_a_function_that_closes_over_its_argument_leaks_no_tracer():
    def loss(theta):
        total, _ = jax.lax.scan(lambda total, _: (total + theta @ theta, None), 0.0, length=3)
        return total / 2

    with jax.checking_leaks():
        assert slope(with_objective(loss)) == 3


def test_caches_let_go_of_a_table_that_a_function_read():
    def use(size, seed):
        table = np.random.default_rng(seed).normal(size=size)
        problem = unit_problem(step_size=lambda t: (2 + jnp.asarray(table)[t.astype(int)]) / 10)
        if size < 10**6:
            vce.simulate(problem, KEY, 5, 4), vce.exact_moments(problem, 5)
        return weakref.ref(table)

    table = use(1000, 0)
    use(2**20, 1)
    gc.collect()
    assert table() is None
