"""Large tensors ask for huge pages."""

import re
from pathlib import Path

import pytest
import torch

from firesteel.runtime import tensors
from tests.support import assert_matches_eager, compiled


@pytest.mark.parametrize("length", [1000, (1 << 20) + 5])
def test_only_whole_pages_inside_a_large_result_are_advised(monkeypatch, length):
    advised = []
    monkeypatch.setattr(tensors, "madvise", lambda *pages: advised.append(pages[:2]))
    result = compiled(lambda x: x + 1)(torch.ones(length))
    assert len(advised) == (length > 1000)
    for start, size in advised:
        assert start % tensors.HUGE_PAGE == size % tensors.HUGE_PAGE == 0
        assert result.data_ptr() <= start < start + size <= result.data_ptr() + result.nbytes


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no THP")
def test_the_system_takes_the_advice():
    tensor = tensors.empty_huge((1 << 24,), (1,), torch.float32)
    middle = tensor.data_ptr() + tensor.nbytes // 2
    pattern = r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    regions = re.findall(pattern, Path("/proc/self/smaps").read_text())
    (flags,) = [flags for low, high, flags in regions if int(low, 16) <= middle < int(high, 16)]
    assert "hg" in flags.split()


def test_a_result_too_large_to_allocate_raises_as_in_eager():
    def spread(x):
        return x.expand(1 << 58) + 1

    assert_matches_eager(lambda x: x.expand(1 << 20) + 1, torch.ones(1))
    for function in (spread, compiled(spread)):
        with pytest.raises(RuntimeError, match="allocate"):
            function(torch.ones(1))
