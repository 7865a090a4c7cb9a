"""Reads a function's parameters from its source, for a module that cannot be loaded on this host."""

from __future__ import annotations

import ast
import inspect
from inspect import Parameter
from pathlib import Path
from typing import Any, Callable

from brine_worker.salt_loader.index import File


def declaration(file: File, function: str) -> Callable[..., Any] | None:
    """A stand-in with the function's signature and docstring, if the file defines it."""
    path = Path(file.path)
    body = ast.parse((path / "__init__.py" if path.is_dir() else path).read_bytes()).body
    definitions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    node = definitions.get(function) or definitions.get(_aliases(body).get(function, ""))
    if node is None:
        return None

    def stand_in() -> None:
        """Is never called."""

    stand_in.__doc__ = ast.get_docstring(node)
    stand_in.__dict__["__signature__"] = inspect.Signature(_parameters(node.args))
    return stand_in


def _aliases(body: list[ast.stmt]) -> dict[str, str]:
    """Maps other names of functions, from `__func_alias__` or an assignment, to their own."""
    aliases = {}
    for node in body:
        if not isinstance(node, ast.Assign) or not isinstance(node.targets[0], ast.Name):
            continue
        target, value = node.targets[0].id, node.value
        if target == "__func_alias__" and isinstance(value, ast.Dict):
            aliases.update(
                {_literal(new): _literal(old) for old, new in zip(value.keys, value.values)}
            )
        elif isinstance(value, ast.Name):
            aliases[target] = value.id
        elif isinstance(value, ast.Call) and value.args and isinstance(value.args[0], ast.Name):
            aliases[target] = value.args[0].id
    return aliases


def _parameters(arguments: ast.arguments) -> list[Parameter]:
    positional = arguments.posonlyargs + arguments.args
    required: list[ast.expr | None] = [None] * (len(positional) - len(arguments.defaults))
    parameters = [
        Parameter(name.arg, Parameter.POSITIONAL_OR_KEYWORD, default=_literal(default))
        for name, default in zip(positional, [*required, *arguments.defaults])
    ]
    if arguments.vararg:
        parameters.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
    parameters += [
        Parameter(name.arg, Parameter.KEYWORD_ONLY, default=_literal(default))
        for name, default in zip(arguments.kwonlyargs, arguments.kw_defaults)
    ]
    if arguments.kwarg:
        parameters.append(Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD))
    return parameters


def _literal(node: ast.expr | None) -> Any:
    """The value of a literal, and None for any other expression."""
    try:
        return Parameter.empty if node is None else ast.literal_eval(node)
    except ValueError:
        return None
