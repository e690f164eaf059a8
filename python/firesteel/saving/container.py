"""The bytes of a saved file: named blobs in the safetensors layout, followed by their checksum.

The safetensors library would write blobs at any multiple of 8, and kernels are quicker at 64.
"""

import json
import mmap
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from .._core.checksum import checksum

FORMAT = 1
ALIGNMENT = 64

_VERSION, _CHECKSUM = "firesteel_format", "checksum"
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 16
_LONGEST_HEADER = 100_000_000  # As in safetensors.

PathLike = str | os.PathLike[str]


class BadFile(ValueError):
    """A file is no saved model, or is damaged. The message is a clause: "it is cut short"."""


class Blob(NamedTuple):
    """Bytes to write. They are asked for one blob at a time, since they may have to be copied."""

    length: int
    content: Callable[[], bytes | memoryview]


def require_writable(path: PathLike) -> str:
    """Finds the file that `path` leads to, and refuses a place where none can be put."""
    target = os.path.realpath(os.fsdecode(path))
    if os.path.isdir(target):
        raise IsADirectoryError(f"firesteel.save writes one file, and {target!r} is a folder.")
    if os.path.exists(target) and not os.path.isfile(target):
        raise OSError(f"firesteel.save would replace {target!r}, which is not a regular file.")
    if not os.path.isdir(folder := os.path.dirname(target)):
        raise FileNotFoundError(f"firesteel.save cannot write to {folder!r}, which is no folder.")
    return target


def write_file(path: PathLike, blobs: Mapping[str, Blob]) -> None:
    """Writes a file. Readers see the old one or the whole new one, even after a power cut."""
    target = require_writable(path)
    partial = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "x+b") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, partial)  # A private file stays private.
            file.write(_header(blobs))
            for blob in blobs.values():
                file.write(blob.content())
                file.write(b" " * (_padded(blob.length) - blob.length))
            file.flush()
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as written:
                total = checksum(memoryview(written))
            file.write(total.to_bytes(_CHECKSUM_BYTES, "little"))
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None
    finally:
        with suppress(OSError):
            os.unlink(partial)


def _padded(length: int) -> int:
    return max(length + -length % ALIGNMENT, ALIGNMENT)


def _header(blobs: Mapping[str, Blob]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {_VERSION: str(FORMAT)}}
    lengths = {name: _padded(blob.length) for name, blob in blobs.items()}
    start = 0
    for name, length in {**lengths, _CHECKSUM: _CHECKSUM_BYTES}.items():
        entries[name] = {"dtype": "U8", "shape": [length], "data_offsets": [start, start + length]}
        start += length
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(_padded(_LENGTH_BYTES + len(text)) - _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


class MappedFile:
    """A checked file in memory. Pages are shared with other processes until they are written to."""

    def __init__(self, path: PathLike) -> None:
        if not stat.S_ISREG(os.stat(os.fspath(path)).st_mode):
            raise BadFile("it is not a regular file")
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size <= _LENGTH_BYTES:
                raise BadFile("it is too short to be a saved model")
            self._memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        self._start, entries = _read_header(self._memory)
        self.format = _format_of(entries.pop("__metadata__", None))
        self._spans = {name: _span(entry) for name, entry in entries.items()}
        expected = self._start + max((end for _, end in self._spans.values()), default=0)
        if (found := len(self._memory)) != expected:
            fault = "cut short" if found < expected else "damaged"
            raise BadFile(f"it is {fault}: it has {found} bytes, and its header says {expected}")
        total = int.from_bytes(self._memory[-_CHECKSUM_BYTES:], "little")
        if checksum(self._memory[:-_CHECKSUM_BYTES]) != total:
            raise BadFile("it is damaged: its checksum does not match")

    def __len__(self) -> int:
        return len(self._memory)

    def blob(self, name: str) -> memoryview:
        if name not in self._spans:
            raise BadFile(f"it is damaged: it has no part {name!r}")
        start, end = self._spans[name]
        if (self._start + start) % ALIGNMENT or (end - start) % ALIGNMENT:
            raise BadFile(f"it is damaged: its part {name!r} is not aligned")
        return self._memory[self._start + start : self._start + end]


def _read_header(memory: memoryview) -> tuple[int, dict[str, object]]:
    """Reads the table of blobs, and where the first of them starts."""
    start = _LENGTH_BYTES + int.from_bytes(memory[:_LENGTH_BYTES], "little")
    if memory[_LENGTH_BYTES] != ord("{") or start > _LONGEST_HEADER:
        raise BadFile("it was not written by firesteel.save, or its start is damaged")
    if start > len(memory):
        raise BadFile("it is cut short, within its header")
    try:
        return start, json.loads(bytes(memory[_LENGTH_BYTES:start]).decode())
    except (ValueError, RecursionError):
        raise BadFile("it was not written by firesteel.save, or its header is damaged") from None


def _format_of(metadata: object) -> int:
    version = metadata.get(_VERSION) if isinstance(metadata, dict) else None
    if not (
        isinstance(version, str) and version.isdecimal() and len(version) < 10 and int(version)
    ):
        raise BadFile("it was not written by firesteel.save, or its header is damaged")
    if int(version) > FORMAT:
        raise BadFile(
            f"it has the newer format {version}, and this release reads up to {FORMAT}. "
            "Upgrade firesteel"
        )
    return int(version)


def _span(entry: object) -> tuple[int, int]:
    match entry:
        case {"data_offsets": [int(start), int(end)]} if 0 <= start < end:
            return start, end
    raise BadFile("its header is damaged")
