"""Which of Salt's functions are refused, and which Salt's own modules get instead of Brine's."""

from __future__ import annotations

from fnmatch import fnmatchcase

# These act on Salt's daemons, or on settings and caches that only those read. Under Brine they
# would fail obscurely, or succeed and do nothing.
_REFUSED = {
    "modules": """
        beacons.* event.* grains.* highstate_doc.* key.* mine.* minion.* pillar.* proxy.* publish.*
        ret.* salt_proxy.* saltcheck.* saltutil.* schedule.* state.* sys.* transactional_update.*
        chroot.apply chroot.call chroot.highstate chroot.sls
        cp.list_minion cp.push cp.push_dir cp.recv cp.recv_chunked
        docker.apply docker.call docker.highstate docker.sls docker.sls_build
        status.master status.ping_master status.proxy_reconnect
        test.module_report test.not_loaded test.provider test.providers
    """,
    "states": """
        beacon.* event.* grains.* highstate_doc.* module.* salt.* salt_proxy.* saltutil.*
        schedule.* stateconf.* *.mod_beacon
    """,
    "beacons": "salt_monitor.* salt_proxy.*",
    "pillar": "git.* extra_minion_data_in_pillar.*",
    "runners": "*",
}

# These only read the grains and the pillar, which are Brine's.
_READERS = """
    grains.equals grains.filter_by grains.get grains.has_value grains.item grains.items grains.ls
    pillar.filter_by pillar.get pillar.item pillar.keys pillar.raw
"""

# Salt's modules rely on details of these: that `cmd` uses no shell unless asked to and takes any
# keyword, that `cp` returns False for a missing file and renders with Python objects, and that
# `test.ping` leads to a module with `__context__`. Salt's `cp` still reads the run's files.
_SALT_FIRST = ("cmd.", "cp.", "test.ping")


def refusal(kind: str, name: str) -> str | None:
    """Why Salt's function of this name must not run, if it must not."""
    if kind == "modules" and name in _READERS.split():
        return None
    if any(fnmatchcase(name, pattern) for pattern in _REFUSED.get(kind, "").split()):
        return f"Salt's {name} works only with Salt's own minion or master"
    return None


def prefers_salt(kind: str, name: str) -> bool:
    """Whether Salt's modules get Salt's function of this name although Brine has one."""
    return kind == "modules" and name.startswith(_SALT_FIRST) and not refusal(kind, name)
