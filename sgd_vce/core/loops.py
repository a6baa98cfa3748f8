"""Loops of traced length that reverse mode can pass through."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .arrays import Array, Tree


def bounded_loop(body: Callable[[Array, Tree], Tree], carry: Tree, count: Array, most: int) -> Tree:
    """`fori_loop(0, count)` as a scan of static length, which reverse mode needs."""

    def maybe(carry: Tree, i: Array) -> tuple[Tree, None]:
        return lax.cond(i < count, body, lambda _, carry: carry, i, carry), None

    # Without the checkpoint, `cond` makes the scan store all of the body's constants each time.
    maybe_again = jax.checkpoint(maybe, prevent_cse=False)
    return lax.scan(maybe_again, carry, jnp.arange(most, dtype=jnp.uint32))[0]
