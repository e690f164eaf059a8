import pytest
import torch
from torch.nn.functional import embedding

from tests.lowering.samples import floats, integers, leaf, transposed
from tests.lowering.tracing import Lowered, assert_all_match_eager, assert_matches_eager


def test_values_and_gradients():
    def gathered(table, ids):
        return (
            embedding(ids, table, padding_idx=1),
            embedding(ids.int(), table, scale_grad_by_freq=True),
            table.gather(0, ids),
            table.index_select(1, ids[0]),
            table[ids - 4],
            table.take(ids * 3 - 9),
        )

    assert_matches_eager(gathered, transposed(4, 9).requires_grad_(), integers(0, 4, 3, 5))


def test_indexed_dims_that_lie_apart_move_to_the_front():
    def indexed(x, rows, columns):
        return x[:, rows, columns], x[:, rows, :, columns], x[..., columns]

    assert_matches_eager(indexed, floats(2, 3, 4, 5), integers(-3, 3, 6, 1), integers(-4, 4, 7))


def test_empty_scalar_and_unit_inputs():
    def gathered(x, number, zero, none):
        return (
            (embedding(zero, x), embedding(none, x), x[none], x[zero.view(1), none]),
            (number.gather(0, zero), number.index_select(0, zero), number.take(zero.expand(2))),
            (x.index_select(0, zero), x.index_select(1, none), x.gather(1, none.view(1, 0))),
        )

    assert_matches_eager(gathered, floats(1, 3), floats(), torch.tensor(0), integers(0, 1, 0))


def test_masked_forms():
    def masked(x, mask, index, source):
        return (
            torch.ops.aten._unsafe_masked_index(x, mask, [index], -1.5),
            x.masked_scatter(x > 0, source),
        )

    index, mask = torch.tensor([2, 99, -1, -99]), torch.tensor([[True], [False], [True], [False]])
    assert_matches_eager(masked, leaf(3, 4), mask, index, transposed(6, 2).requires_grad_())


def test_dynamic_sizes():
    def gathered(table, ids):
        return embedding(ids, table), table[:, ids]

    calls = [(floats(5, 6), integers(0, 5, 3)), (floats(20, 17), integers(0, 17, 11))]
    assert assert_all_match_eager(gathered, calls, dynamic=True).graphs == 1


@pytest.mark.parametrize(
    ("gathered", "lowest", "highest"),
    [
        (lambda x, i: embedding(i, x), 0, 3),
        (lambda x, i: x.gather(0, i[:, None]), 0, 3),
        (lambda x, i: x.index_select(0, i), 0, 3),
        (lambda x, i: x.index_select(1, i), 0, 3),
        (lambda x, i: x[i][:1] * 2, -4, 3),
        (lambda x, i: x.take(i), -16, 15),
    ],
)
def test_an_index_out_of_range_raises_as_in_eager(gathered, lowest, highest):
    x, ours = floats(4, 4), Lowered(gathered)
    ends = torch.tensor([lowest, highest])
    torch.testing.assert_close(ours(x, ends), gathered(x, ends))
    for bad in (lowest - 1, highest + 1, 2**32):
        with pytest.raises((IndexError, RuntimeError)) as eager:
            gathered(x, torch.tensor([0, bad]))
        with pytest.raises(eager.type, match="index out of"):
            ours(x, torch.tensor([0, bad]))
