"""The parts of `make gpu-check` that need no GPU."""

import importlib.metadata
import sys

from benches.gpu import __main__ as command


def test_it_says_what_is_missing(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(command, "_REQUIRED", ("torch", "absent_package"))
    monkeypatch.setattr(command, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    assert command.main() == 2
    said = capsys.readouterr().err
    assert "absent_package is not installed" in said and "_core.abi3.so is missing" in said


def test_a_checkout_that_is_not_installed_gets_its_entry_point(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **selection: [])
    script = "import importlib.metadata as m; print(*m.entry_points(name='firesteel').groups)"
    found = command.run(["-S", "-c", script], command.environment_in(tmp_path), 60)
    assert found == (0, "torch_dynamo_backends\n")


def test_a_step_that_runs_out_of_time_is_stopped(tmp_path):
    environment = command.environment_in(tmp_path)
    assert command.run(["-c", "import time; time.sleep(60)"], environment, 0)[0] == "out of time"
