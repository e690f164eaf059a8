"""What a fresh process loads and needs."""

import json
import os
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.slow

STAGES = ("pipeline", "graph", "lowering", "ir", "schedule", "targets")

TRAINING = """
import json, shutil, sys, torch

assert "firesteel" not in sys.modules
assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "clang++", "ld"]))

torch.manual_seed(0)
nn = torch.nn
model = nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())))
x = torch.randn(4, 8)

def step(call):
    loss = call(x).square().sum()
    return loss, torch.autograd.grad(loss, list(model.parameters()))

compiled = torch.compile(model, backend="firesteel")
torch.testing.assert_close(step(compiled), step(model), rtol=1e-4, atol=1e-4)

import firesteel

stats = firesteel.stats()
counts = {"hits": stats.cache_hits, "misses": stats.cache_misses, "kernels": stats.kernels}
print(json.dumps({"modules": sorted(sys.modules), **counts}))
"""


def run_python(program, **environment):
    command, settings = [sys.executable, "-c", program], {**os.environ, **environment}
    done = subprocess.run(command, env=settings, stdout=subprocess.PIPE, check=True, timeout=600)
    return json.loads(done.stdout)


def stages_in(modules):
    return [stage for stage in STAGES if f"firesteel.{stage}" in modules]


@pytest.fixture(scope="module")
def cold_and_warm(tmp_path_factory):
    """Two processes train one model. Neither imports firesteel first, or has a C compiler."""
    folder = tmp_path_factory.mktemp("package")
    nothing = str(folder / "nothing")
    settings = {"FIRESTEEL_CACHE_DIR": str(folder / "cache"), "FIRESTEEL_DUMP_DIR": ""}
    return [run_python(TRAINING, PATH=nothing, CC=nothing, CXX=nothing, **settings) for _ in "12"]


def test_the_backend_is_found_with_no_import_and_needs_no_c_compiler(cold_and_warm):
    cold, _ = cold_and_warm
    assert cold["misses"] > 0
    assert cold["kernels"] > 0
    assert stages_in(cold["modules"]) == list(STAGES)


@pytest.mark.parametrize("part", ["lowering", "scheduler", "compile_fx"])
def test_training_does_not_import_inductors_compiler(cold_and_warm, part):
    for process in cold_and_warm:
        assert f"torch._inductor.{part}" not in process["modules"]


def test_a_warm_start_imports_no_stage(cold_and_warm):
    cold, warm = cold_and_warm
    assert (warm["hits"], warm["misses"]) == (cold["misses"], 0)
    assert stages_in(warm["modules"]) == []
    assert "llvmlite.binding" not in warm["modules"]


def test_importing_the_package_loads_nothing_else():
    modules = run_python("import firesteel, json, sys; print(json.dumps(list(sys.modules)))")
    ours = ("firesteel", "torch", "llvmlite", "triton")
    assert [name for name in modules if name.startswith(ours)] == ["firesteel"]


OLD_TORCH = """
import contextlib, io, json, torch, firesteel, firesteel.cli

torch.__version__ = "2.3.0"
del torch._C._dynamo.guards._reinterpret_tensor
messages = {}
for name in ("compile", "distributed", "explain", "lazy", "pytree", "stats"):
    try:
        getattr(firesteel, name)(torch.nn.ReLU())
    except RuntimeError as error:
        messages[name] = str(error)
with contextlib.redirect_stdout(io.StringIO()) as report:
    firesteel.cli.main(["doctor"])
print(json.dumps([messages, report.getvalue()]))
"""


def test_an_unsupported_torch_is_named_before_a_missing_api_is_met():
    messages, report = run_python(OLD_TORCH)
    assert len(messages) == 6
    (message,) = set(messages.values())
    assert "torch 2.11 to 2.16, and this is torch 2.3.0" in message
    assert report.count(message) == 1
    assert report.endswith("wrong with: torch.\n")


def test_the_dump_folder_gets_each_stage_of_each_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("FIRESTEEL_DUMP_DIR", str(tmp_path / "dump"))
    x = torch.randn(5, requires_grad=True)
    torch.compile(lambda x: x.sin() * 2, backend="firesteel")(x).sum().backward()

    folders = {path.name.split("-")[1]: path for path in (tmp_path / "dump").iterdir()}
    assert set(folders) == {"forward", "backward"}
    for role, function in (("forward", "sin"), ("backward", "cos")):
        aten, lowered, scheduled, kernel, program = sorted(folders[role].iterdir())
        names = [path.name for path in (aten, lowered, scheduled, program)]
        assert names == ["1-aten.py", "2-lowered.txt", "3-scheduled.txt", "5-program.txt"]
        for path in (aten, lowered, scheduled):
            assert function in path.read_text()
        assert "define " in kernel.read_text()
        assert f"\n{kernel.stem[2:]}(" in program.read_text()
