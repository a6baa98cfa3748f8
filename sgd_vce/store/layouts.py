"""The shapes of the tiles that a folder's sweeps have compiled, which an extension uses again.

They are hints in spec.json, and decide no result.
"""

from typing import Any

import jax

from ..core.arrays import PyTree
from ..engine.plan import Layout
from .description import digest

Layouts = dict[str, Layout]  # by the name of the cells' structure


def name_structure(tree: PyTree, *settings: object) -> str:
    """A name for a tree's structure and some settings, which is the same in any process."""
    leaves = jax.tree.leaves_with_path(tree)
    shapes = [(jax.tree_util.keystr(path), x.shape, x.dtype.name) for path, x in leaves]
    return digest(repr((shapes, settings)).encode())


def read_layouts(listed: dict[str, Any]) -> Layouts:
    """From their JSON."""
    return {name: Layout(paths, cells, tuple(x)) for name, (paths, cells, x) in listed.items()}
