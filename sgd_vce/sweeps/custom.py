"""A user's statistic in a sweep, where each of its arrays needs a name and dimensions."""

from functools import partial

import jax

from ..core import inputs
from ..core.arrays import PyTree
from ..engine.plan import one_path
from ..engine.records import SaveAt, observe
from ..engine.state import Dynamics
from ..statistics.custom import Custom
from ..statistics.moments import Estimate, map_moments
from ..statistics.statistic import Ensemble, Result


class Named(Custom):
    """One array is "statistic", and the entry "x" of a dict is "statistic_x".

    A vector of θ's size has the dimension "i", and a matrix "i" and "j".
    """

    shapes: tuple[tuple[str, tuple], ...] = inputs.derived(default=())

    @classmethod
    def of(cls, dynamics: Dynamics, save_at: SaveAt) -> "Named":
        """From a run's last statistic, which is a user's."""
        own, path = dynamics.statistics[-1], one_path(dynamics, dynamics.room_for(2))
        log = jax.eval_shape(partial(observe, dynamics), save_at, path, 1, save_at.burn_in)
        means = _by_name(map_moments(lambda each: each.mean, log.record.moments[-1]))
        if not means:
            raise ValueError("statistic returns nothing; make it return a number or an array")
        for name in (name for name in means if name.endswith("_se")):
            raise ValueError(f"{name} would pass for a standard error; give it another name")
        like_theta = {(dynamics.p,): ("i",), (dynamics.p, dynamics.p): ("i", "j")}
        shapes = tuple((name, like_theta.get(x.shape, x.shape)) for name, x in means.items())
        assert isinstance(own, Custom)
        return cls(own.accumulator, own.function, shapes)

    @property
    def results(self) -> dict[str, Result]:
        def dims(name: str, shape: tuple) -> tuple[str, ...]:
            return tuple(n if isinstance(n, str) else f"{name}_{k}" for k, n in enumerate(shape))

        return {name: Result(f"mean of {name}", dims(name, shape)) for name, shape in self.shapes}

    @property
    def labels(self) -> dict[str, tuple]:
        axes = ((name, *axis) for name, shape in self.shapes for axis in enumerate(shape))
        return {f"{name}_{k}": tuple(range(n)) for name, k, n in axes if not isinstance(n, str)}

    def estimate(self, moments: PyTree, sample: Ensemble) -> dict[str, Estimate]:
        means, errors = map(_by_name, super().estimate(moments, sample)["statistic"])
        return {name: Estimate(means[name], errors[name]) for name in means}


def _by_name(tree: PyTree) -> dict[str, PyTree]:
    def name(path: tuple) -> str:
        return "_".join(["statistic", *(jax.tree_util.keystr((x,), simple=True) for x in path)])

    named = {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    for text in (text for text in named if not text.isidentifier()):
        raise ValueError(f"statistic gives the name {text!r}; use letters, digits and underscores")
    if len(named) < len(jax.tree.leaves(tree)):
        raise ValueError("two of statistic's arrays have one name; rename one")
    return named
