"""Addresses, networks and this host's interfaces."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any, Callable

from brine_worker import host as _brine

from salt.utils.args import split_input


def interfaces() -> Any:
    return _brine.call("network.interfaces")


def hw_addr(iface: str) -> Any:
    return _brine.call("network.hw_addr", [iface])


def interface_ip(iface: str) -> Any:
    return _brine.call("network.interface_ip", [iface])


def subnets(interfaces: Any = None) -> Any:
    return _brine.call("network.subnets", [] if interfaces is None else [interfaces])


def _addresses(family: str) -> Callable[..., list[str]]:
    def addresses(
        interface: Any = None, include_loopback: bool = False, interface_data: Any = None
    ) -> list[str]:
        globs = ["*"] if interface is None else split_input(interface)
        found: set[Any] = set()
        for name, details in (interfaces() if interface_data is None else interface_data).items():
            if any(fnmatch(name, glob) for glob in globs):
                others = [it for it in details.get("secondary", []) if it.get("type") == family]
                entries = details.get(family, []) + others
                found.update(ipaddress.ip_address(it["address"]) for it in entries)
        return [str(it) for it in sorted(found) if include_loopback or not it.is_loopback]

    return addresses


ip_addrs, ip_addrs6 = _addresses("inet"), _addresses("inet6")


def _parsed(kind: Callable[[Any], Any], text: object) -> Any:
    with suppress(ValueError):
        return kind(text)
    return None


def in_subnet(cidr: str, addr: Any = None) -> bool:
    """Whether one of the addresses, by default this host's, is in the network."""
    network = _parsed(ipaddress.ip_network, cidr)
    if network is None:
        return False
    if addr is None:
        addr = ip_addrs() + ip_addrs6()
    addresses = addr if isinstance(addr, (list, tuple)) else [addr]
    return any(ipaddress.ip_address(it) in network for it in addresses)


def is_ipv4(ip_addr: object) -> bool:
    return isinstance(_parsed(ipaddress.ip_address, ip_addr), ipaddress.IPv4Address)


def is_ipv6(ip_addr: object) -> bool:
    return isinstance(_parsed(ipaddress.ip_address, ip_addr), ipaddress.IPv6Address)


def is_ip(ip_addr: object) -> bool:
    return _parsed(ipaddress.ip_address, ip_addr) is not None


def is_ipv4_subnet(cidr: object) -> bool:
    return "/" in str(cidr) and _parsed(ipaddress.IPv4Network, cidr) is not None


def is_ipv6_subnet(cidr: object) -> bool:
    return "/" in str(cidr) and _parsed(ipaddress.IPv6Network, cidr) is not None


def is_subnet(cidr: object) -> bool:
    return is_ipv4_subnet(cidr) or is_ipv6_subnet(cidr)


def calc_net(ipaddr: str, netmask: object = None) -> str:
    return str(ipaddress.ip_interface(ipaddr if netmask is None else f"{ipaddr}/{netmask}").network)


def get_net_start(ipaddr: str, netmask: object) -> str:
    return calc_net(ipaddr, netmask).partition("/")[0]


def get_net_size(mask: str) -> int:
    return len(f"{int(ipaddress.IPv4Address(mask)):032b}".rstrip("0"))


def cidr_to_ipv4_netmask(cidr_bits: Any) -> str:
    """Returns empty text unless there are 1 to 32 bits."""
    bits = _parsed(int, cidr_bits)
    return str(ipaddress.IPv4Network((0, bits)).netmask) if bits in range(1, 33) else ""


def mac2eui64(mac: str, prefix: str | None = None) -> str | None:
    """Returns the interface identifier of RFC 4291, or with `prefix` the whole address."""
    octets = bytes.fromhex(re.sub("[-:.]", "", mac))
    identifier = bytes([octets[0] | 2, *octets[1:3], 0xFF, 0xFE, *octets[3:]])
    if prefix is None:
        return identifier.hex(":", 2)
    with suppress(ValueError, IndexError):
        network = ipaddress.ip_interface(prefix).network
        return f"{network[int.from_bytes(identifier, 'big')]}/{network.prefixlen}"
    return None


def gen_mac(prefix: str = "AC:DE:48") -> str:
    return f"{prefix}:{os.urandom(3).hex(':').upper()}"


def host_to_ips(host: str) -> list[Any] | None:
    with suppress(OSError, UnicodeError):
        return [it[4][0] for it in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    return None


def ip_to_host(ip: str) -> str | None:
    with suppress(OSError, UnicodeError):
        return socket.gethostbyaddr(ip)[0]
    return None
