"""Keeps the real `salt` package away from a Salt installation's directories and daemons.

Each of Salt's modules is adjusted right after its import, whoever imports it, so that this costs
nothing until then.
"""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, Callable, NoReturn, Sequence

from brine_worker import host, session

# The ways to a Salt master, to a daemon's event bus, or to a second state or pillar compiler.
_REFUSED = {
    "salt.channel.client": "ReqChannel.factory AsyncReqChannel.factory AsyncPubChannel.factory",
    "salt.crypt": "AsyncAuth.__new__ SAuth.__new__",
    "salt.minion": "MinionBase.__new__ SMinion.__new__ MasterMinion.__new__",
    "salt.state": "State.__new__",
    "salt.utils.event": "SaltEvent.connect_pub SaltEvent.connect_pull SaltEvent.fire_event",
    "salt.wheel": "WheelClient.__new__",
}


def isolate(root: str) -> None:
    """Makes `root` the root of Salt's directories. It must be called before Salt is imported."""
    sys.modules["salt._syspaths"] = _Paths(root)
    sys.meta_path.insert(0, _Finder())


def root() -> Path:
    """The directory that Salt takes for `/`."""
    return Path(sys.modules["salt._syspaths"].ROOT_DIR)


class _Paths(ModuleType):
    """Salt's build-time paths. It derives those that are None from `ROOT_DIR`."""

    def __init__(self, root: str) -> None:
        super().__init__("salt._syspaths")
        self.ROOT_DIR = root

    def __getattr__(self, name: str) -> None:
        if not name.isupper():
            raise AttributeError(name)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _REFUSED and name not in _ADJUSTMENTS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.origin:
            spec.loader = _AdjustingLoader(name, spec.origin)
        return spec


class _AdjustingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for method in _REFUSED.get(self.name, "").split():
            owner, attribute = method.split(".")
            if hasattr(module, owner):
                setattr(getattr(module, owner), attribute, _refusal(f"{self.name}.{owner}"))
        if self.name in _ADJUSTMENTS:
            _ADJUSTMENTS[self.name](module)


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        from salt.exceptions import CommandExecutionError

        raise CommandExecutionError(f"{what} works only with Salt's own minion or master")

    return refuse


def _adjust_client(module: Any) -> None:
    """A `Caller` calls the job's functions, instead of starting a second minion."""
    from brine_worker import clients

    module.LocalClient = clients.LocalClient
    module.get_local_client = clients.get_local_client

    def call(fun: str, *args: Any, **kwargs: Any) -> Any:
        return session.current().functions("modules")[fun](*args, **kwargs)

    module.Caller.__new__ = lambda *args, **kwargs: SimpleNamespace(cmd=call, function=call)


def _adjust_config(module: Any) -> None:
    """Some callers name /etc/salt themselves."""

    def confined(read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def read_confined(path: str | None, *args: Any, **kwargs: Any) -> Any:
            if path and os.path.abspath(path).startswith("/etc/salt/"):
                path = f"{root()}{os.path.abspath(path)}"
            return read(path, *args, **kwargs)

        return read_confined

    for name in ("client_config", "master_config", "minion_config"):
        setattr(module, name, confined(getattr(module, name)))


def _adjust_fileclient(module: Any) -> None:
    def client(opts: Any, *args: object, **kwargs: object) -> Any:
        from brine_worker.salt_loader.files import FileClient

        return FileClient(opts)

    module.get_file_client = client
    # These two would dial a master, or read the roots instead of the run's commit.
    for name in ("RemoteClient", "FSClient"):
        getattr(module, name).__new__ = lambda cls, *args, **kwargs: client(*args, **kwargs)


def _adjust_jinja(module: Any) -> None:
    """Salt looks for an imported template in its own cache, and Brine's is elsewhere."""
    fetch = module.SaltCacheLoader.cache_file

    def cache_file(loader: Any, template: str) -> Any:
        path = fetch(loader, template)
        if path and path.endswith(template):
            loader.searchpath = [path[: -len(template)]]
        return path

    module.SaltCacheLoader.cache_file = cache_file


def _adjust_loader(module: Any) -> None:
    """Code that builds its own `__salt__` or `__grains__` gets the job's."""
    module.minion_mods = lambda *args, **kwargs: session.current().functions("modules")
    module.grains = lambda *args, **kwargs: host.grains()


def _adjust_context(module: Any) -> None:
    """Modules that custom code imports itself take some dunders from the loader that is running."""
    running = module.LoaderContext.loader

    def loader(context: Any) -> Any:
        try:
            return running(context)
        except AttributeError:
            pack = {**session.current().dunders("modules"), "__file_client__": None}
            return SimpleNamespace(pack=pack, pack_self=None, parent_loader=None)

    module.LoaderContext.loader = loader


def _adjust_runner(module: Any) -> None:
    from brine_worker import clients

    module.RunnerClient = clients.RunnerClient


def _adjust_vault(module: Any) -> None:
    from brine_worker.salt_loader import vault

    vault.adjust(module)


_ADJUSTMENTS: dict[str, Callable[[Any], None]] = {
    "salt.client": _adjust_client,
    "salt.config": _adjust_config,
    "salt.fileclient": _adjust_fileclient,
    "salt.loader": _adjust_loader,
    "salt.loader.context": _adjust_context,
    "salt.runner": _adjust_runner,
    "salt.utils.jinja": _adjust_jinja,
    "saltext.vault.utils.vault": _adjust_vault,
}
