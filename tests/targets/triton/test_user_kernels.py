"""Users' own Triton kernels inside a compiled graph, against the same launches in eager."""

from types import SimpleNamespace

import pytest
import torch

from firesteel import pipeline
from firesteel.runtime.actions import NewTensor
from tests.support import assert_all_match_eager, assert_matches_eager, recorded_results
from tests.targets.triton.support import triton

import triton.language as tl  # isort: skip
from triton.backends.compiler import GPUTarget  # isort: skip
from triton.runtime.interpreter import InterpretedFunction  # isort: skip


class Interpreted(triton.JITFunction):
    """Dynamo sees an ordinary kernel, whose launches on CPU tensors are interpreted."""

    def run(self, *args, **kwargs):
        if torch.is_tensor(args[0]) and args[0].is_cuda:
            return super().run(*args, **kwargs)
        return InterpretedFunction(self.fn).run(*args, **kwargs)


@pytest.fixture(autouse=True)
def as_if_on_a_gpu(monkeypatch, request):
    """Dynamo looks for kernels only if there is a GPU, and asks which it is to find the writes."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    if request.node.get_closest_marker("gpu"):
        return
    gpu = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setattr(torch.utils._triton, "has_triton", lambda **_: True)


@pytest.fixture
def programs(monkeypatch):
    return recorded_results(monkeypatch, pipeline, "compile_graph")


@Interpreted
def scale(source, target, step, count, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at * step, FACTOR * tl.load(source + at, at < count), at < count)


@Interpreted
def accumulate(total, source, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        total + at, tl.load(total + at, at < count) + tl.load(source + at, at < count), at < count
    )


def run_once(launch, quantiles):
    launch()
    return [1.0, 1.0, 1.0]


tuned = triton.autotune(
    [triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 16})],
    key=["count"],
    restore_value=["total"],
    do_bench=run_once,
)(accumulate)


def scaled(x, factor=3):
    result, count = torch.empty_like(x), x.numel()
    scale[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, result, 1, count, factor, BLOCK=8)
    return result


def allocations(program):
    return sum(isinstance(action, NewTensor) for action in program.actions)


def test_results_are_written_where_they_stay(programs):
    stats = assert_matches_eager(lambda x: scaled(x) @ scaled(x, 5), torch.randn(5, 5))
    assert stats.kernels == 0 and allocations(programs[0]) == 3
    assert stats.library_ops["higher_order.triton_kernel"] == 2


def test_one_graph_serves_every_size():
    calls = [(torch.randn(count),) for count in (5, 9, 33)]
    assert assert_all_match_eager(lambda x: scaled(x + 1).sin(), calls, dynamic=True).graphs == 1


def test_an_autotuned_kernel_updates_an_input_in_place(programs):
    def add_to(total, x):
        tuned[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](total, x, x.numel())

    calls = [(torch.randn(count), torch.randn(count)) for count in (37, 50)]
    assert assert_all_match_eager(add_to, calls, dynamic=True).kernels == 0
    assert allocations(programs[0]) == 0


def test_one_tensor_is_both_source_and_target():
    def in_place(x):
        scale[(1,)](x, x, 1, 7, 2, 8)

    assert assert_matches_eager(in_place, torch.randn(7)).kernels == 0


@pytest.mark.parametrize(
    "window", [lambda m: m[2], lambda m: m[:, 1], lambda m: m[1:, 3][1:], lambda m: m[3, ::2]]
)
def test_a_view_is_written_in_place(window):
    def fill(matrix, x):
        view = window(matrix)
        scale[(1,)](x, view, view.stride(0), len(view), 2, 8)

    assert assert_matches_eager(fill, torch.randn(6, 6), torch.randn(6)).kernels == 0


def test_an_old_value_that_is_read_later_survives():
    def before_and_after(x, y):
        old = x.sin()
        new = old.clone()
        accumulate[(1,)](new, y, 6, 8)
        first, second = torch.zeros(6), torch.zeros(6)
        accumulate[(1,)](first, new, 6, 8)
        accumulate[(1,)](second, old, 6, 8)
        return old * new, first - second

    assert_matches_eager(before_and_after, torch.randn(6), torch.randn(6))


@torch.library.triton_op("firesteel_test::tripled", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    result, count = torch.empty_like(x), x.numel()
    torch.library.wrap_triton(scale)[(triton.cdiv(count, 8),)](x, result, 1, count, 3, 8)
    return result


tripled.register_autograd(lambda context, gradient: tripled(gradient))


def test_a_triton_op_trains():
    x = torch.randn(3, 7, requires_grad=True)
    stats = assert_matches_eager(lambda x: tripled(x.T.cos()).exp(), x)
    assert stats.library_ops == {"higher_order.triton_kernel": 2}


@pytest.mark.parametrize("function", [scaled, lambda x: tripled(x)])
def test_it_is_stored_under_the_hash_of_its_source(function, monkeypatch):
    hits = [assert_matches_eager(function, torch.randn(4)).cache_hits for _ in range(2)]
    monkeypatch.setattr(scale, "hash", "edited")
    assert [*hits, assert_matches_eager(function, torch.randn(4)).cache_hits] == [0, 1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_on_a_gpu(mode):
    def both(x, y):
        total = scaled(x.sin())
        tuned[lambda meta: (triton.cdiv(y.numel(), meta["BLOCK"]),)](total, y, y.numel())
        return total + 1

    calls = [torch.randn(2, 100, device="cuda").unbind() for _ in range(3)]
    assert_all_match_eager(both, calls, options={"mode": mode})
