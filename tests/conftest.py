import pytest
import torch

import firesteel


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    """Each test starts with nothing compiled, in memory or on disk."""
    folder = tmp_path_factory.mktemp("firesteel") / "cache"
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(folder))
    monkeypatch.delenv("FIRESTEEL_DUMP_DIR", raising=False)
    torch.compiler.reset()
    firesteel.reset()
    return folder
