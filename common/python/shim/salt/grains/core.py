"""The core grains, for custom grains that build on them."""

from __future__ import annotations

import copy
from typing import Any

from brine_worker import host


def os_data() -> dict[str, Any]:
    """Returns all grains, which include those of the system and the hardware."""
    return copy.deepcopy(host.grains())


def hostname() -> dict[str, Any]:
    return {name: host.grains()[name] for name in ("localhost", "fqdn", "host", "domain")}
