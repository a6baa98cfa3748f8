"""Pin, renew and list the user's code in a pytree."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from ..arrays import PyTree, Tree, copy_with
from ..dtypes import FLOAT64, precision
from ..lapack import prevent_lapack_deadlock
from .code import Code
from .functions import Function, Original
from .methods import Overridable
from .traces import Trace

ANY_SIZE = ()  # the `sizes` of a function of time
_PRECISIONS = FLOAT64, np.dtype(np.float32)


def pinned(
    tree: Tree,
    rehearse: Callable[[Tree, np.dtype], Any],
    sizes: Hashable = None,
    dtypes: Sequence[np.dtype] = _PRECISIONS,
) -> Tree:
    """`tree`, with the user's code in it replaced by what that computes now.

    Args:
        tree: any pytree. One that holds no user's code comes back as it is.
        rehearse: `rehearse(tree, dtype)` calls the code as a run would. It is only traced. If it
            fails, the run will meet the same error, and report it in its own words.
        sizes: names the shapes in the rehearsal. Code that is pinned for them is left alone.
        dtypes: the precisions to rehearse in. A call that was not rehearsed runs the Python, and
            is refused if that has changed.
    """

    def is_ready(code: Code) -> bool:
        timeless = code.sizes == ANY_SIZE and code.source is not None
        return sizes is not None and (code.sizes == sizes or timeless)

    if all(map(is_ready, codes_of(tree))):
        return tree
    # A user's code may call LAPACK, and whatever runs it maps it over paths, rows or points.
    prevent_lapack_deadlock()
    tree = _recoded(tree, Code.reopened)
    for dtype in dtypes:
        with precision(dtype), np.errstate(all="ignore"), suppress(Exception):
            jax.eval_shape(lambda dtype=dtype: [rehearse(tree, dtype)][1:])
    for code in codes_of(tree):
        code.seal(sizes)
    return tree


def renewed(tree: Tree) -> Tree:
    """Not pinned, and with the values that its functions' outer variables have now.

    Parts that were built from one function while a variable changed, as in a loop, keep their own.
    """

    def renew(code: Code) -> Code:
        if (source := code.source) is None or source.bindings.superseded:
            return Code(source)
        return Code(Original(source.given, source.bindings))

    return _recoded(tree, renew)


def traces_of(tree: PyTree) -> list[Trace]:
    """What the pinned code in a tree computes in float64, in the order of the rehearsal."""
    traces = (trace for code in codes_of(tree) for trace in code.traces)
    return [trace for trace in traces if trace.signature.dtype == FLOAT64]


def origins_of(tree: PyTree) -> tuple:
    """Which Python functions a tree holds, whatever they compute."""
    return tuple((x.source.origin, _Unhashed(x.source.given)) for x in codes_of(tree) if x.source)


class _Unhashed(tuple):
    """A user's callable need not have a hash."""

    def __hash__(self) -> int:
        return 0


def codes_of(tree: PyTree) -> Iterator[Code]:
    for node in filter(_has_code, jax.tree.leaves(tree, is_leaf=_has_code)):
        yield node._code or Code(None)
        if not isinstance(node, Function):
            yield from codes_of(fields_of(node))


def _recoded(tree: Tree, change: Callable[[Code], Code]) -> Tree:
    def recode(node: Any) -> Any:
        if isinstance(node, Function):
            return Function(change(node._code), node._numbers)
        if not _has_code(node):
            return node
        fields = _recoded(fields_of(node), change)
        return copy_with(node, **fields, _code=change(node._code or Code(None)))

    return jax.tree.map(recode, tree, is_leaf=_has_code)


def _has_code(node: Any) -> bool:
    return isinstance(node, Function) or (isinstance(node, Overridable) and "_code" in vars(node))


def fields_of(module: Any) -> dict[str, Any]:
    """A module's own fields, without its traces."""
    return {name: value for name, value in vars(module).items() if name != "_code"}
