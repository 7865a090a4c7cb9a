"""Detects systemd."""

from __future__ import annotations

import os

from salt.utils.path import which


def booted(context: object = None) -> bool:
    return os.path.exists("/run/systemd/system")


def offline(context: object = None) -> str | bool | None:
    """True, as the path of systemctl, if systemd is installed and does not run."""
    return False if booted() else which("systemctl")
