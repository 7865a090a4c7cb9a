"""`salt.utils.data.recursive_diff`."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from salt.utils.data import is_iter


def recursive_diff(
    old: Any,
    new: Any,
    ignore_keys: Any = None,
    ignore_order: bool = False,
    ignore_missing_keys: bool = False,
) -> dict[str, Any]:
    """Returns `old` and `new` without what they share, or nothing if they are equal."""

    def diff(before: Any, after: Any) -> dict[str, Any]:
        return recursive_diff(before, after, ignore_keys, ignore_order, ignore_missing_keys)

    def strip(places: Any) -> None:
        for place in places:
            inner = diff(left[place], right[place])
            if inner:
                left[place], right[place] = inner["old"], inner["new"]
            else:
                del left[place], right[place]

    left, right = copy.deepcopy(old), copy.deepcopy(new)
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        if not ignore_order and isinstance(old, OrderedDict) and isinstance(new, OrderedDict):
            shared, dropped = [a for a, b in zip(old, new) if a == b], []
        else:
            shared = [key for key in old if key in new]
            dropped = [key for key in old if ignore_missing_keys and key not in new]
        for key in (*dropped, *(ignore_keys or ())):
            left.pop(key, None)
            right.pop(key, None)
        strip([key for key in shared if key in left])
    elif isinstance(old, set) and isinstance(new, set):
        left, right = old - new, new - old
    elif is_iter(old) and is_iter(new):
        left, right = list(left), list(right)
        if ignore_order:
            for member in list(left):
                twin = next((at for at, it in enumerate(right) if not diff(member, it)), None)
                if twin is not None:
                    left.remove(member)
                    del right[twin]
        else:
            strip(reversed(range(min(len(left), len(right)))))
        left, right = type(old)(left), type(new)(right)
    else:
        return {} if old == new else {"old": left, "new": right}
    return {"old": left, "new": right} if left or right else {}
