"""Conditions that make a kernel's mistakes show."""

import ctypes
import itertools
import mmap

import pytest
import torch

from firesteel.runtime import cpu
from firesteel.targets.llvm import function, strategy
from tests.ir import kernels


@pytest.fixture
def guard_pages(monkeypatch):
    """Buffers touch a page that faults: all at their ends, or all at their starts."""
    mprotect = ctypes.CDLL(None).mprotect
    mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    def guarded(tensor, misalign, device):
        page = mmap.PAGESIZE
        size = (tensor.nbytes // page + 1) * page
        memory = torch.frombuffer(mmap.mmap(-1, size + 2 * page), dtype=torch.uint8).fill_(0xA5)
        for start in (0, page + size):
            assert mprotect(memory.data_ptr() + start, page, 0) == 0
        start = page if misalign else page + size - tensor.nbytes
        end = start + tensor.nbytes
        inside = memory[start:end].view(tensor.dtype).copy_(tensor)
        return inside, (memory[page:start], memory[end : page + size])

    monkeypatch.setattr(kernels, "_guarded", guarded)


@pytest.fixture
def as_if_large(monkeypatch):
    """Any work is unrolled, and split into 1 to 7 shares that run one by one, the last first."""
    sizes, team = itertools.cycle([3, 1, 7, 2]), {}
    worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    query = ctypes.CFUNCTYPE(ctypes.c_int)

    @ctypes.CFUNCTYPE(None, worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    def parallel(work, job, threads, flags):
        team["size"] = next(sizes)
        for number in reversed(range(team["size"])):
            team["number"] = number
            work(job)

    pool = [parallel, query(lambda: team["number"]), query(lambda: team["size"]), query(lambda: 7)]
    pool.append(ctypes.CFUNCTYPE(None)(lambda: None))  # The barrier, which one launch never meets.
    monkeypatch.setattr(function, "GRAIN", 0)
    monkeypatch.setattr(strategy, "SMALL", 0)
    monkeypatch.setattr(
        cpu, "_thread_pool", lambda: [ctypes.cast(f, ctypes.c_void_p).value for f in pool]
    )
