"""Tells which system this is."""

from __future__ import annotations

import os
import sys
from typing import Callable


def _is(prefix: str) -> Callable[[], bool]:
    return lambda: sys.platform.startswith(prefix)


is_aix = _is("aix")
is_darwin = _is("darwin")
is_freebsd = _is("freebsd")
is_linux = _is("linux")
is_netbsd = _is("netbsd")
is_openbsd = _is("openbsd")
is_sunos = _is("sunos")
is_windows = _is("win")


def is_smartos() -> bool:
    return is_sunos() and os.uname().version.startswith("joyent_")


def is_junos() -> bool:
    return is_freebsd() and os.uname().release.startswith("JNPR")


def is_aarch64() -> bool:
    return os.uname().machine in ("aarch64", "arm64")


def is_proxy() -> bool:
    """Custom code never runs in a proxy minion."""
    return False
