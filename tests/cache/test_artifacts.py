"""torch's own ways to carry compiled code to another process."""

import os
import subprocess
import sys

import pytest
import torch

import firesteel
from firesteel import cache


def wave(x):
    return x.sin() + 1


def artifacts_of_a_compile():
    torch.compiler._cache.CacheArtifactManager.clear()
    torch.compiler.reset()
    torch.compile(wave, backend="firesteel")(torch.ones(4))
    return torch.compiler.save_cache_artifacts()[0]


@pytest.mark.parametrize("compiles", [1, 2], ids=["from_a_miss", "from_a_hit"])
def test_artifacts_fill_an_empty_cache_once(compiles, monkeypatch, tmp_path):
    artifacts = [artifacts_of_a_compile() for _ in range(compiles)][-1]
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "other"))
    torch.compiler.reset()
    firesteel.reset()
    usages = []
    for _ in range(2):
        torch.compiler.load_cache_artifacts(artifacts)
        usages.append(cache.open_store().usage())
    x = torch.randn(4)
    torch.testing.assert_close(torch.compile(wave, backend="firesteel")(x), wave(x))
    assert usages[0] == usages[1] and usages[0].entries and not firesteel.stats().cache_misses


@pytest.mark.slow
def test_importing_firesteel_is_enough_to_load_them(tmp_path):
    script = "import firesteel, sys, torch\n"
    script += "torch.compiler.load_cache_artifacts(sys.stdin.buffer.read())"
    environment = {**os.environ, "FIRESTEEL_CACHE_DIR": str(tmp_path / "other")}
    command = [sys.executable, "-c", script]
    subprocess.run(command, input=artifacts_of_a_compile(), env=environment, check=True)
    assert any((tmp_path / "other" / "blocks").iterdir())


def layers(x, weight):
    for _ in range(3):
        x = (x @ weight).softmax(1) + x
    return x


@torch._dynamo.config.patch(enable_aot_compile=True)  # Off by default in older versions.
def written_ahead_of_time(path, *args):
    compiled = torch.compile(layers, backend="firesteel", fullgraph=True).aot_compile((args, {}))
    torch.testing.assert_close(compiled(*args), layers(*args))
    compiled.save_compiled_function(str(path))


@pytest.mark.parametrize("trains", [False, True])
def test_aot_compile_needs_no_trace_and_no_cache(trains, tmp_path):
    x, weight = torch.randn(2, 4), torch.randn(4, 4, requires_grad=trains)
    written_ahead_of_time(tmp_path / "function", x, weight)
    torch.compiler.reset()
    cache.open_store().clear()
    with open(tmp_path / "function", "rb") as file, torch.compiler.set_stance("fail_on_recompile"):
        got, want = torch.compiler.load_compiled_function(file)(x, weight), layers(x, weight)
    torch.testing.assert_close(got, want)
    if trains:
        torch.testing.assert_close(*[torch.autograd.grad(y[0, 0], weight) for y in (got, want)])


def test_aot_compile_refuses_code_for_another_machine(tmp_path, monkeypatch):
    written_ahead_of_time(tmp_path / "function", torch.randn(2, 4), torch.randn(4, 4))
    monkeypatch.setattr("firesteel._compat.machine.instruction_set", lambda: "other")
    with open(tmp_path / "function", "rb") as file, pytest.raises(RuntimeError, match="machine"):
        torch.compiler.load_compiled_function(file)
