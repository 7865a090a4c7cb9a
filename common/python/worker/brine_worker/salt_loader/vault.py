"""Reads Vault for a master's pillar, for the extension `saltext.vault`.

Vault's policies decide which minion gets which secret, so a pillar must read with a token that was
issued for its minion. The extension would ask a Salt master for one.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

from brine_worker import host, session

_TOKEN_TTL = "5m"


def adjust(vault: Any) -> None:
    """Changes the module `saltext.vault.utils.vault`."""
    read = vault.read_kv

    @functools.wraps(read)
    def read_kv(path: str, opts: Any, context: Any, *args: Any, **kwargs: Any) -> Any:
        minion = host.opts().get("minion_id")
        if host.opts().get("__role") != "master" or not minion:
            return read(path, opts, context, *args, **kwargs)
        # Without these two, the extension uses the credentials in `opts` itself.
        own = {key: opts[key] for key in opts if key not in ("minion_id", "grains")}
        if "vault" not in own:
            raise RuntimeError("the master has no setting `vault`")
        config = vault.parse_config(own["vault"], validate=False)
        # The policies may depend on the pillar, which grows from one source to the next.
        policies = tuple(_policies(config["policies"]["assign"], minion))
        issued = session.current().context.setdefault(__name__, {})
        if policies not in issued:
            auth = {"method": "token", "token": _issue(vault, own, config, minion, policies)}
            setting = {"server": config["server"], "client": config["client"], "auth": auth}
            issued[policies] = ({**own, "vault": setting}, {})
        return read(path, *issued[policies], *args, **kwargs)

    vault.read_kv = read_kv


def _issue(vault: Any, opts: Any, config: Any, minion: str, policies: tuple[str, ...]) -> Any:
    """A new token with these policies."""
    if config["issue"]["type"] != "token":
        raise RuntimeError("Brine issues only tokens for pillar: set vault:issue:type to `token`")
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
        return vault.query("POST", endpoint, opts, {}, payload)["auth"]["client_token"]
    except vault.VaultException as error:
        # The extension takes some of its own errors for a secret that does not exist.
        raise RuntimeError(f"Vault issued no token: {type(error).__name__}: {error}") from None


def _policies(patterns: list[str], minion: str) -> Iterator[str]:
    """A pattern with a grain or a pillar key that the minion lacks gives no policy."""
    expand = importlib.import_module("saltext.vault.utils.vault.helpers").expand_pattern_lists
    values = {"minion": minion, "grains": host.grains(), "pillar": host.pillar()}
    for pattern in patterns:
        try:
            yield from [it.format(**values).lower() for it in expand(pattern, **values)]
        except KeyError:
            continue
