"""Conversions to and from float8, bit for bit."""

import pytest
import torch

from tests.lowering.tracing import Lowered

each_format = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])


@pytest.fixture(params=["llvm", "triton", pytest.param("auto", marks=pytest.mark.gpu)])
def target(request, monkeypatch):
    if request.param == "triton":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return request.param, "cuda" if request.param == "auto" else "cpu"


def every(dtype, device):
    return torch.arange(256, dtype=torch.uint8, device=device).view(dtype)


@each_format
def test_every_value_and_every_boundary_between_two(dtype, target):
    name, device = target
    values = every(dtype, device).float()
    ties = torch.cat(
        [(values[1:] + values[:-1]) / 2, values * 1.125, values * 1.0625, values * 1e9]
    )
    x = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)]).T
    both_ways = Lowered(lambda x, codes: (x.to(dtype), codes.float()), target=name)
    encoded, decoded = both_ways(x, every(dtype, device))
    assert encoded.dtype is dtype and encoded.stride() == x.stride()
    assert encoded.view(torch.uint8).equal(x.to(dtype).view(torch.uint8))
    torch.testing.assert_close(decoded, values, rtol=0, atol=0, equal_nan=True)
    assert decoded.signbit()[~values.isnan()].equal(values.signbit()[~values.isnan()])
    assert not both_ways.stats.fallback_ops


def test_scaling_fuses_with_the_conversion_at_any_size():
    def quantised(x, scale):
        return (x * scale).clamp(-448, 448).to(torch.float8_e4m3fn)

    def restored(codes, scale):
        return codes.to(torch.bfloat16).T / scale

    scale = torch.tensor(9.0, dtype=torch.bfloat16)
    ours = [Lowered(function, dynamic=True) for function in (quantised, restored)]
    for shape in [(5, 7), (9, 33)]:
        x = torch.randn(shape, dtype=torch.bfloat16)
        assert ours[1](ours[0](x, scale), scale).equal(restored(quantised(x, scale), scale))
    assert [(each.stats.kernels, each.stats.fallback_ops) for each in ours] == [(1, {})] * 2
