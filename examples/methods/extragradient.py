"""Extragradient (Korpelevich, 1976): step with the gradient that a trial step arrives at."""

import jax

import sgd_vce as vce


class Extragradient(vce.Method):
    reach: float = 1.0  # the trial step, as a multiple of the real one

    def step(self, state: None, now: vce.Now) -> tuple[jax.Array, None]:
        ahead = now.theta - self.reach * now.step_size * now.gradient
        return now.gradient_at(ahead), state
