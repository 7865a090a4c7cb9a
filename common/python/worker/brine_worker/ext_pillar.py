"""Calls an `ext_pillar` module as Salt does."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Iterator
from typing import Any

from brine_worker import host, session

# Salt's modules that ask whether the minion is in a nodegroup.
_USE_NODEGROUPS = ("file_tree", "nodegroups")


def call(name: str, minion_id: str, arguments: Any) -> list[Any]:
    """Returns the module's data, and the earlier pillar if the module has changed it in place."""
    current = session.current()
    function = current.functions("pillar")[f"{name}.ext_pillar"]
    pillar = host.pillar()
    before = copy.deepcopy(pillar)
    with contextlib.ExitStack() as stack:
        if current.has_salt and name in _USE_NODEGROUPS:
            stack.enter_context(_own_nodegroups())
        if isinstance(arguments, dict):
            data = function(minion_id, pillar, **arguments)
        elif isinstance(arguments, list):
            data = function(minion_id, pillar, *arguments)
        else:
            data = function(minion_id, pillar, arguments)
    return [data, None if pillar == before else pillar]


class _Nodegroups:
    """Replaces `CkMinions`, which would find no minion in Salt's own keys and cache."""

    def __init__(self, opts: object) -> None:
        pass

    def check_minions(self, definition: object, *_: object, **__: object) -> dict[str, list[str]]:
        """The minion whose pillar is compiled, if the group with this definition has it."""
        opts = host.opts()
        name = next(name for name, it in opts["nodegroups"].items() if it == definition)
        matches = host.call("match.compound", [f"N@{name}"])
        return {"minions": [opts["id"]] if matches else [], "missing": []}


@contextlib.contextmanager
def _own_nodegroups() -> Iterator[None]:
    # Modules import the class itself, so it is its methods that are replaced.
    checker = importlib.import_module("salt.utils.minions").CkMinions
    originals = {name: getattr(checker, name) for name in ("__init__", "check_minions")}
    for name in originals:
        setattr(checker, name, getattr(_Nodegroups, name))
    try:
        yield
    finally:
        for name, method in originals.items():
            setattr(checker, name, method)
