"""Compiled code on disk, shared by all of a user's jobs. It only saves time: any entry may be lost or deleted."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nnet.errors import NnetError
from nnet.io.files import open_output

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:40]


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """`key` is a `digest` of all that the result depends on: source, target and compiler version."""
    code = look_up(key)
    if code is None:
        code = build()
        store(key, code)
    return code


def look_up(key: str) -> bytes | None:
    with suppress(OSError):
        stored = (_folder() / key).read_bytes()
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    return None


def store(key: str, code: bytes) -> None:
    with suppress(OSError, NnetError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_output(str(_folder() / key)) as stream:
            stream.write(hashlib.sha256(code).digest() + code)


def _folder() -> Path:
    # A relative path would load code from whichever folder a job runs in. "~" stays one for a user with no home.
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "nnet")
    raise FileNotFoundError("there is no folder for caches")
