"""A treatment effect by inverse weighting, with a propensity that is learned by its own SGD."""

import dataclasses

import jax
import jax.numpy as jnp

import sgd_vce as vce

EFFECT = 1.0
PROPENSITY = jnp.array([0.2, 0.5, -0.4])  # the log odds of treatment: an intercept and two slopes
GAINS = {
    "8/t": vce.HarmonicGain(8.0),
    "t^-0.6": vce.PowerGain(1.0, 0.6),
    "t^-0.8": vce.PowerGain(1.0, 0.8),
    "0.3 t^-0.8": vce.PowerGain(0.3, 0.8),
}


def draw_patient(rng: vce.Rng) -> tuple:
    """Return the features, whether the patient was treated, and the outcome."""
    covariates = 3**0.5 * (2 * rng.uniform(2) - 1)
    x = jnp.append(1.0, covariates)
    treated = 1.0 * (rng.uniform() < jax.nn.sigmoid(x @ PROPENSITY))
    # The first covariate raises both the outcome and the chance of treatment.
    return x, treated, 1 + covariates[0] + EFFECT * treated + rng.normal()


def gradient(theta: jax.Array, nu: jax.Array, row: tuple) -> jax.Array:
    x, treated, y = row
    # The true chances lie well within these limits, which tame the first, poor estimates.
    chance = jnp.clip(jax.nn.sigmoid(x @ nu), 0.05, 0.95)
    return theta - y * (treated - chance) / (chance * (1 - chance))


def nuisance_gradient(theta: jax.Array, nu: jax.Array, row: tuple) -> jax.Array:
    x, treated, _ = row
    return (jax.nn.sigmoid(x @ nu) - treated) * x


model = vce.PlugInModel(gradient, nuisance_gradient=nuisance_gradient, initial_nuisance=[0, 0, 0])
rows, step_size = vce.SampledRows(draw_patient), vce.StepSize(0.5, 0.6)
problem = vce.DataProblem(model, rows, step_size, error=GAINS["t^-0.6"], truth=[EFFECT])

if __name__ == "__main__":
    key, sizes = jax.random.key(0), {"steps": 10_000, "burn_in": 2000}
    intervals = ["sandwich", "random_scaling", "t_statistic", "effective", "corrected"]
    results = vce.sweep(problem, key, {"error": GAINS}, paths=1000, intervals=intervals, **sizes)
    print(vce.table(results, "coverage", columns="interval", percent=True, format="markdown"))

    slow = dataclasses.replace(problem, error=GAINS["0.3 t^-0.8"])
    tuned = vce.tune(slow, over=["error.a", "error.rho"], **sizes)
    print(f"{tuned.values} lowers the MSE from {tuned.before:.3g} to {tuned.after:.3g}")
