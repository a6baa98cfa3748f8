"""Add generated constructors to the reference, and hide private bases and internal members."""

import inspect
from typing import Any

import equinox as eqx
import griffe

import sgd_vce


class Constructors(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for name in sgd_vce.__all__:
            built, read = getattr(sgd_vce, name), pkg[name].final_target
            if not isinstance(built, type):
                continue
            if _has_section(built, "Args") and issubclass(built, eqx.Module | tuple):
                read.members.setdefault("__init__", _constructor(built, read))
            if name == "Statistic":  # It has these from a base that is not exported.
                read.members.update({x: read.inherited_members[x] for x in ("init", "fold")})
            read.extra["sgd_vce"]["shown"] = [
                x for x, member in read.members.items() if _is_public(x, member)
            ]
            exported = [x.__name__ for x in built.__mro__[1:] if x.__name__ in sgd_vce.__all__]
            standard = [x.__name__ for x in built.__bases__ if issubclass(built, Exception)]
            read.bases = exported[:1] or standard
        for name in sgd_vce.__all__:
            if (read := pkg[name].final_target).is_class:
                kept = read.extra["sgd_vce"]["shown"]
                if _has_section(getattr(sgd_vce, name), "Args"):
                    kept.append("__init__")
                for member in set(read.members) - set(kept):
                    del read.members[member]


def _has_section(built: type, title: str) -> bool:
    return f"{title}:\n" in (built.__doc__ or "")


def _is_public(name: str, member: Any) -> bool:
    """A method is for users if its docstring says how to call it."""
    text = member.docstring.value if member.docstring else ""
    return "Args:\n" in text or "Returns:\n" in text


def _constructor(built: type, read: griffe.Class) -> griffe.Function:
    def parameter(given: inspect.Parameter) -> griffe.Parameter:
        field = read.all_members.get(given.name)
        return griffe.Parameter(
            given.name,
            annotation=(field and field.is_attribute and field.annotation) or None,
            kind=griffe.ParameterKind[given.kind.name.lower()],
            default=None if given.default is given.empty else repr(given.default),
        )

    constructor = built.__new__ if issubclass(built, tuple) else built.__init__
    first, *others = inspect.signature(constructor).parameters.values()
    parameters = map(parameter, [first.replace(name="self"), *others])
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters), parent=read)
