"""JSON."""

from __future__ import annotations

from typing import Any

from salt.serializers import DeserializationError, SerializationError, _raising, _read
from salt.utils import json

available = True


def deserialize(stream_or_string: Any, **options: Any) -> Any:
    with _raising(DeserializationError):
        return json.loads(_read(stream_or_string), **options)


def serialize(obj: object, **options: Any) -> Any:
    write = json.dump if "fp" in options else json.dumps
    with _raising(SerializationError):
        return write(obj, **options)
