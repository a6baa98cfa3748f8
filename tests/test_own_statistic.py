"""A user's subclass of `Statistic`, through `simulate`, `advance` and `sweep`."""

import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce

from .support import KEY, assert_close, unit_problem

PROBLEM, SIZES = unit_problem(), {"steps": 20, "paths": 8}
OUTSIDE = {"factor": 1.0}


class Farthest(vce.Statistic):
    @property
    def results(self):
        return {"farthest": vce.Result("largest |θ| so far", ("i",))}

    def init(self, theta):
        return jnp.zeros_like(theta)

    def update(self, online, step):
        return jnp.maximum(online, OUTSIDE["factor"] * abs(step.theta))

    def measure(self, online, path):
        return {"farthest": online}


def test_it_runs_through_simulate_and_sweep(tmp_path, monkeypatch):
    run = vce.simulate(
        PROBLEM, KEY, **SIZES, statistic=Farthest(), save_at=range(1, 21), trajectories=8
    )
    each = abs(np.asarray(run.trajectories.last)).max(axis=1)
    assert_close(run.farthest, each.mean(axis=0))
    assert_close(run.farthest_se, each.std(axis=0, ddof=1) / 8**0.5)

    def swept():
        axes = {"step_size.D": [1.0]}
        return vce.sweep(
            PROBLEM, KEY, axes, **SIZES, statistic=Farthest(), theory=False, out=tmp_path
        )

    assert_close(swept().farthest.sel(t=20).values[0], run.farthest)
    monkeypatch.setitem(OUTSIDE, "factor", 2.0)
    with pytest.raises(ValueError, match="farthest"):  # The folder holds another statistic.
        swept()


@pytest.mark.slow
def test_advance_goes_on_with_it():
    early = vce.simulate(PROBLEM, KEY, 10, 8, statistic=Farthest())
    whole = vce.simulate(PROBLEM, KEY, **SIZES, statistic=Farthest())
    assert_close(vce.advance(early.state, 20).farthest, whole.farthest)


@pytest.mark.parametrize("name", ["mse_last", "average", "t", "x_se", "two words"])
def test_a_name_that_is_taken_is_refused(name):
    class Clashing(Farthest):
        @property
        def results(self):
            return {name: vce.Result("anything")}

    with pytest.raises(ValueError, match="cannot name a result"):
        vce.simulate(PROBLEM, KEY, **SIZES, statistic=Clashing())


def test_a_class_is_refused():
    with pytest.raises(ValueError, match="give an instance"):
        vce.simulate(PROBLEM, KEY, **SIZES, statistic=Farthest)
