"""`Method.step` and a learned nuisance, against plain loops on the same draws."""

import runpy
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import sgd_vce as vce

from . import plain
from .support import KEY, ROOT, Z_LIMIT, assert_close, unit_problem

P, STEPS, PATHS = 2, 41, 5
TRUTH = np.array([0.5, -1.0])
X = plain.normals(0, 0, STEPS, PATHS, P)
Y = 1.0 * (plain.uniforms(0, 1, STEPS, PATHS, 1)[..., 0] < special.expit(X @ TRUTH))


def draw_row(rng):
    x = rng.normal(P)
    return x, 1.0 * (rng.uniform() < jax.nn.sigmoid(x @ TRUTH))


BASE = vce.DataProblem(vce.Logistic(), vce.SampledRows(draw_row), vce.StepSize(1, 0.6), truth=TRUTH)


def load(example, name):
    path = ROOT / f"examples/methods/{example}.py"
    assert len(path.read_text(encoding="utf-8").splitlines()) < 25
    return runpy.run_path(str(path))[name]


def gradient(theta, x, y):
    return (special.expit(x @ theta) - y) * x


def run_loop(take_step, alpha=0.6):
    """The last iterates. `take_step` may keep what it likes in a dict."""
    last = []
    for path in range(PATHS):
        theta, kept = np.zeros(P), {}
        for t in range(1, STEPS):
            theta = take_step(theta, kept, t**-alpha, X[t, path], Y[t, path])
        last.append(theta)
    return np.array(last)


def implicit(theta, kept, eta, x, y):
    return optimize.fsolve(lambda new: new - theta + eta * gradient(new, x, y), theta)


def extragradient(theta, kept, eta, x, y, reach=0.7):
    return theta - eta * gradient(theta - reach * eta * gradient(theta, x, y), x, y)


def storm(theta, kept, eta, x, y):
    d = gradient(theta, x, y)
    if kept:
        d += max(1 - 3 * eta**2, 0) * (kept["d"] - gradient(kept["theta"], x, y))
    kept.update(d=d, theta=theta)
    return theta - eta * d


def newton(theta, kept, eta, x, y):
    chance = special.expit(x @ theta)
    kept["H"] = kept.get("H", np.eye(P)) + chance * (1 - chance) * np.outer(x, x)
    return theta - np.linalg.solve(kept["H"], gradient(theta, x, y))


