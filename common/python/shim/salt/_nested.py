"""The layout of the `nested` outputter, for an exception's `info`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any


def text(value: object) -> str:
    return "\n".join(_lines(value, "", "")).rstrip()


def _lines(value: Any, indent: str, bullet: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        if indent:
            yield indent + "-" * 10
        for key in _keys(value):
            yield f"{indent}{key}:"
            yield from _lines(value[key], indent + "    ", "")
    elif isinstance(value, (list, tuple)):
        for member in value:
            is_collection = isinstance(member, (list, tuple, Mapping))
            if is_collection:
                yield indent + "|_"
            yield from _lines(member, indent + "  " * is_collection, "- ")
    else:
        shown = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for line in shown.splitlines():
            yield indent + bullet + line
            bullet = " " * len(bullet)


def _keys(mapping: Mapping[Any, Any]) -> list[Any]:
    if isinstance(mapping, OrderedDict):
        return list(mapping)
    try:
        return sorted(mapping)
    except TypeError:
        return sorted(mapping, key=str)
