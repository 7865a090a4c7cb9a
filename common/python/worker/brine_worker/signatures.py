"""Describes a function for Brine. `inspect` is slow to import, so a call avoids this module."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from brine_worker import values
from brine_worker.errors import Absent
from brine_worker.session import Found, Session

_HOOKS = {
    "states": ("mod_watch", "mod_init", "mod_aggregate", "mod_beacon"),
    "beacons": ("validate", "close"),
}


def describe(session: Session, kind: str, name: str, found: Found) -> dict[str, Any]:
    """The fields of Brine's `Function`."""
    module, _, function = name.partition(".")
    parameters = inspect.signature(found.function).parameters.values()
    starred = {it.kind: it.name for it in parameters}
    outputters = found.module.globals.get("__outputter__", {}) if found.module else {}
    outputter = outputters.get(function) if isinstance(outputters, dict) else None

    def has(hook: str) -> bool:
        if found.module:
            return hook in found.module.functions
        try:
            session.salt_loader().find(kind, f"{module}.{hook}")
        except Absent:
            return session.salt_loader().declared(kind, f"{module}.{hook}") is not None
        return True

    return {
        "name": name,
        "origin": "custom" if found.module else "salt",
        "doc": str(found.function.__doc__ or ""),
        "parameters": [
            {"name": it.name, "is_required": it.default is it.empty, "default": _default(it)}
            for it in parameters
            if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
        ],
        "varargs": starred.get(inspect.Parameter.VAR_POSITIONAL),
        "kwargs": starred.get(inspect.Parameter.VAR_KEYWORD),
        "hooks": [hook for hook in _HOOKS.get(kind, ()) if has(hook)],
        "outputter": outputter if isinstance(outputter, str) else None,
    }


def _default(parameter: inspect.Parameter) -> object:
    if parameter.default is parameter.empty:
        return None
    try:
        values.encode(parameter.default)
    except values.NotData:
        return repr(parameter.default)
    return parameter.default


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(it.kind is it.VAR_KEYWORD for it in parameters)
