"""YAML."""

from __future__ import annotations

from typing import Any

from salt.serializers import DeserializationError, SerializationError, _raising
from salt.utils import yaml

available = True


def deserialize(stream_or_string: Any) -> Any:
    with _raising(DeserializationError):
        return yaml.safe_load(stream_or_string)


def serialize(obj: object, **options: Any) -> Any:
    with _raising(SerializationError):
        return yaml.safe_dump(obj, **{"allow_unicode": False, **options})[:-1]
