"""Merges maps, and sets values at a path of keys."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, Callable

from salt._package import lacks
from salt.exceptions import SaltInvocationError


def update(
    dest: Any,
    upd: Any,
    recursive_update: bool = True,
    merge_lists: bool = False,
    strict: bool = False,
) -> Any:
    """Changes and returns `dest`. With `merge_lists`, a list gains the members that it lacks."""
    if not all(isinstance(it, Mapping) for it in (dest, upd)):
        raise TypeError("dictupdate.update needs two maps")
    for key, value in list(upd.items()):
        old = dest.get(key) if recursive_update else None
        if isinstance(old, Mapping) and isinstance(value, Mapping):
            value = update(old, value, merge_lists=merge_lists)
        elif merge_lists and isinstance(old, list):
            if isinstance(value, list):
                value = copy.deepcopy(old) + [it for it in value if it not in old]
            elif strict and isinstance(value, Mapping):
                raise TypeError(f"a map cannot be merged into the list at {key!r}")
        dest[key] = value
    return dest


def merge_recurse(obj_a: Any, obj_b: Any, merge_lists: bool = False) -> Any:
    return update(copy.deepcopy(obj_a), obj_b, merge_lists=merge_lists)


def merge_list(obj_a: Any, obj_b: Any) -> dict[Any, Any]:
    return {key: [it, obj_b[key]] if key in obj_b else it for key, it in obj_a.items()}


def merge_overwrite(obj_a: Any, obj_b: Any, merge_lists: bool = False) -> Any:
    """As in Salt, this also changes the shared keys in `obj_a`."""
    obj_a.update({key: it for key, it in obj_b.items() if key in obj_a})
    return merge_recurse(obj_a, obj_b, merge_lists)


def merge(
    obj_a: Any,
    obj_b: Any,
    strategy: str = "smart",
    renderer: str = "yaml",
    merge_lists: bool = False,
) -> Any:
    if strategy == "aggregate" or (strategy == "smart" and "yamlex" in renderer):
        raise SaltInvocationError(lacks("merge strategy `aggregate`"))
    if strategy == "list":
        return merge_list(obj_a, obj_b)
    if strategy == "overwrite":
        return merge_overwrite(obj_a, obj_b, merge_lists)
    return merge_recurse(obj_a, obj_b, merge_lists and strategy in ("smart", "recurse"))


def _descend(mapping: Any, steps: list[str], is_ordered: bool) -> Any:
    for step in steps:
        if not isinstance(mapping.get(step), dict):
            mapping[step] = OrderedDict() if is_ordered else {}
        mapping = mapping[step]
    return mapping


def ensure_dict_key(
    in_dict: Any, keys: str, delimiter: str = ":", ordered_dict: bool = False
) -> Any:
    _descend(in_dict, keys.split(delimiter), ordered_dict)
    return in_dict


def set_dict_key_value(
    in_dict: Any, keys: str, value: Any, delimiter: str = ":", ordered_dict: bool = False
) -> Any:
    *steps, last = keys.split(delimiter)
    _descend(in_dict, steps, ordered_dict)[last] = value
    return in_dict


def _calling(method: str) -> Callable[..., Any]:
    def change(
        in_dict: Any, keys: str, value: Any, delimiter: str = ":", ordered_dict: bool = False
    ) -> Any:
        *steps, last = keys.split(delimiter)
        parent = _descend(in_dict, steps, ordered_dict)
        if parent.get(last) is None:
            parent[last] = [] if method != "update" else OrderedDict() if ordered_dict else {}
        try:
            getattr(parent[last], method)(value)
        except (AttributeError, TypeError, ValueError) as error:
            raise SaltInvocationError(f"cannot {method} the value at {keys}: {error}") from None
        return in_dict

    return change


update_dict_key_value = _calling("update")
append_dict_key_value = _calling("append")
extend_dict_key_value = _calling("extend")
