"""Copies functions."""

from __future__ import annotations

from types import FunctionType
from typing import Any


def _copy(function: FunctionType, names: dict[str, Any], name: str) -> FunctionType:
    twin = FunctionType(function.__code__, names, name, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def namespaced_function(function: FunctionType, global_dict: dict[str, Any]) -> FunctionType:
    """Returns a copy whose globals are `global_dict`, which gains those that it lacks."""
    global_dict.update({**function.__globals__, **global_dict})
    return _copy(function, global_dict, function.__name__)


def alias_function(fun: FunctionType, name: str, doc: str | None = None) -> FunctionType:
    alias = _copy(fun, fun.__globals__, name)
    alias.__doc__ = doc or f"Another name for {fun.__name__}.\n{fun.__doc__ or ''}"
    return alias
