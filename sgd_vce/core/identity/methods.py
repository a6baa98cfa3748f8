"""The methods of a user's subclass."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

import equinox as eqx

from ..arrays import Printed, copy_with
from .snapshots import with_new_helpers


class Overridable(Printed):
    """A module that users subclass. Their versions of `_pinned_methods` are pinned with it."""

    _pinned_methods: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in cls._pinned_methods:
            found = inspect.getattr_static(cls, name)
            method = found.fget if isinstance(found, property) else found
            known = getattr(method, "__module__", "").startswith("sgd_vce.")
            if known or hasattr(method, "_unpinned") or isinstance(method, classmethod):
                continue
            replaying = _replaying(method)
            setattr(cls, name, property(replaying) if isinstance(found, property) else replaying)
            # Only such classes get this field. Its converter puts it in every instance.
            cls.__annotations__ = inspect.get_annotations(cls) | {"_code": Any}
            cls._code = eqx.field(  # type: ignore[attr-defined]
                static=True, init=False, repr=False, default=None, converter=lambda code: code
            )


def _replaying(method: Any) -> Callable:
    def unpinned(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return method.__get__(with_new_helpers(self))(*arguments, **keywords)

    @wraps(method)
    def replaying(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if (code := vars(self).get("_code")) is None:
            return unpinned(self, *arguments, **keywords)
        return code.call(unpinned, copy_with(self, _code=None), arguments, keywords)

    # Pickle finds a function by its name.
    unpinned.__module__ = replaying.__module__
    unpinned.__qualname__ = f"{replaying.__qualname__}._unpinned"
    vars(replaying)["_unpinned"] = unpinned
    return replaying
