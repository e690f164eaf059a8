import torch

from tests import support
from tests.lowering.samples import floats, integers, transposed
from tests.lowering.tracing import (
    assert_matches_eager,
    assert_raises_like_eager,
)


def test_sides_ties_and_nan():
    def found(values, edges):
        return (
            (torch.bucketize(values, edges), torch.bucketize(values, edges, right=True)),
            (torch.bucketize(3, edges, out_int32=True), torch.bucketize(2.5, edges.long())),
            (torch.bucketize(values, edges[:0]), torch.bucketize(values, edges[:1])),
            torch.searchsorted(edges, values[:0]),
        )

    values = torch.tensor([3, -torch.inf, 0, 1, 2, 5, 6, torch.inf, torch.nan])
    assert_matches_eager(found, values, torch.tensor([1.0, 3, 3, 5]))


def test_batches_with_a_sorter():
    def found(rows, values, order):
        return torch.searchsorted(rows, values, side="right", sorter=order)

    rows = integers(-3, 3, 3, 7)
    good = rows, transposed(3, 5), rows.argsort()
    assert_matches_eager(found, *good)
    assert_raises_like_eager(found, good, (*good[:2], good[2] + 1))


def test_values_of_any_count():
    def found(values):
        return torch.bucketize(values, torch.arange(-2, 3))

    assert_matches_eager(found, floats(4, 5), dynamic=True)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_boundaries_that_data_leaves_empty():
    def found(edges, values):
        return torch.searchsorted(edges[edges > 0], values)

    calls = [(sign * torch.arange(4.0), torch.tensor([0.5, 2.5])) for sign in (1, -1)]
    support.assert_all_match_eager(found, calls)
