"""Reads a beacon's settings."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def list_to_dict(config: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {name: value for entry in config for name, value in entry.items()}
