"""Block-sparse `flex_attention` on the CPU, against torch's dense form."""

import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from firesteel._compat.machine import instruction_set
from tests.support import assert_all_match_eager, assert_matches_eager, compiled

pytestmark = [
    pytest.mark.skipif(instruction_set() not in ("avx2", "avx512"), reason="it has no kernel"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def inputs(query, key, value_width=None, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(s, dtype=dtype) for s in (query, key, (*key[:3], value_width or key[3]))]


def test_masks_biases_grouped_heads_and_any_number_of_threads():
    slopes, document = torch.rand(4), torch.arange(170) // 40 % 2

    def mask_mod(batch, head, row, column):
        # The first rows see nothing, and the later ones blocks with gaps between them.
        return (row - 35 - batch >= column) & (document[row] == document[column])

    def score_mod(score, batch, head, row, column):
        return 3 * torch.tanh(score / 3) + slopes[head] * (column - row) * (batch + 1) / 50

    blocks = create_block_mask(mask_mod, 2, None, 170, 153, "cpu", BLOCK_SIZE=(32, 16))
    assert blocks.full_kv_num_blocks.any() and not blocks.kv_num_blocks.all()

    def attend(q, k, v):
        return flex_attention(q, k, v, score_mod, blocks, enable_gqa=True)

    args = inputs((2, 4, 170, 20), (1, 2, 153, 20), value_width=27)
    stats = assert_matches_eager(attend, *args, **CLOSE)
    assert stats.library_ops == {"higher_order.flex_attention": 1}
    ours, before = compiled(attend), torch.get_num_threads()
    alone = ours(*args)
    torch.set_num_threads(3)
    try:
        assert torch.equal(ours(*args), alone)
    finally:
        torch.set_num_threads(before)


def test_no_mask_strided_inputs_and_changing_sizes():
    def attend(q, k, v):
        return flex_attention(q[:, 1:].transpose(1, 2), k.transpose(1, 2), v.permute(0, 2, 3, 1))

    calls = [
        [torch.randn(b, n, 2, 8) for _ in "qk"] + [torch.randn(b, 8, 2, n)]
        for b, n in [(3, 5), (4, 300)]
    ]
    assert assert_all_match_eager(attend, calls, True, **CLOSE).graphs == 1


def test_one_query_against_a_cache_in_bfloat16():
    offset = torch.tensor(20)

    def score_mod(score, batch, head, row, column):
        return torch.where(row + offset >= column, score, -math.inf)

    args = inputs((1, 1, 1, 128), (1, 1, 40, 128), dtype=torch.bfloat16)
    assert_matches_eager(lambda *x: flex_attention(*x, score_mod), *args, rtol=2e-2, atol=2e-2)


def test_only_listed_blocks_inside_the_keys_are_read():
    listed = torch.tensor([[[[2, 0, 1, 3]]]], dtype=torch.int32)
    counts = torch.tensor([[[2]]], dtype=torch.int32)
    blocks = BlockMask.from_kv_blocks(counts, listed, BLOCK_SIZE=16, seq_lengths=(16, 64))
    q, k, v = inputs((1, 1, 16, 16), (1, 1, 64, 16))
    kept = torch.arange(64) // 16 % 2 == 0
    expected = flex_attention(q, k[:, :, kept], v[:, :, kept])
    v[:, :, ~kept] = math.nan
    ours = compiled(lambda *x: flex_attention(*x, block_mask=blocks))
    torch.testing.assert_close(ours(q, k, v), expected, **CLOSE)
    blocks.kv_num_blocks.fill_(99)
    blocks.kv_indices.copy_(torch.tensor([2, -5, 0, 1 << 30]))
    torch.testing.assert_close(ours(q, k, v), expected, **CLOSE)


def test_the_statistics_of_rows_are_in_base_two():
    def attend(q, k, v):
        mask = flex._create_empty_block_mask(q, k).as_tuple()
        hide = lambda score, b, h, row, column: torch.where(row > 0, score, -math.inf)  # noqa: E731
        return torch.ops.higher_order.flex_attention(q, k, v, hide, mask, 0.5, {})

    args = inputs((1, 2, 5, 8), (1, 2, 9, 8))
    dense = torch.compile(attend, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(attend)(*args), dense(*args), **CLOSE)


def test_an_index_out_of_range_raises():
    bias, args = torch.ones(3), inputs((1, 1, 4, 16), (1, 1, 4, 16))
    with pytest.raises(IndexError):
        compiled(lambda *x: flex_attention(*x, lambda s, b, h, i, j: s + bias[j]))(*args)
