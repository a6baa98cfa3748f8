"""Every public name is documented, and its examples print what they say."""

import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sgd_vce as vce

NAMES = {name: getattr(vce, name) for name in vce.__all__}


def section(thing, title):
    found = re.search(rf"^{title}:\n((?:    .*\n?)+)", inspect.getdoc(thing), re.MULTILINE)
    return found[1] if found else ""


def list_undocumented(kind):
    """Return the public methods and properties that have no docstring, here or in a base."""
    documented, public = set(), set()
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, property) or inspect.isroutine(member):
                if getattr(base, name).__doc__:
                    documented.add(name)
                if not name.startswith("_"):
                    public.add(name)
    return sorted(public - documented)


def methods_in_the_reference(kind):
    """Yield those whose docstrings say how to call them. The reference shows only these."""
    for name in vars(kind):
        method = getattr(kind, name, None)
        if inspect.isroutine(method) and re.search("Args:|Returns:", method.__doc__ or ""):
            yield method


def callables(thing):
    if not isinstance(thing, type):
        return [thing]
    made_for_users = section(thing, "Attributes") and not section(thing, "Args")
    if issubclass(thing, Exception):
        return []
    return [
        *([] if made_for_users or thing is vce.Stream else [thing]),
        *methods_in_the_reference(thing),
    ]


def types_of(thing, signature):
    """Equinox hides the type of a field that has a converter, so that is read from the field."""
    fields = getattr(thing, "__dataclass_fields__", {})
    converted = {name: x.type for name, x in fields.items() if x.metadata.get("converter")}
    types = [converted.get(name, x.annotation) for name, x in signature.parameters.items()]
    # JAX's own DTypeLike includes type[Any].
    return str([*types, signature.return_annotation]).replace("type[typing.Any]", "type")


@pytest.mark.parametrize("name", [name for name, x in NAMES.items() if isinstance(x, type)])
def test_each_public_method_has_a_docstring(name):
    assert list_undocumented(NAMES[name]) == []


def test_a_method_with_no_docstring_is_seen():
    class Mine(vce.Method):
        def direction(self, gradient, state, theta):  # The base documents this one.
            return gradient, state

        def shrink(self):
            pass

        @property
        def size(self):
            pass

    assert set(list_undocumented(Mine)) - set(list_undocumented(vce.Method)) == {"shrink", "size"}
    assert "direction" not in list_undocumented(Mine)


@pytest.mark.parametrize("name", NAMES)
def test_each_parameter_is_documented_and_typed(name):
    assert NAMES[name].__doc__ and not re.fullmatch(rf"{name}\(.*\)", NAMES[name].__doc__)
    for each in callables(NAMES[name]):
        signature = inspect.signature(each)
        documented = re.findall(r"^    (\w+):", section(each, "Args"), re.MULTILINE)
        assert documented == [x for x in signature.parameters if x != "self"], each
        assert not re.search(r"\bAny\b", types_of(each, signature)), each
        if not isinstance(each, type) and signature.return_annotation is not None:
            assert section(each, "Returns"), each


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, x in NAMES.items() if ">>>" in (x.__doc__ or "")])
def test_example(name):
    scope = {"vce": vce, "jax": jax, "jnp": jnp, "np": np, "__name__": __name__}
    test = doctest.DocTestParser().get_doctest(NAMES[name].__doc__, scope, name, None, 0)
    outcome = doctest.DocTestRunner().run(test)
    assert outcome.attempted and not outcome.failed
