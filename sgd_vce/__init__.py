"""Simulate SGD whose gradient carries a vanishing, correlated error."""

import importlib
import sys

import lazy_loader

# This module adds settings to the key of JAX's caches. If it loaded on first use, inside a jitted
# function, that function would be traced and compiled again.
if "jax" in sys.modules:
    importlib.import_module("jax.extend")

# The public names are listed in __init__.pyi. They load on first use, so that the command line
# can answer --help without importing JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
