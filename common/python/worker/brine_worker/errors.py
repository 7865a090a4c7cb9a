"""Describes an exception for the user: its place in the tree, its traceback and the way out."""

from __future__ import annotations

import os
import sys
import traceback
from typing import Any

from brine_worker.values import NotData

_WORKER = os.path.dirname(__file__) + os.sep
SHIM = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "shim")
_MAX_FRAMES = 40
_MAX_MESSAGE = 64 << 10


class Absent(Exception):
    """There is no such function. `reason` says why a module that might have it did not load."""

    def __init__(self, reason: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason


class Refused(Exception):
    """A failure that the worker found itself, and that has no traceback."""

    def __init__(self, message: str, function: object = None) -> None:
        """`function` is the one at fault."""
        super().__init__(message)
        self.code = getattr(getattr(function, "__wrapped__", function), "__code__", None)


def describe(error: BaseException, root: str | None, script: str | None = None) -> dict[str, Any]:
    """The fields of Brine's `Failure`. The tree's files are those under `root`, and `script`."""
    frames = _frames(error)
    places = [(frame.filename, frame.lineno) for frame in frames]
    lines = traceback.StackSummary.from_list(frames[-_MAX_FRAMES:]).format()
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        lines += traceback.format_exception_only(type(error), error)[:-1]
    if isinstance(error, Refused) and error.code:
        places.append((error.code.co_filename, error.code.co_firstlineno))
    own = [it for it in places if it[0] == script or root and it[0].startswith(root)]

    def clean(text: str) -> str:
        text = text.replace(root + os.sep, "") if root else text
        return text.replace(SHIM + os.sep, "").encode(errors="backslashreplace").decode()

    return {
        "exception": None if isinstance(error, (Refused, NotData)) else type(error).__name__,
        "message": clean(_message(error))[:_MAX_MESSAGE],
        "place": clean("{}, line {}".format(*(own or places)[-1])) if places else None,
        "traceback": clean("Traceback (most recent call last):\n" + "".join(lines))
        if lines
        else "",
    }


def as_text(error: BaseException, root: str | None) -> str:
    failure = describe(error, root)
    summary = ": ".join(filter(None, (failure[key] for key in ("place", "exception", "message"))))
    return f"{summary}\n{failure['traceback']}".rstrip()


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [it for it in frames if not it.filename.startswith((_WORKER, "<frozen importlib"))]


def _message(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"the code called exit({error.code!r})"
    if isinstance(error, SyntaxError):
        return str(error.msg)
    try:
        text = str(error)
    except Exception:
        return "its message cannot be shown"
    if isinstance(error, KeyError) and isinstance(error.__cause__, Absent):
        reason = error.__cause__.reason
        return f"{text} is not available" + (f": {reason}" if reason else "")
    if isinstance(error, ImportError) and error.name:
        return text + _way_out(error, error.name)
    return text


def _way_out(error: ImportError, name: str) -> str:
    package = name.partition(".")[0]
    otherwise = "or set `python` to a Python that has it"
    if package == "salt" and SHIM in sys.path:
        return (
            ". Brine's own `salt` package has only the common parts of Salt. Install Salt with"
            f" `{sys.executable} -m pip install salt`, {otherwise}"
        )
    if isinstance(error, ModuleNotFoundError) and package != "salt":
        return (
            f". Install the package that provides {package} with `{sys.executable} -m pip install`"
            f" or the system's package manager, {otherwise}"
        )
    return ""
