"""Runs the functions that Brine lacks with the Salt that is installed in this Python.

Nothing here imports Salt until a name is in the index of Salt's files.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterable

from brine_worker.errors import Absent
from brine_worker.salt_loader import isolation, rules
from brine_worker.salt_loader.index import Index

if TYPE_CHECKING:
    from brine_worker.salt_loader.runtime import Runtime
    from brine_worker.session import Session


class SaltLoader:
    """One session's use of Salt's modules."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._indexes: dict[str, Index] = {}
        self._runtime: Runtime | None = None

    def find(self, kind: str, name: str) -> Callable[..., Any]:
        """Returns Salt's function of this name, or raises `Absent`."""
        if not self._index(kind).of_function(name):
            raise Absent(None)
        refusal = rules.refusal(kind, name)
        if refusal:
            raise Absent(refusal)
        return self._started().find(kind, name)

    def declared(self, kind: str, name: str) -> Callable[..., Any] | None:
        """A stand-in for a function that `find` lacks only because its module did not load here."""
        from brine_worker.salt_loader.declared import declaration

        if self._runtime is None or rules.refusal(kind, name):
            return None
        files = self._runtime.loader(kind).refused(name)
        found = (declaration(file, name.partition(".")[2]) for file in files)
        return next(filter(None, found), None)

    def names(self, kind: str, module: str | None) -> Iterable[str]:
        """The functions of one module, or of all, which loads every one."""
        if module and not self._index(kind).of_module(module):
            return []
        return [
            name for name in self._started().names(kind, module) if not rules.refusal(kind, name)
        ]

    def close(self) -> None:
        if self._runtime:
            self._runtime.close()

    def _index(self, kind: str) -> Index:
        if kind not in self._indexes:
            self._indexes[kind] = Index(kind, isolation.root())
        return self._indexes[kind]

    def _started(self) -> Runtime:
        if self._runtime is None:
            from brine_worker.salt_loader.runtime import Runtime

            self._runtime = Runtime(self._session, self._index)
        return self._runtime
