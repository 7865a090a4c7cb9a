"""Works with the results of states."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def gen_tag(low: Mapping[str, Any]) -> str:
    """Returns a state's key in `__running__`."""
    return "_|-".join(str(low[part]) for part in ("state", "__id__", "name", "fun"))


def merge_subreturn(original_return: Any, sub_return: Any, subkey: str | None = None) -> Any:
    """Adds the failure, comment and changes of a state that another one called."""
    if sub_return["result"] is False:
        original_return["result"] = False
    old, new = original_return.get("comment", []), sub_return["comment"]
    lines = new if isinstance(new, list) else [new]
    is_list = isinstance(old, list)
    original_return["comment"] = old + lines if is_list else "\n".join([old] * bool(old) + lines)
    if changes := sub_return["changes"]:
        original_return.setdefault("changes", {})[subkey or sub_return["name"]] = changes
    return original_return
