"""Brine's own `salt` package: what custom modules commonly import, for a Python without Salt."""

import builtins
import sys

from salt._package import Module

sys.modules[__name__].__class__ = Module
vars(builtins)["__salt_system_encoding__"] = "utf-8"
