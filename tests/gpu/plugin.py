"""How pytest runs the tests that are marked `gpu`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

_IS_ALONE = "FIRESTEEL_TEST_IS_ALONE"


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run what can be of these on the CPU")
    parser.addoption("--failures", type=Path, help="append each failure here as it happens")


@pytest.fixture
def gpu(request):
    """The device. A test that takes it can be rehearsed."""
    torch.manual_seed(0)
    return "cpu" if request.config.getoption("rehearse") else "cuda"


def pytest_runtest_setup(item):
    is_rehearsed = item.config.getoption("rehearse") and "gpu" in item.fixturenames
    if item.get_closest_marker("gpu") and not (is_rehearsed or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")


def pytest_pyfunc_call(pyfuncitem):
    """A test that is marked `own_process` may spoil CUDA's state, so another pytest runs it."""
    if not pyfuncitem.get_closest_marker("own_process") or _IS_ALONE in os.environ:
        return None
    options = ["-p", "no:cacheprovider", *["--rehearse"] * pyfuncitem.config.getoption("rehearse")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--tb=short", *options, pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env=os.environ | {_IS_ALONE: "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (path := item.config.getoption("failures")):
        with path.open("a") as file:
            file.write(json.dumps({"test": item.nodeid, "failure": report.longreprtext}) + "\n")
    return report


def pytest_runtest_teardown(item):
    """A worker whose context a test has spoilt makes way for a new one."""
    is_worker = hasattr(item.config, "workerinput")
    if is_worker and item.get_closest_marker("gpu") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
