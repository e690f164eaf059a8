"""Checked, bounded files of bytes that any number of processes share."""

import errno
import hashlib
import logging
import os
import re
import secrets
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from .trust import Trust, Untrusted

log = logging.getLogger(__name__)

_MAGIC = b"firesteel cache 2\n"
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
# A key has one entry for each set of guards on its sizes that it was compiled under.
_SLOTS = range(8)
_ENTRY_NAME = re.compile(r"[0-9a-f]+\.\d\.entry")
_PARTIAL_NAME = re.compile(r"\w+\.partial")
# A partial file as old as this was left by a process that died while writing it.
_ABANDONED_AFTER_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class Usage:
    entries: int
    bytes: int


class _Entry(NamedTuple):
    used_at: int
    name: str
    label: bytes
    payload: bytes


@dataclass(slots=True)
class Store:
    """A cache folder. No trouble with the disk stops a compile: a read misses, a write warns."""

    # None if the process has no home, or a relative path has no working directory to start from.
    folder: Path | None
    trust: Trust = field(default_factory=Trust)
    max_bytes: int = 10**9
    # Each write lists the folder, so the number of files is bounded too.
    max_entries: int = 5000
    max_wait_seconds: float = 60.0
    _warned: bool = False

    def read(self, key: bytes) -> Iterator[bytes]:
        """Yields the intact entries under `key`, most recently used first."""
        found = []
        with self._missing_on_error(), self._open("blocks") as blocks:
            found = [x for name in _slots(key) if (x := self._read_file(blocks, name, key))]
        for _, name, label, payload in sorted(found, reverse=True):
            with suppress(OSError), self._open("blocks") as blocks:
                os.utime(name, dir_fd=blocks, follow_symlinks=False)
            _offer_to_torch(key, label + b"\n" + payload)
            yield payload

    def labels(self, ending: bytes) -> list[bytes]:
        """Lists the labels of the intact entries whose keys end so. This is no use of them."""
        found = []
        with self._missing_on_error(), self._open("blocks") as blocks:
            pattern = re.compile(rf"([0-9a-f]{{2}})*{ending.hex()}\.\d\.entry")
            for name, _ in _list(blocks, pattern):
                if entry := self._read_file(blocks, name, bytes.fromhex(name.partition(".")[0])):
                    found.append(entry)
        return [entry.label for entry in sorted(found, reverse=True)]

    def write(self, key: bytes, payload: bytes, label: bytes = b"") -> None:
        """Add an entry under `key`, with a label of one line. Readers see all of it or none."""
        body = label + b"\n" + payload
        if _HEADER_BYTES + len(body) > self.max_bytes:
            return
        _offer_to_torch(key, body)
        try:
            with self._open("blocks", create=True) as blocks:
                name = self._slot_to_fill(blocks, key)
                self._write_file(blocks, name, _header(key, body) + body)
                self._evict(blocks)
        except OSError as error:
            self._warn(error)

    @contextmanager
    def turn(self, key: bytes) -> Iterator[None]:
        """Let one process at a time be the first to make `key`.

        The others wait for it, and should then read again. They go on together, without the lock:
        what the first could not store, or died making, is no reason to queue.
        """
        with ExitStack() as held:
            try:
                lock = self._lock(key)
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    with suppress(Timeout), lock.acquire(timeout=self.max_wait_seconds):
                        pass
            except (OSError, NotImplementedError) as error:
                log.debug("compiling without a lock: %s", error)
            yield

    def usage(self) -> Usage:
        sizes = []
        with suppress(FileNotFoundError), self._open("blocks") as blocks:
            sizes = [status.st_size for _, status in _list(blocks, _ENTRY_NAME)]
        return Usage(len(sizes), sum(sizes))

    def clear(self) -> Usage:
        """Delete the entries, and nothing else that is in the folder. Returns what went."""
        usage = self.usage()
        with suppress(FileNotFoundError), self._open("blocks") as blocks:
            for name, _ in _list(blocks, _ENTRY_NAME) + _list(blocks, _PARTIAL_NAME):
                _remove(blocks, name)
        return usage

    def located(self) -> Path:
        """Gives the folder. Raises `OSError` if there is none."""
        if self.folder is None:
            raise OSError(errno.EINVAL, "the home folder or the working directory is missing")
        return self.folder

    def _open(self, name: str, create: bool = False) -> AbstractContextManager[int]:
        return self.trust.folder(self.located(), name, create)

    def _lock(self, key: bytes) -> BaseFileLock:
        # Lock files cannot be deleted safely, so keys share a bounded number of them.
        path = self.located() / "locks" / f"{key.hex()[:3]}.lock"
        with (
            self._open("locks", create=True) as locks,
            suppress(FileNotFoundError),
            self.trust.file(path, locks),
        ):
            log.debug("%s is there from an earlier compile", path)
        return FileLock(path, mode=self.trust.file_mode)

    def _slot_to_fill(self, blocks: int, key: bytes) -> str:
        """Picks an empty or damaged slot, or else the one that has gone unused for longest."""
        taken = []
        for name in _slots(key):
            entry = self._read_file(blocks, name, key)
            if entry is None:
                return name
            taken.append(entry)
        return min(taken).name

    def _read_file(self, blocks: int, name: str, key: bytes) -> _Entry | None:
        path = self.located() / "blocks" / name
        with self._missing_on_error(), self.trust.file(path, blocks) as descriptor:
            status = os.fstat(descriptor)
            if status.st_size <= self.max_bytes:
                with open(descriptor, "rb", closefd=False) as file:
                    header, label, payload = file.read(_HEADER_BYTES), file.readline(), file.read()
                if header == _header(key, label, payload):
                    return _Entry(status.st_mtime_ns, name, label[:-1], payload)
        return None

    def _write_file(self, blocks: int, name: str, content: bytes) -> None:
        # There is no fsync: what a power cut tears fails its checksum.
        partial = f"{secrets.token_hex(8)}.partial"
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=blocks)
        try:
            with open(descriptor, "wb") as file:
                self.trust.share(descriptor, self.trust.file_mode)
                file.write(content)
            # Somebody may be clearing the cache.
            with suppress(FileNotFoundError):
                os.replace(partial, name, src_dir_fd=blocks, dst_dir_fd=blocks)
        finally:
            _remove(blocks, partial)

    def _evict(self, blocks: int) -> None:
        for name, status in _list(blocks, _PARTIAL_NAME):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                _remove(blocks, name)
        newest_first = sorted(_list(blocks, _ENTRY_NAME), key=lambda file: -file[1].st_mtime_ns)
        total = 0
        for count, (name, status) in enumerate(newest_first, start=1):
            total += status.st_size
            if total > self.max_bytes or count > self.max_entries:
                _remove(blocks, name)

    def _missing_on_error(self) -> "_Swallowing":
        """Make a context that swallows an `OSError`.

        A generator that did so would leave a cycle, which keeps its callers' tensors alive.
        """
        return _Swallowing(self._warn)

    def _warn(self, error: OSError) -> None:
        # A log record, because `-W error` would turn a Python warning into a failed run.
        if not self._warned:
            self._warned = True
            log.warning("firesteel %s", self.explain(error))

    def explain(self, error: OSError) -> str:
        """Says what went wrong and what to do, as a sentence that lacks its subject."""
        if isinstance(error, Untrusted):
            return (
                f"does not trust its cache, which holds code: {error.strerror}. Set "
                "FIRESTEEL_CACHE_DIR to a folder that only you can write, or name the group "
                "that shares this one in FIRESTEEL_CACHE_GROUP."
            )
        place = f" in {self.folder}" if self.folder else ""
        return (
            f"cannot write to its cache{place} ({error.strerror or error}), so the next run will "
            "compile again. Set FIRESTEEL_CACHE_DIR to a folder that can be written."
        )


