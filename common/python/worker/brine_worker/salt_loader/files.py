"""Salt's file client, with the files of Brine's run in place of those of a Salt master."""

from __future__ import annotations

import os
import shutil
from typing import Any

import salt.fileclient
import salt.utils.atomicfile
import salt.utils.hashutils
import salt.utils.url

from brine_worker import host, session


class FileClient(salt.fileclient.Client):  # type: ignore[misc]
    """Serves `salt://` URLs. The base class handles the other schemes, and templates."""

    def __init__(self, opts: Any) -> None:
        self.opts = opts
        self.utils = session.current().functions("utils")

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def destroy(self) -> None:
        """There is no connection to close."""

    def get_file(
        self,
        path: str,
        dest: str | None = "",
        makedirs: bool = False,
        saltenv: str = "base",
        gzip: object = None,
        cachedir: object = None,
    ) -> str | bool:
        """Returns the path of a copy, or False if the file or the directory of `dest` is missing."""
        if not self.hash_file(path, saltenv):
            return False
        cached: str = host.call("cp.cache_file", _locate(path, saltenv))
        if not dest:
            return cached
        if dest.endswith("/") or os.path.isdir(dest):
            dest = os.path.join(dest, os.path.basename(salt.utils.url.parse(path)[0]))
        directory = os.path.dirname(os.path.abspath(dest))
        if makedirs:
            os.makedirs(directory, exist_ok=True)
        if not os.path.isdir(directory):
            return False
        with open(cached, "rb") as source, salt.utils.atomicfile.atomic_open(dest, "wb") as copy:
            shutil.copyfileobj(source, copy)
        return dest

    def is_cached(self, path: str, saltenv: str = "base", cachedir: object = None) -> Any:
        if path.startswith("salt://"):
            return host.call("cp.is_cached", _locate(path, saltenv))
        return super().is_cached(path, saltenv, cachedir)

    def cache_dest(self, url: str, saltenv: str = "base", cachedir: object = None) -> Any:
        if url.startswith("salt://"):
            return host.call("cp.cache_dest", _locate(url, saltenv))
        return super().cache_dest(url, saltenv, cachedir)

    def hash_file(self, path: str, saltenv: str = "base") -> Any:
        if path.startswith("salt://"):
            return host.call("cp.hash_file", _locate(path, saltenv))
        if not os.path.isfile(path):
            return {}
        return {"hsum": salt.utils.hashutils.get_hash(path, "sha256"), "hash_type": "sha256"}

    def hash_and_stat_file(self, path: str, saltenv: str = "base") -> tuple[Any, list[Any] | None]:
        digest = self.hash_file(path, saltenv)
        if not digest:
            return digest, None
        if not path.startswith("salt://"):
            return digest, list(os.stat(path))
        # Callers read only the mode, which comes first.
        return digest, [host.call("cp.stat_file", _locate(path, saltenv), {"octal": False})]

    def file_list(self, saltenv: str = "base", prefix: str = "") -> Any:
        return host.call("cp.list_master", [saltenv, prefix])

    list_env = file_list

    def dir_list(self, saltenv: str = "base", prefix: str = "") -> Any:
        return host.call("cp.list_master_dirs", [saltenv, prefix])

    def symlink_list(self, saltenv: str = "base", prefix: str = "") -> Any:
        return host.call("cp.list_master_symlinks", [saltenv, prefix])

    def file_list_emptydirs(self, saltenv: str = "base", prefix: str = "") -> list[str]:
        directories = self.dir_list(saltenv, prefix)
        parents = {os.path.dirname(path) for path in directories + self.file_list(saltenv, prefix)}
        return [path for path in directories if path not in parents and path != "."]

    def envs(self) -> Any:
        return host.call("cp.envs")


def _locate(url: str, saltenv: str) -> list[str]:
    """A URL without its query and Salt's `|` escape, and the environment that it is in."""
    path, named = salt.utils.url.parse(url)
    return ["salt://" + path.lstrip("|"), named or saltenv or "base"]
