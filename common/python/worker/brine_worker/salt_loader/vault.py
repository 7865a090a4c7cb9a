"""Reads Vault on a master, for the extension `saltext.vault`.

Vault's policies decide which minion gets which secret, so a pillar must read with a token that was
issued for its minion. The extension would ask a Salt master for one.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

from .. import host, session

_TOKEN_TTL = "5m"


def adjust(vault: Any) -> None:
    """Changes the module `saltext.vault.utils.vault`."""
    read = vault.read_kv

    @functools.wraps(read)
    def read_kv(path: str, opts: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        if host.opts().get("__role") != "master":
            return read(path, opts, context, *args, **kwargs)
        cache = session.current().context
        if __name__ not in cache:
            # Without these two, the extension uses the credentials in `opts` itself.
            own = {key: opts[key] for key in opts if key not in ("minion_id", "grains")}
            minion = host.opts().get("minion_id")
            cache[__name__] = ({**own, "vault": _issue(vault, own, minion)} if minion else own, {})
        return read(path, *cache[__name__], *args, **kwargs)

    vault.read_kv = read_kv


def _issue(vault: Any, opts: dict[str, Any], minion: str) -> dict[str, Any]:
    """The setting `vault` with a new token that has the minion's policies."""
    if "vault" not in opts:
        raise RuntimeError("the master has no setting `vault`")
    config = vault.parse_config(opts["vault"], validate=False)
    if config["issue"]["type"] != "token":
        raise RuntimeError("Brine issues only tokens for pillar: set vault:issue:type to `token`")
    policies = list(_policies(config["policies"]["assign"], minion))
    if not policies:
        # Vault would give the token all of the master's policies.
        raise RuntimeError("vault:policies:assign gives this minion no policy")
    endpoint = "/".join(filter(None, ("auth/token/create", config["issue"]["token"]["role_name"])))
    payload = {
        "policies": policies,
        "explicit_max_ttl": _TOKEN_TTL,
        "meta": {"saltstack-minion": minion},
    }
    try:
        token = vault.query("POST", endpoint, opts, {}, payload)["auth"]["client_token"]
    except vault.VaultException as error:
        # The extension takes some of its own errors for a secret that does not exist.
        raise RuntimeError(f"Vault issued no token: {type(error).__name__}: {error}") from None
    auth = {"method": "token", "token": token}
    return {"server": config["server"], "client": config["client"], "auth": auth}


def _policies(patterns: list[str], minion: str) -> Iterator[str]:
    """A pattern with a grain or a pillar key that the minion lacks gives no policy."""
    expand = importlib.import_module("saltext.vault.utils.vault.helpers").expand_pattern_lists
    values = {"minion": minion, "grains": host.grains(), "pillar": host.pillar()}
    for pattern in patterns:
        try:
            yield from [it.format(**values).lower() for it in expand(pattern, **values)]
        except KeyError:
            continue
