"""Fused `flex_attention`: values against torch's dense form, and binaries."""

import dataclasses
import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from firesteel.targets.triton import attention, device
from tests.support import assert_all_match_eager, assert_matches_eager, compiled
from tests.targets.triton.support import cuobjdump, spilled_bytes

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

TRITON = {"target": "triton"}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
# torch sorts the blocks of the mask that it makes up, for backward.
NO_MASK = {"aten.sort.stable"}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


@pytest.fixture(autouse=True)
def backward_on_the_cpu(monkeypatch):
    """torch refuses it, though its dense form works there."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


def inputs(where, query, key, value_width=None, dtype=torch.float32, trains=True):
    torch.manual_seed(0)
    shapes = query, key, (*key[:3], value_width or key[3])
    return [torch.randn(s, dtype=dtype, device=where, requires_grad=trains) for s in shapes]


def binary_of(part, gpu, monkeypatch):
    monkeypatch.setattr(device, "describe", lambda where: device.Gpu(*gpu))
    tensors = [dataclasses.replace(x, device=torch.device("cuda:0")) for x in part.tensors]
    generated = attention.compile_attention(
        dataclasses.replace(part, tensors=tuple(tensors)), attention.AttentionWriter
    )
    return generated.kernel.variants[0].binary


def causal(batch, head, row, column):
    return row >= column


@pytest.mark.slow
def test_masks_biases_and_grouped_heads_forward_and_backward(where, described, monkeypatch):
    slopes, document = torch.rand(4, device=where), torch.arange(70, device=where) // 64

    def mask_mod(batch, head, row, column):
        # The first rows see nothing at all.
        return (row - 3 >= column) & (document[row] == document[column])

    def score_mod(score, batch, head, row, column):
        return 3 * torch.tanh(score / 3) + slopes[head] * (column - row) * (batch + 1)

    blocks = create_block_mask(mask_mod, 2, None, 70, 53, where, BLOCK_SIZE=(32, 16))
    assert blocks.full_kv_num_blocks.any() and blocks.sparsity() > 0

    def attend(q, k, v):
        out, lse = flex_attention(q, k, v, score_mod, blocks, enable_gqa=True, return_lse=True)
        return out, lse[..., 3:]

    args = inputs(where, (2, 4, 70, 16), (1, 2, 53, 16), value_width=24)
    stats = assert_matches_eager(attend, *args, options=TRITON, **CLOSE)
    assert stats.library_ops["higher_order.flex_attention_backward"] == 2
    assert spilled_bytes(binary_of(described[-1], (80, 108), monkeypatch)) == 0


def test_no_mask_transposed_inputs_and_changing_sizes(where):
    def attend(*tensors):
        return flex_attention(*[x.transpose(1, 2) for x in tensors]).sum(1)

    calls = [inputs(where, (b, n, 2, 8), (b, n, 2, 8)) for b, n in [(3, 5), (4, 37)]]
    stats = assert_all_match_eager(attend, calls, True, NO_MASK, TRITON, **CLOSE)
    assert stats.graphs == 1


def test_one_query_against_a_cache(where):
    offset = torch.tensor(20, device=where)

    def score_mod(score, batch, head, row, column):
        return torch.where(row + offset >= column, score, torch.tensor(-math.inf, device=where))

    args = inputs(where, (1, 1, 1, 16), (1, 1, 40, 16), trains=False)
    assert_matches_eager(lambda *x: flex_attention(*x, score_mod), *args, options=TRITON, **CLOSE)


def test_unlisted_blocks_are_never_read(where):
    blocks = create_block_mask(causal, None, None, 16, 64, where, BLOCK_SIZE=16)
    q, k, v = inputs(where, (1, 1, 16, 16), (1, 1, 64, 16), trains=False)
    expected = flex_attention(q, k, v, block_mask=blocks)
    v[:, :, 16:] = math.nan
    ours = compiled(lambda *x: flex_attention(*x, block_mask=blocks), **TRITON)
    torch.testing.assert_close(ours(q, k, v), expected, **CLOSE)


def test_an_index_out_of_range_raises():
    bias, args = torch.ones(3), inputs("cpu", (1, 1, 4, 16), (1, 1, 4, 16), trains=False)
    with pytest.raises(IndexError):
        compiled(lambda *x: flex_attention(*x, lambda s, b, h, i, j: s + bias[j]), **TRITON)(*args)


def test_the_gradient_of_a_captured_tensor_takes_the_dense_form(where):
    def attend(q, k, v, bias):
        return flex_attention(q, k, v, lambda score, b, h, row, column: score + bias[column])

    args = (
        *inputs(where, (1, 1, 9, 16), (1, 1, 9, 16)),
        torch.randn(9, device=where).requires_grad_(),
    )
    fallbacks = NO_MASK | {"higher_order.flex_attention_backward"}
    assert_matches_eager(attend, *args, options=TRITON, fallbacks=fallbacks, **CLOSE)


@pytest.fixture
def described(monkeypatch):
    seen, compile_attention = [], attention.compile_attention
    monkeypatch.setattr(
        attention,
        "compile_attention",
        lambda a, *rest: seen.append(a) or compile_attention(a, *rest),
    )
    return seen


@pytest.mark.slow
def test_bfloat16_values_and_binaries(where, described, monkeypatch):
    blocks = create_block_mask(causal, None, None, 256, 256, where)
    args = inputs(where, (1, 1, 256, 128), (1, 1, 256, 128), dtype=torch.bfloat16)
    attend = lambda *x: flex_attention(*x, block_mask=blocks)  # noqa: E731
    assert_matches_eager(attend, *args, options=TRITON, rtol=2e-2, atol=3e-2)

    forward, query, key = described
    for part, gpu in (
        (forward, (80, 108)),
        (forward, (90, 132)),
        (query, (90, 132)),
        (key, (90, 132)),
    ):
        binary = binary_of(part, gpu, monkeypatch)
        assert ("HGMMA" if gpu[0] == 90 else "HMMA") in cuobjdump(binary, "-sass")
        assert spilled_bytes(binary) == 0, (part.part, gpu)
