"""The array types of public signatures. They document shapes, and are never checked at run time.

p is the size of θ, and q that of ε. A name that ends in "Like" also takes numbers and lists.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Float, Real, Shaped

NDArray: TypeAlias = np.ndarray | jax.Array

# What a user's method receives or returns on one path.
Scalar: TypeAlias = Float[jax.Array, ""]
Vector: TypeAlias = Float[jax.Array, " p"]

ScalarLike: TypeAlias = float | Real[NDArray, ""]
VectorLike: TypeAlias = float | Sequence[float] | Real[NDArray, " #entries"]
MatrixLike: TypeAlias = float | Sequence[Sequence[float]] | Real[NDArray, "#rows #columns"]
# One time or several. A float, such as 1e9, must be a whole number.
Times: TypeAlias = float | Sequence[float] | Real[NDArray, " *times"]
# From `jax.random.key`, or the two words from `jax.random.PRNGKey`.
Key: TypeAlias = Shaped[NDArray, " *words"]
# An array or a table, a dict of columns, a tuple such as (X, y), or an iterator of such chunks.
Data: TypeAlias = Shaped[NDArray, "rows ..."] | Mapping | tuple | Iterable
