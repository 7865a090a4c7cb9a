"""Offers Brine's own functions as `salt.modules.NAME` and `salt.states.NAME`."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from brine_worker import host, session

from salt._package import lacks

# Salt's files whose functions go by another name.
_VIRTUAL_NAMES = {
    "cmdmod": "cmd",
    "groupadd": "group",
    "ini_manage": "ini",
    "linux_shadow": "shadow",
    "linux_sysctl": "sysctl",
    "localemod": "locale",
    "pip_state": "pip",
    "systemd_service": "service",
    "useradd": "user",
}

# Salt's manual tells the authors of grains to use these.
_QUIET = {"cmd._run_quiet": "cmd.run", "cmd._run_all_quiet": "cmd.run_all"}


def _kind_and_name(module: str) -> tuple[str, str]:
    _, kind, name = module.split(".")
    return kind, _VIRTUAL_NAMES.get(name, name)


class _Functions(ModuleType):
    def __getattr__(self, attribute: str) -> Callable[..., Any]:
        kind, module = _kind_and_name(self.__name__)
        # A trailing underscore keeps a function such as `list_` from hiding Python's.
        name = f"{module}.{attribute.rstrip('_')}"
        defaults = {"output_loglevel": "quiet"} if name in _QUIET else {}
        name = _QUIET.get(name, name)
        if attribute.startswith("__") or not host.has_function(name, kind):
            raise AttributeError(lacks(f"{self.__name__}.{attribute}"))

        def function(*args: Any, **kwargs: Any) -> Any:
            if kind == "states":
                return host.call_state(name, args, kwargs)
            # Unlike a call through `__salt__`, this one does not set the job's exit code.
            context = session.current().context
            retcode = context.get("retcode", 0)
            try:
                return host.call(name, args, {**defaults, **kwargs})
            finally:
                context["retcode"] = retcode

        function.__name__ = attribute
        return function


class _Importer:
    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name.rpartition(".")[0] != self.package:
            return None
        kind, module = _kind_and_name(name)
        if not any(it.startswith(f"{module}.") for it in host.function_names(kind)):
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Functions(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Functions are looked up when they are used."""


def serve(package: str) -> None:
    sys.meta_path.append(_Importer(package))
