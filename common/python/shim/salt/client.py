"""Runs jobs from a runner, and functions on this host."""

from __future__ import annotations

from typing import Any

from brine_worker import session
from brine_worker.clients import LocalClient, get_local_client

__all__ = ["Caller", "LocalClient", "get_local_client"]


class Caller:
    def __init__(self, c_path: str | None = None, mopts: object = None) -> None:
        """The settings are always those in use."""

    def cmd(self, fun: str, *args: Any, **kwargs: Any) -> Any:
        return session.current().functions("modules")[fun](*args, **kwargs)
