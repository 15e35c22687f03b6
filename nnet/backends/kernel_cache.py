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
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nnet")
    path = folder / key
    with suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    code = build()
    with suppress(OSError, NnetError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open_output(str(path.absolute())) as stream:
            stream.write(hashlib.sha256(code).digest() + code)
    return code
