"""A treatment effect by inverse weighting, with a propensity that is learned by its own SGD."""

import jax
import jax.numpy as jnp

import sgd_vce as vce

EFFECT = 1.0
PROPENSITY = jnp.array([0.2, 0.5, -0.4])  # the log odds of treatment: an intercept and two slopes
GAINS = {
    "5/t": vce.HarmonicGain(5.0),
    "15/t": vce.HarmonicGain(15.0),
    "t^-0.6": vce.PowerGain(1.0, 0.6),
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
problem = vce.DataProblem(model, rows, step_size, error=GAINS["5/t"], truth=[EFFECT])

if __name__ == "__main__":
    intervals = ["sandwich", "random_scaling", "effective", "corrected", "bootstrap"]
    results = vce.sweep(
        problem, jax.random.key(0), {"error": GAINS}, steps=10_000, paths=1000, intervals=intervals
    )
    print(vce.table(results, "coverage", columns="interval", format="markdown"))
    print(vce.tune(problem, steps=10_000, over=["error.c"]))
