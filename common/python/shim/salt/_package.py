"""Imports submodules at their first use, and explains a name that the package lacks."""

from __future__ import annotations

import importlib
from types import ModuleType

WAY_OUT = "install Salt for this Python, or set `python` to one that has Salt"


def lacks(name: str) -> str:
    return f"Brine's own salt package has no {name}: {WAY_OUT}"


class Module(ModuleType):
    """The class of every module in the package."""

    def __getattr__(self, name: str) -> object:
        full_name = f"{self.__name__}.{name}"
        # Custom code often uses a submodule that only Salt itself had imported.
        if "__path__" in vars(self) and not name.startswith("__"):
            try:
                return importlib.import_module(full_name)
            except ModuleNotFoundError as error:
                if error.name != full_name:
                    raise
        moved = vars(self).get("_MOVED", {}).get(name)
        if moved:
            module, _, attribute = moved.rpartition(".")
            return getattr(importlib.import_module(module), attribute)
        raise AttributeError(lacks(full_name))

    def __setattr__(self, name: str, value: object) -> None:
        # Python sets each submodule on its parent, once it has imported it.
        if type(value) is ModuleType and value.__name__ == f"{self.__name__}.{name}":
            value.__class__ = Module
        super().__setattr__(name, value)
