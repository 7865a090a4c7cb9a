#!/usr/bin/env python3
"""Stands in for the agent on a host that misbehaves as the first argument of its call says."""

import json
import os
import struct
import sys
import time
from pathlib import Path
from typing import Any


def send(message: object) -> None:
    text = json.dumps(message, separators=(",", ":")).encode()
    sys.stdout.buffer.write(struct.pack("<II", len(text), 0) + text)
    sys.stdout.buffer.flush()


def receive() -> Any:
    length, extra = struct.unpack("<II", sys.stdin.buffer.read(8))
    return json.loads(sys.stdin.buffer.read(length + extra)[:length])


def ask(question: object) -> Any:
    send({"Question": question})
    return receive()["Answer"]


def done(value: object) -> None:
    send({"Done": {"Ok": {"value": value, "retcode": 0}}})


def misbehave(how: str) -> None:
    secret = {"environment": "base", "path": "secret"}
    if how == "asks":
        questions = [
            {"Files": [secret]},
            {"Piece": {"url": secret, "offset": 0}},
            {"Entries": {"environment": "base", "path": ""}},
            {"List": "base"},
            {"Pillar": {"environment": "other"}},
            {"Event": {"name": "x", "result": 1}},
        ]
        done([ask(question) for question in questions])
    elif how == "large":
        done([0] * 600_000)
    elif how == "silent":
        time.sleep(20)
    while how == "repeats":
        ask("Environments")
    while how == "floods":
        send("Alive")


if sys.argv[1] == "--agent":
    receive()
    done(json.loads(Path(os.environ["HOME"], "identity").read_text()))
    receive()
    done(None)
    misbehave(receive()["Order"]["Call"]["args"][0]["value"])
