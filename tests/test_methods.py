"""Schedules, methods and projections, against a plain loop on the same noise."""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sgd_vce as vce
from sgd_vce.config.experiment import read_experiment

from . import plain
from .support import KEY, assert_close, blocks, random_covariance, unit_problem

P, STEPS, PATHS = 2, 301, 5
rng = np.random.default_rng(0)
H, JOINT, CENTRE = random_covariance(rng, P), random_covariance(rng, 2 * P), np.array([0.5, -1.0])
XI, EPS = plain.innovations(0, JOINT, P, STEPS, PATHS)
B = plain.tracked(EPS, lambda t: 1 / t)
BASE = unit_problem(objective=vce.Quadratic(H, CENTRE), noise=vce.GaussianNoise(*blocks(JOINT, P)))


def looped(eta, direction, project=lambda theta: theta):
    """The last iterate and the average."""
    thetas, state = [np.zeros((PATHS, P))], (0, 0)
    for t in range(1, STEPS):
        step, state = direction((thetas[-1] - CENTRE) @ H + XI[t] + B[t - 1], state, t)
        thetas.append(project(thetas[-1] - eta(t) * step))
    return thetas[-1], np.mean(thetas, axis=0)


def momentum(beta):
    def direction(gradient, state, t):
        m = beta * state[0] + (1 - beta) * gradient
        return m, (m, 0)

    return direction


def adam(gradient, state, t):
    m, v = 0.9 * state[0] + 0.1 * gradient, 0.99 * state[1] + 0.01 * gradient**2
    return m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8), (m, v)


class Softened(vce.Method):
    softness: float

    def direction(self, gradient, state, theta):
        return gradient / (abs(gradient) + self.softness), state


CASES = {
    "momentum": (
        {"step_size": vce.StepSize(2.0, 0.7, 12.5), "method": vce.Momentum(0.8)},
        (lambda t: 2 * (t + 12.5) ** -0.7, momentum(0.8)),
    ),
    "adam": (
        {
            "step_size": lambda t: 0.3 / jnp.log(t + 2),
            "method": optax.scale_by_adam(b2=0.99),
            "project": lambda theta: jnp.clip(theta, -1.1, 0.6),
        },
        (lambda t: 0.3 / np.log(t + 2), adam, lambda theta: np.clip(theta, -1.1, 0.6)),
    ),
    "own": (
        {"method": Softened(0.5)},
        (lambda t: t**-0.6, lambda g, state, t: (g / (abs(g) + 0.5), state)),
    ),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("momentum", "scan"),
        ("adam", "scan"),
        ("adam", "kernel"),
        pytest.param("momentum", "kernel", marks=pytest.mark.slow),
        pytest.param("own", "scan", marks=pytest.mark.slow),
    ],
)
def test_a_step_matches_a_plain_loop(name, backend):
    parts, loop = CASES[name]
    options = {"tuned_for": "accelerator", "threads": 1} if backend == "kernel" else {}
    run = vce.simulate(replace(BASE, **parts), KEY, STEPS, PATHS, backend=backend, **options)
    assert run.backend == backend
    assert_close((run.last, run.average), looped(*loop), 1e-4)


