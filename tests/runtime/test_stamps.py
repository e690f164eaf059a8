"""No write to a weight goes unseen, whether or not the kernel keeps a record of pages."""

import mmap
import os
import random

import pytest
import torch

from firesteel.runtime import pages
from firesteel.runtime.stamps import Stamp

SIZE = 100_003


@pytest.fixture(autouse=True, params=["pages", "checksum"])
def means(request, monkeypatch):
    if request.param == "checksum":
        monkeypatch.setattr(pages, "watch", lambda start, end: None)
    elif not pages.can_watch():
        pytest.skip("this kernel keeps no record of written pages")


def test_one_uncounted_element_is_seen_and_its_neighbours_are_not():
    memory = torch.zeros(SIZE + 2)
    weight, array = memory[1:-1], memory.numpy()
    for at in (1, SIZE, *random.Random(0).sample(range(1, SIZE), 50)):
        stamp = Stamp.of([weight])
        array[[0, -1]] += 1
        assert weight.sum() >= 0 and stamp.holds_for([weight])
        array[at] += 1
        assert not stamp.holds_for([weight])


def test_a_new_stamp_does_not_hide_a_write_from_an_old_one():
    weight = torch.zeros(SIZE)
    part = weight[SIZE // 3 :]
    old = Stamp.of([weight])
    assert Stamp.of([part]).holds_for([part]) and old.holds_for([weight])
    weight.data[SIZE // 2] = 1
    assert Stamp.of([part]).holds_for([part]) and not old.holds_for([weight])


def test_a_file_that_is_read_into_it_is_seen(tmp_path):
    weight = torch.zeros(SIZE)
    (tmp_path / "bytes").write_bytes(b"new bytes")
    stamp = Stamp.of([weight])
    with open(tmp_path / "bytes", "rb", buffering=0) as file:
        file.readinto(weight.numpy()[SIZE // 2 :])
    assert not stamp.holds_for([weight])


def test_a_write_through_another_mapping_is_seen(tmp_path):
    (tmp_path / "weight").write_bytes(bytes(SIZE))
    with open(tmp_path / "weight", "r+b") as file:
        weight = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        stamp = Stamp.of([weight])
        assert stamp.holds_for([weight])
        os.pwrite(file.fileno(), b"1", SIZE // 2)
    assert not stamp.holds_for([weight])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_sees_its_own_writes():
    weight = torch.zeros(SIZE)
    stamp, array = Stamp.of([weight]), weight.numpy()
    if not (child := os.fork()):
        try:
            array[SIZE // 2] = 1
            os._exit(stamp.holds_for([weight]) or not Stamp.of([weight]).holds_for([weight]))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and stamp.holds_for([weight])
