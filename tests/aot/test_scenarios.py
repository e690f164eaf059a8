"""Each scenario as a whole graph, cut into blocks, and from the disk cache."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import firesteel
from tests.aot import gradient_scenarios, state_scenarios  # noqa: F401
from tests.aot.scenario import SCENARIOS, inputs, stack

STORED = [name for name, scenario in SCENARIOS.items() if scenario.stored]


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """A folder for the whole module, and the scenarios that it holds so far."""
    return tmp_path_factory.mktemp("shared_cache"), set()


@pytest.mark.parametrize("name", SCENARIOS)
def test_whole_graph(name):
    stats = SCENARIOS[name].run(reuse_blocks=False)
    assert stats.blocks == stats.graphs > 0


@pytest.mark.parametrize("name", SCENARIOS)
def test_in_blocks_and_then_from_the_cache(name, shared_cache, monkeypatch):
    folder, filled = shared_cache
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(folder))
    scenario = SCENARIOS[name]
    first = scenario.run(reuse_blocks=True)
    filled.add(name)
    if scenario.reused:
        assert first.unique_blocks < first.blocks
    if scenario.stored:
        second = scenario.run(reuse_blocks=True)
        assert (second.cache_hits, second.cache_misses) == (first.unique_blocks, 0)
        assert (second.kernels, second.library_ops) == (first.kernels, first.library_ops)


@pytest.mark.slow
def test_from_the_cache_in_a_new_process_that_loads_no_compiler(shared_cache, monkeypatch):
    folder, filled = shared_cache
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(folder))
    for name in set(STORED) - filled:
        SCENARIOS[name].run(reuse_blocks=True)
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "tests.aot.test_scenarios"], cwd=root, check=True)


def test_training_with_a_compiled_optimizer_follows_eagers_losses():
    def losses(compile):
        x, weights = inputs()
        optimizer = torch.optim.AdamW(weights, lr=0.01)
        model, step, curve = compile(stack()), compile(optimizer.step), []
        for _ in range(50):
            optimizer.zero_grad()
            loss = model(x.detach(), weights).square().mean()
            loss.backward()
            step()
            curve.append(loss.detach())
        return torch.stack(curve)

    eager = losses(lambda function: function)
    assert eager[-1] < eager[0] / 2
    torch.testing.assert_close(losses(torch.compile(backend="firesteel")), eager, rtol=1e-3, atol=0)
    assert firesteel.stats().graphs == 2


if __name__ == "__main__":
    for name in STORED:
        stats = SCENARIOS[name].run(reuse_blocks=True)
        assert stats.cache_hits and not stats.cache_misses, (name, stats)
    compilers = ("firesteel.pipeline", "firesteel.lowering", "torch._inductor.lowering")
    assert [module for module in compilers if module in sys.modules] == []
