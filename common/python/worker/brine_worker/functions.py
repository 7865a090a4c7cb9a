"""The map of names to functions that modules know as `__salt__`, `__states__` or `__utils__`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, MutableMapping

from brine_worker.errors import Absent


class Functions(MutableMapping[str, Any]):
    def __init__(
        self, find: Callable[[str], Callable[..., Any]], names: Callable[[], Iterable[str]]
    ) -> None:
        """`find` raises `Absent`."""
        self._find = find
        self._names = names
        self._assigned: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self._assigned:
            return self._assigned[name]
        if not isinstance(name, str) or "." not in name:
            raise KeyError(name)
        try:
            return self._find(name)
        except Absent as absent:
            raise KeyError(name) from absent

    def __setitem__(self, name: str, function: Any) -> None:
        self._assigned[name] = function

    def __delitem__(self, name: str) -> None:
        del self._assigned[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._assigned, *self._names()}))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __bool__(self) -> bool:
        """Counting would load every module."""
        return True

    def __getattr__(self, module: str) -> _ModuleFunctions:
        if module.startswith("_"):
            raise AttributeError(module)
        return _ModuleFunctions(self, module)

    def __deepcopy__(self, memo: dict[int, Any]) -> Functions:
        return self

    def value(self) -> Functions:
        return self

    def missing_fun_string(self, name: str) -> str:
        try:
            self._find(name)
        except Absent as absent:
            if absent.reason:
                return f"'{name}' is not available: {absent.reason}"
        return f"'{name}' is not available."


class _ModuleFunctions:
    """The `test` of `__salt__.test.ping()`."""

    def __init__(self, functions: Functions, module: str) -> None:
        self._functions = functions
        self._module = module

    def __getattr__(self, function: str) -> Any:
        if function.startswith("_"):
            raise AttributeError(function)
        name = f"{self._module}.{function}"
        if name not in self._functions:
            raise AttributeError(self._functions.missing_fun_string(name))
        return self._functions[name]
