#!/usr/bin/env python3
"""Stops the running server, and serves release.json in the background. Usage: server.py HOST:PORT"""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HERE = Path(__file__).parent
RELEASE = json.loads((HERE / "release.json").read_text())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        time.sleep(0.02)
        body = RELEASE["body"].encode()
        self.send_response(RELEASE["status"])
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def stop(pid_file: Path, address: tuple[str, int]) -> None:
    with contextlib.suppress(FileNotFoundError, ConnectionError):
        pid = int(pid_file.read_text())
        # A server that has already gone may have left its pid to another process.
        socket.create_connection(address).close()
        os.kill(pid, signal.SIGTERM)
        while True:
            time.sleep(0.05)
            socket.create_connection(address).close()


def main() -> None:
    host, port = sys.argv[1].rsplit(":", 1)
    address, pid_file = (host, int(port)), HERE / "pid"
    stop(pid_file, address)
    server = ThreadingHTTPServer(address, Handler)
    if pid := os.fork():
        pid_file.write_text(str(pid))
        return
    os.setsid()
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    server.serve_forever()


main()
