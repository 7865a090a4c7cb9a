"""The `__opts__` of Salt's modules: Salt's defaults, then Brine's settings."""

from __future__ import annotations

import copy
from typing import Any

import salt.config

from brine_worker import host
from brine_worker.salt_loader.isolation import root

# Brine's own directories have another layout, so Salt's modules get theirs.
_DIRECTORIES = {
    "cachedir": "var/cache/salt",
    "config_dir": "etc/salt",
    "extension_modules": "var/cache/salt/extmods",
    "pki_dir": "etc/salt/pki",
    "sock_dir": "var/run/salt",
}


def defaults() -> dict[str, Any]:
    """A copy of Salt's defaults, which modules may change."""
    minion, master = salt.config.DEFAULT_MINION_OPTS, salt.config.DEFAULT_MASTER_OPTS
    opts = {**minion, **master} if host.opts().get("__role") == "master" else {**minion}
    return {**copy.deepcopy(opts), "__role": "minion", "__cli": "salt-call"}


def merged(defaults: dict[str, Any], pillar: object) -> dict[str, Any]:
    """`pillar` is a mapping that fetches the pillar only when it is read."""
    opts = {**defaults, **host.opts()}
    for name, directory in _DIRECTORIES.items():
        opts[name] = str(root() / directory)
    opts.update(
        conf_file=str(root() / "etc/salt" / opts["__role"]),
        # With this, modules take their settings from this host instead of asking a Salt master.
        file_client="local",
        grains=host.grains(),
        pillar=pillar,
        test=bool(opts.get("test")),
    )
    return opts


def create_directories() -> None:
    """Modules expect their directories to exist, as a Salt minion makes them at its start."""
    root().mkdir(mode=0o700, parents=True, exist_ok=True)
    for directory in _DIRECTORIES.values():
        (root() / directory).mkdir(parents=True, exist_ok=True)
