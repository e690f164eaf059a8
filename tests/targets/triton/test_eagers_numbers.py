"""Lowerings that follow eager's CUDA kernels, run in the IR's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from tests.targets.triton.fake_models import interpreted_as_on_cuda, plans_for


def test_a_number_divides_by_its_reciprocal():
    x = torch.arange(2000) * 0.1
    rounded, truncated = interpreted_as_on_cuda(
        lambda x: (x / 3.3, torch.div(x, 0.1, rounding_mode="trunc")), x
    )
    assert rounded.equal(x * (1 / 3.3)) and not rounded.equal(x / 3.3)
    assert truncated.equal((x * (1 / torch.tensor(0.1))).trunc())


def test_an_integer_over_zero_is_all_ones():
    a = torch.tensor([-3, 3, 2**32, 7])
    b = torch.tensor([0, 0, 0, 2])
    rest, floor, small = interpreted_as_on_cuda(lambda a, b: (a % b, a // b, a.int() % 0), a, b)
    assert rest.tolist() == [-1, 2**32 - 1, -1, 1] and floor.tolist() == [-2, 2**32 - 1, -1, 3]
    assert small.tolist() == [-1] * 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: F.embedding(at, x),
        lambda x, at: x[at],
        lambda x, at: x.unfold(1, 4, 1) * 2,
        lambda x, at: F.interpolate(x[None, None], scale_factor=3.0),
        lambda x, at: F.max_pool2d(x[None, None], 5, 1),
    ],
)
def test_gradients_that_eager_repeats_use_no_atomics(function):
    x, at = torch.empty(9, 9, device="meta", requires_grad=True), torch.zeros(99, device="meta")
    _, backward = plans_for(function, x, at.long())
    assert not [
        i for step in backward.steps for i in getattr(step, "body", ()) if i.op == "scatter"
    ]
