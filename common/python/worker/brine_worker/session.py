"""One job's use of the worker: its `__context__`, its modules, and how names resolve."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from brine_worker import errors, host
from brine_worker.errors import Absent, Refused
from brine_worker.functions import Functions
from brine_worker.lazy import LazyMap
from brine_worker.modules import Importer, Module

_current: Session | None = None


def current() -> Session:
    if _current is None:
        raise RuntimeError("no job is running")
    return _current


class Found(NamedTuple):
    function: Callable[..., Any]
    # None if the function is Salt's.
    module: Module | None


class _Options(LazyMap):
    """Salt's options also hold the grains and the pillar."""

    def __getitem__(self, key: Any) -> Any:
        if key == "pillar" and key not in self.value():
            return host.pillar()
        return host.grains() if key == "grains" else self.value()[key]


class Session:
    def __init__(self, root: str | None) -> None:
        """Becomes the current session. `root` holds the tree's `_modules` and the like."""
        global _current
        _current = self
        self.root = root
        self.context: dict[str, Any] = {}
        # The globals that modules have only during the current call, such as `__env__`.
        self.variables: dict[str, Any] = {}
        self.has_salt = errors.SHIM not in sys.path
        self._importer = Importer(root) if root else None
        self._functions: dict[str, Functions] = {}
        self._routes: dict[tuple[str, str], dict[str, Any]] = {}
        self._modules: dict[str, Module] = {}
        self._loading = threading.RLock()
        self._salt_loader: Any = None
        host.reset(self.context)
        if self._importer:
            sys.meta_path.append(self._importer)

    def close(self) -> None:
        global _current
        self._unload()
        if self._importer:
            sys.meta_path.remove(self._importer)
        host.reset({})
        _current = None

    def reload(self) -> None:
        self._unload()
        importlib.invalidate_caches()

    def _unload(self) -> None:
        self._modules.clear()
        self._routes.clear()
        if self._importer:
            self._importer.forget()
        loader, self._salt_loader = self._salt_loader, None
        if loader is not None:
            loader.close()

    def functions(self, kind: str) -> Functions:
        if kind not in self._functions:
            find, names = functools.partial(self._any, kind), functools.partial(self._names, kind)
            self._functions[kind] = Functions(find, names)
        return self._functions[kind]

    def dunders(self, kind: str) -> dict[str, Any]:
        """The globals that a module of this kind is given."""
        dunders = {
            "__salt__": self.functions("runners" if kind == "runners" else "modules"),
            "__utils__": self.functions("utils"),
            "__grains__": LazyMap(host.grains),
            "__pillar__": LazyMap(host.pillar),
            "__opts__": _Options(host.opts),
            "__context__": self.context,
            "__proxy__": {},
        }
        if kind == "states":
            dunders["__states__"] = self.functions("states")
        if kind == "runners":
            dunders["__jid_event__"] = importlib.import_module("brine_worker.clients").JidEvent()
        return {**dunders, **self.variables}

    @contextlib.contextmanager
    def with_variables(self, variables: Mapping[str, Any]) -> Iterator[None]:
        outer = self.variables
        self._set_variables({**outer, **variables})
        try:
            yield
        finally:
            self._set_variables(outer)

    def _set_variables(self, variables: dict[str, Any]) -> None:
        for module in list(self._modules.values()):
            for name in self.variables.keys() - variables.keys():
                module.globals.pop(name, None)
            module.globals.update(variables)
        self.variables = variables

    def module(self, kind: str, path: str) -> Module:
        """Loads a module of the tree, once. It has no functions while it is being loaded."""
        assert self._importer
        with self._loading:
            module = self._modules.get(path)
            if module is None:
                module = self._modules[path] = Module(kind, path)
                module.load(self._importer, self.dunders(kind))
            return module

    def salt_loader(self) -> Any:
        with self._loading:
            if self._salt_loader is None:
                loader = importlib.import_module("brine_worker.salt_loader").SaltLoader
                self._salt_loader = loader(self)
            return self._salt_loader

    def find(self, kind: str, name: str, route: Mapping[str, Any]) -> Found:
        """Finds a custom function, or else Salt's unless Brine has its own. Raises `Absent`.

        `route` is what Brine knows of the name.
        """
        try:
            return self.find_custom(kind, name, route)
        except Absent as absent:
            if not self.has_salt or route["is_builtin"] or route["is_disabled"]:
                raise
            reasons = [absent.reason]
        try:
            return Found(self.salt_loader().find(kind, name), None)
        except Absent as absent:
            raise Absent("\n".join(filter(None, [*reasons, absent.reason])) or None) from None

    def find_custom(self, kind: str, name: str, route: Mapping[str, Any]) -> Found:
        if route["is_disabled"]:
            raise Absent("the settings disable it")
        module_name, _, function = name.partition(".")
        reasons = []
        for path in route["paths"]:
            module = self.module(kind, path)
            if module_name in module.names and function in module.functions:
                return Found(module.functions[function], module)
            if module.error and route["is_builtin"] and _blocks_builtin(module, module_name):
                raise Refused(f"{path} overrides {name}, and does not load: {module.reason}")
            reasons.append(module.reason or module.left_out.get(function))
        raise Absent("\n".join(filter(None, reasons)) or None)

    def route(self, kind: str, name: str) -> Mapping[str, Any]:
        if (kind, name) not in self._routes:
            self._routes[kind, name] = host.ask("route", kind=kind, name=name)
        return self._routes[kind, name]

    def _any(self, kind: str, name: str) -> Callable[..., Any]:
        route = self.route(kind, name)
        try:
            return self.find(kind, name, route).function
        except Absent:
            if route["is_builtin"] and not route["is_disabled"]:
                return _builtin(kind, name)
            if kind == "utils" and not self.has_salt and (function := _shim_utility(name)):
                return function
            raise

    def _names(self, kind: str) -> Iterator[str]:
        yield from host.function_names(kind)
        for path in host.ask("paths", kind=kind):
            module = self.module(kind, path)
            yield from (f"{name}.{it}" for name in module.names for it in module.functions)
        if self.has_salt:
            yield from self.salt_loader().names(kind, None)


def _blocks_builtin(broken: Module, module_name: str) -> bool:
    """Whether a module that failed to load keeps the built-in one that it overrides from running."""
    # A provider for another platform, such as `win_pkg.py`, lacks its libraries here.
    is_foreign = broken.stem != module_name and isinstance(broken.error, ModuleNotFoundError)
    # A sync must remain possible, since it brings the repaired file.
    return not is_foreign and module_name != "saltutil"


def _builtin(kind: str, name: str) -> Callable[..., Any]:
    def function(*args: object, **kwargs: object) -> Any:
        if kind == "states":
            return host.call_state(name, args, kwargs)
        return host.call(name, args, kwargs, kind)

    module, _, function.__name__ = name.partition(".")
    function.__qualname__ = function.__name__
    function.__module__ = f"salt.loaded.int.{kind}.{module}"
    return function


def _shim_utility(name: str) -> Callable[..., Any] | None:
    module, _, function = name.partition(".")
    try:
        found = getattr(importlib.import_module(f"salt.utils.{module}"), function)
    except (ImportError, AttributeError):
        return None
    return found if callable(found) else None
