"""Converts, matches and compares text."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any, Callable, TypeVar

T = TypeVar("T")


def _with_first_fitting(convert: Callable[[str, str], T], encoding: Any, errors: str) -> T:
    *earlier, last = encoding if isinstance(encoding, (list, tuple)) else [encoding or "utf-8"]
    for name in earlier:
        with suppress(UnicodeError):
            return convert(name, errors)
    return convert(last, errors)


def _not_text(value: object) -> TypeError:
    return TypeError(f"text or bytes are needed, not {type(value).__name__}")


def to_bytes(s: object, encoding: Any = None, errors: str = "strict") -> bytes:
    """`encoding` may be a list of encodings to try."""
    if isinstance(s, (bytes, bytearray)):
        return bytes(s)
    if isinstance(s, str):
        return _with_first_fitting(s.encode, encoding, errors)
    raise _not_text(s)


def to_str(s: object, encoding: Any = None, errors: str = "strict", normalize: bool = False) -> str:
    """`encoding` may be a list of encodings to try."""
    if isinstance(s, (bytes, bytearray)):
        s = _with_first_fitting(s.decode, encoding, errors)
    if not isinstance(s, str):
        raise _not_text(s)
    if not normalize:
        return s
    import unicodedata

    return unicodedata.normalize("NFC", s)


to_unicode = to_str


def to_num(text: Any) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text


def to_none(text: T) -> T | None:
    return text if str(text).strip() else None


def is_quoted(value: object) -> str:
    """Returns the quotation mark, or empty text."""
    marks = (it for it in "'\"" if isinstance(value, str) and value[:1] == it == value[-1:])
    return next(marks, "")


def dequote(value: Any) -> Any:
    return value[1:-1] if is_quoted(value) else value


def is_hex(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        int(value, 16)
        return True
    return False


def is_binary(data: object) -> bool:
    """Whether there is a NUL, or over 30% of the bytes are not text."""
    if not isinstance(data, (str, bytes)):
        return False
    raw = to_bytes(data)
    try:
        # The data may be a file's start, which can end inside a character.
        codecs.utf_8_decode(raw, "strict", False)
        odd = rb"[^ -~\b\t\n\f\r\x80-\xfe]"
    except UnicodeDecodeError:
        odd = rb"[^ -~\b\t\n\f\r]"
    return 0 in raw or len(re.findall(odd, raw)) * 10 > len(raw) * 3


def random(size: int = 32) -> str:
    import base64

    return base64.b64encode(os.urandom(size)).decode()[:size]


def contains_whitespace(text: str) -> bool:
    return any(map(str.isspace, text))


def human_to_bytes(size: object, default_unit: str = "B", handle_metric: bool = False) -> int:
    """Returns 0 for what is not a size. "1KB" is 1000 only with `handle_metric`."""
    text = str(size).strip().lower()
    text += default_unit.lower() if text[-1:] in "0123456789." else ""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:b|([kmgtpezy])(b|ib)?)", text)
    if not found:
        return 0
    number, prefix, suffix = found.groups()
    base = 1000 if handle_metric and suffix == "b" else 1024
    return int(to_num(number) * base ** ("kmgtpezy".index(prefix) + 1 if prefix else 0))


def expr_match(line: str, expr: str) -> bool:
    """Whether `expr` matches, as a glob or as a regular expression."""
    with suppress(re.error, TypeError):
        return fnmatch(line, expr) or bool(re.match(rf"{expr}\Z", line))
    return False


def _is_let_through(matches: Callable[[str], object], allowed: Any, denied: Any) -> bool:
    def is_in(patterns: Any) -> bool:
        return any(map(matches, [patterns] if isinstance(patterns, str) else patterns))

    return (not allowed or is_in(allowed)) and not (denied and is_in(denied))


def check_whitelist_blacklist(value: str, whitelist: Any = None, blacklist: Any = None) -> bool:
    return _is_let_through(lambda it: expr_match(value, it), whitelist, blacklist)


def check_include_exclude(path_str: str, include_pat: Any = None, exclude_pat: Any = None) -> bool:
    """A pattern is a glob, or a regular expression after `E@`."""

    def matches(pattern: str) -> object:
        is_regex = pattern.startswith("E@")
        return re.search(pattern[2:], path_str) if is_regex else fnmatch(path_str, pattern)

    return _is_let_through(matches, include_pat, exclude_pat)


def get_context(template: str, line: int, num_lines: int = 5, marker: str | None = None) -> str:
    """Returns the lines around `line`, which counts from 1."""
    lines = template.splitlines()
    if line > len(lines):
        return template
    lines[line - 1] += marker or ""
    first, end = max(line - 1 - num_lines, 0), line + num_lines
    shown = ["[...]"] * (first > 0) + lines[first:end] + ["[...]"] * (end < len(lines))
    return "\n".join(["---", *shown, "---"])


def get_diff(a: Iterable[Any], b: Iterable[Any], *args: Any, **kwargs: Any) -> str:
    import difflib

    old, new = ([to_str(line, ("utf-8", "latin-1")) for line in lines] for lines in (a, b))
    return "".join(difflib.unified_diff(old, new, *args, **kwargs))


def camel_to_snake_case(camel_input: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", camel_input).lower()


def snake_to_camel_case(snake_input: str, uppercamel: bool = False) -> str:
    words = enumerate(snake_input.split("_"))
    return "".join(word.capitalize() if index or uppercamel else word for index, word in words)
