"""YAML, read and written by Brine."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import IO, Any

from brine_worker import host

from salt.utils.stringutils import to_str


class YAMLError(Exception): ...


parser = SimpleNamespace(ParserError=YAMLError)
scanner = SimpleNamespace(ScannerError=YAMLError)


def safe_load(stream: Any) -> Any:
    """Takes text, bytes or an open file."""
    text = stream.read() if hasattr(stream, "read") else stream
    is_utf16 = text[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        return host.load_yaml(to_str(text, "utf-16" if is_utf16 else None))
    except ValueError as error:
        raise YAMLError(str(error)) from None


def safe_dump(
    data: object, stream: IO[str] | None = None, sort_keys: bool = True, **kwargs: Any
) -> Any:
    """Takes PyYAML's `default_flow_style`, `allow_unicode`, `indent`, `width`, `explicit_start`."""
    options = {"allow_unicode": True, **kwargs, "sort_keys": False}
    # This function has PyYAML's layout, so a file that Salt wrote does not change.
    text = host.call("slsutil.serialize", ("yaml", _in_order(data, sort_keys)), options) + "\n"
    if stream is None:
        return text
    stream.write(text)
    return None


def _in_order(value: Any, sort_keys: bool) -> Any:
    if isinstance(value, (list, tuple)):
        return [_in_order(member, sort_keys) for member in value]
    if not isinstance(value, Mapping):
        return value
    keys = list(value)
    if sort_keys and not isinstance(value, OrderedDict):
        with suppress(TypeError):
            keys = sorted(keys)
    return {key: _in_order(value[key], sort_keys) for key in keys}


load, dump = safe_load, safe_dump
