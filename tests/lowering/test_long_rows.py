"""Padding of rows that are long enough to have their ends written apart."""

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.tracing import assert_all_match_eager


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_ends_of_padded_rows(dynamic):
    def paddings(x):
        return (
            F.pad(x, (1, 2, 2, 0)),
            F.pad(x.bfloat16() * 2, (0, 3, -1, 1), value=-0.0),
            F.pad(x, (3, 0, 1, 2), "reflect"),
            F.pad(x, (2, 5, 0, 1), "replicate"),
            F.pad(x, (4, 4), "reflect"),
        )

    calls = [(torch.randn(2, 4, 19),), (torch.randn(3, 5, 6),)]
    assert_all_match_eager(paddings, calls[: 1 + dynamic], dynamic=dynamic, atol=0, rtol=0)
