"""Opens, locks, copies and removes files."""

from __future__ import annotations

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from salt._package import lacks
from salt.exceptions import FileLockError, SaltInvocationError
from salt.utils import stringutils

TEMPFILE_PREFIX = "__salt.tmp."
LOCAL_PROTOS = ("", "file")
REMOTE_PROTOS = ("http", "https", "ftp", "swift", "s3")
VALID_PROTOS = ("salt", "file", *REMOTE_PROTOS)
HASHES = {"md5": 32, "sha1": 40, "sha224": 56, "sha256": 64, "sha384": 96, "sha512": 128}
HASHES_REVMAP = {length: name for name, length in HASHES.items()}


def fopen(file: Any, mode: str = "r", *args: Any, binary: bool = False, **kwargs: Any) -> IO[Any]:
    """Like `open`, but text is UTF-8 and line endings are not translated."""
    if file in (0, 1, 2):
        raise TypeError(f"fopen does not open the standard descriptor {file}")
    if binary and "b" not in mode:
        mode = mode.replace("t", "") + "b"
    if "b" not in mode:
        kwargs = {"encoding": "utf-8", **kwargs, "newline": kwargs.get("newline") or ""}
    return open(file, mode, *args, **kwargs)


@contextmanager
def flopen(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Iterator[IO[Any]]:
    """`fopen` with a lock, which is exclusive for a writer. It ends after the last write."""
    with fopen(file, mode, *args, **kwargs) as opened:
        fcntl.flock(opened, fcntl.LOCK_EX if opened.writable() else fcntl.LOCK_SH)
        yield opened


@contextmanager
def fpopen(
    *args: Any, uid: int = -1, gid: int = -1, mode: int | None = None, **kwargs: Any
) -> Iterator[IO[Any]]:
    """`fopen` that sets the owner and the permissions before anything is written."""
    with fopen(*args, **kwargs) as opened:
        if (uid, gid) != (-1, -1):
            os.fchown(opened.fileno(), uid, gid)
        if mode is not None:
            os.fchmod(opened.fileno(), mode)
        yield opened


@contextmanager
def wait_lock(
    path: str,
    lock_fn: str | None = None,
    timeout: float = 5,
    sleep: float = 0.1,
    time_start: float | None = None,
) -> Iterator[None]:
    """Holds the lock file `lock_fn`. As in Salt, any failure becomes a `FileLockError`."""
    lock = lock_fn or f"{path}.w"
    start = time.time() if time_start is None else time_start
    try:
        while not _create(lock):
            if time.time() - start >= timeout:
                raise FileLockError(f"{lock} is still locked after {timeout} seconds", start)
            time.sleep(sleep)
        try:
            yield
        finally:
            os.remove(lock)
    except FileLockError:
        raise
    except Exception as error:
        raise FileLockError(f"failed with the lock {lock}: {error}", start) from error


def _create(path: str) -> bool:
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        return True
    return False


def get_umask() -> int:
    with set_umask(0o077) as before:
        return before or 0


@contextmanager
def set_umask(mask: int | None) -> Iterator[int | None]:
    before = None if mask is None else os.umask(mask)
    try:
        yield before
    finally:
        if before is not None:
            os.umask(before)


def mkstemp(*args: Any, close_fd: bool = True, **kwargs: Any) -> Any:
    """Returns a new private file's path, or its descriptor and path if it stays open."""
    import tempfile

    descriptor, path = tempfile.mkstemp(*args, **{"prefix": TEMPFILE_PREFIX, **kwargs})
    if not close_fd:
        return descriptor, path
    os.close(descriptor)
    return path


def copyfile(source: str, dest: str, backup_mode: str = "", cachedir: str = "") -> None:
    """Replaces `dest` in one step. It keeps its owner and mode, and a new file is private."""
    import shutil

    from salt.utils.atomicfile import AtomicFile

    if backup_mode in ("minion", "both"):
        raise SaltInvocationError(lacks("backup_mode in copyfile"))
    with open(source, "rb") as old, AtomicFile(dest, "wb", new_mode=0o600) as new:
        shutil.copyfileobj(old, new)


def recursive_copy(source: str, dest: str) -> None:
    import shutil

    for directory, _, names in os.walk(source):
        target = os.path.normpath(os.path.join(dest, os.path.relpath(directory, source)))
        os.makedirs(target, exist_ok=True)
        for name in names:
            shutil.copyfile(os.path.join(directory, name), os.path.join(target, name))


def rename(src: str, dst: str) -> None:
    os.rename(src, dst)


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.remove(path)


def safe_rm(tgt: str) -> None:
    with suppress(OSError):
        os.remove(tgt)


def rm_rf(path: str) -> None:
    import shutil

    if stat.S_ISDIR(os.lstat(path).st_mode):
        shutil.rmtree(path)
    else:
        os.remove(path)


def is_empty(filename: str) -> bool:
    return os.path.exists(filename) and not os.path.getsize(filename)


def _start(path: str, size: int) -> bytes | None:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(size)
    return None


def is_text(fp_: Any, blocksize: int = 512) -> bool:
    """Takes an open file or a path."""
    start = fp_.read(blocksize) if hasattr(fp_, "read") else _start(fp_, blocksize)
    return start is not None and not stringutils.is_binary(start)


def is_binary(path: str) -> bool:
    return os.path.isfile(path) and stringutils.is_binary(_start(path, 2048))


def normalize_mode(mode: object) -> str | None:
    """Returns at least four digits, as in "0644"."""
    if mode is None:
        return None
    return str(mode).strip("\"'").lstrip("0o").rjust(4, "0")


def st_mode_to_octal(mode: object) -> str:
    return oct(mode)[-4:] if isinstance(mode, int) else ""


def safe_filename_leaf(file_basename: str) -> str:
    return file_basename.translate({code: f"%{code:02X}" for code in b'\\:/*?"<>|'})
