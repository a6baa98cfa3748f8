"""The sweeps in `data/format-2-states`, which release 0.2.0 ran to t = 40.

Between them, they hold every kind of array that a block can.
"""

import jax.numpy as jnp

import sgd_vce as vce

INTERVALS = ["sandwich", "random_scaling", "batch_means", "effective", "corrected", "oracle"]


class Highest(vce.Statistic):
    @property
    def results(self):
        return {"highest": vce.Result("largest θ_i", ("i",))}

    def init(self, theta):
        return {"top": theta}

    def update(self, online, step):
        return {"top": jnp.maximum(online["top"], step.theta)}

    def measure(self, online, path):
        return {"highest": online["top"]}


def with_momentum():
    parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.HarmonicGain(2.0)
    return vce.Problem(*parts, vce.StepSize(0.2, 0.6), 1.0, method=vce.Momentum(0.5))


def on_a_chain():
    def transition(rng, state):
        state = 0.5 * state + rng.normal()
        return state, state

    model = vce.PlugInModel(lambda theta, nu, row: theta - row)
    rows = vce.MarkovRows(0.0, transition)
    return vce.DataProblem(model, rows, vce.StepSize(0.2, 0.6), truth=0.0)


def _carry_scaling():
    return vce.Accumulator(vce.RandomScaling.empty(1), lambda x, step: x.add(step.theta))


def _read_mean(path):
    return path.accumulated.mean.value


CASES = {
    "intervals": (with_momentum, {"intervals": INTERVALS, "statistic": Highest()}),
    "chain": (on_a_chain, {"accumulator": _carry_scaling(), "statistic": _read_mean}),
}
