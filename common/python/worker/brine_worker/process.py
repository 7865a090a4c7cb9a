"""The state of the process, which one session must not pass on to the next."""

from __future__ import annotations

import gc
import os
import signal
import sys

_MAX_RESIDENT_BYTES = 256 << 20
_SYS_ATTRIBUTES = ("stdin", "stdout", "stderr", "excepthook")
_SIGNALS = ("ALRM", "CHLD", "HUP", "INT", "PIPE", "TERM", "USR1", "USR2")


class Snapshot:
    def __init__(self) -> None:
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._environment = dict(os.environb)
        self._path = list(sys.path)
        self._recursion_limit = sys.getrecursionlimit()
        self._attributes = {name: getattr(sys, name) for name in _SYS_ATTRIBUTES}
        self._fixed = _fixed_state()
        self._descriptors = _descriptors()

    def restore(self) -> bool:
        """Returns whether the process is fit for another session."""
        os.umask(self._umask)
        # An idle worker must not keep a file system busy.
        os.chdir("/")
        if os.environb != self._environment:
            os.environb.clear()
            os.environb.update(self._environment)
        sys.path[:] = self._path
        sys.setrecursionlimit(self._recursion_limit)
        for name, value in self._attributes.items():
            setattr(sys, name, value)
        if "socket" in sys.modules:
            sys.modules["socket"].setdefaulttimeout(None)
        if _descriptors() != self._descriptors:
            # A module's globals refer to each other, so only a collection closes their files.
            gc.collect()
        return (
            self._descriptors is not None
            and _descriptors() == self._descriptors
            and _fixed_state() == self._fixed
            and not any(stream.closed for stream in (sys.stdin, sys.stdout, sys.stderr))
            and _resident_bytes() <= _MAX_RESIDENT_BYTES
            and not _has_children()
        )


def _fixed_state() -> tuple[object, ...]:
    """What is not restored, so that a change ends the worker."""
    return (
        len(sys._current_frames()),
        os.getresuid(),
        os.getresgid(),
        os.getgroups(),
        os.getsid(0),
        os.getpriority(os.PRIO_PROCESS, 0),
        [signal.getsignal(getattr(signal, "SIG" + name)) for name in _SIGNALS],
    )


def _descriptors() -> set[str] | None:
    try:
        return set(os.listdir("/proc/self/fd"))
    except OSError:
        return None


def _resident_bytes() -> int:
    with open("/proc/self/statm", "rb") as sizes:
        return int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _has_children() -> bool:
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True
