"""Sizes that are known only at run time: from the inputs, or from the data."""

import pytest
import torch

import firesteel
from tests.support import assert_all_match_eager, compiled


@pytest.fixture(autouse=True)
def data_dependent_sizes():
    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        yield


def test_one_compile_serves_every_batch_size_and_length():
    def fn(x, w):
        batch, length, width = x.shape
        heads = (x * w).view(batch, length, 2, width // 2).transpose(1, 2)
        scores = (heads @ heads.mT / length**0.5).softmax(-1)
        return (scores @ heads).transpose(1, 2).reshape(batch * length, width)[1::2].sum(0)

    w = torch.randn(6, requires_grad=True)
    calls = [(torch.randn(b, n, 6, requires_grad=True), w) for b, n in [(3, 5), (2, 17), (9, 4)]]
    assert assert_all_match_eager(fn, calls, dynamic=True, atol=1e-4, rtol=1e-4).graphs == 1


def test_a_computed_size_of_one_broadcasts():
    calls = [(torch.randn(n),) for n in (4, 5, 3)]
    assert_all_match_eager(lambda x: x[2::3] * x, calls, dynamic=True)


def test_masks_and_nonzero_give_any_count():
    def fn(x):
        chosen = x[x > 0]
        return (chosen * 2).sum(), chosen.exp() + 1, x.nonzero() + chosen.shape[0]

    calls = [(torch.tensor(v),) for v in ([1.0, -2, 3, 4], [0.0, 0, 0, 0], [-1.0, 0, 2, 0])]
    stats = assert_all_match_eager(fn, calls, fallbacks={"aten.nonzero.default"})
    assert stats.graphs == 1


def test_item_as_a_size_an_index_and_a_number():
    def fn(x, integers, scale):
        count, at = integers.tolist()
        torch._check(count >= 0)
        rows = torch.ones(count, 3) * x[at] * scale[0].item()
        return rows + torch.arange(count)[:, None], rows.sum(0), x[:count] * 2, count + 1

    x = torch.randn(5, 3)
    cases = [([2, 1], [0.5]), ([0, -1], [2.0]), ([1, -5], [-1.0]), ([9, 4], [3.0])]
    calls = [(x, *map(torch.tensor, case)) for case in cases]
    assert assert_all_match_eager(fn, calls).graphs == 1


def test_unique_feeds_a_kernel():
    def fn(x):
        values, counts = x.unique(return_counts=True)
        return (values * counts).cumsum(0)

    calls = [(torch.tensor(v),) for v in ([3, 1, 3, 2], [7, 7, 7, 7])]
    assert_all_match_eager(fn, calls, fallbacks={"aten._unique2.default"})


@pytest.mark.parametrize("check", [lambda n: n == 3, lambda n: n < 4, lambda n: n % 3 == 0])
def test_a_check_on_data_fires(check):
    def fn(x):
        found = x.nonzero()
        torch._check(check(found.shape[0]))
        return found * 2

    ours = compiled(fn)
    assert ours(torch.tensor([1, 0, 1, 1, 0])).flatten().tolist() == [0, 4, 6]
    # torch 2.11 traces a size that is checked for equality as that number.
    with pytest.raises(RuntimeError, match=r"[Aa]ssert|Expected|promised torch.int64\[3, 1\]"):
        ours(torch.ones(5, dtype=torch.int64))


def test_an_asynchronous_assertion_fires():
    def fn(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x + 1

    compiled(fn)(torch.ones(3))
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(fn)(torch.zeros(3))


def test_asking_for_sizes_launches_no_kernel():
    fn = compiled(lambda x: (x.view(-1), x.numel() * 2 + x.stride(0)), dynamic=True)
    assert fn(torch.ones(3, 5))[1] == 35
    assert firesteel.stats().kernels == 0


def test_a_jagged_tensor():
    def fn(x):
        return (x.sin() * 2 + 1).softmax(-1)

    ours = compiled(fn)
    for offsets in ([0, 2, 5], [0, 1, 7]):
        values = torch.randn(offsets[-1], 4, requires_grad=True)
        x = torch.nested.nested_tensor_from_jagged(values, torch.tensor(offsets))
        got, want = ours(x).values(), fn(x).values()
        torch.testing.assert_close(got, want)
        gradients = [torch.autograd.grad(y[0, 0], values, retain_graph=True) for y in (got, want)]
        torch.testing.assert_close(*gradients)
