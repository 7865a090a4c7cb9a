"""Compares versions."""

from __future__ import annotations

import math
import re
import warnings
from functools import total_ordering
from typing import Any, Callable

_PEP_440 = re.compile(
    r"""v?(?:(\d+)!)?(\d+(?:\.\d+)*)
    (?:[-_.]?(alpha|a|beta|b|preview|pre|c|rc)[-_.]?(\d*))?
    (?:-(\d+)|[-_.]?(?:post|rev|r)[-_.]?(\d*))?
    (?:[-_.]?dev[-_.]?(\d*))?
    (?:\+([a-z\d]+(?:[-_.][a-z\d]+)*))?""",
    re.VERBOSE,
)
_OUTCOMES = {"<": [-1], "<=": [-1, 0], "==": [0], "!=": [-1, 1], ">=": [0, 1], ">": [1]}


@total_ordering
class _Comparable:
    """Compares with its own kind, and with text."""

    def __init__(self, vstring: str) -> None:
        self.vstring = vstring

    def _keys(self, other: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        other = type(self)(other) if isinstance(other, str) else other
        if not isinstance(other, type(self)):
            return NotImplemented
        mine, theirs = self._keys(other)
        return bool(mine == theirs)

    def __lt__(self, other: object) -> bool:
        other = type(self)(other) if isinstance(other, str) else other
        if not isinstance(other, type(self)):
            return NotImplemented
        mine, theirs = self._keys(other)
        return bool(mine < theirs)

    def __str__(self) -> str:
        return self.vstring

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.vstring!r})"


class LooseVersion(_Comparable):
    """Any text, as a series of numbers and words."""

    def __init__(self, vstring: str) -> None:
        super().__init__(vstring)
        parts = re.findall(r"\d+|[a-z]+|[^\da-z.]+", vstring)
        self.version = [int(part) if part.isdecimal() else part for part in parts]

    def _keys(self, other: LooseVersion) -> tuple[Any, Any]:
        if all(isinstance(part, int) for part in self.version + other.version):
            return self.version, other.version
        # As in Salt, numbers then compare as text of eight digits.
        mine, theirs = (
            [f"{part:08}" if isinstance(part, int) else part for part in it.version]
            for it in (self, other)
        )
        return mine, theirs


class Version(_Comparable):
    """The version of a Python package."""

    def __init__(self, version: str) -> None:
        super().__init__(version.strip())
        found = _PEP_440.fullmatch(self.vstring.lower())
        if not found:
            raise ValueError(f"{version!r} is not a valid version")
        epoch, release, stage, number, short_post, post, dev, local = found.groups()
        post = short_post or post
        self.release = tuple(map(int, release.split(".")))
        self.major, self.minor, self.micro = (*self.release, 0, 0)[:3]
        self.is_prerelease = stage is not None or dev is not None
        if stage:
            pre = ({"a": 1, "b": 2}.get(stage[0], 3), int(number or 0))
        else:
            pre = (0 if dev is not None and post is None else 4, 0)
        self._key = (
            int(epoch or 0),
            tuple(map(int, re.sub(r"(\.0+)+$", "", release).split("."))),
            pre,
            -1 if post is None else int(post or 0),
            math.inf if dev is None else int(dev or 0),
            tuple(
                (int(it), "") if it.isdigit() else (-1, it)
                for it in re.findall(r"[a-z\d]+", local or "")
            ),
        )

    def _keys(self, other: Version) -> tuple[Any, Any]:
        return self._key, other._key

    def __hash__(self) -> int:
        return hash(self._key)


StrictVersion = parse = Version


def version_cmp(pkg1: object, pkg2: object, ignore_epoch: bool = False) -> int | None:
    """Returns -1, 0 or 1, or None if a version is empty."""
    texts = [str(it).split(":", 1)[-1] if ignore_epoch else str(it) for it in (pkg1, pkg2)]
    if not all(texts):
        return None
    first, second = map(LooseVersion, texts)
    return -1 if first < second else int(first != second)


def compare(
    ver1: object = "",
    oper: str = "==",
    ver2: object = "",
    cmp_func: Callable[..., Any] | None = None,
    ignore_epoch: bool = False,
) -> bool:
    order = (cmp_func or version_cmp)(ver1, ver2, ignore_epoch=ignore_epoch)
    return isinstance(order, int) and max(-1, min(order, 1)) in _OUTCOMES.get(oper, [])


def warn_until(
    version: object,
    message: str,
    category: type[Warning] = DeprecationWarning,
    stacklevel: int | None = None,
) -> None:
    warnings.warn(message.format(version=version), category, stacklevel=stacklevel or 2)
