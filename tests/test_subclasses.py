"""The theory follows a subclass that changes a part's behaviour, or refuses it by name."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce

from .support import KEY, assert_close, unit_problem

pytestmark = pytest.mark.usefixtures("x64")

THEORY = {
    "exact": lambda problem: vce.exact_moments(problem, 100).mse_last,
    "limit": vce.limit_covariance,
    "theorem 1": lambda problem: vce.mse_bound(problem, 100),
    "recursive": lambda problem: vce.recursive_bound(problem, 100),
    "cumulative": lambda problem: vce.cumulative_error_bound(problem, 100),
    "summary": lambda problem: vce.weight_summary(problem, 100),
    "tune": lambda problem: vce.tune(problem, 100, "D"),
    "control variate": lambda problem: vce.simulate(problem, KEY, 100, 8, control_variate=True),
}
PARTS = {
    vce.StepSize: ("step_size", (1.0, 0.6)),
    vce.RunningMean: ("error", ()),
    vce.NoError: ("error", ()),
    vce.Weights: ("error", (lambda t, s: 1 / t,)),
    vce.GaussianNoise: ("noise", ()),
    vce.GaussianStart: ("theta1", (1.0,)),
    vce.Quadratic: ("objective", (1.0,)),
}
OF_THE_ERROR = ["init", "step", "load", "remainder_at"]


def overriding(base, *methods):
    """A problem whose part overrides the methods in a mixin, two classes up."""

    def passed_on(name):
        def method(self, *arguments):
            return getattr(base, name)(self, *arguments)

        return method

    mixin = type("Mixin", (), {name: passed_on(name) for name in methods})
    part, arguments = PARTS[base]
    mine = type(base)("Mine", (type(base)("Between", (mixin, base), {}),), {})
    return unit_problem(**{"theta1": 1.0, part: mine(*arguments)})


@pytest.mark.parametrize(
    ("base", "method", "refusing"),
    [
        (vce.StepSize, "__call__", ["limit", "theorem 1", "tune"]),
        (vce.RunningMean, "gain_at", ["limit"]),
        (vce.RunningMean, "scale_at", ["limit"]),
        *(
            (x, m, THEORY)
            for x in (vce.RunningMean, vce.NoError, vce.Weights)
            for m in OF_THE_ERROR
        ),
        *((vce.GaussianNoise, m, THEORY) for m in ("unit_variates", "innovation", "prepare")),
        (vce.GaussianStart, "sample", ["exact", "recursive", "theorem 1", "control variate"]),
    ],
)
def test_a_changed_part_is_refused_by_name(base, method, refusing):
    problem = overriding(base, method)
    for name in refusing:
        with pytest.raises(ValueError, match=rf"Mine \(it overrides {method}\)"):
            THEORY[name](problem)


@pytest.mark.parametrize(
    ("base", "method", "finding"),
    [
        (vce.StepSize, "__call__", "alpha"),
        (vce.GaussianNoise, "unit_variates", "sigma2"),
        (vce.NoError, "step", "weight_limits"),
    ],
)
def test_nothing_is_proved_of_a_changed_part(base, method, finding):
    report = vce.check_assumptions(overriding(base, method))
    assert report.theorem2 == report[finding].verdict == "suspect"
    assert "Mine" in report[finding].detail


@pytest.mark.parametrize("base", [vce.StepSize, vce.RunningMean, vce.GaussianNoise, vce.Quadratic])
def test_a_subclass_that_changes_nothing_keeps_everything(base):
    problem = overriding(base, "a_method_of_its_own")
    assert vce.check_assumptions(problem).theorem2 == "holds"
    assert not vce.exact_moments(problem, 100).linearised
    for name in "exact", "limit":
        assert_close(THEORY[name](problem), THEORY[name](unit_problem(theta1=1.0)), 1e-12)


class Constant(vce.StepSize):
    def __call__(self, t):
        return 0.5 + 0 * t


def test_another_schedule_has_moments_and_a_recursive_bound():
    problem = unit_problem(step_size=Constant(1.0, 0.6), error=vce.NoError())
    for name in "exact", "recursive":  # The stationary variance is η / (2 − η).
        assert_close(THEORY[name](problem), 1 / 3, 1e-12)


@pytest.mark.compat
def test_a_subclass_may_state_its_own_closed_form():
    class Doubled(vce.StepSize):
        def __call__(self, t):
            return 2 * super().__call__(t)

        def power_law(self):
            return 2 * self.D, self.alpha

    class Changed(Doubled):
        __call__ = Constant.__call__

    bound = THEORY["theorem 1"]
    assert_close(bound(unit_problem(step_size=Doubled(0.5, 0.6))), bound(unit_problem()), 1e-12)
    assert Changed(1.0, 0.6).power_law() is None


def test_a_changed_gain_is_followed():
    class Twice(vce.RunningMean):
        def gain_at(self, t):
            return 2 * super().gain_at(t)

    ours, same = unit_problem(error=Twice()), unit_problem(error=vce.HarmonicGain(2.0))
    for name in "exact", "theorem 1":
        assert_close(THEORY[name](ours), THEORY[name](same), 1e-10)
    assert_close(vce.column_sums(ours.error, 100), vce.column_sums(same.error, 100), 1e-10)


def test_a_nuisance_is_not_tracked_by_a_gain_that_steps_otherwise():
    error = overriding(vce.RunningMean, "step").error
    with pytest.raises(ValueError, match=r"Mine \(it overrides step\)"):
        vce.DataProblem(
            vce.CentredRegression(), vce.LinearRows([1.0]), vce.StepSize(1.0, 0.6), error=error
        )


def test_a_changed_objective_is_followed():
    class Tilted(vce.Quadratic):
        """The quadratic with H = 2 and θ* = 3."""

        def __call__(self, theta):
            return super().__call__(theta) + jnp.sum(theta**2 / 2 - 6 * theta)

    class WithGradient(Tilted):
        def grad(self, theta):
            return vce.Quadratic.grad(self, theta) + theta - 6

    ours, same = (unit_problem(objective=x) for x in (Tilted(1.0), vce.Quadratic(2.0, 3.0)))
    assert ours.objective.curvature() is None
    assert vce.exact_moments(ours, 100).linearised
    for route in THEORY["exact"], THEORY["limit"], lambda x: vce.simulate(x, KEY, 100, 8).last:
        assert_close(route(ours), route(same), 1e-9)
    assert WithGradient(1.0).grad_near(np.full(1, 3.0), np.ones(1)) == 2


@pytest.mark.parametrize("method", ["grad", "grad_near"])
def test_a_gradient_that_is_changed_alone_is_refused(method):
    mine = type(vce.Quadratic)("Mine", (vce.Quadratic,), {method: lambda self, *at: 2 * sum(at)})
    with pytest.raises(ValueError, match=rf"not the gradient .* Mine \(it overrides {method}\)"):
        vce.limit_covariance(replace(unit_problem(), objective=mine(1.0)))
