"""Who may have written the cache. Loading an entry runs it, so nobody else may choose one."""

import errno
import grp
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


class Untrusted(OSError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(errno.EPERM, f"{path} {reason}")


@dataclass(frozen=True, slots=True)
class Trust:
    """Who may write the cache: this user, root, and the members of `group`, a name or a number."""

    group: str | None = None

    @property
    def file_mode(self) -> int:
        return 0o660 if self.group else 0o600

    @contextmanager
    def folder(self, root: Path, name: str, create: bool = False) -> Iterator[int]:
        """Check and open `root / name`. What is done through the descriptor is done in it."""
        if create:
            root.parent.mkdir(parents=True, exist_ok=True)
            self._make_folder(root, None)
        link = root.lstat()
        if stat.S_ISLNK(link.st_mode) and link.st_uid not in (os.geteuid(), 0):
            raise Untrusted(root, "is a symbolic link that another user made")
        with _opened(root, os.O_DIRECTORY, None) as outer:
            status = os.fstat(outer)
            # In a sticky folder, such as /tmp, others can add names and not replace them.
            self._check_writers(root, status, may_be_open=bool(status.st_mode & stat.S_ISVTX))
            if create:
                self._make_folder(Path(name), outer)
            with self._checked(root / name, outer, stat.S_IFDIR) as inner:
                yield inner

    @contextmanager
    def file(self, path: Path, folder: int) -> Iterator[int]:
        """Check a file of a checked folder, and open it for reading."""
        with self._checked(path, folder, stat.S_IFREG) as file:
            yield file

    def share(self, descriptor: int, mode: int) -> None:
        """Give something new to the group, whatever the umask."""
        if self.group:
            os.fchown(descriptor, -1, self._group_id())
            os.fchmod(descriptor, mode)

    def _make_folder(self, path: Path, parent: int | None) -> None:
        self._group_id()
        with suppress(FileExistsError):
            os.mkdir(path, 0o700, dir_fd=parent)
            with _opened(path, os.O_DIRECTORY | os.O_NOFOLLOW, parent) as made:
                self.share(made, stat.S_ISGID | 0o770)

    @contextmanager
    def _checked(self, path: Path, parent: int, kind: int) -> Iterator[int]:
        # Before opening, since opening a device has effects, and after, in case it was swapped.
        _check_kind(path, os.lstat(path.name, dir_fd=parent), kind)
        with _opened(Path(path.name), os.O_NOFOLLOW, parent) as descriptor:
            status = os.fstat(descriptor)
            _check_kind(path, status, kind)
            self._check_writers(path, status)
            yield descriptor

    def _check_writers(self, path: Path, status: os.stat_result, may_be_open: bool = False) -> None:
        is_the_groups = status.st_gid == self._group_id()
        if status.st_uid not in (os.geteuid(), 0) and not is_the_groups:
            raise Untrusted(path, "belongs to another user")
        if status.st_mode & stat.S_IWOTH and not may_be_open:
            raise Untrusted(path, "can be written by everybody")
        if status.st_mode & stat.S_IWGRP and not (is_the_groups or may_be_open):
            raise Untrusted(path, "can be written by its group")

    def _group_id(self) -> int:
        """Look up the group's number, which is -1 if there is no group."""
        if not self.group:
            return -1
        try:
            return int(self.group) if self.group.isdecimal() else grp.getgrnam(self.group).gr_gid
        except KeyError:
            reason = f"FIRESTEEL_CACHE_GROUP is {self.group!r}, and there is no such group"
            raise OSError(errno.EINVAL, reason) from None


def _check_kind(path: Path, status: os.stat_result, kind: int) -> None:
    if stat.S_ISLNK(status.st_mode):
        raise Untrusted(path, "is a symbolic link")
    if stat.S_IFMT(status.st_mode) != kind:
        raise Untrusted(path, "is not a folder" if kind == stat.S_IFDIR else "is not a plain file")


@contextmanager
def _opened(path: Path, flags: int, parent: int | None) -> Iterator[int]:
    # Opening a FIFO would otherwise wait for a writer.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
