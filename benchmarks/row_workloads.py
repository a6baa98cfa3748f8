"""The workloads on rows, described once for the engine and for every peer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import sgd_vce as vce

D, ALPHA, DISCOUNT = 0.5, 0.505, 0.9


class Regression(NamedTuple):
    """Logistic regression on fresh Gaussian rows, with random scaling."""

    p: int
    steps: int = 10_000
    paths: int = 4096
    intervals: Any = "random_scaling"

    @property
    def truth(self) -> np.ndarray:
        return np.arange(1, self.p + 1) / self.p

    def problem(self) -> vce.DataProblem:
        return vce.DataProblem(vce.Logistic(), vce.LogisticRows(self.truth), vce.StepSize(D, ALPHA))


class Chain(NamedTuple):
    """Tabular TD(0) along a Markov chain, with 6 moves from each state."""

    p: int = 10
    steps: int = 10_000
    paths: int = 4096
    intervals: Any = None

    @property
    def tables(self) -> tuple[np.ndarray, np.ndarray]:
        """The transition probabilities and the rewards."""
        rng = np.random.default_rng(0)
        moves = np.pad(rng.dirichlet(np.ones(6), self.p), ((0, 0), (0, self.p - 6)))
        return rng.permuted(moves, axis=1), rng.random(self.p)

    @property
    def truth(self) -> np.ndarray:
        moves, rewards = self.tables
        return np.linalg.solve(np.eye(self.p) - DISCOUNT * moves, rewards)

    def problem(self) -> vce.DataProblem:
        moves, rewards = map(jnp.asarray, self.tables)

        def step(rng: vce.Rng, state: jax.Array) -> tuple:
            following = rng.choice(moves[state])
            here, there = (jax.nn.one_hot(x, self.p) for x in (state, following))
            return following, (here, rewards[state], there)

        rows, step_size = vce.MarkovRows(0, step), vce.StepSize(D, ALPHA)
        return vce.DataProblem(vce.TD(DISCOUNT), rows, step_size, truth=self.truth)


Workload = Regression | Chain
WORKLOADS: dict[str, Workload] = {
    "W5": Regression(5),
    "W5, p = 20": Regression(20),
    "W6": Chain(),
}
