import errno
import os
import shutil
import stat
import subprocess
import sys
import threading
import time

import pytest
from filelock import FileLock

from firesteel import cache
from firesteel.cache import Store, Usage
from firesteel.cli.cache import run

KEY, OTHER_KEY = b"\x01" * 32, b"\x02" * 32


@pytest.fixture
def store(cache_dir):
    return Store(cache_dir)


def entry_files(store):
    return sorted(store.folder.glob("blocks/*.entry"))


def age(store, seconds):
    for path in (store.folder / "blocks").iterdir():
        then = path.stat().st_mtime - seconds
        os.utime(path, (then, then))


def test_a_key_holds_several_entries_and_gives_the_newest_first(store):
    store.write(KEY, b"old")
    age(store, 10)
    store.write(KEY, b"new")
    assert list(store.read(KEY)) == [b"new", b"old"]
    assert list(store.read(OTHER_KEY)) == []


def test_a_full_key_loses_its_oldest_entry(store):
    for number in range(10):
        store.write(KEY, bytes([number]))
        age(store, 10)
    assert sorted(store.read(KEY)) == [bytes([number]) for number in range(2, 10)]


def test_reading_makes_no_folder(store):
    assert list(store.read(KEY)) == []
    assert store.usage() == store.clear() == Usage(0, 0)
    assert not store.folder.exists()


def test_everything_is_private_whatever_the_umask(store):
    before = os.umask(0)
    try:
        with store.turn(KEY):
            store.write(KEY, b"code")
    finally:
        os.umask(before)
    paths = [store.folder, *store.folder.rglob("*")]
    assert len(paths) >= 4
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_any_truncation_or_changed_byte_is_a_miss(store):
    store.write(KEY, b"some compiled code")
    (path,) = entry_files(store)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            assert list(store.read(KEY)) == []
    store.write(KEY, b"again")
    assert entry_files(store) == [path]
    assert list(store.read(KEY)) == [b"again"]


def test_an_entry_under_another_name_is_a_miss(store):
    store.write(KEY, b"code")
    (path,) = entry_files(store)
    shutil.copy(path, str(path).replace(KEY.hex(), OTHER_KEY.hex()))
    assert list(store.read(OTHER_KEY)) == []


@pytest.mark.parametrize("limit", [{"max_bytes": 3500}, {"max_entries": 3}])
def test_the_entries_unused_for_longest_make_room(cache_dir, limit):
    store = Store(cache_dir, **limit)
    keys = [bytes([number]) * 32 for number in range(5)]
    for key in keys:
        store.write(key, bytes(1000))
        age(store, 10)
        list(store.read(keys[0]))
    assert [key for key in keys if list(store.read(key))] == [keys[0], keys[3], keys[4]]


def test_an_entry_too_large_for_the_cache_evicts_nothing(cache_dir):
    store = Store(cache_dir, max_bytes=1000)
    store.write(KEY, b"small")
    store.write(OTHER_KEY, bytes(1000))
    assert list(store.read(KEY)) == [b"small"]
    assert store.usage().entries == 1


def test_a_partial_file_is_swept_only_once_it_is_old(store):
    store.write(KEY, b"code")
    partial = store.folder / "blocks" / "tmp1234.partial"
    partial.write_bytes(b"half")
    store.write(KEY, b"code")
    assert partial.exists()
    age(store, 2 * 3600)
    store.write(KEY, b"code")
    assert not partial.exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_warns_once_and_leaves_nothing(store, monkeypatch, caplog, code):
    def refuse(*args, **keywords):
        raise OSError(code, os.strerror(code))

    store.write(KEY, b"kept")
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    store.write(OTHER_KEY, b"lost")
    store.write(OTHER_KEY, b"lost")
    (message,) = caplog.messages
    assert os.strerror(code) in message and str(store.folder) in message
    assert list(store.read(KEY)) == [b"kept"]
    assert len(list((store.folder / "blocks").iterdir())) == 1


def test_a_turn_waits_for_the_one_before(store):
    started = threading.Event()

    def make():
        with store.turn(KEY):
            started.set()
            time.sleep(0.2)
            store.write(KEY, b"made")

    maker = threading.Thread(target=make)
    maker.start()
    started.wait()
    with store.turn(KEY):
        assert list(store.read(KEY)) == [b"made"]
    maker.join()


def test_a_holder_that_hangs_is_not_waited_for_and_one_that_dies_frees_the_lock(cache_dir):
    script = (
        "import sys; from firesteel.cache import open_store\n"
        f"with open_store().turn({KEY!r}): print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as holder:
        holder.stdout.readline()
        (lock_file,) = cache_dir.glob("locks/*")
        with Store(cache_dir, max_wait_seconds=0.1).turn(KEY):
            assert holder.poll() is None
        holder.kill()
    with FileLock(lock_file).acquire(blocking=False) as lock:
        assert lock.is_locked


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    folder = cache.open_store().folder
    assert folder.is_relative_to(tmp_path) and folder.name == "firesteel"


def test_the_commands_report_and_clear_only_entries(store, capsys):
    store.write(KEY, bytes(2000))
    store.write(OTHER_KEY, bytes(2000))
    others = [store.folder / "notes.txt", store.folder / "blocks" / "notes.txt"]
    for path in others:
        path.write_text("mine")

    assert run("info") == 0
    report = capsys.readouterr().out
    assert str(store.folder) in report and "entries  2 " in report and "4.1 kB" in report

    assert run("clear") == 0
    assert "Removed 2 entries (4.1 kB)" in capsys.readouterr().out
    assert store.usage() == Usage(0, 0)
    assert all(path.exists() for path in others)


def test_the_commands_say_when_the_folder_is_unusable(cache_dir, capsys):
    cache_dir.write_text("a file")
    assert run("info") == 1
    assert str(cache_dir) in capsys.readouterr().err
