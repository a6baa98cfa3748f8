import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce

from .support import unit_problem

A, BUMP = np.array([[1, 0.3, 0], [0.3, 2, 0.1], [0, 0.1, 0.7]]), np.array([3.0, -4, 1])


def flagged(report):
    bad = ("suspect", "violated")
    return {finding.name: finding.verdict for finding in report.findings if finding.verdict in bad}


def check_function(fn):
    return vce.check_assumptions(unit_problem(objective=vce.Objective(fn), theta1=np.ones(3)))


def huber(x):
    return jnp.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "names"),
    [
        (lambda x: x @ A @ x / 2 + (x**4).sum() / 100, ["L", "hessian_lipschitz"]),
        (lambda x: jax.nn.softplus(x).sum(), ["minimizer", "mu"]),
        (lambda x: x @ A @ x / 2 + huber(x).sum(), ["hessian_lipschitz"]),
        (lambda x: x @ x + abs(x - 5).sum(), ["L"]),
    ],
    ids=["quartic", "softplus", "huber", "kink"],
)
def test_the_search_flags(fn, names):
    assert flagged(check_function(fn)) == dict.fromkeys(names, "suspect")


@pytest.mark.slow
def test_a_bump_away_from_the_minimizer_has_a_witness():
    def bumped(x):
        return x @ x / 2 + 2 * jnp.exp(-2 * (x - BUMP) @ (x - BUMP))

    report = check_function(bumped)
    assert (flagged(report), report.theorem1) == ({"mu": "violated"}, "violated")
    least = np.linalg.eigvalsh(jax.hessian(bumped)(report["mu"].witness))[0]
    assert report["mu"].figure == pytest.approx(least, rel=1e-4)
    assert least == pytest.approx(1 - 8, rel=0.01)


@pytest.mark.slow
def test_the_search_finds_log_coshs_constants_but_never_says_holds():
    searched = check_function(lambda x: x @ A @ x / 2 + jnp.log(jnp.cosh(x)).sum())
    closed = vce.check_assumptions(unit_problem(objective=vce.LogCosh(A)))
    assert (searched.theorem1, searched.theorem2) == ("not refuted", "not refuted")
    assert (closed.theorem1, closed.theorem2) == ("holds", "holds")
    for name in ("mu", "L", "hessian_lipschitz"):
        assert searched[name].figure == pytest.approx(closed[name].figure, rel=0.01)
    assert "radius 256" in str(searched)


@pytest.mark.slow
def test_the_logistic_closed_forms_enclose_the_search():
    rng = np.random.default_rng(0)
    logistic = vce.RidgeLogistic(rng.normal(size=(30, 3)), rng.integers(2, size=30), 0.1)
    closed = vce.check_assumptions(unit_problem(objective=logistic))
    searched = check_function(logistic.__call__)
    assert (closed.theorem2, searched.theorem2) == ("holds", "not refuted")
    assert searched["mu"].figure == pytest.approx(closed["mu"].figure, rel=0.01)
    assert searched["L"].figure == pytest.approx(closed["L"].figure, rel=0.01)
    assert searched["hessian_lipschitz"].figure < closed["hessian_lipschitz"].figure


@pytest.mark.parametrize(
    ("parts", "theorem1", "names"),
    [
        ({"error": vce.NoError()}, "holds", []),
        ({"error": vce.PowerGain(0.2, 0.9)}, "holds", []),
        (
            {"error": vce.PowerGain(1, 0.7), "step_size": vce.StepSize(1, 0.85)},
            "holds",
            ["beta_clt"],
        ),
        ({"error": vce.HarmonicGain(0.3)}, "holds", ["weight_limits", "max_weight"]),
        ({"step_size": vce.StepSize(1, 0.4)}, "violated", ["alpha"]),
        ({"objective": vce.Quadratic([[1, 1], [1, 1]])}, "violated", ["mu"]),
    ],
)
def test_closed_form_verdicts(parts, theorem1, names):
    report = vce.check_assumptions(unit_problem(**parts))
    assert flagged(report) == dict.fromkeys(names, "violated")
    assert (report.theorem1, report.theorem2) == (theorem1, "violated" if names else "holds")


