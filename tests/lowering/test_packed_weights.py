"""ATen's matmuls for int4 and int8 weights."""

import pytest
import torch

from firesteel._compat.machine import instruction_set
from firesteel.targets.llvm import prebuilt
from tests import support
from tests.lowering.tracing import Lowered, assert_matches_eager

aten = torch.ops.aten
INT4 = aten._weight_int4pack_mm_for_cpu.default
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
EXACT = {"atol": 0, "rtol": 0}

needs_the_kernel = pytest.mark.skipif(
    instruction_set() not in ("avx2", "avx512"), reason="the kernel is for AVX2 and AVX-512"
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def int4_operands(rows, depth, columns, group, dtype=torch.float32):
    """Small dyadic numbers, whose sums are exact in any order. The levels are not yet packed."""
    x = torch.randint(-3, 4, (rows, depth)).to(dtype)
    scales = (torch.randint(-4, 5, (depth // group, columns, 2)) / 8).to(dtype)
    return x, torch.randint(0, 16, (columns, depth), dtype=torch.int32), scales


def packed(levels):
    return aten._convert_weight_to_int4pack_for_cpu(levels, 1)


@needs_the_kernel
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("group", [32, 256])
def test_int4_at_any_number_of_rows(dtype, group):
    ours = Lowered(lambda x, levels, scales: INT4(x, levels, group, scales), dynamic=True)
    before = torch.get_num_threads()
    try:
        for rows, threads in [(2, 1), (3, 3), (4, 1), (5, 3), (6, 1), (390, 2), (1, 1), (1, 3)]:
            torch.set_num_threads(threads)
            x, levels, scales = int4_operands(rows, 768, 208 if rows < 9 else 80, group, dtype)
            want = INT4(x, packed(levels), group, scales)
            assert torch.equal(ours(x, packed(levels), scales), want)
    finally:
        torch.set_num_threads(before)
    assert not ours.stats.fallback_ops


@needs_the_kernel
@pytest.mark.parametrize("rows", [1, 2, 7])
@pytest.mark.parametrize(("machine", "width"), [("avx2", 32), ("avx512", 64)])
def test_int4_in_the_layout_of_either_machine(machine, width, rows, monkeypatch):
    monkeypatch.setattr(prebuilt, "runnable_instruction_sets", lambda: (machine,))
    x, levels, scales = int4_operands(rows, 128, 176, 64)
    blocks = []
    for block in levels.split(width):
        low, high = block.chunk(2) if len(block) == width else (block[::2], block[1::2])
        blocks.append((low | high << 4).T.flatten())
    by_hand = torch.cat(blocks).to(torch.uint8).view(176, 64)
    if machine == instruction_set():
        assert torch.equal(by_hand, packed(levels))
    scale, zero = scales.repeat_interleave(64, 0).unbind(2)
    got = Lowered(lambda x, q, scales: INT4(x, q, 64, scales))(x, by_hand, scales)
    assert torch.equal(got, x @ ((levels.T - 8) * scale + zero))


@needs_the_kernel
def test_int4_with_values_that_are_not_finite_or_very_small():
    x, levels, scales = int4_operands(3, 64, 64, 32, torch.float16)
    scales[:, :8], scales[0, 9, 1], scales[1, 10, 1] = 2.0**-20, torch.inf, torch.nan
    ours = Lowered(lambda x, q, scales: INT4(x, q, 32, scales))
    for odd in (1.0, torch.inf, torch.nan):
        x[1, 5] = odd
        want = INT4(x, packed(levels), 32, scales)
        torch.testing.assert_close(ours(x, packed(levels), scales), want, equal_nan=True, **EXACT)


@needs_the_kernel
def test_int4_operands_may_be_parts_of_larger_tensors():
    def second(x, levels, scales):
        return INT4(x[1:], levels[1], 32, scales[1]).relu()

    x, levels, scales = int4_operands(3, 64, 64, 32)
    levels, scales = (torch.stack([x.flip(0), x]) for x in (packed(levels), scales))
    support.assert_matches_eager(second, x, levels, scales, **EXACT)


def test_int4_scales_that_are_too_few_are_left_to_aten():
    x, levels, scales = int4_operands(1, 64, 64, 32)
    with pytest.raises(RuntimeError):
        Lowered(lambda x, q, s: INT4(x, q, 32, s))(x, packed(levels), scales[:, :32].contiguous())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rows", [1, pytest.param(5, marks=needs_the_kernel)])
def test_int8_with_a_scale_for_each_output(dtype, rows):
    x = torch.randint(-3, 4, (rows, 160)).to(dtype)
    levels = torch.randint(-128, 128, (24, 160), dtype=torch.int8)
    scales = (2.0 ** torch.randint(-6, 0, (24,))).to(dtype)
    assert_matches_eager(aten._weight_int8pack_mm.default, x, levels, scales, **EXACT)
