"""The ids of jobs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from datetime import datetime, timezone


def gen_jid(opts: Mapping[str, object]) -> str:
    suffix = f"_{os.getpid()}" if opts.get("unique_jid") else ""
    return datetime.now(timezone.utc).strftime("%Y%m%d%H%M%S%f") + suffix


def is_jid(jid: object) -> bool:
    return isinstance(jid, str) and bool(re.fullmatch(r"\d{20}(_.+)?", jid))
