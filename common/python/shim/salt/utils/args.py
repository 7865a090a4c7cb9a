"""Parses arguments, and inspects the parameters of functions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, Callable, NamedTuple

from salt.exceptions import SaltInvocationError
from salt.utils.data import is_true

_KEYWORD = re.compile(r"(?!\d)(\w[\w.-]*)=(?!=)(.*)$")


def clean_kwargs(**kwargs: Any) -> dict[str, Any]:
    """Drops the keywords that describe the job, such as `__pub_jid`."""
    return {name: value for name, value in kwargs.items() if name[:2] != "__"}


def invalid_kwargs(invalid_kwargs: Iterable[str], raise_exc: bool = True) -> str:
    # Only the names, since a value may be secret.
    message = f"unknown keyword arguments: {', '.join(invalid_kwargs)}"
    if raise_exc:
        raise SaltInvocationError(message)
    return message


def parse_kwarg(string_: str) -> tuple[Any, Any]:
    found = _KEYWORD.match(string_)
    return (found[1], found[2]) if found else (None, None)


def yamlify_arg(arg: Any) -> Any:
    """Reads a word of a command line: YAML, but a list or a map only in brackets."""
    if not isinstance(arg, str) or re.search(r"[\t\r\n]|^ *(|---|\.\.\.|[\d_]*_[\d_]*) *$", arg):
        return arg
    if arg in ("None", "|", "!"):
        return None if arg == "None" else arg
    from salt.utils import yaml

    try:
        value = yaml.safe_load(arg)
    except yaml.YAMLError:
        return arg
    if "#" in arg:
        return arg if value is None or isinstance(value, str) else value
    opening = "{" if isinstance(value, dict) else "[" if isinstance(value, list) else ""
    return value if arg.startswith(opening) else arg


def condition_input(args: Iterable[Any], kwargs: Mapping[str, Any] | None) -> list[Any]:
    """Returns one list, with the keywords in a marked map at its end. A job's id becomes text."""
    words = [str(it) if isinstance(it, int) and len(str(it)) == 20 else it for it in args]
    return [*words, {"__kwarg__": True, **kwargs}] if kwargs else words


def parse_input(args: Iterable[Any], condition: bool = True, no_parse: Any = None) -> Any:
    positional, keywords = [], {}
    for arg in args:
        name, text = parse_kwarg(arg) if isinstance(arg, str) else (None, None)
        if name:
            keywords[name] = text if name in (no_parse or ()) else yamlify_arg(text)
        elif isinstance(arg, dict) and arg.get("__kwarg__") is True:
            keywords.update({key: it for key, it in arg.items() if key != "__kwarg__"})
        else:
            positional.append(yamlify_arg(arg))
    return condition_input(positional, keywords) if condition else (positional, keywords)


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


def get_function_argspec(func: Any, is_class_method: bool | None = None) -> ArgSpec:
    import inspect

    parameters = inspect.signature(func).parameters.values()
    named = [it for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]
    return ArgSpec(
        [it.name for it in named[bool(is_class_method) :]],
        next((it.name for it in parameters if it.kind == it.VAR_POSITIONAL), None),
        next((it.name for it in parameters if it.kind == it.VAR_KEYWORD), None),
        tuple(it.default for it in named if it.default is not it.empty) or None,
    )


def arg_lookup(fun: Any, aspec: ArgSpec | None = None) -> dict[str, Any]:
    """Returns the required parameters as `args`, and the others' defaults as `kwargs`."""
    names, _, _, defaults = aspec or get_function_argspec(fun)
    required = len(names) - len(defaults or ())
    return {"args": names[:required], "kwargs": dict(zip(names[required:], defaults or ()))}


def shlex_split(s: Any, **kwargs: Any) -> Any:
    import shlex

    return shlex.split(s, **kwargs) if isinstance(s, str) else s


def split_input(val: Any, mapper: Callable[[Any], Any] | None = None) -> list[Any]:
    """Takes a list, or text with commas."""
    members = val if isinstance(val, list) else map(str.strip, str(val).split(","))
    return list(map(mapper, members) if mapper else members)


def test_mode(**kwargs: Any) -> bool:
    return any(is_true(value) for name, value in kwargs.items() if name.lower() == "test")
