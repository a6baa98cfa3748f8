"""How far averaged TD(0) is from its normal limit, as in svsamsonov/BootstrapLSA (at 9aa72eb)."""

import jax
import numpy as np
from scipy import stats

import sgd_vce as vce
from sgd_vce.replication.published import Garnet, published

garnet, u = Garnet.read(), np.array(published("td")["u"])  # their process, and their direction
problem = vce.DataProblem(
    vce.TD(0.9), garnet.rows(), vce.StepSize(4, 0.5), theta1=5.0, truth=garnet.values
)
n, paths = 200, 2**17
run = vce.simulate(problem, jax.random.key(0), n + 1, paths, burn_in=n // 2 + 1)

errors = np.sqrt(n / 2) * (np.asarray(run.average) - garnet.values) @ garnet.A.T @ u
ours = stats.kstest(errors / np.sqrt(u**2 @ garnet.variances()), "norm").statistic
se, theirs = 0.5 / np.sqrt(paths), 0.04567
print(f"Kolmogorov distance: {ours:.4f} ± {se:.4f}, theirs: {theirs}")
