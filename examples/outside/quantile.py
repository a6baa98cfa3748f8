"""Median regression, as in SGDinference-Lab/replication_qr_sgd (at 1c92511)."""

import jax
import numpy as np

import sgd_vce as vce

n, name = 100_000, "random_scaling"
problem = vce.DataProblem(
    vce.Quantile(0.5),
    vce.LinearRows(np.ones(21), intercept=True),
    vce.StepSize(1.0, 0.501),
    theta1=vce.GaussianStart(1.0, np.pi / 2 / (0.05 * n)),  # like a fit to 5% of the rows
)
run = vce.simulate(problem, jax.random.key(0), n, 1000, intervals=name)

ours = np.array([run.coverage[name][1], run.length[name][1]])
se, theirs = np.array([run.coverage_se[name][1], run.length_se[name][1]]), [0.943, 0.0208]
print("coverage and length:", ours, "±", se, "theirs:", theirs)
