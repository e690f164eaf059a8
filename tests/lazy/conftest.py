import pytest

from firesteel import lazy
from firesteel.lazy import state


@pytest.fixture(autouse=True)
def fresh_trace():
    state.thread.trace = None
    lazy.metrics(reset=True)
