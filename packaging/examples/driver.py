#!/usr/bin/env python3
"""A small Brine driver: it keeps a note for each resource, for as long as it runs.

resource_sources:
  vm: {file: vms.csv, driver: [python3, driver.py], driver_states: [note.present]}

brine -C T@vm note.set 'due for an upgrade'
brine -C T@vm note.get
brine -C T@vm state.single note.present note source=salt://note.txt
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


def note_present(request: Request) -> dict[str, Any]:
    """The state note.present: the note is the text of the file `source`."""
    old = notes.get(request["id"])
    new = request["files"][request["kwargs"]["source"]]["text"]
    if old == new:
        return {"result": True, "changes": {}, "comment": "The note is correct"}
    changes = {"old": old, "new": new}
    if request["test"]:
        return {"result": None, "changes": changes, "comment": "The note would be set"}
    notes[request["id"]] = new
    return {"result": True, "changes": changes, "comment": "The note was set"}


def answer(request: Request) -> dict[str, Any]:
    if "state" in request:
        try:
            return {"return": note_present(request)}
        except KeyError:
            return {"error": "`source` must be a text file on the file server"}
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
