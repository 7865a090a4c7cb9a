"""INI files."""

from __future__ import annotations

from configparser import ConfigParser
from io import StringIO
from typing import IO, Any

from salt.serializers import DeserializationError, SerializationError, _raising, _read

available = True


def deserialize(stream_or_string: Any, **options: Any) -> dict[str, dict[str, str]]:
    parser = ConfigParser(**options)
    with _raising(DeserializationError):
        parser.read_string(_read(stream_or_string))
        return {name: dict(parser.items(name)) for name in parser.sections()}


def serialize(obj: Any, fp: IO[str] | None = None, **options: Any) -> str | None:
    text = StringIO()
    with _raising(SerializationError):
        parser = ConfigParser(**options)
        parser.read_dict(obj)
        parser.write(fp or text)
    return None if fp else text.getvalue()
