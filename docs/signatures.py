"""Give the reference the constructors of equinox modules, which reading the source cannot find."""

import inspect
from typing import Any

import equinox as eqx
import griffe

import sgd_vce


class Constructors(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for name in sgd_vce.__all__:
            built, read = getattr(sgd_vce, name), pkg[name].final_target
            if isinstance(built, type) and issubclass(built, eqx.Module):
                read.members.setdefault("__init__", _constructor(built, read))


def _constructor(built: type, read: griffe.Class) -> griffe.Function:
    def parameter(given: inspect.Parameter) -> griffe.Parameter:
        field = read.all_members.get(given.name)
        return griffe.Parameter(
            given.name,
            annotation=(field and field.is_attribute and field.annotation) or None,
            kind=griffe.ParameterKind[given.kind.name.lower()],
            default=None if given.default is given.empty else repr(given.default),
        )

    parameters = map(parameter, inspect.signature(built.__init__).parameters.values())
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters), parent=read)
