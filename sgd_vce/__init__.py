"""Simulate SGD whose gradient carries a vanishing, correlated error."""

import sys

import lazy_loader

# What this imports adds settings to the key of JAX's caches. If it loaded on first use, inside a
# jitted function, that function would be traced and compiled again.
if "jax" in sys.modules:
    from .core import jax_internals as _jax_internals  # noqa: F401

# The public names are listed in __init__.pyi. They load on first use, so that the command line
# can answer --help without importing JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