@pytest.mark.slow
def test_their_numbers_are_differentiated():
    def simulated(offset, beta, decay):
        method = optax.chain(optax.ema(beta, debias=False), optax.scale(decay))
        problems = [
            replace(BASE, step_size=vce.StepSize(2.0, 0.7, offset), method=vce.Momentum(beta)),
            replace(BASE, step_size=lambda t: 2 * (t + offset) ** -0.7, method=method),
        ]
        return sum(vce.simulate(x, KEY, STEPS, PATHS).mse_average for x in problems)

    def plainly(offset, beta, decay):
        etas = (lambda t, D=D: D * (t + offset) ** -0.7 for D in (2, 2 * decay))
        return sum(((looped(eta, momentum(beta))[1] - CENTRE) ** 2).sum(1).mean() for eta in etas)

    point = np.array([12.5, 0.8, 0.9])
    expected = [(plainly(*point + h) - plainly(*point - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(jax.grad(lambda x: simulated(*x))(point), expected, rtol=2e-3)


@pytest.mark.slow
def test_their_numbers_are_swept_and_stored(tmp_path):
    problem = replace(BASE, **CASES["momentum"][0])
    axes = {"method.beta": [0.0, 0.8], "step_size.offset": [0.0, 12.5]}
    results = vce.sweep(problem, KEY, axes, steps=STEPS, paths=PATHS, theory=False)
    for i, j in np.ndindex(2, 2):
        beta, offset = axes["method.beta"][i], axes["step_size.offset"][j]
        last, _ = looped(lambda t, offset=offset: 2 * (t + offset) ** -0.7, momentum(beta))
        assert_close(results.mse_last[i, j, -1], ((last - CENTRE) ** 2).sum(1).mean(), 1e-4)

    def stored(**changes):
        problem = replace(BASE, **CASES["adam"][0] | changes)
        return vce.sweep(problem, KEY, {}, steps=STEPS, paths=PATHS, out=tmp_path)

    assert "does not cover the method OptaxMethod" in stored().exact_note.item()
    with pytest.raises(ValueError, match="method"):
        stored(method=optax.scale_by_adam(b2=0.98))


@pytest.mark.compat
def test_a_subclass_of_a_step_size_takes_its_fields_by_name():
    class Floored(vce.StepSize):
        floor: float = eqx.field(kw_only=True)

        def __call__(self, t):
            return super().__call__(t) + self.floor

    class Positional(vce.StepSize):
        floor: float = 0.0

    class Constructed(Positional):
        def __init__(self, D, alpha, floor):
            super().__init__(D, alpha, floor=floor)

    assert_close(Floored(1.0, 0.5, 3, floor=0.25)(1.0), 0.75)
    with pytest.raises(ValueError, match="Positional's field floor comes after offset"):
        Positional(1.0, 0.5, 0.25)
    assert Constructed(1.0, 0.5, 0.25).floor == 0.25


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (lambda: {"step_size": 0.1}, "or a function of t"),
        (lambda: {"step_size": vce.StepSize(1, 0.6, -1)}, "offset is -1; give a number above -1"),
        (lambda: {"step_size": lambda t: jnp.ones(2)}, r"step_size returns shape \(2,\)"),
        (lambda: {"method": vce.Momentum(1)}, "beta is 1; give a number below 1"),
        (lambda: {"method": "adam"}, "give one such as Momentum"),
        (lambda: {"method": optax.sgd(0.1)}, "without the learning rate"),
        (lambda: {"method": optax.lbfgs()}, "from its gradient alone"),
        (lambda: {"method": optax.add_noise(1.0, 0.5, KEY)}, "all paths would share"),
        (lambda: {"project": 1.0}, "project is 1.0; give a function"),
        (lambda: {"project": jnp.sum}, r"project returns shape \(\)"),
    ],
)
def test_bad_input_is_named(parts, message):
    with pytest.raises(ValueError, match=message):
        vce.simulate(replace(BASE, **parts()), KEY, STEPS, PATHS)


THEORY = {
    "exact": lambda problem: vce.exact_moments(problem, 10),
    "control": lambda problem: vce.simulate(problem, KEY, 10, 4, control_variate=True),
    "limit": vce.limit_covariance,
    "recursive": lambda problem: vce.recursive_bound(problem, 10),
    "theorem1": lambda problem: vce.mse_bound(problem, 10),
}


@pytest.mark.parametrize(
    ("parts", "refusing", "message"),
    [
        ({"method": Softened(0.5)}, THEORY, "does not cover the method Softened"),
        ({"project": jnp.tanh}, THEORY, "does not cover a projection"),
        ({"method": vce.Momentum(0.5)}, ["recursive", "theorem1"], "cover the method Momentum"),
        ({"step_size": lambda t: 1 / t}, ["limit", "theorem1"], "StepFunction is not known"),
        ({"step_size": vce.StepSize(1, 0.6, 2)}, ["theorem1"], "needs step_size.offset = 0"),
    ],
)
def test_the_theory_refuses_by_name(parts, refusing, message):
    problem = unit_problem(**parts)
    for name in refusing:
        with pytest.raises(vce.HypothesisError, match=message):
            THEORY[name](problem)
    assert vce.check_assumptions(problem).theorem1 in ("violated", "suspect")


def test_the_experiment_file_has_them(tmp_path):
    (tmp_path / "own.py").write_text(
        "import optax\n"
        "def eta(t): return 1 / t\n"
        "def box(theta): return theta.clip(-1, 1)\n"
        "def signs(): return optax.scale_by_sign()\n"
    )
    path = tmp_path / "experiment.toml"
    path.write_text(
        'steps = 10\npaths = 4\ntheta1 = 1\nproject = "own.py:box"\nnoise = {}\n'
        'objective = {kind = "quadratic", H = 1}\nerror = {kind = "none"}\n[sweep]\n'
        'step_size = [{D = 1, alpha = 1, offset = 3}, "own.py:eta"]\n'
        'method = [{}, {kind = "momentum", beta = 0.75}, {kind = "adam", eps = 2},\n'
        '  {kind = "python", target = "own.py:signs"}]\n'
    )
    grid = read_experiment(path).grid
    problems = [grid.problem(cell) for cell in range(grid.count)]
    assert_close([x.step_size(1.0) for x in problems[::4]], [0.25, 1.0])
    g = jnp.array([2.0])
    directions = [x.method.direction(g, x.method.init(g), g)[0][0] for x in problems[:4]]
    assert_close(directions, [2.0, 0.5, 0.5, 1.0])
    assert problems[0].project(g) == 1


def test_a_transformation_that_keeps_float32_state_runs_in_float64():
    method = optax.MultiSteps(optax.identity(), 4).gradient_transformation()

    def accumulate(gradient, state, t):
        total = state[0] + gradient
        return (total / 4, (0, 0)) if t % 4 == 0 else (0, (total, 0))

    run = vce.simulate(replace(BASE, method=method), KEY, STEPS, PATHS, dtype="float64")
    assert_close(run.last, looped(lambda t: t**-0.6, accumulate)[0])
