"""`scaled_dot_product_attention` in the extension's kernel."""

import pytest
import torch
import torch.nn.functional as F

from firesteel._compat.machine import instruction_set
from firesteel.targets.llvm import attention
from tests import support
from tests.lowering.tracing import Lowered, assert_matches_eager

pytestmark = pytest.mark.skipif(
    instruction_set() not in ("avx2", "avx512"), reason="the kernel is for AVX2 and AVX-512"
)
FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("firesteel.targets.choice.library_multiplies_natively", lambda _: False)
    found = support.recorded_results(monkeypatch, attention, "_plain")
    yield found
    assert found


def operands(queries, keys, shared_heads=4, **kind):
    query = torch.randn(2, queries, 4, 20, **kind).transpose(1, 2)
    return query, *torch.randn(2, 2, shared_heads, keys, 20, **kind)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("sizes", [(1, 5, 4), (150, 150, 2), (7, 300, 1), (133, 9, 4)])
def test_results_and_totals_match_atens_on_any_number_of_threads(sizes, is_causal):
    def attend(*tensors):
        return FLASH(*tensors, is_causal=is_causal or sizes[0] == 1, scale=0.3)

    tensors, before = operands(*sizes), torch.get_num_threads()
    ours = Lowered(attend)
    try:
        results = [torch.set_num_threads(count) or ours(*tensors) for count in (1, 3)]
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(results[0], attend(*tensors))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.rand(2, 1, 1, 37) > 0.3,
        lambda: torch.randn(140, 37),
        lambda: torch.randn(1, 4, 40, 140)[:, :, 3:].mT,
        lambda: torch.randn(2, 4, 140, 1),
    ],
)
def test_masks_are_read_as_they_lie(make):
    assert_matches_eager(F.scaled_dot_product_attention, *operands(140, 37), make())


def test_rows_that_are_masked_out_or_not_finite_match_eager():
    query, key, value = operands(6, 19)
    mask = torch.randn(2, 4, 6, 19)
    mask[0, 0, 1] = mask[0, 1, 0, 3:] = -torch.inf
    mask[0, 2, 0, 5], mask[0, 3, 2] = torch.nan, torch.finfo().min
    mask[1, 0, 0, 2] = value[1, 1, 4, 4] = torch.inf

    def attend(query, key, value, mask):
        result, totals = FLASH(query, key, value, attn_mask=mask)
        return result, totals[0]

    assert_matches_eager(attend, query, key, value, mask)


def test_atens_backward_takes_what_the_kernel_leaves():
    tensors = [x.detach().clone().requires_grad_() for x in operands(9, 11)]
    mask = torch.rand(9, 11) > 0.3
    mask[4] = False
    assert_matches_eager(F.scaled_dot_product_attention, *tensors, mask)


def test_lengths_may_change():
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key[:, :, 1:], value[:, :, 1:], mask)

    calls = [(*operands(m, n + 1), torch.randn(2, 1, m, n)) for m, n in ((5, 7), (131, 50))]
    for query, key, value, mask in calls:
        for tensor, dim in ((query, 2), (key, 2), (value, 2), (mask, 2), (mask, 3)):
            torch._dynamo.mark_dynamic(tensor, dim)
    assert support.assert_all_match_eager(attend, calls).graphs == 1


def test_narrow_floats_are_computed_in_float32():
    def attend(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    tensors = (*operands(9, 30, 2, dtype=torch.bfloat16), torch.randn(9, 30).bfloat16())
    want = attend(*[x.float() for x in tensors]).bfloat16()
    torch.testing.assert_close(Lowered(attend)(*tensors), want)
