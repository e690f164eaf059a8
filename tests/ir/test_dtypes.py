import pytest
import torch

from firesteel.ir.dtypes import round_to_narrow


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_number_rounds_to_a_narrow_float_as_in_eager(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).double()
    ties = (every[1:] + every[:-1]) / 2
    ends = torch.tensor(
        [65519.9, 65520, 3.39e38, 3.4e38, 1e300, -1e-300, -0.0], dtype=torch.float64
    )
    numbers = torch.cat([every[::7], ties[::7], ties[::11] * (1 + 1e-6), ends])
    got = torch.tensor([round_to_narrow(n, dtype) for n in numbers.tolist()], dtype=torch.float64)
    want = numbers.float().to(dtype).double()
    torch.testing.assert_close([got, 1 / got], [want, 1 / want], rtol=0, atol=0, equal_nan=True)
