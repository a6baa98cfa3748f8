"""A user's function is what it computes.

JAX compiles a function with the values of the outer variables that it reads, and then knows it by
its address. So a user's code is *pinned*: it is traced once, the traces run in its place, and two
functions are equal if their traces are.

To give a new field its identity, convert it with `inputs.function`, and call it in the rehearsal
that its owner passes to `pinned`. For a method that users override, also add its name to the
class's `_pinned_methods`.
"""

from .functions import Function, as_given, in_python
from .methods import Overridable
from .pinning import ANY_SIZE, codes_of, fields_of, origins_of, pinned, renewed, traces_of
from .traces import DIGEST_SCHEME, Trace

__all__ = [
    "ANY_SIZE",
    "DIGEST_SCHEME",
    "Function",
    "Overridable",
    "Trace",
    "as_given",
    "codes_of",
    "fields_of",
    "in_python",
    "origins_of",
    "pinned",
    "renewed",
    "traces_of",
]
