import pytest


@pytest.fixture(autouse=True)
def interpreter(monkeypatch, request):
    """The target reads this when it runs, so one process can both interpret and compile."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("TRITON_INTERPRET", "1")
