"""Converts between Python's objects and Brine's lossless JSON.

A key that is not text, and a number that JSON lacks, is its text in quotes with one space after
it. Bytes that are not UTF-8 are text: a marker followed by their Base64.
"""

from __future__ import annotations

import binascii
import json
import re
import sys
from collections import abc
from json.encoder import encode_basestring
from typing import Any

MAX_BYTES = 64 << 20
MAX_DEPTH = 64

_BINARY = "\ufdd0"
# Brine's text is UTF-8, so no key of its own starts with a lone surrogate.
_TYPED_KEY = "\ud800"
_MAYBE_MARKED = re.compile(r'" [:,\]}]')
_STRING = re.compile(r'"([^"\\]*(?:\\.[^"\\]*)*)"( :?)?')
_NON_FINITE = {".nan": "NaN", ".inf": "Infinity", "-.inf": "-Infinity"}
_MARKED_FLOATS = {"nan": b'".nan" ', "inf": b'".inf" ', "-inf": b'"-.inf" '}
_LISTS = (abc.Sequence, abc.MappingView, abc.Generator, map, filter, zip, enumerate, reversed)


class NotData(TypeError):
    """An object cannot be sent to Brine."""

    def __init__(self, problem: str, has_place: bool = True) -> None:
        super().__init__(problem)
        self.problem = problem
        self.subject = "the value"
        self.has_place = has_place
        # The keys and positions that lead to it, innermost first.
        self.path: list[object] = []

    def __str__(self) -> str:
        place = "".join(f"[{step!r}]" for step in reversed(self.path))
        where = f" at {place}" if place and self.has_place else ""
        return f"{self.subject}{where} {self.problem}"


def encode(value: object, subject: str = "the value") -> bytearray:
    """`subject` says what the value is, in the message of `NotData`."""
    out = bytearray()
    try:
        _write(out, value, [])
    except NotData as error:
        error.subject = subject
        raise
    return out


def _write(out: bytearray, value: Any, parents: list[int]) -> None:
    scalar = _scalar(value)
    if scalar is not None:
        out += scalar
    elif id(value) in parents:
        raise NotData("contains itself")
    elif len(parents) >= MAX_DEPTH:
        raise NotData(f"is nested deeper than {MAX_DEPTH} levels", has_place=False)
    else:
        parents.append(id(value))
        if isinstance(value, (dict, abc.Mapping)):
            _write_map(out, value, parents)
        else:
            _write_list(out, _members(value), parents)
        parents.pop()
    if len(out) > MAX_BYTES:
        raise NotData(f"exceeds the limit of {MAX_BYTES >> 20} MiB", has_place=False)


def _scalar(value: object) -> bytes | None:
    if isinstance(value, str):
        return _text(value)
    if value is None:
        return b"null"
    if isinstance(value, bool):
        return b"true" if value else b"false"
    if isinstance(value, int):
        return b"%d" % value
    if isinstance(value, float):
        text = float.__repr__(value)
        return _MARKED_FLOATS.get(text) or text.encode()
    if isinstance(value, (bytes, bytearray, memoryview)):
        return _bytes(bytes(value))
    # A date exists only if its module has been imported.
    datetime = sys.modules.get("datetime")
    if datetime and isinstance(value, (datetime.date, datetime.time)):
        return _text(value.isoformat())
    return None


def _text(text: str) -> bytes:
    try:
        return encode_basestring(text).encode()
    except UnicodeEncodeError:
        pass
    # Python holds a file name that is not UTF-8 as text with lone surrogates.
    try:
        return _bytes(text.encode(errors="surrogateescape"))
    except UnicodeEncodeError:
        raise NotData("is text with a lone surrogate") from None


def _bytes(data: bytes) -> bytes:
    try:
        text = data.decode()
        if not text.startswith(_BINARY):
            return _text(text)
    except UnicodeDecodeError:
        pass
    return _text(_BINARY + binascii.b2a_base64(data, newline=False).decode())


def _members(value: object) -> abc.Iterable[object]:
    if isinstance(value, (list, tuple, *_LISTS)):
        assert isinstance(value, abc.Iterable)
        return value
    if isinstance(value, abc.Set):
        # The order of a set differs in each process, and would look like a change.
        members: list[Any] = list(value)
        try:
            return sorted(members)
        except TypeError:
            return sorted(members, key=repr)
    raise NotData(f"is of the type {type(value).__qualname__}, which is not data")


def _write_list(out: bytearray, members: abc.Iterable[object], parents: list[int]) -> None:
    out += b"["
    for position, member in enumerate(members):
        if position:
            out += b","
        try:
            _write(out, member, parents)
        except NotData as error:
            error.path.append(position)
            raise
    out += b"]"


def _write_map(out: bytearray, entries: abc.Mapping[object, object], parents: list[int]) -> None:
    out += b"{"
    written: set[bytes] = set()
    for key, member in entries.items():
        text = _scalar(key)
        if text is None:
            raise NotData(f"has a key of the type {type(key).__qualname__}, which is not data")
        if not text.startswith(b'"'):
            text = b'"%s" ' % text
        if written:
            out += b","
        # Brine looks keys up by their text, so one of 1 and "1" would be lost.
        if text.rstrip() in written:
            raise NotData(f"has two keys that are both written {text.rstrip().decode()}")
        written.add(text.rstrip())
        out += text + b":"
        try:
            _write(out, member, parents)
        except NotData as error:
            error.path.append(key)
            raise
    out += b"}"


def decode(line: bytes) -> Any:
    text = line.decode()
    if _MAYBE_MARKED.search(text):
        return _restore(json.loads(_STRING.sub(_unmark, text)))
    return _restore(json.loads(text)) if _BINARY in text else json.loads(text)


def _unmark(found: re.Match[str]) -> str:
    """Rewrites a marked string in a form that the json module keeps apart from text."""
    text, mark = found.groups()
    if not mark:
        return found[0]
    scalar = _NON_FINITE.get(text, text)
    return scalar if mark == " " else f'"{_TYPED_KEY}{scalar}":'


def _restore(value: Any) -> Any:
    if isinstance(value, dict):
        return {_restore(key): _restore(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_restore(member) for member in value]
    if isinstance(value, str) and value.startswith(_TYPED_KEY):
        return json.loads(value[1:])
    if isinstance(value, str) and value.startswith(_BINARY):
        try:
            data = binascii.a2b_base64(value[1:])
        except ValueError:
            return value
        # The decoder skips what is not Base64, and such a value is ordinary text.
        return data if binascii.b2a_base64(data, newline=False).decode() == value[1:] else value
    return value
