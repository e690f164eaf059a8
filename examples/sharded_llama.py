"""Trains a small Llama-style model with tensor parallelism, compiled by firesteel.

    torchrun --nproc-per-node 2 examples/sharded_llama.py

It takes NCCL if there is a GPU for each process, and otherwise gloo on the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import firesteel


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Attention(nn.Module):
    def __init__(self, width, head, kv_width):
        super().__init__()
        self.head = head
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, kv_width, bias=False) for _ in range(2))

    def forward(self, x, cos, sin):
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, width, head, kv_width, hidden):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.attention, self.mlp = Attention(width, head, kv_width), FeedForward(width, hidden)

    def forward(self, x, cos, sin):
        x = x + self.attention(self.attention_norm(x), cos, sin)
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self, layers=4, words=64, width=32, head=8, kv_width=16, hidden=48):
        super().__init__()
        self.head = head
        self.embedding = nn.Embedding(words, width)
        self.layers = nn.ModuleList(Layer(width, head, kv_width, hidden) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.output = nn.Linear(width, words, bias=False)

    def forward(self, tokens):
        """The loss of predicting each token from those before it."""
        x = self.embedding(tokens[:, :-1])
        speeds = 10_000 ** (torch.arange(0, self.head, 2, device=x.device) / -self.head)
        angles = torch.arange(tokens.size(1) - 1, device=x.device)[:, None] * speeds.repeat(2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        logits = self.output(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def parallelize(model, mesh, sequence=False):
    """Tensor parallelism. With `sequence`, each rank also keeps only its share of the positions."""
    between = Shard(1) if sequence else Replicate()
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "output": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    for name in ("attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up"):
        plan[f"layers.*.{name}"] = ColwiseParallel()
    for name in ("attention.o", "mlp.down"):
        plan[f"layers.*.{name}"] = RowwiseParallel(output_layouts=between)
    for name, others in (("attention", (None, None)), ("mlp", ())):
        plan[f"layers.*.{name}"] = PrepareModuleInput(
            input_layouts=(between, *others), desired_input_layouts=(Replicate(), *others)
        )
    if sequence:
        for name in ("layers.*.attention_norm", "layers.*.mlp_norm", "norm"):
            plan[name] = SequenceParallel()
    return parallelize_module(model, mesh, plan)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--sequence-parallel", action="store_true")
    arguments = parser.parse_args()

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if has_gpus else "cpu"
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    model = parallelize(Llama().to(device), mesh, arguments.sequence_parallel)
    tokens = torch.randint(64, (4, 17), device=device)
    # The default on a GPU cannot update DTensors and plain tensors together.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
    compiled = torch.compile(model, backend="firesteel", fullgraph=True)
    for step in range(arguments.steps):
        loss = compiled(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    if dist.get_rank() == 0:
        stats = firesteel.stats()
        print(f"{stats.blocks} blocks, {stats.unique_blocks} distinct")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
