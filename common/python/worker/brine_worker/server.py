"""Sets the process up, and serves one session after another."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib.util
import os
import signal
import site
import sys
from os import _exit
from typing import NoReturn

from brine_worker import errors, host, logs, process, requests, session, values
from brine_worker.channel import Channel, Message, exit_with_stack, message

# The time that finalizers have at the end of a session, when nothing else would end the worker.
_CLEANUP_SECONDS = 5


class Server:
    def __init__(self, descriptor: int) -> None:
        self.channel = Channel(descriptor, self._handle)
        self._log_handler = logs.Handler(self.channel)
        self._snapshot = process.Snapshot()
        self._reloads = 0
        self._is_reusable = True
        self._root: str | None = None
        host.connect(self.channel)

    def _handle(self, request: Message) -> bytes:
        if request["request"] == "end":
            return self._end()
        try:
            if "begin" in request:
                self._begin(request["begin"])
                if request["request"] == "index":
                    return requests.index(session.current(), request)
                self._reloads = request["reloads"]
                if request["is_read_only"]:
                    self._is_reusable = False
                    importlib.import_module("brine_worker.read_only").enforce(self._root)
            if request["reloads"] != self._reloads:
                self._reloads = request["reloads"]
                session.current().reload()
            host.follow(request)
            return requests.HANDLERS[request["request"]](session.current(), request)
        except errors.Absent as absent:
            return message(absent=values.encode(absent.reason))
        except BaseException as error:
            failure = errors.describe(error, self._root, request.get("path"))
            return message(failure=values.encode(failure))

    def _begin(self, settings: Message) -> None:
        self._root = settings["root"]
        session.Session(self._root)
        # Each session has a process group, so that killing it spares what earlier ones started.
        os.setpgid(0, settings["group"])
        self._log_handler.install(settings["log_level"])
        with contextlib.suppress(OSError):
            os.chdir(settings["directory"])

    def _end(self) -> bytes:
        """Exits unless the process can serve another session."""
        signal.alarm(_CLEANUP_SECONDS)
        with contextlib.suppress(BaseException):
            session.current().close()
            if self._is_reusable and self._snapshot.restore():
                signal.alarm(0)
                return message(value=b"null")
        _exit(0)

    def exit(self, status: int) -> NoReturn:
        """Replaces `os._exit`, which would leave no trace of its caller."""
        if self.channel.is_forked:
            _exit(status)
        exit_with_stack(status)


def _import_paths() -> list[str]:
    """The directories that change when a package is installed."""
    own = os.path.dirname(errors.SHIM)
    paths = [sys.executable, *sys.path, *site.getsitepackages(), site.getusersitepackages()]
    return sorted({path for path in paths if path and not path.startswith(own)})


def main() -> NoReturn:
    # Brine's socket is the standard input. Custom code and its children get an empty one.
    descriptor = os.dup(0)
    with open(os.devnull, "rb") as empty:
        os.dup2(empty.fileno(), 0)
    sys.stdin = os.fdopen(0, closefd=False)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    faulthandler.enable(2, all_threads=False)
    faulthandler.register(signal.SIGUSR2, 2, all_threads=False)

    salt = importlib.util.find_spec("salt")
    has_salt = bool(salt and salt.origin)
    if has_salt:
        from brine_worker.salt_loader import isolation

        isolation.isolate(sys.argv[1])
    else:
        sys.path.append(errors.SHIM)
    server = Server(descriptor)
    os._exit = server.exit
    hello = {"has_salt": has_salt, "paths": _import_paths()}
    server.channel.send(message(value=values.encode(hello)))
    server.channel.serve_forever()
