"""Keeps the tree's code from changing the host during `state.check`.

A check renders files that were meant for other hosts. This guards against accidents only: code can
get around it, for example through an extension module.
"""

from __future__ import annotations

import os
import re
import sys
from types import FrameType
from typing import Any

from brine_worker import host

# Python's audit events for what may change this host or another.
_CHANGES = re.compile(
    r"os\.(chmod|chown|exec|fork|forkpty|kill|killpg|link|mkdir|posix_spawn|remove|removexattr)"
    r"|os\.(rename|rmdir|setxattr|spawn|symlink|system|truncate|utime)"
    r"|socket\.(bind|connect|sendmsg|sendto|sethostname)"
    r"|ctypes\.dlsym|sqlite3\.connect|subprocess\.Popen"
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def enforce(root: str | None) -> None:
    """Lasts until the process ends. `root` holds the tree's modules."""

    def refuse_changes(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = args
            if not flags & _WRITING or isinstance(path, int) or path == os.devnull:
                return
            event = "open for writing"
        elif not _CHANGES.fullmatch(event):
            return
        if not _is_importing_library(sys._getframe(1), root):
            host.request("withhold", f"Python's {event}")
            raise PermissionError(f"state.check does not allow {event}")

    sys.addaudithook(refuse_changes)


def _is_importing_library(frame: FrameType | None, root: str | None) -> bool:
    """An import caches bytecode, and some libraries probe the host as they load."""
    while frame:
        file = frame.f_code.co_filename
        if file.startswith("<frozen importlib"):
            return True
        if root and file.startswith(root):
            return False
        frame = frame.f_back
    return False
