"""Problems and assertions that several test files share."""

import json
import os
import shutil
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import stats

import sgd_vce as vce

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
RESULTS = ("mse_last", "mse_average", "bias_average", "scaled_cov")


def reference(name):
    return json.loads((ROOT / f"tests/data/{name}.json").read_text())["cases"]


CASES = reference("moments")

# A correct engine fails one of a thousand z-scores with probability 1%.
Z_LIMIT = stats.norm.isf(0.01 / 1000 / 2)


def find_program(*names):
    """Return the first of these programs on the PATH. With none, the test skips or fails."""
    for name in names:
        if shutil.which(name):
            return name
    reason = f"it needs {' or '.join(names)} on the PATH"
    if os.environ.get("SGD_VCE_REQUIRE_PROGRAMS") == "1":  # CI installs them all.
        pytest.fail(reason)
    pytest.skip(reason)


def unit_problem(**parts):
    """H = S = Q = D = 1, α = 0.6, a running mean and θ_1 = 0, but for the given parts."""
    defaults = {
        "objective": vce.Quadratic(1.0),
        "noise": vce.GaussianNoise(),
        "error": vce.RunningMean(),
        "step_size": vce.StepSize(1.0, 0.6),
        "theta1": 0.0,
    }
    return vce.Problem(**defaults | parts)


def case_problem(case, noise=vce.GaussianNoise):
    spec = case["problem"]
    gain = dict(spec["gain"])
    kinds = {"running_mean": vce.RunningMean, "harmonic": vce.HarmonicGain, "power": vce.PowerGain}
    return vce.Problem(
        vce.Quadratic(spec["H"], spec.get("minimizer", [0.0])),
        noise(spec["S"], spec["Q"], spec.get("C0", [[0.0]])),
        kinds[gain.pop("kind")](**gain, loading=spec.get("loading")),
        vce.StepSize(spec["D"], spec["alpha"]),
        spec["theta1"],
    )


def linear_field(H):
    """The mean field Hθ, for the theory alone. H need not be symmetric."""
    return eqx.tree_at(lambda objective: objective.H, vce.Quadratic(np.eye(len(H))), np.array(H))


def random_covariance(rng, size, rank=None):
    factor = rng.normal(size=(size, rank or 2 * size))
    return factor @ factor.T / factor.shape[1]


def blocks(joint, p):
    """S, Q and C0."""
    return joint[:p, :p], joint[p:, p:], joint[:p, p:]


def approx(expected, *tolerances, **named):
    """`pytest.approx`, which cannot take JAX arrays."""
    return pytest.approx(jax.tree.map(float, expected), *tolerances, **named)


def assert_within_error(estimate, se, exact, name=""):
    gap = abs(np.asarray(estimate, float) - exact)
    assert np.all(gap <= Z_LIMIT * np.asarray(se)), f"{name}: {estimate} ± {se}, not {exact}"


def assert_close(actual, expected, tolerance=2e-5):
    """Equal up to rounding, relative to the largest entry of each array."""

    def compare(a, b):
        a, b = np.asarray(a, float), np.asarray(b, float)
        assert a.shape == b.shape
        scale = np.nanmax(abs(b), initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)

    jax.tree.map(compare, actual, expected)
