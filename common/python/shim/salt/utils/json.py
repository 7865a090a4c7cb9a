"""JSON that keeps characters outside ASCII as they are."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import IO, Any

JSONEncoder = json.JSONEncoder


def load(fp: IO[Any], _json_module: Any = json, **kwargs: Any) -> Any:
    return _json_module.load(fp, **kwargs)


def loads(s: str | bytes, _json_module: Any = json, **kwargs: Any) -> Any:
    return _json_module.loads(s, **kwargs)


def dump(obj: object, fp: IO[str], **kwargs: Any) -> None:
    fp.write(dumps(obj, **kwargs))


def dumps(obj: object, _json_module: Any = json, **kwargs: Any) -> Any:
    return _json_module.dumps(obj, **{"ensure_ascii": False, **kwargs})


def import_json() -> Any:
    return json


def find_json(s: str) -> Any:
    """Returns the first list or map in a program's output."""
    decode = json.JSONDecoder().raw_decode
    for start in (index for index, character in enumerate(s) if character in "[{"):
        with suppress(ValueError):
            return decode(s, start)[0]
    raise ValueError("the text has no JSON list or map")
