import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce

from .support import KEY, RESULTS, approx, unit_problem


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"step_size": vce.StepSize(100, 0.6)}, "try step_size.D = 1,"),
        ({"error": vce.HarmonicGain(200)}, "the gain reaches 200"),
        ({"objective": vce.Quadratic(-5)}, "eigenvalue -5; make the objective convex"),
    ],
)
def test_divergence_is_counted_and_explained(parts, cause, dtype):
    with pytest.warns(vce.DivergenceWarning, match=f"8 of 8 paths diverged.*{cause}"):
        run = vce.simulate(unit_problem(**parts), KEY, 5000, 8, dtype=dtype)
    assert run.diverged.all()
    assert np.isfinite(run.history.mse_last[1])


def test_an_average_lost_to_rounding_is_never_reported():
    def run(D, **options):
        problem = unit_problem(step_size=vce.StepSize(D, 0.6), theta1=1.0)
        return vce.simulate(problem, KEY, 1000, 256, save_at=[], **options)

    with pytest.warns(vce.DivergenceWarning, match="float32 loses the average"):
        lost = run(14, dtype="float32")
    assert np.isnan([lost.mse_average, lost.scaled_cov[0, 0]]).all()
    assert np.isnan(lost.average).all()
    assert run(14).mse_average == run(14, dtype="float64").mse_average
    assert 0 < lost.mse_last < 1
    assert 0 < run(14, burn_in=100).mse_average < 0.01
    assert run(14, dtype="float64").mse_average == approx(run(9).mse_average, rel=0.02)


@pytest.mark.slow
def test_statistics_are_never_taken_over_the_survivors():
    problem = unit_problem(
        objective=vce.Objective(lambda theta: theta**2 / 2 + theta**4 / 4),
        step_size=vce.StepSize(0.5, 0.6),
        theta1=vce.GaussianStart(0.0, 2.0),
    )
    with pytest.warns(vce.DivergenceWarning, match="lower step_size.D") as caught:
        run = vce.simulate(problem, KEY, 100, 200)
    count = int(run.diverged.sum())
    assert 0 < count < 200
    assert str(caught[0].message).startswith(f"{count} of 200 paths")
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(run.diverged, ~np.isfinite(run.last[:, 0]))
    assert all(np.isnan(getattr(run, name + se)).all() for name in RESULTS for se in ("", "_se"))

    traced = jax.jit(lambda problem: vce.simulate(problem, KEY, 100, 200))(problem)
    assert np.isnan(traced.mse_average)
    assert vce.explain_divergence(traced) == vce.explain_divergence(run)


def test_a_path_that_comes_back_still_counts():
    kick = vce.NoError(remainder=lambda t: jnp.where(t == 3, 1e20, 0))
    with pytest.warns(vce.DivergenceWarning):
        run = vce.simulate(unit_problem(error=kick), KEY, 20_000, 4, save_at=[], burn_in=19_000)
    assert abs(run.last).max() < 1
    assert run.diverged.all()


def test_a_burn_in_does_not_trip_the_search_for_nans():
    with jax.debug_nans(True):
        assert np.isfinite(vce.simulate(unit_problem(), KEY, 20, 8, burn_in=5).mse_average)


def test_a_violated_hypothesis_can_be_simulated():
    problem = unit_problem(step_size=vce.StepSize(1, 0.4), error=vce.HarmonicGain(0.3))
    run = vce.simulate(problem, KEY, 5000, 8)
    assert np.isfinite(run.mse_average)
    assert vce.explain_divergence(run) is None


@pytest.mark.slow
def test_a_batch_names_its_first_diverged_member():
    def simulate(D):
        return vce.simulate(unit_problem(step_size=vce.StepSize(D, 0.6)), KEY, 100, 4)

    text = vce.explain_divergence(jax.vmap(simulate)(jnp.array([1.0, 100.0])))
    assert text.startswith("in member 1 of the batch, 4 of 4 paths diverged")
