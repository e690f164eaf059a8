"""Compiles and trains a sharded Llama.

    torchrun --nproc-per-node 2 benches/sharded.py parallel --backend firesteel [--layers 32]
    torchrun --nproc-per-node 2 benches/sharded.py parallel --backend inductor [--layers 32]
    python benches/sharded.py giant

`parallel` trains with tensor parallelism on real CPU ranks, from empty caches, and checks the loss
and gradients against eager. `giant` compiles one rank's forward and backward of a model with 70
billion parameters on a mesh of 1,024 ranks. Its process group is fake and its weights are never
written, so they take no memory: nothing runs.
"""

import argparse
import contextlib
import copy
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

sys.path.insert(0, str(Path(__file__).parents[1]))

import firesteel
from examples.sharded_llama import Llama, parallelize
from firesteel._compat.dynamo.measuring import backend_clock

SMALL = {"words": 1024, "width": 256, "head": 32, "kv_width": 128, "hidden": 688}
GIANT = {"words": 128_256, "width": 8192, "head": 128, "kv_width": 1024, "hidden": 28_672}
STEPS = 20


def parallel(backend, layers):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    eager = Llama(layers or 32, **SMALL)
    model = parallelize(copy.deepcopy(eager), mesh)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    tokens = torch.randint(SMALL["words"], (1, 129))

    def step(module):
        module.zero_grad()
        loss = module(tokens)
        loss.backward()
        return loss

    with backend_clock() as in_backend:
        loss = step(compiled)
    torch.testing.assert_close(loss, step(eager))
    for ours, theirs in zip(model.parameters(), eager.parameters()):
        grad = ours.grad.full_tensor() if isinstance(ours.grad, DTensor) else ours.grad
        torch.testing.assert_close(grad, theirs.grad, rtol=1e-3, atol=1e-5)
    seconds = []
    for _ in range(STEPS):
        dist.barrier()
        start = time.perf_counter()
        step(compiled)
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        step_ms = statistics.median(seconds) * 1000
        print(f"{backend}: {sum(in_backend):.2f} s in the backend, {step_ms:.1f} ms a step")
    dist.destroy_process_group()


def giant(layers):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1024)
    mesh = init_device_mesh("cpu", (128, 8), mesh_dim_names=("data", "tensor"))
    data_mesh, tensor_mesh = mesh["data"], mesh["tensor"]

    class Compiled(BaseException):
        """Ends the call once the graph is compiled, before any weight is read."""

    def stop(*args):
        raise Compiled

    with torch.device("meta"):
        model = Llama(layers or 80, **GIANT).bfloat16()
    count = sum(parameter.numel() for parameter in model.parameters())
    parallelize(model, tensor_mesh, sequence=True)
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            local = torch.empty(old.to_local().shape, dtype=old.dtype)
            shard = DTensor.from_local(local, tensor_mesh, old.placements)
            setattr(module, name, torch.nn.Parameter(shard))
    batch = torch.empty(1, 8193, dtype=torch.int64)

    def mean_loss(tokens):
        own = DTensor.from_local(model(tokens)[None], data_mesh, [Shard(0)])
        return own.mean().full_tensor()

    start = time.process_time()
    from firesteel import driver

    def compile_only(*args, compile_call=driver.compile_call):
        compile_call(*args)
        return stop, None

    never_running = mock.patch.object(driver, "compile_call", compile_only)
    with backend_clock() as in_backend, never_running, contextlib.suppress(Compiled):
        torch.compile(mean_loss, backend="firesteel", fullgraph=True)(batch)
    stats = firesteel.stats()
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(
        f"{count / 1e9:.1f} billion parameters, {stats.blocks} blocks ({stats.unique_blocks} "
        f"distinct), {stats.kernels} kernels, fallbacks {stats.fallback_ops}\n"
        f"{time.process_time() - start:.1f} s of CPU with Dynamo, {sum(in_backend):.1f} s in the "
        f"backend by the clock, peak memory {peak / 1e9:.2f} GB"
    )
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("benchmark", choices=["parallel", "giant"])
    parser.add_argument("--backend", default="firesteel")
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FIRESTEEL_CACHE_DIR"] = f"{folder}/firesteel"
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
        if arguments.benchmark == "parallel":
            parallel(arguments.backend, arguments.layers)
        else:
            giant(arguments.layers)


if __name__ == "__main__":
    main()
