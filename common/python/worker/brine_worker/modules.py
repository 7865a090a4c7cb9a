"""Executes the tree's modules, and finds their names and public functions by Salt's rules."""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any

from brine_worker import errors

# Salt's name for the modules that it loads. Loggers and decorators depend on it.
_NAMESPACE = "salt.loaded"
_TAGS = {"modules": "module"}

log = logging.getLogger("python")


class Importer:
    """Lets `import` find `_utils`, and the neighbours of a module that is being loaded.

    It is the last finder, so no file of the tree hides a standard or an installed module.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        # The directory and the stem of each module that is being loaded.
        self.loading: list[tuple[str, str]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if path is not None:
            return None
        directories = [os.path.join(self.root, "_utils")]
        for directory, stem in self.loading[-1:]:
            directories.append(directory)
            # `import redis` in redis.py means the library, even if that is missing.
            if name == stem:
                directories = [it for it in directories if it != directory]
        return PathFinder.find_spec(name, directories)

    def forget(self) -> None:
        """Removes the tree's modules from Python's caches, so that they are executed again."""
        for name, module in list(sys.modules.items()):
            spec = module.__dict__.get("__spec__") if type(module) is ModuleType else None
            if isinstance(spec, ModuleSpec) and self._is_in_tree(spec):
                del sys.modules[name]
        for path in [it for it in sys.path_importer_cache if it.startswith(self.root)]:
            del sys.path_importer_cache[path]

    def _is_in_tree(self, spec: ModuleSpec) -> bool:
        if spec.origin:
            return spec.origin.startswith(self.root)
        # Iterating over a namespace package's path would need its parent, which may be gone.
        return self.root in repr(spec.submodule_search_locations)


class Module:
    """One file or package of the tree. It has no names until it has been loaded."""

    def __init__(self, kind: str, path: str) -> None:
        """`path` is as in the tree: `_modules/x.py` or `_modules/x/__init__.py`."""
        self.kind = kind
        self.path = path
        entry = path.split("/")[1]
        self.stem = entry if path.count("/") > 1 else entry[: -len(".py")]
        self.names: list[str] = []
        self.functions: dict[str, Callable[..., Any]] = {}
        self.globals: dict[str, Any] = {}
        # Why it did not load, or why it left out a function.
        self.reason: str | None = None
        self.left_out: dict[str, str] = {}
        self.error: BaseException | None = None

    def load(self, importer: Importer, dunders: Mapping[str, Any]) -> None:
        try:
            module = self._execute(importer, dunders)
            initialise = self.globals.get("__init__")
            if isinstance(initialise, FunctionType):
                initialise(self.globals["__opts__"])
            name = self._virtual_name()
            if name is not None:
                self._collect(module)
                self.names = [name, *self.globals.get("__virtual_aliases__", ())]
        except BaseException as error:
            self.error = error
            self.reason = errors.as_text(error, importer.root)
            log.warning("%s failed to load: %s", self.path, self.reason.partition("\n")[0])

    def _execute(self, importer: Importer, dunders: Mapping[str, Any]) -> ModuleType:
        name = f"{_NAMESPACE}.ext.{_TAGS.get(self.kind, self.kind)}.{self.stem}"
        spec = importlib.util.spec_from_file_location(name, os.path.join(importer.root, self.path))
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        self.globals = vars(module)
        self.globals.update(dunders)
        importer.loading.append((os.path.join(importer.root, "_" + self.kind), self.stem))
        try:
            spec.loader.exec_module(module)
        finally:
            importer.loading.pop()
        # Modules assign placeholders to these names for linters, and their own options.
        options = self.globals.get("__opts__")
        self.globals.update(dunders)
        if isinstance(options, dict) and options:
            self.globals["__opts__"] = ChainMap(options, dunders["__opts__"])
        return module

    def _virtual_name(self) -> str | None:
        virtual = self.globals.get("__virtual__")
        if not isinstance(virtual, FunctionType):
            return self.stem
        verdict, reason = virtual(), None
        if isinstance(verdict, tuple):
            verdict, reason = (*verdict, None)[:2]
        if not verdict:
            self.reason = f"{self.path}: __virtual__ returned False"
            self.reason += f": {reason}" if reason else ""
            return None
        if verdict == self.stem:
            return self.stem
        name = self.globals.get("__virtualname__", verdict)
        return name if isinstance(name, str) else self.stem

    def _collect(self, module: ModuleType) -> None:
        aliases = self.globals.get("__func_alias__", {})
        for attribute in self.globals.get("__load__", self.globals.get("__all__", dir(module))):
            function = None if attribute.startswith("_") else getattr(module, attribute)
            if not isinstance(function, (FunctionType, functools.partial)):
                continue
            # Only `_utils` offers the functions that it has imported.
            if self.kind != "utils" and not str(function.__module__).startswith(_NAMESPACE):
                continue
            name = aliases.get(attribute, attribute)
            reason = getattr(function, "__brine_absent__", None)
            if reason is None:
                self.functions.setdefault(name, function)
            else:
                self.left_out[name] = f"{self.path}: {reason}"
