"""Maps and lists that are fetched from Brine when they are first used."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, MutableMapping, Sequence


class _Lazy:
    def __init__(self, value: Callable[[], Any]) -> None:
        self.value = value

    def __getitem__(self, key: Any) -> Any:
        return self.value()[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self.value()

    def __len__(self) -> int:
        return len(self.value())

    def __eq__(self, other: object) -> bool:
        return bool(self.value() == other)

    def __repr__(self) -> str:
        return repr(self.value())

    def copy(self) -> Any:
        return self.value().copy()

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.value(), memo)


class LazyList(_Lazy, Sequence[Any]):
    pass


class LazyMap(_Lazy, MutableMapping[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        self.value()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.value()[key]
