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
    return json.loads(files(__package__).joinpath("published.json").read_text("utf-8"))[name]


class Garnet(NamedTuple):
    """The decision process of the TD experiment, under its policy."""

    joint: np.ndarray  # the stationary law of (state, action, next state)
    rewards: np.ndarray  # by state and action
    A: np.ndarray  # the mean field's matrix
    values: np.ndarray

    @classmethod
    def read(cls) -> "Garnet":
        policy, moves, rewards = (
            np.array(published("td")[name]) for name in ("policy", "transitions", "rewards")
        )
        chain = np.einsum("sa,san->sn", policy, moves)
        law, field = np.linalg.matrix_power(chain, 1024)[0], np.eye(len(chain)) - DISCOUNT * chain
        values = np.linalg.solve(field, (policy * rewards).sum(axis=1))
        return cls(
            (law[:, None] * policy)[..., None] * moves, rewards, law[:, None] * field, values
        )

    def rows(self) -> vce.SampledRows:
        """Each state is drawn afresh."""
        states, actions = self.rewards.shape
        pairs = self.joint.reshape(-1, states)
        chances, moves = pairs.sum(axis=1), pairs / pairs.sum(axis=1, keepdims=True)

        def sampler(rng: vce.Rng) -> tuple:
            pair = rng.choice(chances)
            following = rng.choice(jnp.asarray(moves)[pair])
            here, there = (jax.nn.one_hot(x, states) for x in (pair // actions, following))
            return here, jnp.asarray(self.rewards.ravel())[pair], there

        return vce.SampledRows(sampler)

    def variances(self) -> np.ndarray:
        """Of each entry of an update at the true values. Their covariance is diagonal."""
        surprise = self.rewards[..., None] + DISCOUNT * self.values[None, None]
        return (self.joint * (surprise - self.values[:, None, None]) ** 2).sum(axis=(1, 2))
