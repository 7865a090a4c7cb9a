"""Joins paths and finds programs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from os import readlink
from os.path import islink
from typing import Any

from salt.exceptions import CommandNotFoundError
from salt.utils.stringutils import to_str

__all__ = ["check_or_die", "expand", "islink", "join", "os_walk", "readlink", "which", "which_bin"]

_ALWAYS_SEARCHED = "/sbin:/bin:/usr/sbin:/usr/bin:/usr/local/sbin:/usr/local/bin"


def which(exe: str | None = None) -> str | None:
    if not exe:
        return None
    directories = f"{os.environ.get('PATH', '')}:{_ALWAYS_SEARCHED}".split(":")
    for path in (exe, *(join(os.path.expandvars(it), exe) for it in directories)):
        if os.access(path, os.X_OK) and os.path.isfile(path):
            return path
    return None


def which_bin(exes: object) -> str | None:
    """Returns the first of several programs that exists."""
    names = [exes] if isinstance(exes, str) else exes
    return next(filter(None, map(which, names)), None) if isinstance(names, Iterable) else None


def check_or_die(command: str | None) -> None:
    if which(command) is None:
        raise CommandNotFoundError(f"there is no program {command!r} in PATH")


def join(*parts: str | bytes, use_posixpath: bool = False) -> str:
    """Unlike in `os.path.join`, a later part that starts with a slash does not start afresh."""
    if not parts:
        return ""
    first, *rest = (os.path.normpath(to_str(part)) for part in parts)
    return os.path.normpath(os.path.join(first, *(part.lstrip("/") for part in rest)))


def os_walk(top: str | bytes, *args: Any, **kwargs: Any) -> Iterator[Any]:
    return os.walk(to_str(top), *args, **kwargs)


def expand(path: str) -> str:
    return os.path.realpath(os.path.expandvars(os.path.expanduser(path)))
