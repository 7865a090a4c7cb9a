"""Iterates over text."""

from __future__ import annotations

from collections.abc import Iterator


def split(orig: str, sep: str | None = None) -> Iterator[str]:
    """Like `str.split`, without an empty last part."""
    parts = orig.split(sep)
    return iter(parts[:-1] if parts[-1:] == [""] else parts)
