"""Checked, bounded files of bytes that any number of processes share."""

import hashlib
import logging
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)

_MAGIC = b"firesteel cache 1\n"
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


@dataclass(slots=True)
class Store:
    """A cache folder. No trouble with the disk stops a compile: a read misses, a write warns."""

    folder: Path
    max_bytes: int = 10**9
    # Each write lists the folder, so the number of files is bounded too.
    max_entries: int = 5000
    max_wait_seconds: float = 60.0
    _warned: bool = False

    def read(self, key: bytes) -> Iterator[bytes]:
        """The intact entries under `key`, most recently used first."""
        found = [entry for path in self._slots(key) if (entry := self._read_file(path, key))]
        for _, path, payload in sorted(found, reverse=True):
            with suppress(OSError):
                os.utime(path)
            yield payload

    def write(self, key: bytes, payload: bytes) -> None:
        """Add an entry under `key`. Readers see all of it or none of it."""
        if _HEADER_BYTES + len(payload) > self.max_bytes:
            return
        try:
            self._write_file(self._slot_to_fill(key), _header(key, payload) + payload)
            self._evict()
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
                # Lock files cannot be deleted safely, so keys share a bounded number of them.
                lock = FileLock(self._make_folder("locks") / f"{key.hex()[:3]}.lock", mode=0o600)
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    with suppress(Timeout), lock.acquire(timeout=self.max_wait_seconds):
                        pass
            except (OSError, NotImplementedError) as error:
                log.debug("compiling without a lock: %s", error)
            yield

    def usage(self) -> Usage:
        sizes = [status.st_size for _, status in self._list(_ENTRY_NAME)]
        return Usage(len(sizes), sum(sizes))

    def clear(self) -> Usage:
        """Delete the entries, and nothing else that is in the folder. Returns what went."""
        usage = self.usage()
        for path, _ in self._list(_ENTRY_NAME) + self._list(_PARTIAL_NAME):
            path.unlink(missing_ok=True)
        return usage

    def _slots(self, key: bytes) -> list[Path]:
        return [self.folder / "blocks" / f"{key.hex()}.{slot}.entry" for slot in _SLOTS]

    def _slot_to_fill(self, key: bytes) -> Path:
        """An empty or damaged slot, or else the one that has gone unused for longest."""
        taken = []
        for path in self._slots(key):
            entry = self._read_file(path, key)
            if entry is None:
                return path
            taken.append(entry[:2])
        return min(taken)[1]

    def _read_file(self, path: Path, key: bytes) -> tuple[int, Path, bytes] | None:
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                if not _is_trusted(status) or status.st_size > self.max_bytes:
                    return None
                header, payload = file.read(_HEADER_BYTES), file.read()
        except OSError:
            return None
        return (status.st_mtime_ns, path, payload) if header == _header(key, payload) else None

    def _write_file(self, path: Path, content: bytes) -> None:
        # There is no fsync: what a power cut tears fails its checksum.
        handle, partial = tempfile.mkstemp(suffix=".partial", dir=self._make_folder("blocks"))
        try:
            with open(handle, "wb") as file:
                file.write(content)
            # Somebody may be clearing the cache.
            with suppress(FileNotFoundError):
                os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _make_folder(self, name: str) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.folder / name).mkdir(mode=0o700, exist_ok=True)
        return self.folder / name

    def _evict(self) -> None:
        for path, status in self._list(_PARTIAL_NAME):
            if time.time() - status.st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink(missing_ok=True)
        newest_first = sorted(self._list(_ENTRY_NAME), key=lambda file: -file[1].st_mtime_ns)
        total = 0
        for count, (path, status) in enumerate(newest_first, start=1):
            total += status.st_size
            if total > self.max_bytes or count > self.max_entries:
                path.unlink(missing_ok=True)

    def _list(self, pattern: re.Pattern[str]) -> list[tuple[Path, os.stat_result]]:
        files = []
        with suppress(FileNotFoundError), os.scandir(self.folder / "blocks") as listing:
            for item in listing:
                if pattern.fullmatch(item.name) and item.is_file():
                    with suppress(FileNotFoundError):
                        files.append((Path(item.path), item.stat()))
        return files

    def _warn(self, error: OSError) -> None:
        # A log record, because `-W error` would turn a Python warning into a failed run.
        if not self._warned:
            self._warned = True
            log.warning(
                "firesteel cannot write to its cache in %s (%s), so the next run will compile "
                "again. Set FIRESTEEL_CACHE_DIR to a folder that can be written.",
                self.folder,
                error.strerror or error,
            )


def _header(key: bytes, payload: bytes) -> bytes:
    """The checksum covers the key, so an entry under another's name fails it."""
    checksum = hashlib.sha256(key)
    checksum.update(payload)
    return _MAGIC + checksum.digest()


def _is_trusted(status: os.stat_result) -> bool:
    """An entry is code, so it must not be one that another user wrote or could have changed."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & stat.S_IWOTH
