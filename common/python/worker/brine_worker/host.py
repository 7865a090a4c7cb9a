"""What the worker, the `salt` package and Salt's loader can ask of Brine."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from brine_worker import values
from brine_worker.channel import Channel, Message, message

_channel: Channel
# The session's `__context__`.
_context: dict[str, Any] = {}
# Those of the grains, the pillar and the options that the session has used.
_data: dict[str, dict[str, Any]] = {}
_version: int | None = None
_environment: dict[str, str | None] = {}


def connect(channel: Channel) -> None:
    global _channel
    _channel = channel


def reset(context: dict[str, Any]) -> None:
    """Forgets the previous session."""
    global _context, _version
    _context, _version = context, None
    _data.clear()
    _environment.clear()


def follow(received: Message) -> None:
    """Applies the changes of data and of the environment that a message from Brine announces."""
    global _version
    for name, value in received["environment"].items():
        if (name, value) not in _environment.items():
            _environment[name] = value
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
    if received["version"] != _version:
        _version = received["version"]
        for name, entries in list(_data.items()):
            fresh = ask(name)
            entries.clear()
            entries.update(fresh)


def ask(question: str, subject: str = "the argument", **fields: object) -> Any:
    """Raises `CommandExecutionError` if Brine fails. `subject` names a field that is not data."""
    encoded = {name: values.encode(value, subject) for name, value in fields.items()}
    reply = _channel.ask(message(question=values.encode(question), **encoded))
    follow(reply)
    if "error" in reply:
        error = importlib.import_module("salt.exceptions").CommandExecutionError(reply["error"])
        error.is_about_arguments = reply["is_about_arguments"]
        raise error
    return reply["answer"]


def is_argument_error(error: BaseException) -> bool:
    """Whether a call failed before anything ran, because Brine cannot take its arguments."""
    return isinstance(error, values.NotData) or getattr(error, "is_about_arguments", False)


def _ask_to_call(
    question: str,
    name: str,
    args: Iterable[object],
    kwargs: Mapping[str, object] | None,
    **fields: object,
) -> Any:
    # Custom code passes its own `**kwargs` on, with the job's details in them.
    named = {key: value for key, value in (kwargs or {}).items() if not key.startswith("__pub_")}
    subject = f"the argument of {name}"
    return ask(question, subject, name=name, args=list(args), kwargs=named, **fields)


def call(
    name: str,
    args: Iterable[object] = (),
    kwargs: Mapping[str, object] | None = None,
    kind: str = "modules",
) -> Any:
    """Calls Brine's own function, even if a custom one overrides it."""
    value, retcode = _ask_to_call("call", name, args, kwargs, kind=kind)
    # In Salt, a command that succeeds also resets the job's exit code.
    if retcode or name.startswith("cmd."):
        _context["retcode"] = retcode
    return value


def call_state(
    name: str,
    args: Iterable[object] = (),
    kwargs: Mapping[str, object] | None = None,
    test: bool | None = None,
) -> Any:
    """Calls Brine's own state function. `test` defaults to `__opts__["test"]`."""
    is_test = opts().get("test") if test is None else test
    return _ask_to_call("call_state", name, args, kwargs, test=bool(is_test))


def has_function(name: str, kind: str = "modules") -> bool:
    return bool(ask("route", kind=kind, name=name)["is_builtin"])


def function_names(kind: str = "modules") -> list[str]:
    return list(ask("builtin_names", kind=kind))


def _fetched(name: str) -> dict[str, Any]:
    return _data[name] if name in _data else _data.setdefault(name, ask(name))


def grains() -> dict[str, Any]:
    return _fetched("grains")


def pillar() -> dict[str, Any]:
    return _fetched("pillar")


def opts() -> dict[str, Any]:
    return _fetched("opts")


def load_yaml(text: str) -> Any:
    value, problem = ask("load_yaml", text=text)
    if problem is not None:
        raise ValueError(problem)
    return value


def request(name: str, argument: object = None) -> Any:
    """Asks for something that only the minion or only the master has."""
    return ask("request", name=name, argument=argument)
