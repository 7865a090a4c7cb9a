"""Looks up users and groups."""

from __future__ import annotations

import grp
import os
import pwd
from contextlib import suppress


def get_user() -> str:
    return pwd.getpwuid(os.geteuid()).pw_name


def get_uid(user: str | None = None) -> int | None:
    with suppress(KeyError):
        return os.geteuid() if user is None else pwd.getpwnam(user).pw_uid
    return None


def get_gid(group: str | None = None) -> int | None:
    with suppress(KeyError):
        return os.getegid() if group is None else grp.getgrnam(group).gr_gid
    return None


def get_default_group(user: str) -> str:
    return grp.getgrgid(pwd.getpwnam(user).pw_gid).gr_name


def get_group_dict(user: str, include_default: bool = True) -> dict[str, int]:
    if get_uid(user) is None:
        return {}
    default, groups = pwd.getpwnam(user).pw_gid, {}
    for gid in os.getgrouplist(user, default):
        if include_default or gid != default:
            with suppress(KeyError):
                groups[grp.getgrgid(gid).gr_name] = gid
    return groups


def get_group_list(user: str, include_default: bool = True) -> list[str]:
    return sorted(get_group_dict(user, include_default))


def get_gid_list(user: str, include_default: bool = True) -> list[int]:
    return sorted(get_group_dict(user, include_default).values())
