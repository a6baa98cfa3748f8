"""The sweeps in `data/format-2-states` and `data/format-3-states`, which were run to t = 40.

Between them, they hold every kind of array that a block can. `data/format-2-outdated` has the
finished sweeps `OUTDATED`, as release 0.2.0 wrote them.
"""

import jax
import jax.numpy as jnp
import numpy as np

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
    "long-run": (on_a_chain, {"intervals": INTERVALS[:-1]}),
    "copies": (with_momentum, {"intervals": vce.Bootstrap(2), "trajectories": 2}),
    "chain": (on_a_chain, {"accumulator": _carry_scaling(), "statistic": _read_mean}),
}


class OwnGain(vce.GainProcess):
    def gain_at(self, t):
        return 0.6 / t


def with_two_gains(own):
    rows = vce.Resampled((np.linspace(-1, 1, 9), np.linspace(49, 51, 9)))
    gain = OwnGain() if own else vce.HarmonicGain(0.6)
    return vce.DataProblem(vce.ControlVariateMean(), rows, vce.StepSize(1.0, 0.6), error=gain)


def with_a_slow_step():
    parts = vce.Quadratic(1.0), vce.GaussianNoise(), vce.PowerGain(1.0, 0.6)
    return vce.Problem(*parts, vce.StepSize(0.2, 0.6), 1.0)


def with_a_statistic(reads_theta):
    def gradient(theta, nu, x):
        return theta + nu / 2 - x

    statistic = (lambda theta, x: theta + x) if reads_theta else (lambda x: x)
    model = vce.PlugInModel(gradient, statistic, statistic_reads_theta=bool(reads_theta))
    rows = vce.SampledRows(lambda rng: 1 + rng.normal((1,)))
    return vce.DataProblem(model, rows, vce.StepSize(0.5, 0.6), theta1=np.zeros(1))


# The second cell of each is outdated.
OUTDATED = {
    "burn-in": (with_momentum(), {"burn_in": [0, 20]}, {"intervals": "oracle", "theory": False}),
    "verdict": (with_a_slow_step(), {"error.rho": [0.6, 1]}, {}),
    "own-gain": (with_two_gains, {"own": [0, 1]}, {}),
    "reads-theta": (with_a_statistic, {"reads_theta": [0, 1]}, {"theory": False}),
}


def run_outdated(case, out):
    problem, axes, options = OUTDATED[case]
    key = jax.random.key(0)
    return vce.sweep(problem, key, axes, steps=40, paths=4, save_at=[], out=out, **options)
