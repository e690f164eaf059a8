import gc
import logging

import pytest
import torch

import firesteel
from firesteel import pipeline
from tests.support import schedule_and_verify

# pytest hangs a handler on each logger that does not propagate. On this one, that makes torch
# print every graph and guard that it sees, which slows the suite and buries a failure's output.
logging.getLogger("torch.__trace").propagate = True


def pytest_collection_finish():
    """The collector need not walk the imported libraries again in every test."""
    gc.freeze()


def pytest_unconfigure():
    """Or Triton reports the frozen objects as leaks at exit."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Each test starts with nothing compiled, in memory or on disk."""
    folder = tmp_path_factory.mktemp("firesteel") / "cache"
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(folder))
    monkeypatch.delenv("FIRESTEEL_DUMP_DIR", raising=False)
    torch.compiler.reset()
    firesteel.reset()
    return folder


@pytest.fixture
def blocks_only(monkeypatch):
    """Every frame is traced, so that the cache of blocks is what hits and misses."""
    monkeypatch.setattr("firesteel.frames.serving._key", lambda *_: None)


@pytest.fixture(autouse=True)
def verified_plans(monkeypatch):
    """Tests check the plan after lowering and after each pass. Users do not pay for that."""
    monkeypatch.setattr(pipeline, "schedule", schedule_and_verify)
