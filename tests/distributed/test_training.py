"""Real ranks train a small Llama under each scheme, and match one eager process."""

import copy
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.nn.parallel import DistributedDataParallel

import firesteel
from examples import sharded_llama
from examples.sharded_llama import Llama, parallelize
from tests.distributed.ranks import LOOPBACK, run_ranks

pytestmark = pytest.mark.slow

LAYERS = 3


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(shard, data_mesh=None, options=None, by_layer=False, **sizes):
    """Two steps, compiled afresh. Returns the counters, the compiled model and the eager one."""
    torch.compiler.reset()
    firesteel.reset()
    torch.manual_seed(0)
    eager = Llama(LAYERS, **sizes)
    model = copy.deepcopy(eager)
    compiled = shard(model)
    if by_layer:
        for layer in model.layers:
            layer.compile(backend="firesteel")
    else:
        compiled = torch.compile(compiled, backend="firesteel", options=options)
    for tokens in torch.randint(60, (2, 4, 9)):
        expected = eager(tokens)
        expected.backward()
        if data_mesh is not None:
            tokens = tokens.chunk(data_mesh.size())[data_mesh.get_local_rank()].clone()
        loss = compiled(tokens)
        loss.backward()
        loss = loss.detach().clone()
        dist.all_reduce(loss)
        torch.testing.assert_close(loss / dist.get_world_size(), expected.detach())
        for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
            torch.testing.assert_close(whole(ours.grad), theirs.grad)
        for trained in model, eager:
            torch.optim.SGD(trained.parameters(), 0.1, foreach=False).step()
            trained.zero_grad()
    stats = firesteel.stats()
    assert not [op for op in stats.fallback_ops if "c10d" in op], stats
    return stats, compiled, eager


def sum_over_ranks(number):
    total = torch.tensor(number)
    dist.all_reduce(total)
    return total.item()


def sharded(model, mesh):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def check_tensor_parallel(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    cold, compiled, eager = train(lambda model: parallelize(model, mesh))
    assert cold.graphs == 1 and cold.blocks - cold.unique_blocks >= LAYERS - 1, cold
    # The layers are compiled once. Each rank masks other words in the embedding, and takes another
    # slice of the logits' gradient.
    assert sum_over_ranks(cold.cache_misses) == cold.unique_blocks + 2, cold

    checkpoint.save(get_model_state_dict(compiled), checkpoint_id=folder / "checkpoint")
    loaded = Llama(LAYERS)
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder / "checkpoint", no_dist=True)
    torch.testing.assert_close(loaded.state_dict(), eager.state_dict())

    # Rank 0 is warm. Rank 1 compiles, and does not even cut the graph in the same places.
    options = {"reuse_blocks": rank == 0}
    mixed, *_ = train(lambda model: parallelize(model, mesh), options=options)
    expected = (cold.unique_blocks, 0) if rank == 0 else (0, 1)
    assert (mixed.cache_hits, mixed.cache_misses) == expected, mixed


def check_sequence_parallel(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    cold, *_ = train(lambda model: parallelize(model, mesh, sequence=True))
    assert cold.graphs == 1 and cold.blocks - cold.unique_blocks >= LAYERS - 1, cold


def check_uneven_shards(rank, folder):
    """Rank 1 has a shorter shard of `x`, and an empty one of `scale`."""

    def f(x, weight, scale):
        rows = (x.sin() @ weight).redistribute(placements=[Shard(1)])
        return (rows.full_tensor() * scale.exp().full_tensor()).square().sum()

    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    data = [torch.randn(5, 4), torch.randn(4, 3), torch.randn(1, 3)]
    for is_warm in False, True:
        torch.compiler.reset()
        firesteel.reset()
        x, weight, scale = plain = [tensor.clone().requires_grad_() for tensor in data]
        expected = ((x.sin() @ weight) * scale.exp()).square().sum()
        placements = Shard(0), Replicate(), Shard(0)
        split = [distribute_tensor(t, mesh, [p]).requires_grad_() for t, p in zip(data, placements)]
        loss = torch.compile(f, backend="firesteel", fullgraph=True)(*split)
        torch.autograd.backward([loss, expected])
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close([whole(t.grad) for t in split], [t.grad for t in plain])
        assert firesteel.stats().cache_hits == is_warm


def check_what_ranks_share(rank, folder):
    """Every graph here has the same local shapes on both ranks."""
    mesh = init_device_mesh("cpu", (2,))
    data = torch.arange(12.0).view(4, 3)
    offsets = torch.tensor([0.0, 1.0])

    def local(x):
        return (x.sin() * 2).to_local()

    def sliced_at_own_offset(x):
        return x.redistribute(placements=[Shard(0)]).to_local().cos()

    def with_own_constant(x):
        return x.to_local()[:, :2] * torch.tensor([1.0, rank + 1]) + offsets

    for f, placement, compiles in (
        (local, Shard(0), 1),
        (sliced_at_own_offset, Replicate(), 2),
        (with_own_constant, Replicate(), 2),
    ):
        firesteel.reset()
        x = distribute_tensor(data, mesh, [placement]).requires_grad_()
        results = torch.compile(f, backend="firesteel", fullgraph=True)(x), f(x)
        torch.testing.assert_close(*[(y, whole(*torch.autograd.grad(y.sum(), x))) for y in results])
        assert sum_over_ranks(firesteel.stats().cache_misses) == compiles, f


def check_dtensors_between_layers(rank, folder):
    """A cut is made only if it adds no collective, since the other rank may not make it."""
    mesh = init_device_mesh("cpu", (2,))

    def by_rows(x, weights):
        for up, down in weights:
            inner = (x.redistribute(placements=[Replicate()]) @ up).tanh()
            x = x + (inner @ down).redistribute(placements=[Shard(0)])
        return x.full_tensor()

    def with_partial_gradients(x, weights):
        for up, down in weights:
            x = x.sin()
            inner = (x @ up).tanh().redistribute(placements=[Replicate()])
            x = x + inner @ down.redistribute(placements=[Replicate()]) * x
        return x.full_tensor()

    def leaf(rows, columns, placement):
        return distribute_tensor(torch.randn(rows, columns), mesh, [placement]).requires_grad_()

    for f, placement in (by_rows, Shard(0)), (with_partial_gradients, Replicate()):
        torch.manual_seed(0)
        firesteel.reset()
        x = leaf(5, 4, placement)
        weights = [(leaf(4, 6, Shard(1)), leaf(6, 4, Shard(0))) for _ in range(4)]
        compiled = torch.compile(f, backend="firesteel", options={"reuse_blocks": rank == 0})
        outcomes = []
        for result in compiled(x, weights), f(x, weights):
            grads = torch.autograd.grad(result.sum(), [x, *weights[0], *weights[-1]])
            outcomes.append([result, *map(whole, grads)])
        torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-3)
        if f is by_rows:
            assert (firesteel.stats().blocks > 1) == (rank == 0)


