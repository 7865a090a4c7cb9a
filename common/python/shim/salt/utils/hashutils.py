"""Digests and base64."""

from __future__ import annotations

import base64
import hashlib
import hmac
import os
from typing import Any, Callable

from salt.utils.data import decode
from salt.utils.stringutils import to_bytes


def base64_b64encode(instr: str | bytes) -> str:
    return base64.b64encode(to_bytes(instr)).decode()


def base64_encodestring(instr: str | bytes) -> str:
    """Writes lines of 76 characters."""
    return base64.encodebytes(to_bytes(instr)).decode()


def base64_b64decode(instr: str | bytes) -> Any:
    """Returns text, or bytes if they are not UTF-8."""
    return decode(base64.b64decode(to_bytes(instr)), keep=True)


base64_decodestring = base64_b64decode


def _digest(algorithm: str) -> Callable[..., str]:
    return lambda instr: hashlib.new(algorithm, to_bytes(instr)).hexdigest()


md5_digest = _digest("md5")
sha1_digest = _digest("sha1")
sha256_digest = _digest("sha256")
sha512_digest = _digest("sha512")


def hmac_compute(string: str | bytes, shared_secret: str | bytes) -> str:
    return hmac.digest(to_bytes(shared_secret), to_bytes(string), "sha256").hex()


def hmac_signature(string: str | bytes, shared_secret: str | bytes, challenge_hmac: Any) -> bool:
    """Checks a signature that is given in base64."""
    expected = base64.b64encode(bytes.fromhex(hmac_compute(string, shared_secret)))
    return hmac.compare_digest(expected, to_bytes(challenge_hmac))


def random_hash(size: int = 0, hash_type: str | None = None) -> str:
    return _digest(hash_type or "md5")(os.urandom(64))


def get_hash(path: str, form: str = "sha256", chunk_size: int = 65536) -> str:
    digest = hashlib.new(form)
    with open(path, "rb") as file:
        while chunk := file.read(chunk_size):
            digest.update(chunk)
    return digest.hexdigest()
