import torch
import torch.ao.quantization.fx._decomposed

from tests.lowering.samples import floats, integers, transposed
from tests.lowering.tracing import Lowered, assert_matches_eager

ops = torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8


def test_ties_round_to_even_and_the_ends_clamp():
    quantized = Lowered(lambda x: ops.quantize_per_tensor(x, 0.5, 1, *INT8))
    assert quantized(torch.tensor([0.25, 0.75, 1.25, 100])).tolist() == [1, 3, 3, 127]


def test_a_round_trip_of_any_size_is_one_kernel():
    def round_trip(x):
        levels = ops.quantize_per_tensor(x.relu(), 0.013, 3, 0, 255, torch.uint8)
        return ops.dequantize_per_tensor(levels, 0.013, 3, 0, 255, torch.uint8)

    assert (
        assert_matches_eager(round_trip, floats(9, 33), dynamic=True, rtol=0, atol=0).kernels == 1
    )


def test_tensor_settings_and_channels_match_exactly():
    def converted(x, scales, zeros):
        levels = ops.quantize_per_tensor.tensor(x.bfloat16(), scales[:1], zeros[0], *INT8)
        per_channel = ops.quantize_per_channel(x, scales, zeros, 1, *INT8)
        return (
            (
                levels,
                per_channel,
                ops.quantize_per_channel(x.half(), scales.float(), zeros, 1, *INT8),
            ),
            ops.dequantize_per_tensor.tensor(
                levels, scales[0], zeros[0], *INT8, out_dtype=torch.half
            ),
            ops.dequantize_per_channel(per_channel, scales, zeros, 1, *INT8),
            ops.dequantize_per_channel(per_channel, scales.float(), None, 1, *INT8),
            ops.quantize_per_tensor(x[:0], 0.1, 0, *INT8),
        )

    scales = floats(4).double().abs() / 50
    assert_matches_eager(
        converted, transposed(3, 4, 20), scales, integers(-9, 9, 4), rtol=0, atol=0
    )
