"""Finds the differences between two maps."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from salt._package import lacks
from salt.exceptions import SaltInvocationError

_NONE = "<_null_>"


class DictDiffer:
    """Compares the top level only."""

    def __init__(self, current_dict: Any, past_dict: Any) -> None:
        self.current_dict, self.past_dict = current_dict, past_dict
        self.intersect = set(current_dict) & set(past_dict)

    def added(self) -> set[Any]:
        return set(self.current_dict) - set(self.past_dict)

    def removed(self) -> set[Any]:
        return set(self.past_dict) - set(self.current_dict)

    def changed(self) -> set[Any]:
        return self.intersect - self.unchanged()

    def unchanged(self) -> set[Any]:
        return {key for key in self.intersect if self.current_dict[key] == self.past_dict[key]}


diff = DictDiffer


def deep_diff(old: Any, new: Any, ignore: Any = None) -> dict[str, Any]:
    """Returns `old` and `new` without what they share. An empty side is left out."""

    def own(side: Any, other: Any) -> dict[Any, Any]:
        kept = {}
        for key, value in side.items():
            if key in (ignore or ()) or (key in other and other[key] == value):
                continue
            if isinstance(value, Mapping) and isinstance(other.get(key), Mapping):
                value, theirs = own(value, other[key]), own(other[key], value)
                if not value and not theirs:
                    continue
            kept[key] = copy.deepcopy(value)
        return kept

    return {name: it for name, it in (("old", own(old, new)), ("new", own(new, old))) if it}


class _Change(NamedTuple):
    path: tuple[Any, ...]
    old: Any
    new: Any


def _changes(old: Any, new: Any, path: tuple[Any, ...], only_new: bool) -> Iterator[_Change]:
    for key in new if only_new else {**new, **old}:
        before, after = old.get(key, _NONE), new.get(key, _NONE)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _changes(before, after, (*path, key), only_new)
        elif before != after:
            yield _Change((*path, key), before, after)


def _paths_in(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    for key in value if isinstance(value, dict) else ():
        yield (*path, key)
        yield from _paths_in(value[key], (*path, key))


def _joined(paths: Any, separator: str) -> list[str]:
    return sorted(separator.join(map(str, path)) for path in paths)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    return "nothing" if value == _NONE else f"'{value}'" if isinstance(value, str) else str(value)


class RecursiveDictDiffer:
    """Compares at every depth. `NONE_VALUE` stands for a missing key."""

    NONE_VALUE = _NONE

    def __init__(
        self,
        past_dict: Any,
        current_dict: Any,
        ignore_missing_keys: bool = True,
        list_dict_matchers: object = None,
    ) -> None:
        if list_dict_matchers:
            raise SaltInvocationError(lacks("list_dict_matchers in dictdiffer"))
        self.past_dict, self.current_dict = past_dict, current_dict
        self.ignore_unset_values = True
        self._changes = list(_changes(past_dict, current_dict, (), ignore_missing_keys))
        self.diffs = self._tree(lambda it: {"new": it.new, "old": it.old})
        self.old_values = self._tree(lambda it: it.old)
        self.new_values = self._tree(lambda it: it.new)

    def _tree(self, leaf: Any) -> dict[Any, Any]:
        tree: dict[Any, Any] = {}
        for change in self._changes:
            parent = tree
            for key in change.path[:-1]:
                parent = parent.setdefault(key, {})
            parent[change.path[-1]] = leaf(change)
        return tree

    @staticmethod
    def _gained(changes: Any, is_deep: bool) -> Iterator[tuple[Any, ...]]:
        for path, before, after in changes:
            if before == _NONE:
                yield path
            if is_deep or before != _NONE:
                yield from _paths_in(after, path)

    def added(self, include_nested: bool = False, separator: str = ".") -> list[str]:
        return _joined(self._gained(self._changes, include_nested), separator)

    def removed(self, include_nested: bool = False, separator: str = ".") -> list[str]:
        reverse = [(path, new, old) for path, old, new in self._changes]
        return _joined(self._gained(reverse, include_nested), separator)

    def changed(self, separator: str = ".") -> list[str]:
        changes = [it for it in self._changes if not isinstance(it.new, dict)]
        if self.ignore_unset_values:
            changes = [it for it in changes if _NONE not in (it.old, it.new)]
        return _joined((it.path for it in changes), separator)

    def unchanged(self, separator: str = ".") -> list[str]:
        def same(current: Any, changes: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
            for key in current:
                if key not in changes:
                    yield (*path, key)
                elif changes[key]:
                    yield from same(current[key], changes[key], (*path, key))

        return _joined(same(self.current_dict, self._tree(lambda _: None), ()), separator)

    @property
    def changes_str(self) -> str:
        def lines(tree: dict[Any, Any], indent: str) -> Iterator[str]:
            for key in sorted(tree):
                if isinstance(tree[key], dict):
                    yield f"{indent}{key}:"
                    yield from lines(tree[key], indent + "  ")
                else:
                    yield f"{indent}{key} {tree[key]}"

        return "\n".join(
            lines(self._tree(lambda it: f"from {_shown(it.old)} to {_shown(it.new)}"), "")
        )


recursive_diff = RecursiveDictDiffer
