"""Questions about a piece of the user's source that need no knowledge of any holder."""

from __future__ import annotations

import ast
import re
from typing import Any, Iterator

_FRESH = {"zeros", "zeros_like", "ones", "empty", "tensor", "new_zeros", "list", "dict", "detach", "item"}
HOOKING = re.compile(r"register_\w*hook")
_COUNTS = re.compile(r"step|epoch|idx|index|count|size|seen|\blen\b|\bnum?_")
_PAIRS = ((ast.Lt, ast.GtE), (ast.Gt, ast.LtE), (ast.Eq, ast.NotEq), (ast.Is, ast.IsNot), (ast.In, ast.NotIn))
_OPPOSITE: dict[type, type[ast.cmpop]] = {one: other for pair in _PAIRS for one, other in (pair, pair[::-1])}


def words(*nodes: ast.AST) -> set[str]:
    """The names, attributes and kinds of syntax in these expressions."""
    parts = [part for node in nodes for part in ast.walk(node)]
    return {getattr(part, "id", None) or getattr(part, "attr", None) or type(part).__name__ for part in parts}


def callee(call: Any) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def entries(node: ast.AST) -> set[str]:
    """The texts in an expression, such as "loss" in ``self.history["loss"].append``."""
    return {part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and type(part.value) is str}


def assigned(left: ast.expr, value: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    """Each target of an assignment, with what it gets."""
    if isinstance(left, ast.Tuple) and isinstance(value, ast.Tuple) and len(left.elts) == len(value.elts):
        return list(zip(left.elts, value.elts))
    return [(one, value) for one in (left.elts if isinstance(left, ast.Tuple) else [left])]


def loop_bodies(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, (ast.For, ast.While)):
            yield from child.body
        elif not isinstance(child, (ast.FunctionDef, ast.ClassDef)):
            yield from loop_bodies(child)


def guarded(node: ast.AST, tests: tuple[ast.expr, ...] = ()) -> Iterator[tuple[ast.AST, tuple[ast.expr, ...]]]:
    """Every node in source order, with the conditions that it stands under, be it by an `else` or an early return."""
    yield node, tests
    for name, value in ast.iter_fields(node):
        inner = tests
        if isinstance(node, (ast.If, ast.IfExp, ast.While)):
            inner = (*tests, _negated(node.test) if name == "orelse" else node.test)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from guarded(child, inner)
            if isinstance(child, ast.If) and isinstance(child.body[-1], ast.Return) and _is_a_limit(child.test):
                inner = (*inner, _negated(child.test))


def _is_a_limit(test: ast.expr) -> bool:
    """Such as "from step 100 on" or "once it is full". A return for a bad batch, or on another rank, ends nothing."""
    found = words(test)
    return "full" in found or bool(found & {"Lt", "LtE", "Gt", "GtE"} and _COUNTS.search(" ".join(found)))


def _negated(test: ast.expr) -> ast.expr:
    if isinstance(test, ast.BoolOp):
        return ast.BoolOp(ast.And() if isinstance(test.op, ast.Or) else ast.Or(), list(map(_negated, test.values)))
    if isinstance(test, ast.Compare) and len(test.ops) == 1:
        return ast.Compare(test.left, [_OPPOSITE[type(test.ops[0])]()], test.comparators)
    return ast.UnaryOp(ast.Not(), test)


def go_on_holding(tests: tuple[ast.expr, ...]) -> bool:
    """Such as "every tenth step" or "from step 1,000 on". A flag may be cleared at any time."""
    return all(words(test) & {"Mod", "Gt", "GtE", "Is", "IsNot", "training"} for test in tests)


def is_fresh(value: ast.expr) -> bool:
    """Whether an expression plainly has no graph: a constant, an empty container, or something detached."""
    if isinstance(value, (ast.List, ast.Tuple)):
        return all(map(is_fresh, value.elts))
    if isinstance(value, (ast.ListComp, ast.GeneratorExp)):
        return is_fresh(value.elt)
    if isinstance(value, ast.Dict):
        return all(map(is_fresh, value.values))
    if isinstance(value, ast.Call):
        callee = value.func
        if isinstance(callee, ast.Attribute):
            return callee.attr in _FRESH or is_fresh(callee.value)
        return getattr(callee, "id", "") in ("list", "dict", "tuple") and all(map(is_fresh, value.args))
    return isinstance(value, ast.Constant)


def picks_some(value: ast.expr) -> bool:
    """Whether an expression takes a limited number of another's items."""
    if isinstance(value, ast.Call):
        return callee(value) in ("nlargest", "nsmallest", "sample", "islice") or (
            callee(value) in ("list", "dict", "tuple", "sorted") and any(map(picks_some, value.args))
        )
    return isinstance(value, ast.Subscript) and "Slice" in words(value)


def keeps_a_handle(tree: ast.AST) -> bool:
    """Whether what one of torch's register_*hook methods returns is put to any use."""
    dropped = [node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)]
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and node not in dropped)
    return any(HOOKING.fullmatch(callee(call)) for call in calls)


def removes_a_handle(tree: ast.AST) -> bool:
    """A list's remove() and that of `os` take an argument."""
    return any(isinstance(node, ast.Call) and callee(node) == "remove" and not node.args for node in ast.walk(tree))
