"""`foreach` ops as one launch."""

import copy

import pytest
import torch

import firesteel
from firesteel.targets.triton.device import H100
from tests.support import assert_matches_eager
from tests.targets.triton.fake_models import programs_for
from tests.targets.triton.support import cuobjdump, spilled_bytes

TRITON = {"target": "triton"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


def momentum_step(weights, velocities, gradients):
    torch._foreach_mul_(velocities, 0.9)
    torch._foreach_add_(velocities, gradients)
    torch._foreach_add_(weights, velocities, alpha=-0.1)


def test_tensors_of_many_sizes_are_updated_in_place_by_two_launches(where):
    shapes = [(3,), (7, 5), (8200,), (16,), (4, 8), (8208,)]
    lists = [[torch.randn(shape, device=where) for shape in shapes] for _ in range(3)]
    stats = assert_matches_eager(momentum_step, *lists, options=TRITON)
    assert (stats.kernels, stats.library_ops) == (0, {"triton.foreach": 2})


def test_a_member_that_reads_anothers_result_runs_after_it(where):
    def chained(xs):
        doubled = torch._foreach_mul(xs, 2)
        return (
            doubled,
            torch._foreach_add(xs, [y.flip(0) for y in doubled]),
            torch._foreach_norm(xs),
        )

    assert_matches_eager(chained, [torch.randn(n, device=where) for n in (3, 5, 7)], options=TRITON)


def test_adam(where):
    ours = [torch.randn(n, device=where, requires_grad=True) for n in (5, 7, 9, 11)]
    theirs = copy.deepcopy(ours)
    steps = [torch.optim.Adam(weights, foreach=True).step for weights in (ours, theirs)]
    steps[0] = torch.compile(steps[0], backend="firesteel", options=TRITON)
    for _ in range(2):
        for a, b in zip(ours, theirs):
            a.grad = b.grad = torch.randn_like(a)
        for step in steps:
            step()
    torch.testing.assert_close(ours, theirs)
    assert firesteel.stats().library_ops["triton.foreach"] >= 1


def test_the_binary_loads_vectors():
    def step(*lists):
        momentum_step(*lists)
        return lists[0][0]

    lists = [[torch.empty(64 * n, device="meta") for n in range(1, 9)] for _ in range(3)]
    (program,) = programs_for(H100, step, *lists)
    (binary,) = [k.variants[0].binary for k in program.constants.values() if hasattr(k, "variants")]
    assert "LDG.E.128" in cuobjdump(binary, "-sass") and spilled_bytes(binary) == 0
