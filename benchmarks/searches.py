"""What calls the theory many times: a sweep, `tune` and `horizon`, and how well `tune` does."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import differential_evolution

import sgd_vce as vce
from sgd_vce.theory.moments import build_system
from sgd_vce.tuning.targets import ExactTarget

from .horizons import problem, timed
from .timing import print_header, print_row
from .workloads import WORKLOADS

STIFF_PROBLEMS, STIFF_STEPS = 100, 1000
_POPULATION, _GENERATIONS, _STRATEGIES = 72, 200, ("rand1bin", "randtobest1bin")


def report(rounds: int) -> None:
    base, steps, key = WORKLOADS["W1"].problem(), WORKLOADS["W1"].steps, jax.random.key(0)
    axes = {"step_size.D": np.linspace(0.3, 1, 40), "step_size.alpha": np.linspace(0.55, 0.8, 25)}
    sweep = partial(vce.sweep, base, key, axes, steps=steps, paths=0, progress=False)

    def tuned(steps: int) -> float:
        return vce.tune(problem(5), steps, progress=False).after

    calls = {
        "a `sweep` of 1000 cells of W1, with `paths=0`": lambda: sweep().p.size,
        "`horizon`, p = 5": partial(vce.horizon, problem(5)),
        **{f"`tune`, p = 5, T = 1e{k}": partial(tuned, 10**k) for k in (4, 10, 12)},
    }
    print_header("", "seconds")
    for name, call in calls.items():
        print_row([name, f"{timed(call, rounds)[0]:.2f}"])

    ratios = np.array([tuned_value(seed) / global_value(seed) for seed in range(STIFF_PROBLEMS)])
    print(
        f"\n`tune` is within 1% of a global search on {(ratios <= 1.01).sum()} of {len(ratios)} "
        f"stiff problems. Its value is {ratios.min():.4f} to {ratios.max():.4f} times the other."
    )


def stiff_problem(seed: int) -> tuple[vce.Problem, str]:
    """A problem with a condition number from 10 to 10,000 and a far start, and its target."""
    rng = np.random.default_rng(seed)
    flattest = 10 ** rng.uniform(-4, -1)
    H = np.diag([1, flattest ** rng.uniform(), flattest])
    Q = 10 ** rng.uniform(-1, 1)
    noise = vce.GaussianNoise(1.0, Q, rng.uniform(-0.8, 0.8) * Q**0.5)
    gain = vce.PowerGain(0.5, 0.7) if seed % 2 else vce.HarmonicGain(1.0)
    theta1 = 10 ** rng.uniform(1, 3) * rng.normal(size=3)
    target = "mse_last" if seed % 3 == 2 else "mse_average"
    return vce.Problem(vce.Quadratic(H), noise, gain, vce.StepSize(1.0, 0.6), theta1), target


def tuned_value(seed: int) -> float:
    start, target = stiff_problem(seed)
    return vce.tune(start, STIFF_STEPS, target=target, progress=False).after


def global_value(seed: int) -> float:
    """The best of some runs of differential evolution, in the region that the manual states."""
    start, name = stiff_problem(seed)
    flattest = start.objective.H[-1, -1]
    box = [np.log([1e-4, 1e3 / flattest]), (0.501, 0.999)]
    box += [np.log([1e-3, 1]), (0.501, 0.999)] if seed % 2 else [(0.501, 50)]
    settings = {"maxiter": _GENERATIONS, "popsize": _POPULATION // len(box), "tol": 1e-5}
    settings |= {"vectorized": True, "updating": "deferred", "polish": False}
    with jax.enable_x64(True):
        target = ExactTarget(build_system(start).diagonalise(), name, STIFF_STEPS, 0)
        heights = partial(_heights, target, start)
        ends = [
            differential_evolution(heights, box, strategy=strategy, seed=seed, **settings)
            for strategy in _STRATEGIES
        ]
    return min(end.fun for end in ends)


@jax.jit
@partial(jax.vmap, in_axes=(None, None, 1))
def _heights(target: ExactTarget, start: vce.Problem, x: jax.Array) -> jax.Array:
    """The target at log D, α, and either c or log a and ρ. Outside the region it is huge."""
    steps = vce.StepSize(jnp.exp(x[0]), x[1])
    gain = vce.HarmonicGain(x[2]) if len(x) == 3 else vce.PowerGain(jnp.exp(x[2]), x[3])
    value = target(vce.Problem(start.objective, start.noise, gain, steps, start.theta1))
    allowed = jnp.isfinite(value)
    if len(x) == 4:
        allowed &= x[3] >= 2 * x[1] - 1 + 1e-3
    if target.name == "mse_average":
        factors = abs(1 - jax.vmap(steps)(jnp.arange(1.0, STIFF_STEPS)))
        allowed &= jnp.maximum(factors, 1).prod() <= 1e5
    return jnp.where(allowed, jnp.minimum(value, 1e30), 1e30)
