"""Coverage with averaged momentum, as in kejie-tang/sgdm-averaging (at 09c3fec)."""

import jax
import numpy as np

import sgd_vce as vce
from sgd_vce.replication.published import published

H, S, start = (np.array(published("momentum")[name]) for name in ("H", "S", "start"))
parts = vce.Quadratic(H), vce.GaussianNoise(S), vce.NoError(), vce.StepSize(2**-8, 0), start
problem = vce.Problem(*parts, method=vce.Momentum(0.9))
run = vce.simulate(problem, jax.random.key(0), steps=501, paths=1000, burn_in=201)

directions = np.random.default_rng(0).random((1000, 10))
pulled = np.linalg.solve(H, directions.T).T
radius = 1.96 * np.sqrt((pulled @ S * pulled).sum(axis=1) / 300)
covered = abs((np.asarray(run.average) * directions).sum(axis=1)) < radius
ours, se, theirs = covered.mean(), covered.std() / np.sqrt(1000), 0.154
print(f"coverage: {ours:.3f} ± {se:.3f}, theirs: {theirs}")
