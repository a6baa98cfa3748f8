"""Intervals for logistic regression, as in bangoz/sa-inference (at f42c49b)."""

import jax
import numpy as np

import sgd_vce as vce

problem = vce.DataProblem(
    vce.Logistic(), vce.LogisticRows(np.arange(1, 6) / 5), vce.StepSize(0.05, 0)
)
names = ["random_scaling", "batch_means"]
run = vce.simulate(problem, jax.random.key(0), 40_000, 1000, intervals=names, batch_size=200)

ours = np.array([x[name][0] for name in names for x in (run.coverage, run.length)])
se = np.array([x[name][0] for name in names for x in (run.coverage_se, run.length_se)])
theirs = [0.932, 0.06215, 0.813, 0.03514 * 1.006]  # Student's quantile adds 0.6% to their last.
print("coverage and length of each:", ours, "±", se, "theirs:", theirs)
