"""Converts between data and text."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from salt.exceptions import SaltException, SaltRenderError
from salt.utils.stringutils import to_str


class DeserializationError(SaltRenderError, RuntimeError): ...


class SerializationError(SaltException, RuntimeError): ...


@contextmanager
def _raising(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise kind(error) from error


def _read(source: Any) -> str:
    return to_str(source.read() if hasattr(source, "read") else source)
