"""Writes a file so that readers see all of the old content or all of the new."""

from __future__ import annotations

import os
import stat
from typing import Any

from salt.utils import files

atomic_rename = os.rename


class AtomicFile:
    """A temporary file that takes the place, owner and mode of `path` when it is closed."""

    def __init__(self, path: str, mode: str, new_mode: int) -> None:
        self._path, self._new_mode = path, new_mode
        # Opened again by name, it could be a link that the directory's owner has put in its place.
        directory = os.path.dirname(path) or "."
        descriptor, self._temporary = files.mkstemp(prefix=".", dir=directory, close_fd=False)
        self._file = files.fopen(descriptor, mode)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.close()
        else:
            self._discard()

    def close(self) -> None:
        if self._file.closed:
            return
        try:
            self._file.flush()
            descriptor, mode = self._file.fileno(), self._new_mode
            if os.path.isfile(self._path):
                old = os.stat(self._path)
                os.fchown(descriptor, old.st_uid, old.st_gid)
                mode = stat.S_IMODE(old.st_mode)
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
            os.rename(self._temporary, self._path)
        finally:
            self._discard()

    def _discard(self) -> None:
        files.remove(self._temporary)
        self._file.close()


def atomic_open(filename: str, mode: str = "w") -> AtomicFile:
    if "w" not in mode:
        raise TypeError(f"atomic_open only writes whole files, so the mode cannot be {mode!r}")
    return AtomicFile(filename, mode, new_mode=0o666 & ~files.get_umask())
