"""Looks into, converts and compares nested data."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Callable, MutableMapping

from salt.utils.stringutils import to_bytes
from salt.utils.stringutils import to_str as _to_str

_MOVED = {"recursive_diff": "salt.utils._diff.recursive_diff"}
_MISSING: Any = object()


def _change_case(data: Any, method: str, keeps_class: bool) -> Any:
    if hasattr(data, method):
        return getattr(data, method)()
    build: Any = type(data)
    if isinstance(data, Mapping):
        pairs = _change_case(list(data.items()), method, keeps_class)
        return build(pairs) if keeps_class else dict(pairs)
    if isinstance(data, Sequence):
        return build(_change_case(member, method, keeps_class) for member in data)
    return data


def to_lowercase(data: Any, preserve_dict_class: bool = False) -> Any:
    return _change_case(data, "lower", preserve_dict_class)


def to_uppercase(data: Any, preserve_dict_class: bool = False) -> Any:
    return _change_case(data, "upper", preserve_dict_class)


class CaseInsensitiveDict(MutableMapping[Any, Any]):
    """Keeps each key as it was last written."""

    def __init__(self, init: Any = None, **kwargs: Any) -> None:
        self._entries: dict[Any, tuple[Any, Any]] = {}
        self.update(init or (), **kwargs)

    def __getitem__(self, key: Any) -> Any:
        _, value = self._entries[to_lowercase(key)]
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        self._entries[to_lowercase(key)] = key, value

    def __delitem__(self, key: Any) -> None:
        self._entries.pop(to_lowercase(key))

    def __iter__(self) -> Iterator[Any]:
        return iter(dict(self._entries.values()))

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return False
        return dict(self.items_lower()) == {to_lowercase(key): other[key] for key in other}

    def __repr__(self) -> str:
        return repr(dict(self))

    def items_lower(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._entries, self.values())

    def copy(self) -> CaseInsensitiveDict:
        return CaseInsensitiveDict(self)


def _convert(data: Any, scalar: Callable[[Any], Any], keep: bool, keeps_tuples: bool) -> Any:
    def visit(value: Any, parents: tuple[int, ...]) -> Any:
        if id(value) in parents:
            return None
        parents += (id(value),)
        if isinstance(value, Mapping):
            return {visit(key, parents): visit(it, parents) for key, it in value.items()}
        if isinstance(value, (list, tuple)):
            members = [visit(it, parents) for it in value]
            return tuple(members) if keeps_tuples and isinstance(value, tuple) else members
        with suppress((TypeError, UnicodeError) if keep else TypeError):  # type: ignore[arg-type]
            return scalar(value)
        return value

    return visit(data, ())


def decode(
    data: Any,
    encoding: Any = None,
    errors: str = "strict",
    keep: bool = False,
    normalize: bool = False,
    preserve_dict_class: bool = False,
    preserve_tuples: bool = False,
    to_str: bool = False,
) -> Any:
    """Turns bytes and times into text at any depth. `keep` leaves bytes that are not text."""

    def scalar(value: object) -> str:
        if isinstance(value, datetime.datetime):
            return value.isoformat()
        return _to_str(value, encoding, errors, normalize)

    return _convert(data, scalar, keep, preserve_tuples)


def encode(
    data: Any,
    encoding: Any = None,
    errors: str = "strict",
    keep: bool = False,
    preserve_dict_class: bool = False,
    preserve_tuples: bool = False,
) -> Any:
    """Turns text into bytes at any depth."""
    return _convert(data, lambda it: to_bytes(it, encoding, errors), keep, preserve_tuples)


def decode_list(data: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    return decode(list(data), *args, **kwargs)


def encode_list(data: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
    return encode(list(data), *args, **kwargs)


decode_dict, encode_dict = decode, encode


def compare_dicts(old: Any = None, new: Any = None) -> dict[Any, dict[str, Any]]:
    """Returns a state's `changes`, with empty text for a missing side."""
    old, new = old or {}, new or {}
    return {
        key: {"old": old.get(key, ""), "new": new.get(key, "")}
        for key in {**old, **new}
        if old.get(key, _MISSING) != new.get(key, _MISSING)
    }