def test_a_slower_error_is_judged_in_its_own_form():
    report = vce.check_assumptions(unit_problem(error=vce.PowerGain(1, 0.6)))
    assert "t^-0.6 form" in report["beta"].detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gain", "scale", "beta", "names"),
    [
        (lambda t: 1 / t, lambda t: t**-0.25, 1.5, []),
        (lambda t: 1.0 * (t == 1), lambda t: t**-0.5, 1, ["max_weight"]),
        (lambda t: 1, lambda t: t**-0.375, 0.75, []),
        (lambda t: t**-0.75, None, 0.75, []),
        (lambda t: 1 / t, lambda t: t**0.125, 0.75, ["weight_limits"]),
        (lambda t: t**-0.75, lambda t: 2 + jnp.sin(jnp.log(t)), 0.75, ["weight_limits"]),
    ],
    ids=["negligible", "bounded", "zero", "finite", "divergent", "oscillating"],
)
def test_each_regime_of_beta(gain, scale, beta, names):
    report = vce.check_assumptions(unit_problem(error=vce.CustomGain(gain, scale)))
    assert flagged(report) == dict.fromkeys(names, "suspect")
    assert report["beta"].figure == pytest.approx(beta, abs=0.1)
    assert report.theorem1 == "not refuted"


def test_a_long_transient_does_not_pass_for_the_exponent():
    gain = vce.CustomGain(lambda t: jnp.where(t == 1, 1, 0.1 * t**-0.7))
    report = vce.check_assumptions(unit_problem(error=gain, step_size=vce.StepSize(1, 0.9)))
    assert report["beta"].figure == pytest.approx(0.7, abs=0.03)
    assert report.theorem2 == "suspect"


@pytest.mark.parametrize(("S", "verdict"), [(None, "suspect"), (1e-6, "not refuted")])
def test_a_rare_event_is_no_proof_of_a_bias(S, verdict):
    def sampler(key, t, theta):
        return (jax.random.uniform(key) < 1e-6) - 1e-6, 0.0

    noise = vce.SampledNoise(sampler, S, S)
    assert vce.check_assumptions(unit_problem(noise=noise))["centred"].verdict == verdict


def test_an_understated_variance_is_suspect():
    noise = vce.SampledNoise(lambda key, t, theta: tuple(10 * jax.random.normal(key, (2,))), 1, 1)
    assert flagged(vce.check_assumptions(unit_problem(noise=noise))) == {"sigma2": "suspect"}


def test_general_weights_and_a_slow_remainder():
    error = vce.Weights(lambda t, s: 1 / t, remainder=lambda t: t**-0.5)
    assert flagged(vce.check_assumptions(unit_problem(error=error))) == {"remainder": "suspect"}


def test_a_large_quick_term_does_not_hide_a_remainders_exponent():
    error = vce.RunningMean(remainder=lambda t: t**-0.3 + 1e9 / t)
    assert vce.check_assumptions(unit_problem(error=error))["beta"].figure == pytest.approx(0.6)


def test_both_the_check_and_the_bound_take_a_zero_gain_for_no_error():
    problem, plain = (unit_problem(error=x) for x in (vce.HarmonicGain(0), vce.NoError()))
    assert vce.check_assumptions(problem).theorem1 == "holds"
    assert vce.mse_bound(problem, 1000) == pytest.approx(float(vce.mse_bound(plain, 1000)))


def test_a_users_process_has_its_exponent_measured():
    class Fading(vce.ErrorProcess):
        def init(self, eps, theta, key):
            return None

        def step(self, state, t, eps, theta, key):
            return None, eps * t**-0.4

    report = vce.check_assumptions(unit_problem(error=Fading()))
    assert report["beta"].figure == pytest.approx(0.8, abs=0.02)
    assert (report.theorem1, report.theorem2) == ("not refuted", "suspect")


@pytest.mark.parametrize(
    ("change", "verdicts"),
    [
        (lambda xi, theta: xi, {}),
        (lambda xi, theta: xi + 0.5, {"centred": "violated"}),
        (lambda xi, theta: xi * jnp.tanh(theta), {"iid": "suspect"}),
        (lambda xi, theta: xi * theta, {"iid": "suspect", "sigma2": "suspect"}),
    ],
)
def test_a_sampler_is_examined(change, verdicts):
    def sampler(key, t, theta):
        xi, eps = jax.random.normal(key, (2,))
        return change(xi, theta), eps

    assert flagged(vce.check_assumptions(unit_problem(noise=vce.SampledNoise(sampler)))) == verdicts
