"""Very large tensors, many threads and failing allocations."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import firesteel
from tests.support import compiled, compiled_for_threads

PAST_32_BITS = 2**31 + 1024


@pytest.mark.parametrize("dynamic", [False, True])
def test_addresses_past_32_bits(dynamic):
    # Untouched pages cost no memory.
    memory = torch.empty(PAST_32_BITS + 64, dtype=torch.uint8)
    rows = memory.as_strided((3, 40), (PAST_32_BITS // 2, 1))
    rows.copy_(torch.arange(120).view(3, 40))

    def fn(rows, memory, at):
        return rows.t() + 1, rows.sum(0), rows[at % 3], memory[at] * 2

    args = rows, memory, torch.tensor([PAST_32_BITS + 5, 7])
    torch.testing.assert_close(compiled(fn, dynamic)(*args), fn(*args))


def test_a_loop_past_32_bits():
    def fn(one):
        return (torch.arange(PAST_32_BITS) * one).max()

    assert compiled(fn)(torch.ones(1, dtype=torch.int64)) == PAST_32_BITS - 1


def test_an_allocation_that_fails_raises_as_in_eager():
    def fn(x):
        return x.expand(2**24, 2**24) + 1

    for call in (fn, compiled(fn)):
        with pytest.raises(RuntimeError, match="allocate"):
            call(torch.ones(1))


def normalised(x):
    return torch.nn.functional.layer_norm((x @ x.mT).tanh(), x.shape[:1])


def test_eight_threads_call_one_function():
    fn = compiled_for_threads(normalised)
    inputs = [torch.randn(300, 8) for _ in range(64)]
    want = [fn(x) for x in inputs]
    with ThreadPoolExecutor(8) as threads:
        assert all(map(torch.equal, threads.map(fn, inputs), want))


def test_several_threads_compile_at_once():
    def compile_and_call(size):
        x = torch.randn(size, 8)
        torch._dynamo.mark_static(x)
        got = compiled_for_threads(normalised)(x)
        torch.testing.assert_close(got, normalised(x), atol=1e-4, rtol=1e-4)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(compile_and_call, range(5, 9)))
    assert firesteel.stats().graphs >= 4


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_compiled_function_runs_in_dataloader_workers():
    fn = compiled(lambda x: (x * 2).softmax(-1))
    data = torch.randn(4, 300, 300)
    want = [fn(x) for x in data]
    loader = DataLoader(data, None, num_workers=2, collate_fn=fn, timeout=120)
    torch.testing.assert_close(list(loader), want)


def test_results_do_not_depend_on_the_number_of_threads():
    def fn(x, index):
        return x.sum(), x.sum(0), torch.zeros(9, 40).index_add(0, index, x)

    args, before = (torch.randn(30_000, 40), torch.randint(9, (30_000,))), torch.get_num_threads()
    results = []
    try:
        torch.use_deterministic_algorithms(True)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(compiled(fn)(*args))
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
