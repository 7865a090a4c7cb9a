#!/usr/bin/env python3
"""Takes a server out of HAProxy, or puts it back. Usage: set_state.py drain|ready SERVER"""

import csv
import re
import socket
import sys
import time
from pathlib import Path

DRAIN_SECONDS = 60


def ask(command: str) -> str:
    with socket.socket(socket.AF_UNIX) as admin:
        admin.connect(str(Path(__file__).with_name("admin.sock")))
        admin.sendall(f"{command}\n".encode())
        return admin.makefile().read().strip()


def has_requests(server: str) -> bool:
    rows = csv.DictReader(ask("show stat app 4 -1").splitlines())
    return any(row["svname"] == server and row["scur"] != "0" for row in rows)


def main() -> None:
    state, server = sys.argv[1:]
    if not re.fullmatch(r"[\w.-]+", server):
        sys.exit(f"{server!r} is not the name of a server")
    if error := ask(f"set server app/{server} state {state}"):
        sys.exit(error)
    deadline = time.monotonic() + DRAIN_SECONDS
    while state == "drain" and has_requests(server):
        if time.monotonic() > deadline:
            sys.exit(f"{server} still has requests")
        time.sleep(0.05)


main()
