"""Decorators that fail a call if a program is missing."""

from __future__ import annotations

from collections.abc import Sequence

import salt.utils.path
from salt.exceptions import CommandNotFoundError
from salt.utils.decorators import Decorator, _before


def which_bin(exes: Sequence[str]) -> Decorator:
    def check(*_: object) -> None:
        if not salt.utils.path.which_bin(exes):
            raise CommandNotFoundError(f"there is no program {' or '.join(exes)} in PATH")

    return _before(check)


def which(exe: str) -> Decorator:
    return which_bin([exe])
