"""A tensor whose storage was freed or shrunk raises, where a kernel would read a null pointer."""

import pytest
import torch
from torch import nn

from firesteel.runtime.tensors import require_memory
from tests.runtime.fake_graphs import FakeGraphs
from tests.support import compiled

FREED = pytest.raises(RuntimeError, match="has been freed")


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_a_storage_must_reach_the_last_element(kind):
    x = torch.ones(4, 6, dtype=torch.int16)[1:, 1:4].t().as_subclass(kind)
    others = torch.ones(()), torch.ones(0, 3), torch._efficientzerotensor(3), None
    x.untyped_storage().resize_(44)
    require_memory(*others, x)
    x.untyped_storage().resize_(43)
    with FREED:
        require_memory(*others, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1,
        lambda x: (x @ x).relu(),
        lambda x: x.double() @ x.double(),
        lambda x: x[1:].sort().values,
        lambda x: x.zero_(),
        lambda x: torch.poisson(x) * 0,
    ],
)
def test_a_freed_input_raises_and_works_once_it_is_back(function):
    ours, x = compiled(function), torch.ones(9, 8)[1:]
    ours(x)
    x.untyped_storage().resize_(0)
    with FREED:
        ours(x)
    x.untyped_storage().resize_(9 * 8 * 4)
    torch.testing.assert_close(ours(x.fill_(2)), function(x.clone()))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_freed_weight_raises(freeze):
    model = nn.Sequential(*[nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)) for _ in range(3)])
    ours, x = compiled(model.eval(), freeze=freeze), torch.ones(2, 4, 3, 3)
    with torch.no_grad():
        ours(x)
        model[2][0].weight.untyped_storage().resize_(0)
        with FREED:
            ours(x)


@pytest.mark.parametrize("freed", [0, 1])
def test_a_replay_does_not_read_a_freed_tensor(freed, monkeypatch):
    FakeGraphs(monkeypatch)
    ours = torch.compile(torch.mul, backend="firesteel", mode="reduce-overhead")
    args = torch.ones(8), nn.Parameter(torch.ones(8), requires_grad=False)
    for _ in range(3):
        ours(*args)
    args[freed].untyped_storage().resize_(0)
    with FREED:
        ours(*args)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn])
def test_a_freed_input_that_no_kernel_can_address_raises(dtype):
    x = torch.ones(8).to(dtype)
    x.untyped_storage().resize_(0)
    with FREED:
        compiled(torch.clone)(x)


def test_a_tensor_freed_before_backward_raises():
    x, weight = (torch.ones(8, 8, requires_grad=True) for _ in range(2))
    loss = compiled(lambda x, weight: (x * weight).sum())(x, weight)
    weight.untyped_storage().resize_(0)
    with FREED:
        loss.backward()


def test_an_input_that_only_lends_its_shape_needs_no_memory():
    def function(x, like):
        return x.view_as(like) + torch.ones_like(like), like.new_zeros(2).type_as(like)

    x, like = torch.ones(6), torch.ones(2, 3)
    like.untyped_storage().resize_(0)
    torch.testing.assert_close(compiled(function)(x, like), function(x, like))
