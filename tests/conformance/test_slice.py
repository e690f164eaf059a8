"""A seeded slice of `make conformance`."""

import random

import pytest

from tests.conformance.cases import Case, all_cases
from tests.conformance.judge import judge
from tests.conformance.report import complaint

pytestmark = pytest.mark.slow


def some(count, **kinds):
    return random.Random(0).sample(all_cases(**kinds), count)


SLICE = [
    *some(24, sources=["op"], dtypes=["float32"], shapes=["static"]),
    *some(18, sources=["op"], dtypes=["bfloat16", "int64", "bool"], shapes=["static"]),
    *some(8, sources=["op"], shapes=["dynamic"]),
    *(Case("op", name, "complex64") for name in ("div.no_rounding_mode", "exp", "sgn", "to")),
    *some(4, sources=["module"], shapes=["static"]),
]


@pytest.mark.parametrize("case", SLICE, ids=str)
def test_matches_eager(case):
    verdict = judge(case, limit=2)
    assert complaint(verdict) is None
    if verdict.outcome in ("torch fails", "no samples"):
        pytest.skip(f"{verdict.outcome}: {verdict.torch_failures}")
