"""Modules that Salt once had to supply for old Pythons."""

import ipaddress

__all__ = ["ipaddress"]