def compare_lists(old: Any = None, new: Any = None) -> dict[str, list[Any]]:
    sides = {
        "new": [it for it in new if it not in old],
        "old": [it for it in old if it not in new],
    }
    return {name: members for name, members in sides.items() if members}


def exactly_n(iterable: Iterable[object], amount: int = 1) -> bool:
    return sum(map(bool, iterable)) == amount


def exactly_one(iterable: Iterable[object]) -> bool:
    return exactly_n(iterable, 1)


def traverse_dict(data: Any, key: str, default: Any = None, delimiter: str = ":") -> Any:
    with suppress(LookupError, TypeError):
        for step in key.split(delimiter):
            data = data[step]
        return data
    return default


def traverse_dict_and_list(data: Any, key: Any, default: Any = None, delimiter: str = ":") -> Any:
    """In a list, a step is a key of one of its maps, or else an index."""
    steps = key.split(delimiter) if isinstance(key, str) else [key] if isinstance(key, int) else key
    for step in steps:
        data = _in_list(data, step) if isinstance(data, list) else _in_map(data, step)
        if data is _MISSING:
            return default
    return data


def _in_list(members: list[Any], step: Any) -> Any:
    with suppress(ValueError):
        step = int(step)
    for member in members:
        if isinstance(member, dict) and step in member:
            return member[step]
    with suppress(IndexError, TypeError):
        return members[step]
    return _MISSING


def _in_map(mapping: Any, step: Any) -> Any:
    with suppress(KeyError, TypeError):
        with suppress(KeyError):
            return mapping[step]
        from salt.utils.args import yamlify_arg

        # The key may be a number or a boolean.
        return mapping[yamlify_arg(step)]
    return _MISSING


def is_list(value: object) -> bool:
    return isinstance(value, list)


def is_iter(thing: Any, ignore: Any = (str,)) -> bool:
    with suppress(TypeError):
        iter(thing)
        return not isinstance(thing, ignore or ())
    return False


def is_dictlist(data: object) -> bool:
    """Whether this is a list of maps that have one key each."""
    return isinstance(data, list) and all(isinstance(it, dict) and len(it) == 1 for it in data)


def repack_dictlist(
    data: Any,
    strict: bool = False,
    recurse: bool = False,
    key_cb: Callable[[Any], Any] | None = None,
    val_cb: Callable[[Any, Any], Any] | None = None,
) -> dict[Any, Any]:
    """Joins a list of names and one-key maps into one map. Anything else gives an empty one."""
    if isinstance(data, str):
        from salt.utils import yaml

        with suppress(yaml.YAMLError):
            data = yaml.safe_load(data)
    if not isinstance(data, list):
        return {}
    joined = {}
    for member in data:
        if isinstance(member, (str, int, float)):
            key, value = member, None
        elif is_dictlist([member]):
            [(key, value)] = member.items()
            if recurse and is_dictlist(value):
                value = repack_dictlist(value, recurse=True)
            elif strict and is_dictlist(value):
                return {}
            elif val_cb:
                value = val_cb(key, value)
        else:
            return {}
        joined[key_cb(key) if key_cb else key] = value
    return joined


def is_true(value: Any = None) -> bool:
    """A number is true if it is positive, and other text only if it is "true" in any case."""
    for number in (int, float):
        with suppress(TypeError, ValueError):
            return bool(number(value) > 0)
    return value.lower() == "true" if isinstance(value, str) else bool(value)


def sorted_ignorecase(to_sort: Iterable[str]) -> list[str]:
    return sorted(to_sort, key=str.lower)


def stringify(data: Iterable[object]) -> list[str]:
    return list(map(str, data))


def filter_falsey(data: Any, recurse_depth: int | None = None, ignore_types: Any = ()) -> Any:
    """Drops empty members. False and values of `ignore_types` stay."""

    def inner(value: Any) -> Any:
        return filter_falsey(value, recurse_depth - 1, ignore_types) if recurse_depth else value

    def stays(value: Any) -> bool:
        return bool(value) or type(value) in (bool, *ignore_types)

    if isinstance(data, dict):
        return type(data)(it for it in zip(data, map(inner, data.values())) if stays(it[1]))
    return type(data)(filter(stays, map(inner, data))) if is_iter(data) else data
