"""A slice of `python -m tests.conformance --front-end lazy`, an entry for each way of handling."""

import pytest

from tests.conformance.cases import Case
from tests.conformance.judge import judge

ENTRIES = (
    *("addcdiv", "as_strided.partial_views", "index_put", "native_batch_norm", "split"),
    *("nn.functional.dropout", "nn.functional.scaled_dot_product_attention"),
    *("fft.rfft", "linalg.qr", "masked_select", "resize_", "unique_consecutive"),
    *("tensor_split", "vstack"),
)


@pytest.mark.parametrize("entry", ENTRIES)
def test_it_gives_what_eager_gives(entry):
    verdict = judge(Case("op", entry, "float32", "lazy"), 2)
    assert (verdict.failures, verdict.torch_failures) == ({}, {})
    assert verdict.passed
