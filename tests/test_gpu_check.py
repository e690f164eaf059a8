"""The parts of `make gpu-check` that need no GPU."""

import importlib.metadata
import re
import sys
from types import SimpleNamespace

import pytest

from benches.gpu import __main__ as command
from benches.gpu import jobs
from benches.gpu.targets import summarise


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
    log = tmp_path / "log"
    assert command.run(["-S", "-c", script], command.environment_in(tmp_path), 60, log) == 0
    assert log.read_text() == "torch_dynamo_backends\n"


def test_later_stages_run_after_one_that_fails_or_runs_out_of_time(monkeypatch, capsys, tmp_path):
    scripts = {"tests": "1 / 0", "models": "import time; time.sleep(60)", "kernels": "print('ran')"}
    monkeypatch.setattr(command, "command_for", lambda stage, *rest: ["-S", "-c", scripts[stage]])
    monkeypatch.setattr(command, "_DESCRIBE", "print('a machine')")
    monkeypatch.setattr(sys, "argv", ["gpu", *scripts, "--seconds=3", f"--out={tmp_path}"])
    assert command.main() == 1
    verdicts = re.findall(r"=== \w+: (.*) in", capsys.readouterr().out)
    assert verdicts == ["FAILED", "ran out of time", "passed"]
    assert "ZeroDivisionError" in (tmp_path / "tests.log").read_text()


def test_a_result_is_judged_by_eagers_distance_from_float32():
    def is_right(error):
        return jobs._verdict([(error, 10.0)], [(0.1, 10.0)], jobs.torch.float32)["right"]

    assert is_right(0.2) and not is_right(0.4) and not is_right(float("nan"))


def test_a_slow_device_is_not_given_more_work_than_was_asked_for(monkeypatch):
    clock = SimpleNamespace(host=0.0, device=0.0)

    def launch():
        clock.host += 1e-5
        clock.device = max(clock.device, clock.host) + 1e-3

    def wait():
        clock.host = max(clock.host, clock.device)

    monkeypatch.setattr(jobs, "time", SimpleNamespace(perf_counter=lambda: clock.host))
    monkeypatch.setattr(jobs.torch.cpu, "synchronize", wait)
    assert jobs.seconds_on("cpu", launch, 0.02) == pytest.approx(1e-3, rel=0.01)
    assert 0.02 <= clock.host < 0.025


def test_the_ratios_leave_out_wrong_results():
    def runs(times, wrong=None):
        return {"runs": {n: {"seconds": [t], "right": n != wrong} for n, t in times.items()}}

    ratios = summarise(
        {
            "a/training/firesteel/default/cold": {"first_call": 2},
            "a/training/inductor/default/cold": {"first_call": 30},
            "b/training/firesteel/default/cold": {"error": "it raised"},
            "b/training/inductor/default/cold": {"first_call": 30},
            "a/training/run": runs({"firesteel/x": 1, "inductor/x": 8}),
            "b/training/run": runs({"firesteel/x": 2, "inductor/x": 1}),
            "c/training/run": runs({"firesteel/x": 1, "inductor/x": 99}, wrong="firesteel/x"),
            "kernels/softmax": runs({"firesteel": 5, "inductor": 6, "copy": 4}),
        }
    )
    assert list(ratios.values()) == pytest.approx([15, 0.8, 2])
