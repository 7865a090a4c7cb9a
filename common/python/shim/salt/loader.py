"""The functions and grains of the running job, for code that would load its own."""

from __future__ import annotations

import copy
from typing import Any

from brine_worker import host, session


def minion_mods(opts: object, *_args: Any, **_kwargs: Any) -> Any:
    return session.current().functions("modules")


def utils(opts: object, *_args: Any, **_kwargs: Any) -> Any:
    return session.current().functions("utils")


def grains(opts: object, *_args: Any, **_kwargs: Any) -> dict[str, Any]:
    return copy.deepcopy(host.grains())
