"""Nobody else may choose what the cache loads."""

import os
import pwd
import stat
import subprocess
import sys

import pytest

from firesteel import cache
from firesteel.cache import Store
from firesteel.cache.trust import Trust
from firesteel.cli.cache import run

KEY = b"\x01" * 32
PLACES = {"folder": ".", "blocks": "blocks", "entry": f"blocks/{KEY.hex()}.0.entry"}


@pytest.fixture
def store(cache_dir):
    store = Store(cache_dir)
    store.write(KEY, b"code")
    return store


def assert_misses_with_one_warning(store, caplog, reason):
    assert list(store.read(KEY)) == list(store.read(KEY)) == []
    (message,) = caplog.messages
    assert reason in message


def give_away(path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(path, 12345, -1, follow_symlinks=False)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("writers", [stat.S_IWGRP, stat.S_IWOTH])
def test_what_others_can_write_is_a_miss(store, caplog, place, writers):
    (store.folder / PLACES[place]).chmod(0o700 | writers)
    assert_misses_with_one_warning(store, caplog, "can be written by")


@pytest.mark.parametrize("place", PLACES)
def test_what_another_user_owns_is_a_miss(store, caplog, monkeypatch, place):
    give_away(store.folder / PLACES[place], monkeypatch)
    assert_misses_with_one_warning(store, caplog, "another user")


@pytest.mark.parametrize("place", ["blocks", "entry"])
def test_a_link_is_not_followed(store, caplog, tmp_path, place):
    path = store.folder / PLACES[place]
    path.symlink_to(path.rename(tmp_path / "moved"))
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert_misses_with_one_warning(store, caplog, "symbolic link")
    store.write(KEY, b"new")
    run("clear")
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def test_the_folder_may_be_a_link_of_ones_own(store, caplog, tmp_path, monkeypatch):
    link = tmp_path / "link"
    link.symlink_to(store.folder)
    assert list(Store(link).read(KEY)) == [b"code"]
    give_away(link, monkeypatch)
    assert_misses_with_one_warning(Store(link), caplog, "symbolic link")


def test_the_folder_may_be_sticky(store):
    store.folder.chmod(0o1777)
    assert list(store.read(KEY)) == [b"code"]


def test_a_fifo_is_a_miss_and_is_replaced(store, caplog):
    with store.turn(KEY):
        lock = store.folder / "locks" / "010.lock"
    for path in (store.folder / PLACES["entry"], lock):
        path.unlink(missing_ok=True)
        os.mkfifo(path)
    with store.turn(KEY):
        assert_misses_with_one_warning(store, caplog, "not a plain file")
        store.write(KEY, b"new")
    assert list(store.read(KEY)) == [b"new"]


def test_nothing_is_written_to_an_untrusted_folder(cache_dir, caplog, capsys):
    cache_dir.mkdir()
    cache_dir.chmod(0o777)
    with cache.open_store().turn(KEY):
        cache.open_store().write(KEY, b"code")
    assert list(cache_dir.iterdir()) == [] and len(caplog.messages) == 1
    assert run("info") == 1 and "FIRESTEEL_CACHE_GROUP" in capsys.readouterr().err


def test_a_group_shares_a_folder(cache_dir, caplog, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_GROUP", str(os.getegid()))
    shared = cache.open_store()
    with shared.turn(KEY):
        shared.write(KEY, b"code")
        paths = [cache_dir, *cache_dir.rglob("*")]
        assert {path.stat().st_mode & 0o067 for path in paths} == {0o060}
    for path in PLACES.values():
        give_away(cache_dir / path, monkeypatch)
    assert list(shared.read(KEY)) == [b"code"] and not caplog.messages
    for group in (None, str(os.getegid() + 1), "no such group"):
        assert list(Store(cache_dir, Trust(group)).read(KEY)) == []
    (cache_dir / PLACES["entry"]).chmod(0o666)
    assert list(shared.read(KEY)) == []


@pytest.mark.parametrize("setting", ["", "~/cache"])
def test_without_a_home_nothing_is_stored(setting, monkeypatch, caplog, tmp_path):
    def unknown(uid):
        raise KeyError(uid)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", setting)
    monkeypatch.setattr(pwd, "getpwuid", unknown)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    cache._store_in.cache_clear()
    for _ in range(2):
        with cache.open_store().turn(KEY):
            cache.open_store().write(KEY, b"code")
    assert list(cache.open_store().read(KEY)) == list(tmp_path.iterdir()) == []
    (message,) = caplog.messages
    assert "FIRESTEEL_CACHE_DIR" in message


IN_A_DELETED_FOLDER = """
import os, torch
f = torch.compile(lambda x: x.sin().sum(), backend="firesteel")
os.rmdir(os.getcwd())
x = torch.zeros(3, requires_grad=True)
f(x).backward()
assert x.grad.tolist() == [1, 1, 1]
"""


@pytest.mark.slow
def test_compiling_needs_no_working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", "relative")
    command = [sys.executable, "-c", IN_A_DELETED_FOLDER]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("FIRESTEEL_CACHE_DIR") == 1
