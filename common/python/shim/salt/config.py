"""The settings of the program that runs the code."""

from __future__ import annotations

import copy
import os
from typing import Any

from brine_worker import host

from salt._package import lacks
from salt.exceptions import SaltConfigurationError


def _settings(role: str, path: str | None) -> dict[str, Any]:
    """Salt's usual path stands for the running program's own file."""
    opts = host.opts()
    own = str(opts.get("conf_file"))
    if os.path.basename(own) != role or path not in (None, own, f"/etc/salt/{role}"):
        raise SaltConfigurationError(lacks(f"way to read {path}, only the settings in use"))
    return copy.deepcopy(opts)


def minion_config(path: str | None, **_: Any) -> dict[str, Any]:
    return _settings("minion", path)


def master_config(path: str | None, **_: Any) -> dict[str, Any]:
    return _settings("master", path)


client_config = master_config
