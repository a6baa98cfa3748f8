"""Whether a sweep extends a stored one, or is another experiment."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import product
from typing import Any

from ..core.inputs import brief
from ..study import Study
from ..sweeps.labels import where
from . import fingerprint as code
from .description import Description, Entries

_FIXED = ("seed", "dtype", "control_variate")
_MEASURED = (*Study._fields, "statistic")  # how the names begin of what no axis can change


class ProbedFunctionWarning(UserWarning):
    """A stored sweep's functions could only be compared with yours at a few sample inputs."""


def conflict(old: Description, new: Description, reads: Collection[str]) -> str | None:
    """The first thing, in words, that keeps the two out of one folder.

    `reads` has the axes that a user's function turns into problems.

    Raises:
        ValueError: if they share no cell, and an edit to a function could not be seen.
    """
    return next(_conflicts(old, new, reads), None)


def difference(old: Description, new: Description) -> str | None:
    """The first thing, in words, that is not the same in both."""
    axes = ({f"the axis {name}": labels for name, labels in x.axes.items()} for x in (old, new))
    order = ({"the list of axes": list(x.axes)} for x in (old, new))
    for pair in order, axes, (old.options, new.options):
        if change := next(_changes(*pair), None):
            return change
    return conflict(old, new, ["steps"])


def warn_if_probed(old: Description, new: Description) -> None:
    tracers = {x.get(code.TRACER, "") for x in old.cells.values() if _has_code(x)}
    if (others := tracers - {code.tracer()}) and any(map(_has_code, new.cells.values())):
        cause = "has no traces of your functions, so they were compared at only 16 points"
        if was := min(others):
            cause = f"was traced with {was}, so your functions were compared at 1040 points"
        message = f"the stored sweep {cause}; if you have edited one, choose a new folder"
        warnings.warn(message, ProbedFunctionWarning, stacklevel=1)


def _has_code(own: Entries) -> bool:
    return any(map(code.is_code, own))


def _conflicts(old: Description, new: Description, reads: Collection[str]) -> Iterator[str]:
    yield from _changes(*({name: x.options[name] for name in _FIXED} for x in (old, new)))
    yield from _of_axes(old, new)
    axes = [name for name in new.axes | old.axes if name != "steps" or name in reads]
    stored, met = dict(zip(old.points(axes), old.cells.values(), strict=True)), False
    for k, (point, own) in enumerate(zip(new.points(axes), new.cells.values(), strict=True)):
        if point in stored:
            cell = f"in the cell {where(dict(zip(axes, point, strict=True)))}, " if k else ""
            yield from (cell + change for change in _of_cell(stored[point], own))
            met = True
    if not met:
        for was, now in _alike(old, new, axes):
            yield from _of_the_rest(was, now, axes, reads)


def _of_axes(old: Description, new: Description) -> Iterator[str]:
    """An axis may come or go, if it is a number that the other sweep holds fixed."""
    nested = old.axes.keys() <= new.axes.keys() or new.axes.keys() <= old.axes.keys()
    for name in old.axes | new.axes:
        kinds = {type(x) for each in (old, new) for (x,) in each.points([name])}
        if name in old.axes and name in new.axes:
            if str in kinds and len(kinds) > 1:
                yield f"the axis {name} was {brief(old.axes[name])}, which has other labels"
        elif not (nested and kinds <= {int, float}):
            yield f"the list of axes was {list(old.axes)} and is now {list(new.axes)}"


def _alike(old: Description, new: Description, axes: list[str]) -> list[tuple]:
    """Pairs of their parts that differ only on the axes with no label in common, or else both."""
    shared = [name for name in axes if set(old.points([name])) & set(new.points([name]))]

    def parts(whole: Description) -> dict[tuple, Description]:
        cells = defaultdict[tuple, dict](dict)
        for labels, (point, own) in zip(whole.points(shared), whole.cells.items(), strict=True):
            cells[labels][point] = own
        return {labels: whole._replace(cells=own) for labels, own in cells.items()}

    was = parts(old)
    return [(was[labels], now) for labels, now in parts(new).items() if labels in was] or [
        (old, new)
    ]


