"""Whole programs through `torch.compile`: in the interpreter against eager, and down to cubins."""

import pickle
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firesteel
from firesteel import pipeline
from firesteel.ir.kernel import Kernel
from firesteel.reporting.costs import traffic
from firesteel.runtime.listing import format_program
from firesteel.targets.triton.device import H100, Gpu
from tests.support import (
    assert_all_match_eager,
    assert_matches_eager,
    assert_raises_like_eager,
    compiled,
    recorded_results,
)
from tests.targets.triton.fake_models import kernels_of, programs_for
from tests.targets.triton.support import cuobjdump, spilled_bytes

TRITON = {"target": "triton"}


def randn(*sizes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(sizes))
    return torch.randn(sizes, generator=generator).to(dtype).requires_grad_()


def test_a_language_model_trains():
    def loss(table, scale, tokens):
        x = F.layer_norm(F.embedding(tokens, table), [16], scale)
        mixed = (x @ x.mT).softmax(-1) @ F.gelu(x)
        return F.cross_entropy((mixed @ table.T).flatten(0, 1), tokens.flatten())

    tokens = torch.tensor([[1, 5, 5, 0, 10], [3, 1, 9, 5, 2]])
    assert_matches_eager(loss, randn(11, 16), randn(16), tokens, options=TRITON)


def test_a_convolutional_stage_trains():
    def stage(x, weight):
        normal = F.batch_norm(x, None, None, weight, training=True)
        return F.max_pool2d(normal.relu(), 3, 2, 1).permute(0, 2, 3, 1).contiguous()

    assert_matches_eager(stage, randn(2, 5, 8, 8), randn(5), options=TRITON)


def test_sizes_change_under_one_program():
    def running(x):
        return torch.cat([x, -x], 1).float().softmax(1).cumsum(1).to(x.dtype)

    calls = [
        (randn(*sizes, dtype=torch.bfloat16).detach(),) for sizes in [(3, 16), (5, 99), (2, 3)]
    ]
    assert assert_all_match_eager(running, calls, dynamic=True, options=TRITON).graphs == 1


def test_random_numbers_are_those_of_the_cpu_target():
    def noisy(x):
        return (
            torch.bernoulli(x, 0.7),
            torch.rand_like(x),
            torch.randn_like(x),
            torch.randint(99, (70,)),
        )

    drawn = []
    for target in "llvm", "triton":
        torch.manual_seed(0)
        drawn.append(compiled(noisy, target=target)(torch.ones(5, 33)))
    assert not firesteel.stats().fallback_ops and drawn[1][1].unique().numel() > 150
    torch.testing.assert_close(*drawn)


def test_a_bad_index_raises():
    table = torch.ones(4, 3)
    good, bad = (table, torch.tensor([3, -4])), (table, torch.tensor([0, 4]))
    assert_raises_like_eager(lambda x, at: x[at] + 1, good, bad, **TRITON)


@pytest.mark.parametrize(
    "dtype, reduce, deterministic",
    [
        (torch.float32, "sum", True),
        (torch.float32, "prod", False),
        (torch.int8, "sum", False),
        (torch.int16, "amax", False),
    ],
)
def test_a_long_scatter_without_atomics_is_left_to_aten(dtype, reduce, deterministic):
    def scatter(x, at, source):
        return x.scatter_reduce(0, at, source, reduce)

    torch.use_deterministic_algorithms(deterministic)
    try:
        for length, fallbacks in (20, []), (200, ["aten.scatter_reduce.two"]):
            at = torch.arange(length) * 7 % 50
            args = torch.ones(50, dtype=dtype), at, (at % 3 + 1).to(dtype)
            assert_matches_eager(scatter, *args, options=TRITON, fallbacks=fallbacks)
    finally:
        torch.use_deterministic_algorithms(False)


def test_long_scatters_with_atomics_or_with_many_rows_stay_kernels():
    def scatters(x, at, source):
        return x.index_reduce(1, at, source, "prod")[0] + x[0].index_add(0, at, source[0])

    with torch.device("meta"):
        args = torch.empty(2**15, 8), torch.zeros(999, dtype=torch.int64), torch.empty(2**15, 999)
    (program,) = programs_for(H100, scatters, *args)
    assert not program.fallback_ops


def test_kernels_come_back_from_the_cache():
    for hits in (0, 1):
        assert assert_matches_eager(torch.tanh, torch.ones(9), options=TRITON).cache_hits == hits


