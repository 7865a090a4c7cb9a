"""Checks network addresses."""

from __future__ import annotations

import re
from typing import Callable

from salt.utils.network import is_ipv4, is_ipv4_subnet, is_ipv6


def mac(addr: str) -> bool:
    return bool(re.match(r"(?i)[\da-f]{1,2}([-:.])([\da-f]{1,2}\1){4}[\da-f]{1,2}$", addr))


def _has_form(addr: object, is_address: Callable[[str], bool], bits: int) -> bool:
    address, slash, length = str(addr).partition("/")
    return is_address(address) and (not slash or (length.isdecimal() and 0 < int(length) <= bits))


def ipv4_addr(addr: object) -> bool:
    """The address may have a prefix length."""
    return _has_form(addr, is_ipv4, 32)


def ipv6_addr(addr: object) -> bool:
    return _has_form(addr, is_ipv6, 128)


def ip_addr(addr: object) -> bool:
    return ipv4_addr(addr) or ipv6_addr(addr)


def netmask(mask: object) -> bool:
    return isinstance(mask, str) and is_ipv4_subnet(f"0.0.0.0/{mask}")
