import pytest


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    """The target reads this when it runs, so one process can both interpret and compile."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
