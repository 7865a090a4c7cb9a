#!/usr/bin/env python3
"""A small Brine driver: it keeps a note for each resource, for as long as it runs.

resource_sources:
  vm: {file: vms.csv, driver: [python3, driver.py]}

brine -C T@vm note.set 'due for an upgrade'
brine -C T@vm note.get
"""

import json
import sys
from collections.abc import Callable
from typing import Any

Request = dict[str, Any]

notes: dict[str, str] = {}


def ping(request: Request) -> bool:
    return True


def set_note(request: Request, text: str) -> str:
    notes[request["id"]] = text
    return text


def get_note(request: Request) -> str:
    if request["id"] not in notes:
        raise LookupError(f"{request['id']} has no note")
    return notes[request["id"]]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "test.ping": ping,
    "note.set": set_note,
    "note.get": get_note,
}


def answer(request: Request) -> dict[str, Any]:
    function = FUNCTIONS.get(request["function"])
    if function is None:
        return {"unsupported": True}
    try:
        return {"return": function(request, *request["args"], **request["kwargs"])}
    except (LookupError, TypeError) as error:
        return {"error": str(error)}


def main() -> None:
    for line in sys.stdin.buffer:
        request = json.loads(line.decode())
        sys.stdout.write(json.dumps({"number": request["number"], **answer(request)}) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