def check_async_input(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    x, scale = (torch.ones(3, requires_grad=True) for _ in range(2))
    partial = DTensor.from_local(x, mesh, [Partial()])
    pending = partial.redistribute(placements=[Replicate()], async_op=True).to_local()
    torch.compile(lambda y: y.sin() * scale, backend="firesteel")(pending).sum().backward()
    torch.testing.assert_close(x.grad, torch.full([3], 2.0).cos())


class Mismatched(torch.nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.rows, self.columns = (
            torch.nn.Parameter(distribute_tensor(torch.ones(6, 3), mesh, [Shard(dim)]))
            for dim in range(2)
        )

    def forward(self):
        return self.rows.softmax(0).to_local().sum() + self.columns.sum().full_tensor()


def check_explain(rank, folder):
    model = torch.nn.ModuleDict({"inner": Mismatched(init_device_mesh("cpu", (2,)))})
    with torch.no_grad():
        report = firesteel.explain(lambda model: model.inner(), model)
    found = [(c.op.split(".")[1], c.bytes, c.module, c.is_asked_for) for c in report.collectives]
    assert found == [
        ("all_gather_into_tensor", 36, "model.inner", False),
        ("all_reduce", 4, "model.inner", True),
    ], found
    assert [(s.parameters, s.shards) for s in report.shardings] == [
        (["inner.rows"], {0: ((3, 3), (0, 0)), 1: ((3, 3), (3, 0))}),
        (["inner.columns"], {0: ((6, 2), (0, 0)), 1: ((6, 1), (0, 2))}),
    ]
    report.save(page := folder / f"{rank}.html")
    for text in str(report), page.read_text():
        assert "asked for" in text and "rank 1: [6, 1] at [0, 2]" in text


def check_ddp(rank, folder):
    stats, *_ = train(DistributedDataParallel, init_device_mesh("cpu", (2,)))
    assert stats.blocks - stats.unique_blocks >= LAYERS - 1, stats
    assert sum_over_ranks(stats.cache_misses) == stats.unique_blocks, stats


def check_fsdp(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    stats, *_ = train(lambda model: sharded(model, mesh), mesh, words=61, hidden=47)
    # The hooks end each graph, and Dynamo runs one graph for all the layers.
    assert stats.library_ops["aten._scaled_dot_product_flash_attention_for_cpu.default"] == 1
    assert sum_over_ranks(stats.cache_misses) == stats.unique_blocks, stats


def check_fsdp_over_tensor_parallel(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    data, tensor = mesh["data"], mesh["tensor"]
    stats, *_ = train(lambda model: sharded(parallelize(model, tensor), data), data, by_layer=True)
    # The first layer has a graph of its own: its input is a collective's pending result.
    assert stats.graphs <= 2 < LAYERS, stats
    # Each pair of tensor-parallel ranks has a group of its own, which its programs may name.
    assert sum_over_ranks(stats.cache_misses) <= 2 * stats.unique_blocks, stats


def check_two_ranks(rank, folder):
    check_tensor_parallel(rank, folder)
    check_sequence_parallel(rank, folder)
    check_uneven_shards(rank, folder)
    check_what_ranks_share(rank, folder)
    check_dtensors_between_layers(rank, folder)
    check_async_input(rank, folder)
    check_explain(rank, folder)
    check_ddp(rank, folder)
    check_fsdp(rank, folder)


def test_each_scheme_on_two_ranks(tmp_path):
    run_ranks(check_two_ranks, 2, tmp_path)


def test_fsdp_over_tensor_parallel_on_four_ranks(tmp_path):
    run_ranks(check_fsdp_over_tensor_parallel, 4, tmp_path)


def test_the_example_runs_under_torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launcher, Path(sharded_llama.__file__), "--steps=3"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as run:
        try:
            printed, _ = run.communicate(timeout=400)
        finally:
            run.terminate()  # torchrun then ends its ranks.
    assert run.returncode == 0
    first, second, third = map(float, re.findall(r"loss (\S+)", printed))
    assert first > second > third
    blocks, distinct = map(int, re.search(r"(\d+) blocks, (\d+) distinct", printed).groups())
    assert blocks > distinct
