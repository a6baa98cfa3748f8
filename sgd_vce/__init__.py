"""Simulate SGD whose gradient carries a vanishing, correlated error."""

import lazy_loader

# The public names are listed in __init__.pyi. They load on first use, so that the command line
# can answer --help without importing JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
