"""The connection to Brine: one JSON map on each line.

Requests nest like calls. While the worker handles a request it may ask Brine a question, and before
Brine answers it may send another request.
"""

from __future__ import annotations

import faulthandler
import os
import sys
import threading
from collections.abc import Callable
from os import _exit
from typing import Any, Dict, NoReturn

from brine_worker import values

Message = Dict[str, Any]

# The frames that a question needs. Running out of them midway would leave its answer unread.
_FRAMES = 100


def message(**fields: bytes | bytearray) -> bytes:
    """Builds a line from values that are already encoded."""
    entries = (b'"%s":%s' % (name.encode(), value) for name, value in fields.items())
    return b"{%s}\n" % b",".join(entries)


def exit_with_stack(status: int) -> NoReturn:
    """Ends the process. Brine reads from the output where that happened."""
    faulthandler.dump_traceback(2, all_threads=False)
    _exit(status)


class Channel:
    def __init__(self, descriptor: int, handle: Callable[[Message], bytes]) -> None:
        """`handle` returns the reply to a request, and must not raise."""
        self._descriptor = descriptor
        self._reader = os.fdopen(descriptor, "rb", closefd=False)
        self._handle = handle
        self._writing = threading.RLock()
        # The lock of the innermost request, which a thread holds while it waits for an answer.
        self._turn: threading.Lock | None = None
        self.is_forked = False
        os.register_at_fork(after_in_child=self._leave)

    def _leave(self) -> None:
        if not self.is_forked:
            self.is_forked = True
            os.close(self._descriptor)

    def serve_forever(self) -> NoReturn:
        while True:
            self._serve(self._receive())

    def send(self, line: bytes) -> None:
        with self._writing:
            rest = memoryview(line)
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]

    def ask(self, line: bytes) -> Message:
        if self.is_forked:
            raise RuntimeError("a forked process cannot call Brine; use a thread")
        while True:
            turn = self._turn
            if turn is None:
                raise RuntimeError("Brine cannot be called after the function has returned")
            with turn:
                if turn is self._turn:
                    return self._exchange(line)

    def _exchange(self, line: bytes) -> Message:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _FRAMES)
        try:
            self.send(line)
            while "request" in (received := self._receive()):
                self._serve(received)
        except BaseException:
            # A signal handler raised it. The answer would be taken for that of the next question.
            exit_with_stack(1)
        sys.setrecursionlimit(limit)
        return received

    def _receive(self) -> Message:
        line = self._reader.readline()
        if not line.endswith(b"\n"):
            _exit(0)
        received: Message = values.decode(line)
        return received

    def _serve(self, request: Message) -> None:
        outer = self._turn
        turn = self._turn = threading.Lock()
        reply = self._handle(request)
        if self.is_forked:
            _exit(0)
        with turn:
            self._turn = outer
            self.send(reply)
