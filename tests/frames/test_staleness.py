"""Store a program, change one thing that it reads, and run it in a new process."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.frames import programs

SEED = int(os.environ.get("FIRESTEEL_TEST_SEED", "0"))
NEVER_STORED = {"constant result"}


def run(folder, cases, changed):
    programs.write(folder, cases, edit=3 if changed else 2)
    command = [sys.executable, programs.__file__, str(folder), json.dumps(cases)]
    environment = {**os.environ, "CHANGED": str(int(changed))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def is_close(ours, eager):
    return torch.allclose(torch.tensor(ours), torch.tensor(eager), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_an_unchanged_program_is_loaded_and_a_changed_one_is_not_stale(tmp_path):
    cases = programs.draw(SEED)
    runs = [run(tmp_path, cases, changed) for changed in (False, False, True)]
    faults = {}
    for case, first, again, changed in zip(cases, *runs, strict=True):
        if errors := [x for x in (first, again, changed) if isinstance(x, str)]:
            faults[str(case)] = errors[0]
        elif is_close(first[1], changed[1]):
            faults[str(case)] = "the change does not show in eager's result"
        elif not all(is_close(*outcome[:2]) for outcome in (first, again, changed)):
            faults[str(case)] = "it differs from eager"
        elif case[0] not in NEVER_STORED and again[2:] != [0, first[2]]:
            faults[str(case)] = f"of {first[2]} frames, {again[2]} were traced again"
    assert not faults, json.dumps(faults, indent=1)