def _of_the_rest(
    old: Description, new: Description, axes: list[str], reads: Collection[str]
) -> Iterator[str]:
    """With no cell in common, the two must agree on what no axis changes."""
    labels = {name: [set(x.points([name])) for x in (old, new)] for name in axes}
    moved = [name for name, (was, now) in labels.items() if not now <= was]
    lone = [name for name in moved if len(labels[name][0]) == 1]
    (was, varied), (now, varies) = map(_first_and_varying, (old, new))
    names = {*was, *now}

    def is_swept(name: str) -> bool:
        part = code.part_of(name)
        return any(
            f"{name}.".replace("[", ".").startswith(f"{axis}.")
            or (axis.startswith(f"{part}.") and now.get(axis) == "a function")
            or axis == part
            for axis in moved
        )

    # Probed values may follow an axis, unless several of its numbers have left them unchanged.
    may_follow = lone or any(isinstance(x, str) for name in moved for (x,) in labels[name][0])
    probes = set(filter(code.is_probe, names))
    free = varied | varies | set(filter(is_swept, names)) | (probes if may_follow else set())

    def repeats_a_label(name: str) -> bool:
        pair = (was.get(name),), (now.get(name),)
        return any(pair in product(*labels[axis]) for axis in moved)

    # Where these differ, nothing tells the effect of an axis from that of an edit.
    doubtful = set()
    if any(name in reads for name in lone):  # The function may make anything of that axis.
        free |= {x for x in names if not x.startswith(_MEASURED)}
        doubtful = {x for x in names - probes if not (is_swept(x) or repeats_a_label(x))}
    elif any(name in reads for name in moved):
        doubtful = {x for x in names if code.part_of(x) and not is_swept(x)}
    if code.incomparable(was.get(code.TRACER), now.get(code.TRACER)):
        doubtful |= probes & was.keys() & now.keys()
    yield from _of_cell(was, now, free)
    if any(_of_cell(was, now, names - doubtful)):
        stored = dict(zip(axes, old.points(axes)[0], strict=True))
        raise ValueError(
            "your functions cannot be compared with the folder's, as the two sweeps share no "
            f"cell; include a stored value on each axis, as in {where(stored)}, or choose a new "
            "folder"
        )


def _first_and_varying(description: Description) -> tuple[Entries, set[str]]:
    first, *rest = description.cells.values()
    return first, {name for own in rest for name in first | own if own.get(name) != first.get(name)}


def _of_cell(old: Entries, new: Entries, free: Collection[str] = ()) -> Iterator[str]:
    """A field that a later release has added makes no difference while it is at its default."""
    if old == new:
        return
    unknown = code.incomparable(old.get(code.TRACER), new.get(code.TRACER))
    skipped = {"steps", code.TRACER, *free, *new.defaults.difference(old)}
    names = [x for x in old | new if x not in skipped and not x.endswith(unknown)]
    yield from _changes(*({name: each.get(name) for name in names} for each in (old, new)))


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in old | new:
        was: Any = old.get(name)
        now: Any = new.get(name)
        if ending := next(filter(name.endswith, code.COMPARISONS), None):
            agree, complaint = code.COMPARISONS[ending]
            if not agree(was, now):
                yield f"{name.removesuffix(ending)} {complaint}"
        elif was != now:
            # Two long lists may differ only where `brief` leaves them out.
            while brief(was) == brief(now) and isinstance(was, list) and len(was) == len(now):
                k = next(k for k in range(len(was)) if was[k] != now[k])
                name, was, now = f"{name}[{k}]", was[k], now[k]
            yield f"{name} was {brief(was)} and is now {brief(now)}"
