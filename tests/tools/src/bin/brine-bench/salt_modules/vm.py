"""A resource type for Salt that reads the benchmark's JSON Lines, once for each loader."""

import functools
import json
from typing import Any

Map = dict[str, Any]

# Salt's loader sets these.
__opts__: Map
__resource__: Map


@functools.cache
def _read(path: str) -> dict[str, Map]:
    with open(path, encoding="utf-8") as lines:
        records = [json.loads(line) for line in lines]
    for record in records:
        record["resource_id"] = record.pop("id")
    return {record["resource_id"]: record for record in records}


def discover(opts: Map) -> list[str]:
    return list(_read(opts["vm_inventory"]))


def grains() -> Map:
    return _read(__opts__["vm_inventory"])[__resource__["id"]]
