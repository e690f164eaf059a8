import copy

import pytest
import torch

import firesteel
from firesteel.targets.triton.device import H100
from tests.lowering.tracing import assert_matches_eager
from tests.targets.triton.fake_models import programs_for


def members():
    return [torch.rand(3, 4) + 1, torch.rand(0), torch.rand(5).double() + 1, torch.rand(2, 9).t()]


def test_every_kind_of_operand():
    def fn(xs, ys, factor):
        numbers = [1.0, 2.0, 3.0, 0.5]
        torch._foreach_mul_(xs, numbers)
        torch._foreach_addcdiv_(xs, ys, torch._foreach_add(ys, 1), value=0.5)
        return [
            torch._foreach_add(xs, ys, alpha=2),
            torch._foreach_div(torch._foreach_sqrt(xs), factor),
            torch._foreach_lerp(xs, ys, 0.25),
            torch._foreach_addcmul(xs, ys, ys, numbers),
            torch._foreach_clamp_max(torch._foreach_pow(xs, 2), 5),
            torch._foreach_pow(2.0, xs[:3]),
        ]

    assert_matches_eager(fn, members(), members(), torch.tensor(3.0))


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [(torch.optim.AdamW, {}), (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1})],
)
def test_an_optimizer_step_is_a_few_kernels(optimizer, settings):
    theirs = [torch.randn(shape, requires_grad=True) for shape in [(8, 9), (9,), (7, 5), (31,)] * 2]
    ours = copy.deepcopy(theirs)
    eager, traced = (optimizer(p, lr=0.1, foreach=True, **settings) for p in (theirs, ours))
    steps = [eager.step, torch.compile(traced.step, backend="firesteel")]
    for _ in range(3):
        for a, b in zip(theirs, ours):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for step in steps:
            step()
    torch.testing.assert_close(ours, theirs)
    stats = firesteel.stats()
    assert stats.graphs > 0 and not stats.fallback_ops
    assert stats.kernels <= 3 * stats.graphs


def test_a_member_from_another_device_is_copied_by_the_plain_op():
    def upload(target, source):
        torch._foreach_copy_([target], [source])
        return target

    (program,) = programs_for(H100, upload, torch.empty(4, device="meta"), torch.ones(4))
    paths = [value.path for value in program.constants.values() if hasattr(value, "path")]
    assert paths == [("aten", "copy", "default")]