def _offer_to_torch(key: bytes, body: bytes) -> None:
    """Adds an entry to torch's cache artifacts, in a process that compiles."""
    if artifacts := sys.modules.get(f"{__package__}.artifacts"):
        artifacts.record_artifact(key, body)


def _slots(key: bytes) -> list[str]:
    return [f"{key.hex()}.{slot}.entry" for slot in _SLOTS]


def _list(folder: int, pattern: re.Pattern[str]) -> list[tuple[str, os.stat_result]]:
    files = []
    for name in filter(pattern.fullmatch, os.listdir(folder)):
        with suppress(FileNotFoundError):
            files.append((name, os.lstat(name, dir_fd=folder)))
    return [(name, status) for name, status in files if not stat.S_ISDIR(status.st_mode)]


def _remove(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=folder)


def _header(key: bytes, *body: bytes) -> bytes:
    """Makes an entry's header. Its checksum covers the key, so a renamed entry fails it."""
    checksum = hashlib.sha256(key)
    for part in body:
        checksum.update(part)
    return _MAGIC + checksum.digest()


class _Swallowing(AbstractContextManager[None]):
    def __init__(self, warn: Callable[[OSError], None]) -> None:
        self._warn = warn

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Untrusted):
            self._warn(error)
        return isinstance(error, OSError)
