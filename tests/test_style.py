"""The habits that make code hard to read, and for which ruff has no rule."""

import ast

import pytest

from .support import ROOT


def is_sequence(node):
    is_text = isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    return is_text or isinstance(node, ast.JoinedStr | ast.Tuple | ast.List)


def is_condition(node):
    is_negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    is_cast = isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("bool", "any", "all")
    return is_negated or is_cast or isinstance(node, ast.Compare | ast.BoolOp)


def name_habit(node):
    if isinstance(node, ast.NamedExpr):
        return "an assignment inside an expression"
    if isinstance(node, ast.For) and isinstance(node.body[-1], ast.Raise):
        return "a loop that raises on its first turn"
    is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
    if is_product and is_sequence(node.left) and is_condition(node.right):
        return "text or a tuple times a condition"
    return None


def find_habits(source):
    return [
        (node.lineno, name_habit(node)) for node in ast.walk(ast.parse(source)) if name_habit(node)
    ]


@pytest.mark.parametrize("source", ["(n := 1)", "for x in bad: raise Error", "'s' * (n > 1)"])
def test_each_habit_is_seen(source):
    assert find_habits(source)


def test_the_source_has_none():
    paths = (ROOT / "sgd_vce").rglob("*.py")
    habits = {path.name: find_habits(path.read_text(encoding="utf-8")) for path in paths}
    assert not {name: found for name, found in habits.items() if found}
