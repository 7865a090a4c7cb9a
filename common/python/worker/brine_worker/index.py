"""Reads from a module's source, without running it, which functions it may provide."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

# Code that reads one of these may define any function.
_DYNAMIC = {"globals", "locals", "vars", "setattr", "exec", "__func_alias__"}
_NAME_ASSIGNMENT = re.compile(rb"""^__virtualname__\s*=\s*["']([\w-]+)["']""", re.MULTILINE)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def summarise(source: bytes) -> dict[str, Any]:
    """The fields of Brine's `Summary`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # A call by the intended name then reports the error.
        names = [name.decode() for name in _NAME_ASSIGNMENT.findall(source)]
        return {"names": names, "has_computed_name": False, "functions": None}
    virtual_names = _assigned(tree, "__virtualname__") or _returned_by_virtual(tree)
    expressions = virtual_names + _assigned(tree, "__virtual_aliases__")
    found = {text for expression in expressions for text in _texts(expression)}
    return {
        "names": sorted(text for text in found if text),
        "has_computed_name": None in found,
        "functions": _functions(tree),
    }


def _in_scope(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a scope, without those inside its functions and classes."""
    pending = list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _SCOPES):
            pending.extend(ast.iter_child_nodes(node))


def _assigned(tree: ast.Module, name: str) -> list[ast.expr]:
    found = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(it, ast.Name) and it.id == name for it in targets):
                found.append(node.value)
    return found


def _returned_by_virtual(tree: ast.Module) -> list[ast.expr]:
    found = _assigned(tree, "__virtual__")
    for function in _in_scope(tree):
        if isinstance(function, ast.FunctionDef) and function.name == "__virtual__":
            for node in _in_scope(function):
                if isinstance(node, ast.Return) and node.value:
                    found += _verdicts(node.value)
    return found


def _verdicts(node: ast.expr) -> list[ast.expr]:
    """Drops the reason from `(False, reason)`."""
    if isinstance(node, ast.IfExp):
        return _verdicts(node.body) + _verdicts(node.orelse)
    if isinstance(node, ast.BoolOp):
        return [verdict for value in node.values for verdict in _verdicts(value)]
    return node.elts[:1] if isinstance(node, ast.Tuple) else [node]


def _texts(node: ast.expr | None) -> Iterator[str | None]:
    """The texts that an expression may be or contain. None stands for any."""
    parts: list[ast.expr] = []
    if isinstance(node, ast.Constant):
        if isinstance(node.value, str):
            yield node.value
    elif isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif isinstance(node, (ast.BoolOp, ast.Dict)):
        parts = node.values
    elif isinstance(node, (ast.Tuple, ast.List, ast.Set)):
        parts = node.elts
    elif not isinstance(node, (ast.Compare, ast.UnaryOp)):
        yield None
    for part in parts:
        yield from _texts(part)


def _functions(tree: ast.Module) -> list[str] | None:
    """Every public global and alias, or None if they cannot be known."""
    names = {text for aliases in _assigned(tree, "__func_alias__") for text in _texts(aliases)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.Name) and node.id in _DYNAMIC and isinstance(node.ctx, ast.Load):
            return None
    for node in _in_scope(tree):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.ImportFrom):
            names.update(it.asname or it.name for it in node.names)
    if None in names or "*" in names:
        return None
    return sorted(name for name in names if name and not name.startswith("_"))
