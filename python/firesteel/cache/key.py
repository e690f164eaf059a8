"""The name of an entry: what was compiled, by which software, for which machine."""

import functools
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from .._compat import machine


def entry_key(block: bytes, ambient: bytes, device_types: Iterable[str]) -> bytes:
    versions = (sys.implementation.cache_tag, torch.__version__, torch.version.git_version)
    parts = (
        block,
        ambient,
        versions,
        source_digest(Path(__file__).parent.parent),
        machine.fingerprint(sorted(device_types)),
    )
    return hashlib.sha256(repr(parts).encode()).digest()


@functools.cache
def source_digest(package: Path) -> bytes:
    """A digest of contents rather than of dates or places, so that it is the same in a copy."""
    digest = hashlib.sha256()
    for path in sorted([*package.rglob("*.py"), *package.glob("*.so")]):
        content = path.read_bytes()
        digest.update(f"{path.relative_to(package)} {len(content)}\n".encode())
        digest.update(content)
    return digest.digest()
