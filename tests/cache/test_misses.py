"""The log says which part of a key made an entry miss."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from firesteel import cache
from firesteel.cache.key import PARTS, DiskKey, Keyed
from firesteel.cache.misses import log_miss
from tests.cache.test_compiling import HIT, MISS, STATES, run

pytestmark = pytest.mark.usefixtures("blocks_only")

NEW_BLOCK = "nothing is stored with these ops and inputs"


def reasons_in(log):
    lines = [line for line in log.splitlines() if "frame " not in line]
    return [line.split("disk cache: ")[1] for line in lines if "disk cache: " in line]


@pytest.fixture
def reasons(caplog):
    caplog.set_level(logging.DEBUG, "firesteel")
    return lambda: reasons_in(caplog.text)


ANOTHER_PROCESS = """
import torch
from tests.cache.test_compiling import run

torch.version.git_version = "another"
run()
"""


@pytest.mark.slow
def test_another_process_is_told_what_differs():
    run()
    settings = {**os.environ, "TORCH_LOGS": "+firesteel"}
    command, root = [sys.executable, "-c", ANOTHER_PROCESS], Path(__file__).parents[2]
    done = subprocess.run(command, env=settings, cwd=root, capture_output=True, text=True)
    expected = f"torch_commit was {torch.version.git_version!r} and is 'another'"
    assert (done.returncode, reasons_in(done.stderr)) == (0, [expected]), done.stderr


def test_a_miss_is_compared_with_the_nearest_entry_of_its_block(reasons):
    assert [run(), run()] == [MISS, HIT]
    run(lambda x: x.sin())
    with STATES["autocast"]():
        run()
    with STATES["memory_budget"]():
        run()
        run(mode="lite")
    assert reasons() == [
        NEW_BLOCK,
        NEW_BLOCK,
        "autocast.cpu was (False, torch.bfloat16) and is (True, torch.bfloat16)",
        "functorch.activation_memory_budget was 1.0 and is 0.5",
        "options.mode was 'default' and is 'lite'",
    ]


def test_a_part_that_cannot_be_stored_is_named(reasons):
    with torch._functorch.config.patch(joint_custom_pass=lambda graph, _: graph):
        run()
    assert reasons() == ["functorch holds code that no other process can name"]


def test_a_key_that_is_stored_missed_by_its_guards(reasons):
    key = DiskKey(b"block", {"torch": "2.11"})
    cache.open_store().write(key.name, b"code", key.label)
    log_miss("block", key)
    assert reasons() == ["its entries are for other dynamic sizes, or did not load"]


@pytest.mark.parametrize("label", [b"", b"[1]", b"\xff"])
def test_a_label_of_another_version_is_passed_over(label, reasons):
    key = DiskKey(b"block", {"torch": "2.11"})
    cache.open_store().write(b"other" + key.ending, b"code", label)
    log_miss("block", key)
    assert reasons() == [NEW_BLOCK]


def test_the_folder_is_not_searched_while_the_log_is_off(monkeypatch):
    monkeypatch.delattr(cache.Store, "labels")
    assert run() == MISS


def test_the_manual_names_each_part_of_an_entrys_key():
    manual = (Path(__file__).parents[2] / "docs" / "cache.md").read_text()
    names = [part.name for part in PARTS if Keyed.BLOCK_ON_DISK in part.keys]
    assert [name for name in names if f"`{name}`" not in manual] == []