Extragradient = load("extragradient", "Extragradient")
EXAMPLES = {
    "implicit": (load("implicit", "Implicit")(), implicit, 0.6),
    "extragradient": (Extragradient(0.7), extragradient, 0.6),
    "storm": (load("storm", "Storm")(3.0), storm, 0.6),
    "newton": (load("online_newton", "OnlineNewton")(), newton, 1.0),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_takes_the_steps_of_a_plain_loop(name):
    method, take_step, alpha = EXAMPLES[name]
    problem = replace(BASE, method=method, step_size=vce.StepSize(1, alpha))
    assert_close(vce.simulate(problem, KEY, STEPS, PATHS).last, run_loop(take_step, alpha), 1e-4)


@pytest.mark.slow
def test_a_methods_number_is_differentiated():
    def total(reach):
        return vce.simulate(
            replace(BASE, method=Extragradient(reach)), KEY, STEPS, PATHS
        ).last.sum()

    high, low = (run_loop(lambda *x, r=r: extragradient(*x, r)).sum() for r in (0.7001, 0.6999))
    assert jax.jacfwd(total)(0.7) == pytest.approx((high - low) / 2e-4, rel=1e-3)


class Shaken(vce.Method):
    """It reads all that a `Problem` offers."""

    size: float

    def step(self, state, now):
        assert now.row is None
        shake = self.size * now.rng.normal(1) * now.rng.exponential() / now.t
        return now.gradient_at(2 * now.theta) + shake, state


@pytest.mark.parametrize("backend", ["scan", pytest.param("kernel", marks=pytest.mark.slow)])
def test_a_method_has_its_own_numbers_and_the_steps_noise(backend):
    xi, eps = plain.innovations(0, np.eye(2), 1, STEPS, PATHS)
    b = plain.tracked(eps, lambda t: 1 / t)
    shakes = plain.normals(0, 4, STEPS, PATHS, 1) * -np.log(plain.uniforms(0, 5, STEPS, PATHS, 1))
    theta = np.zeros((PATHS, 1))
    for t in range(1, STEPS):
        theta = theta - t**-0.6 * (2 * theta - 3 + xi[t] + b[t - 1] + 5 * shakes[t] / t)
    problem = unit_problem(objective=vce.Quadratic(1.0, [3.0]), method=Shaken(5.0))
    assert_close(vce.simulate(problem, KEY, STEPS, PATHS, backend=backend).last, theta, 1e-4)


def test_two_steps_share_a_program_only_if_they_compute_the_same():
    def build(function):
        class Mine(vce.Method):
            def step(self, state, now):
                return function(now), state

        return unit_problem(method=Mine()).method._code

    same = build(lambda now: now.gradient_at(now.theta)).traces[0].digest
    assert build(lambda x: x.gradient_at(x.theta)).traces[0].digest == same
    others = (
        lambda now: now.gradient_at(now.gradient),
        lambda now: jnp.sin(now.theta * now.theta + now.gradient),
        lambda now: now.gradient * now.t,
        lambda now: now.gradient * now.step_size,
    )
    assert len({same, *(build(other).traces[0].digest for other in others)}) == 5


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda state, now: (now.gradient[:1], state), r"method returns shape \(1,\)"),
        (lambda state, now: now.gradient, "method returns no pair"),
        (lambda state, now: (now.gradient, now.theta), "method returns a state of shape"),
        (lambda state, now: (now.gradient_at(0.0), state), r"gradient_at gets shape \(\)"),
        (lambda state, now: (now.rng.student_t(0, P), state), "df is 0; give a number above 0"),
    ],
)
def test_a_wrong_step_is_refused_when_the_problem_is_built(function, message, compilations):
    class Mine(vce.Method):
        def step(self, state, now):
            return function(state, now)

    with pytest.raises(ValueError, match=message):
        replace(BASE, method=Mine())
    assert compilations == []


@pytest.mark.parametrize(
    "start, message",
    [(None, "a state of shape"), (0.0, "a state of shape"), (np.zeros(P, int), "start from 0.0")],
)
def test_a_direction_with_a_wrong_state_gets_one_line(start, message, compilations):
    class Mine(vce.Method):
        def init(self, theta):
            return start

        def direction(self, gradient, state, theta):
            return gradient, gradient**2

    with pytest.raises(ValueError, match=message):
        vce.simulate(replace(BASE, method=Mine()), KEY, STEPS, PATHS)
    assert compilations == []


def test_a_method_needs_a_step_and_loses_its_parents_theory_with_one():
    class Empty(vce.Method):
        pass

    class Heavier(vce.Momentum):
        def step(self, state, now):
            return self.direction(2 * now.gradient, state, now.theta)

    with pytest.raises(TypeError, match="give it a step or a direction"):
        Empty()
    with pytest.raises(vce.HypothesisError, match="overrides step"):
        vce.exact_moments(unit_problem(method=Heavier(0.5)), 10)


def test_student_t_and_exponential_have_their_laws():
    laws = stats.t(0.3), stats.t(1), stats.t(7.5), stats.expon()

    class Record(vce.Method):
        def init(self, theta):
            return jnp.zeros((4, 4000))

        def step(self, state, now):
            draws = [now.rng.student_t(law.args[0], 4000) for law in laws[:3]]
            return now.gradient, jnp.stack([*draws, now.rng.exponential(4000)])

    state = vce.simulate(unit_problem(method=Record()), KEY, 2, PATHS).state
    for sample, law in zip(np.reshape(state.paths.iterate.method, (4, -1)), laws, strict=True):
        assert stats.kstest(sample, law.cdf).pvalue > 2 * stats.norm.sf(Z_LIMIT)