def test_the_error_without_the_interpreter_reaches_the_user(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(Exception, match="Set TRITON_INTERPRET=1"):
        torch.compile(torch.tanh, backend="firesteel", options=TRITON)(torch.ones(9))
    assert firesteel.stats().kernels == 0


class DecoderLayer(nn.Module):
    def __init__(self, width=4096, hidden=11008):
        super().__init__()
        self.scales = nn.ParameterList(torch.ones(width) for _ in range(2))
        self.attention = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def norm(self, x, at):
        wide = x.float()
        return self.scales[at] * (wide * (wide.pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)

    def forward(self, x, cos, sin):
        normal = self.norm(x, 0)
        q, k, v = (p(normal).unflatten(-1, (-1, 128)).transpose(1, 2) for p in self.attention[:3])
        q, k = (t * cos + torch.cat([-t[..., 64:], t[..., :64]], -1) * sin for t in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attention[3](mixed.transpose(1, 2).flatten(2))
        normal = self.norm(x, 1)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


# An activation is 64 MB, and 172 MB inside the MLP. Forward, the kernels between the matmuls cannot
# move fewer than 13 and 3 of them. Training also copies the input, which eager does not save.
FORWARD_MEGABYTES = 13 * 64 + 3 * 172 + 4
BACKWARD_MEGABYTES = 23 * 64 + 5 * 172 + 4


def megabytes_moved(plan):
    kernels = [step for step in plan.steps if isinstance(step, Kernel)]
    return sum(part.total() for kernel in kernels for part in traffic(plan, kernel)) / 2**20


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu, training, most_launches, most_megabytes",
    [
        (H100, True, [6, 11], [FORWARD_MEGABYTES + 64, BACKWARD_MEGABYTES]),
        (Gpu(80, 108), False, [6], [FORWARD_MEGABYTES]),
    ],
)
def test_a_decoder_layer_compiles_for_a_gpu(
    monkeypatch, gpu, training, most_launches, most_megabytes
):
    plans = recorded_results(monkeypatch, pipeline, "schedule")
    with torch.device("meta"), torch.set_grad_enabled(training):
        layer = DecoderLayer().bfloat16()
        x = torch.empty(4, 2048, 4096, dtype=torch.bfloat16, requires_grad=training)
        cos, sin = (torch.empty(2048, 128, dtype=torch.bfloat16) for _ in range(2))
    with torch.set_grad_enabled(training):
        programs = programs_for(gpu, layer, x, cos, sin)
    moved = [*map(megabytes_moved, plans)]
    assert all(got <= most for got, most in zip(moved, most_megabytes, strict=True)), moved
    for program, most in zip(programs, most_launches, strict=True):
        kernels = kernels_of(pickle.loads(pickle.dumps(program)))
        assert not program.fallback_ops and len(kernels) == program.kernel_count
        assert sum(format_program(program).count(f"\n{name}(") for name in kernels) <= most
        for name, kernel in kernels.items():
            binary = kernel.variants[0].binary
            machine_code = cuobjdump(binary, "-sass")
            assert f"sm_{gpu.capability}" in machine_code and spilled_bytes(binary) == 0
            assert "LDG.E.128" in machine_code and "LDG.E.U16" not in machine_code, name


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [H100, Gpu(80, 108)], ids=["sm_90", "sm_80"])
def test_a_whole_model_compiles_for_a_gpu(gpu):
    with torch.device("meta"):
        table, layer = nn.Embedding(32000, 512).bfloat16(), DecoderLayer(512, 1024).bfloat16()
        tokens = torch.zeros(8, 256, dtype=torch.int64)
        cos, sin = (torch.empty(256, 128, dtype=torch.bfloat16) for _ in range(2))

    def loss(tokens):
        x = F.layer_norm(layer(table(tokens), cos, sin), [512])
        return F.cross_entropy((x @ table.weight.T).flatten(0, 1).float(), tokens.flatten())

    forward, backward = programs_for(gpu, loss, tokens)
    assert not forward.fallback_ops
    assert [*backward.fallback_ops] == ["aten.embedding_dense_backward.default"]
    # Triton 3.6 spills two registers of one kernel for this GPU.
    allowed = 8 if version("triton").startswith("3.6.") and gpu.capability == 80 else 0
    for name, kernel in (*kernels_of(forward).items(), *kernels_of(backward).items()):
        assert kernel.capability == gpu.capability
        assert spilled_bytes(kernel.variants[0].binary) <= allowed, name
