"""Detects systemd."""

import os


def booted(context: object = None) -> bool:
    return os.path.exists("/run/systemd/system")
