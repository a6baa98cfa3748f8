"""Other people's set-ups and figures, each with its source."""

import json
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import sgd_vce as vce

DISCOUNT = 0.9


@cache
def published(name: str) -> dict[str, Any]:
    """One experiment's entry in published.json."""
    text = files(__package__).joinpath("published.json").read_text("utf-8")
    return json.loads(text)[name]


class Garnet(NamedTuple):
    """The decision process of the TD experiment, under its policy."""

    joint: np.ndarray  # the stationary law of (state, action, next state)
    rewards: np.ndarray  # by state and action
    A: np.ndarray  # the mean field's matrix
    values: np.ndarray

    @classmethod
    def read(cls) -> "Garnet":
        given = published("td")
        policy = np.array(given["policy"])
        moves = np.array(given["transitions"])
        rewards = np.array(given["rewards"])
        chain = np.einsum("sa,san->sn", policy, moves)
        stationary = np.linalg.matrix_power(chain, 1024)[0]
        joint = (stationary[:, None] * policy)[..., None] * moves
        bellman = np.eye(len(chain)) - DISCOUNT * chain
        values = np.linalg.solve(bellman, (policy * rewards).sum(axis=1))
        return cls(joint, rewards, stationary[:, None] * bellman, values)

    def rows(self) -> vce.SampledRows:
        """Rows of a state, a reward and the next state. Each state is drawn afresh."""
        states, actions = self.rewards.shape
        pairs = self.joint.reshape(-1, states)  # a row for each state and action
        chances = pairs.sum(axis=1)
        moves = pairs / chances[:, None]

        def sample(rng: vce.Rng) -> tuple:
            pair = rng.choice(chances)
            following = rng.choice(jnp.asarray(moves)[pair])
            here = jax.nn.one_hot(pair // actions, states)
            there = jax.nn.one_hot(following, states)
            return here, jnp.asarray(self.rewards.ravel())[pair], there

        return vce.SampledRows(sample)

    def variances(self) -> np.ndarray:
        """The variance of each entry of an update at the true values. They are uncorrelated."""
        targets = self.rewards[..., None] + DISCOUNT * self.values[None, None]
        surprises = targets - self.values[:, None, None]
        return (self.joint * surprises**2).sum(axis=(1, 2))
