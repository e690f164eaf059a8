"""What scheduling makes of the patterns that models are built from."""

import pytest
import torch
import torch.nn.functional as F

from firesteel import pipeline
from firesteel.ir.kernel import Kernel
from firesteel.ir.plan import Allocate
from firesteel.schedule.size import LARGEST_KERNEL, size_of
from tests.support import assert_matches_eager, recorded_results


@pytest.fixture
def plans(monkeypatch):
    return recorded_results(monkeypatch, pipeline, "schedule")


def kernels(plan):
    return [step for step in plan.steps if isinstance(step, Kernel)]


def allocations(plan):
    return [step for step in plan.steps if isinstance(step, Allocate) and not step.reuses]


def rms_norm_with_residual(x, residual, weight):
    hidden = x + residual
    return hidden, weight * (hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6))


def written_out_softmax(x, mask, _):
    scores = (x * 0.125 + mask).flatten(0, 1)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def rotary(x, cos, sin):
    return x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin


def siblings(x, y, weight):
    return (x * y).sum(-1), x.amax(-1), F.gelu(x + weight)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [rms_norm_with_residual, written_out_softmax, rotary, siblings])
def test_one_kernel_and_no_memory_but_the_results(fn, dynamic, plans):
    args = torch.randn(3, 5, 24), torch.randn(3, 5, 24), torch.randn(24)
    assert_matches_eager(fn, *args, dynamic=dynamic)
    (plan,) = plans
    assert len(kernels(plan)) == 1
    assert len(allocations(plan)) == len(plan.outputs)


def test_a_cache_is_updated_in_place(plans):
    def fn(keys, position, key, query):
        keys.index_copy_(1, position, key * 2)
        keys[:, 0] = 1
        return query @ keys.mT

    args = torch.randn(2, 64, 8), torch.tensor([5]), torch.randn(2, 1, 8), torch.randn(2, 1, 8)
    assert_matches_eager(fn, *args)
    assert all(kernel.points <= 16 for kernel in kernels(plans[0]) if "bmm" not in kernel.origins)


def test_a_chain_of_matmuls_takes_turns_with_two_buffers(plans):
    def fn(x, w):
        for _ in range(6):
            x = (x @ w).tanh()
        return x

    assert_matches_eager(fn, torch.randn(8, 8), torch.randn(8, 8), options={"reuse_blocks": False})
    assert len(allocations(plans[0])) == 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 300_007), 1), ((1 << 18,), 0), ((9001, 24), 0), ((4096, 64), 0)]
)
def test_few_long_rows_are_split(shape, dim, dynamic, plans):
    def fn(x):
        x.sub_(x.mean(dim, keepdim=True))
        return x.log_softmax(dim), x.argmax(dim)

    assert_matches_eager(fn, torch.randn(shape, dtype=torch.float64), dynamic=dynamic)
    assert any(name.startswith("partial") for name in plans[0].buffers)


@pytest.mark.slow
def test_a_long_chain_is_cut_into_kernels_of_bounded_size(plans):
    def fn(x):
        for step in range(300):
            x = x * 0.5 + step
        return x

    assert_matches_eager(fn, torch.randn(9), options={"reuse_blocks": False})
    assert 1 < len(kernels(plans[0])) < 20
    assert max(size_of(kernel.body) for kernel in kernels(plans[0])) <= LARGEST_KERNEL


def test_a_kernel_holds_few_functions_that_are_slow_to_compile(plans):
    def fn(x):
        for step in range(30):
            x = (x + step).sin()
        return x

    assert_matches_eager(fn, torch.randn(9, dtype=torch.float64), options={"reuse_blocks": False})
    counts = [[instr.op for instr in kernel.body].count("sin") for kernel in kernels(plans[0])]
    assert sum(counts) == 30
    assert 4 < max(counts) <= 10


def shuffled(x, step):
    return x.reshape([(60, 3003), (715, 252), (77, 2340)][step % 3]).t().contiguous()


def reflected(x, step):
    return F.pad(x.view(5, -1), (2, 1), mode="reflect")[:, 1:-2]


@pytest.mark.parametrize("move", [shuffled, reflected])
def test_a_long_chain_of_moves_keeps_its_indices_small(move, plans):
    def fn(x):
        for step in range(40):
            x = move(x, step)
        return x + 1

    assert_matches_eager(fn, torch.randn(180_180), options={"reuse_blocks": False})
    assert len(kernels(plans[0])) < 20
    assert max(len(str(index)) for k in kernels(plans[0]) for index in k.indices()) < 10_000
