"""Malformed input raises ValueError, with the argument and the remedy, before any compiling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce

from .support import KEY, unit_problem

BAD_MODELS = {
    r"H is not symmetric: H\[0\]\[1\] is 2 ": lambda: vce.Quadratic([[1, 2], [0, 1]]),
    r"H has shape \(2,\); give a number or a matrix": lambda: vce.Quadratic([1, 2]),
    r"H has shape \(1, 2\); give a number or a square": lambda: vce.Quadratic([[1, 2]]),
    "rows of equal length": lambda: vce.Quadratic([[1, 0], [1]]),
    "S is not a covariance.* -1;": lambda: vce.GaussianNoise(S=[[1, 2], [2, 1]]),
    "Q is not a covariance": lambda: vce.GaussianNoise(Q=-1e-12),
    "C0 is too large": lambda: vce.GaussianNoise(C0=1.01),
    "C0 is the number 0.1.*give a 2×3": lambda: vce.GaussianNoise(np.eye(2), np.eye(3), 0.1),
    "df is 2; give a number above 2": lambda: vce.StudentTNoise(df=2),
    "D is 0; give a number above 0": lambda: vce.StepSize(0, 0.6),
    "D is True": lambda: vce.StepSize(True, 0.6),
    "alpha is nan": lambda: vce.StepSize(1, np.nan),
    "c is '2'; give a number": lambda: vce.HarmonicGain("2"),
    "gain is 0.1; give a function": lambda: vce.CustomGain(0.1),
    "y holds": lambda: vce.RidgeLogistic(np.eye(2), [1, 2], 0.1),
    "y has 3 labels": lambda: vce.RidgeLogistic(np.eye(2), [0, 1, 1], 0.1),
    "error is .*RunningMean": lambda: unit_problem(error=vce.RunningMean),
    r"H has shape \(2, 2\), but theta1": lambda: unit_problem(
        objective=vce.Quadratic(np.eye(2)), theta1=[0, 0, 0]
    ),
}
BAD_PARTS = {
    "reads past θ's 1 entries": {"objective": vce.Objective(lambda x: x[0] ** 2 + x[1] ** 2)},
    "give theta1 as a vector": {
        "objective": vce.Objective(lambda x: jnp.cosh(x - np.ones(2)).sum())
    },
    "objective.fn returns a tuple": {"objective": vce.Objective(lambda x: (x @ x, {"aux": x}))},
    "noise.sampler returns a NoneType": {"noise": vce.SampledNoise(lambda key, t, x: (x, None))},
    "give error.loading as a 2×3": {"noise": vce.GaussianNoise(np.eye(2), np.eye(3))},
    r"objective.fn returns shape \(2,\)": {"objective": vce.Objective(jnp.cosh), "theta1": [0, 0]},
    "error.remainder returns shape": {"error": vce.NoError(remainder=lambda t: jnp.ones(5))},
    r"make it return \(xi, eps\)": {"noise": vce.SampledNoise(lambda key, t, theta: theta)},
}
BAD_OPTIONS = {
    "steps is 0;": {"steps": 0},
    "steps is 2.5;": {"steps": 2.5},
    "steps is 2147483649; give a whole number from 1 to 2147483648": {"steps": 2**31 + 1},
    "paths is 0;": {"paths": 0},
    "paths is 2000000000, which needs about .* GB": {
        "paths": 2e9,
        "problem": unit_problem(theta1=np.zeros(50)),
    },
    "stores its noise": {
        "steps": 2e9,
        "paths": 1e4,
        "problem": unit_problem(error=vce.Weights(lambda t, s: 1 / t)),
    },
    "burn_in is 10; give a whole number from 0 to 9": {"burn_in": 10},
    "save_at is 11": {"save_at": [5, 11]},
    "dtype is 'float16'": {"dtype": "float16"},
    "key is 0;": {"key": 0},
    "trajectories is 5": {"trajectories": 5},
    "backend is 'cuda'; give kernel or scan": {"backend": "cuda"},
    "threads is 0": {"threads": 0},
}
GOOD = {"problem": unit_problem(), "key": KEY, "steps": 10, "paths": 4}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model(message):
    with pytest.raises(ValueError, match=message):
        BAD_MODELS[message]()


@pytest.mark.parametrize("message", BAD_PARTS)
def test_parts_that_do_not_fit(message, compilations):
    with pytest.raises(ValueError, match=message):
        vce.simulate(**GOOD | {"problem": unit_problem(**BAD_PARTS[message])})
    assert not compilations


@pytest.mark.parametrize("message", BAD_OPTIONS)
def test_a_bad_option(message, compilations):
    with pytest.raises(ValueError, match=message):
        vce.simulate(**GOOD | BAD_OPTIONS[message])
    assert not compilations


def test_a_traced_size_is_refused():
    with pytest.raises(ValueError, match=r"steps is traced.*static"):
        jax.jit(lambda steps: vce.simulate(**GOOD | {"steps": steps}))(10)


def test_float64_under_jit_needs_x64():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jax.jit(lambda: vce.simulate(**GOOD, dtype="float64"))()


@pytest.mark.slow
def test_a_traced_indefinite_covariance_gives_nan():
    def results(C0):
        problem = unit_problem(noise=vce.GaussianNoise(1, 1, C0))
        limit, exact = vce.limit_covariance(problem), vce.exact_moments(problem, 10).mse_last
        return jnp.stack([vce.simulate(problem, KEY, 10, 4).mse_last, limit[0, 0], exact])

    undefined = np.isnan(jax.vmap(results)(jnp.array([-3, -1, 1, 1.01])))
    assert undefined.T.tolist() == [[True, False, False, True]] * 3
