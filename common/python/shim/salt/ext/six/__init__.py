"""The common names of `six`, with their meaning on Python 3."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from io import BytesIO, StringIO  # noqa: F401
from typing import Any, Callable

PY2, PY3 = False, True
string_types, integer_types, class_types = (str,), (int,), (type,)
text_type, binary_type, unichr = str, bytes, chr

_MOVED = {
    "ensure_binary": "salt.utils.stringutils.to_bytes",
    "ensure_str": "salt.utils.stringutils.to_str",
    "ensure_text": "salt.utils.stringutils.to_str",
}


def iteritems(mapping: Mapping[Any, Any]) -> Iterator[Any]:
    return iter(mapping.items())


def iterkeys(mapping: Mapping[Any, Any]) -> Iterator[Any]:
    return iter(mapping.keys())


def itervalues(mapping: Mapping[Any, Any]) -> Iterator[Any]:
    return iter(mapping.values())


def b(text: str) -> bytes:
    return text.encode("latin-1")


def add_metaclass(metaclass: type) -> Callable[[type], type]:
    def rebuild(old: type) -> Any:
        implied = {"__dict__", "__weakref__", *vars(old).get("__slots__", ())}
        members = {name: value for name, value in vars(old).items() if name not in implied}
        return metaclass(old.__name__, old.__bases__, members)

    return rebuild
