"""Asks Linux whether pages of memory have been written to, which takes no look at their contents.

From 6.7 on, a userfaultfd can write-protect pages so that the kernel itself lifts the protection at
the first write, with no signal and no handler. `PAGEMAP_SCAN` finds and protects such pages again.
"""

import ctypes
import fcntl
import functools
import mmap
import os
import platform
import resource
import struct
import sys
import threading
import weakref

PAGE_BYTES = mmap.PAGESIZE

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1
_API, _REGISTER, _SCAN = 0xC018AA3F, 0xC020AA00, 0xC0606610
_API_VERSION = 0xAA
_PROTECT_UNPOPULATED, _PROTECT_ASYNCHRONOUSLY = 1 << 13, 1 << 15
_MODE_PROTECT = 2
_PROTECT_MATCHING, _REQUIRE_REGISTERED = 1, 2
_IS_WRITTEN = 2


class Watch:
    """Watches the whole pages from `start` to `end`."""

    __slots__ = ("__weakref__", "_tracker", "end", "start", "was_written")

    def __init__(self, tracker: "_Tracker", start: int, end: int) -> None:
        self._tracker, self.start, self.end = tracker, start, end
        # Set when a newer watch on the same pages has erased the kernel's record.
        self.was_written = False

    def is_clean(self) -> bool:
        return self._tracker.is_clean(self)


def watch(start: int, end: int) -> Watch | None:
    """Starts to watch pages. None where the kernel is too old, or a sandbox forbids it."""
    tracker = _tracker_of(os.getpid())
    return None if tracker is None else tracker.watch(start, end)


def can_watch() -> bool:
    return _tracker_of(os.getpid()) is not None


def fault_count() -> tuple[int, int]:
    """Gives this process, and the number of page faults that all its threads have taken."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt + usage.ru_majflt


def is_mapped_shared(address: int) -> bool:
    """Says whether memory can be written through other pages, such as another process's."""
    try:
        with open("/proc/self/maps", "rb") as maps:
            shared = [line.partition(b" ")[0] for line in maps if b"s " in line[:40]]
    except OSError:
        return True
    spans = (span.split(b"-") for span in shared)
    return any(int(start, 16) <= address < int(end, 16) for start, end in spans)


class _Tracker:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._watches = weakref.WeakSet[Watch]()
        self._regions = (ctypes.c_uint64 * 3)()
        number, flags = _USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY
        self._faults = ctypes.CDLL(None).syscall(number, flags)
        if self._faults < 0:
            raise OSError("no userfaultfd")
        weakref.finalize(self, os.close, self._faults)
        _control(
            self._faults, _API, _API_VERSION, _PROTECT_UNPOPULATED | _PROTECT_ASYNCHRONOUSLY, 0
        )
        self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)

    def watch(self, start: int, end: int) -> Watch | None:
        with self._lock:
            for other in self._watches:
                if other.start < end and start < other.end and self._is_written(other):
                    other.was_written = True
            try:
                _control(self._faults, _REGISTER, start, end - start, _MODE_PROTECT, 0)
                self._scan(start, end, _PROTECT_MATCHING, regions=0)
            except OSError:
                return None
            made = Watch(self, start, end)
            if self._is_written(made):
                return None
            self._watches.add(made)
            return made

    def is_clean(self, watch: Watch) -> bool:
        # A forked child's descriptors still speak of its parent's memory.
        if self._process != os.getpid():
            return False
        with self._lock:
            return not (watch.was_written or self._is_written(watch))

    def _is_written(self, watch: Watch) -> bool:
        try:
            return self._scan(watch.start, watch.end, 0, regions=1) > 0
        except OSError:  # Other memory has been mapped in its place.
            return True

    def _scan(self, start: int, end: int, flags: int, regions: int) -> int:
        """Counts the runs of written pages, up to `regions`."""
        found = ctypes.addressof(self._regions) if regions else 0
        walk = flags | _REQUIRE_REGISTERED, start, end, 0, found, regions, regions
        inverted, required, any_of, returned = 0, _IS_WRITTEN, 0, _IS_WRITTEN
        return _control(self._pagemap, _SCAN, 96, *walk, inverted, required, any_of, returned)


def _control(descriptor: int, request: int, *fields: int) -> int:
    return fcntl.ioctl(descriptor, request, bytearray(struct.pack(f"{len(fields)}Q", *fields)))


@functools.cache
def _tracker_of(process: int) -> _Tracker | None:
    if sys.platform != "linux" or platform.machine() not in _USERFAULTFD:
        return None
    try:
        return _Tracker()
    except OSError:
        return None
