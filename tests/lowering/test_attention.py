"""Attention on the CPU with one query."""

import pytest
import torch
import torch.nn.functional as F

from tests import support
from tests.lowering.tracing import Lowered, assert_matches_eager

FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def operands(shared_heads=4, length=19, queries=1, **kind):
    query = torch.randn(2, queries, 4, 12, **kind).transpose(1, 2)
    return query, *torch.randn(2, 2, shared_heads, length, 12, **kind)


@pytest.mark.parametrize("shared_heads", [4, 2, 1])
def test_one_query_needs_no_library(shared_heads):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, scale=0.4, enable_gqa=True)

    assert not assert_matches_eager(attend, *operands(shared_heads)).library_ops


def test_the_number_of_keys_may_change():
    calls = [(*operands(length=n), torch.rand(2, 1, 1, n) > 0.3) for n in (5, 70)]
    for _, key, value, mask in calls:
        for tensor, dim in ((key, 2), (value, 2), (mask, 3)):
            torch._dynamo.mark_dynamic(tensor, dim)
    stats = support.assert_all_match_eager(F.scaled_dot_product_attention, calls)
    assert stats.graphs == 1
    assert not stats.library_ops


def test_rows_that_are_masked_out_or_not_finite_match_eager():
    query, key, value = operands()
    mask = torch.randn(2, 4, 1, 19)
    mask[0, 0] = mask[0, 1, 0, 3:] = -torch.inf
    mask[0, 2, 0, 5], mask[0, 3] = torch.nan, torch.finfo().min
    mask[1, 0, 0, 2] = value[1, 1, 4, 4] = torch.inf

    def attend(query, key, value, mask):
        result, totals = FLASH(query, key, value, attn_mask=mask)
        return result, totals[0]

    assert not assert_matches_eager(attend, query, key, value, mask).library_ops


def test_atens_backward_takes_what_the_kernels_leave():
    tensors = [x.detach().clone().requires_grad_() for x in operands()]
    stats = assert_matches_eager(F.scaled_dot_product_attention, *tensors)
    assert str(FLASH) not in stats.library_ops


def test_float64_is_atens():
    stats = assert_matches_eager(F.scaled_dot_product_attention, *operands(dtype=torch.float64))
    assert stats.library_ops == {str(FLASH): 1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_computed_in_float32(dtype):
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    tensors = (*operands(2, dtype=dtype), torch.randn(2, 1, 1, 19, dtype=dtype))
    ours = Lowered(attend)
    torch.testing.assert_close(ours(*tensors), attend(*[x.float() for x in tensors]).to(dtype))
    assert not ours.stats.library_ops
