"""Several CPU kernels for one native call, and the memory that they share."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
import torch

from firesteel import pipeline
from firesteel._core.launch import Sequence
from firesteel.targets import sequences
from tests.support import (
    assert_all_match_eager,
    assert_matches_eager,
    assert_raises_like_eager,
    compiled,
    recorded_results,
)
from tests.targets.llvm.test_launch import DOUBLE
from tests.targets.llvm.test_launch import compiled as compiled_kernel


def crosswise(x):
    """No kernel fuses with the next, and each step has temporaries of several sizes."""
    for _ in range(2):
        x = x.softmax(0).softmax(1)
        x = x * x.sum(0) + x.flip(0).amax(1, keepdim=True)
    return x


@pytest.fixture
def programs(monkeypatch):
    return recorded_results(monkeypatch, pipeline, "compile_graph")


def test_small_kernels_take_one_call_and_allocate_only_the_result(programs):
    assert_matches_eager(crosswise, torch.randn(5, 7), options={"reuse_blocks": False})
    (program,) = programs
    (sequence,) = program.sequences.values()
    assert len(sequence.kernels) == len(program.steps) > 4
    assert sequence.arena_bytes and program.source.count("empty_cpu") == 1


@pytest.mark.parametrize("grad", [False, True])
def test_a_sequence_takes_sizes_and_floats(programs, grad):
    def scaled(x, scale):
        return (x * scale).softmax(0).softmax(1).softmax(0)

    calls = [(torch.randn(n, n + 2, requires_grad=grad), n / 2) for n in (3, 9, 300)]
    assert_all_match_eager(scaled, calls, dynamic=True)
    assert any(s.arity[1] for program in programs for s in program.sequences.values())


def test_kernels_after_a_failed_check_do_not_run():
    def update(total, table, at):
        total += table[at].softmax(0).softmax(1)

    for rows in (4, 20000):
        table, at = torch.ones(3, 8), torch.zeros(rows, dtype=torch.int64)
        total = torch.zeros(rows, 8)
        assert_raises_like_eager(update, (total, table, at), (total, table, at + 3))
        with pytest.raises(IndexError):
            compiled(update)(total, table, at + 3)
        assert not total.any()


def test_threads_do_not_share_an_arena():
    def slow(x, wide):
        return crosswise(x + wide.sin().sum()) + crosswise(x * wide.cos().amax())

    ours, wide = compiled(slow, reuse_blocks=False), torch.zeros(30000)
    inputs = torch.randn(64, 5, 7).unbind()
    ours(inputs[0], wide)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: ours(x, wide), inputs))
    torch.testing.assert_close(results, [slow(x, wide) for x in inputs])


def profiled(function, *args):
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function(*args)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return result, peak, [event.name() for event in events if event.name().startswith("fused")]


@pytest.mark.parametrize("size", [70, 200])
def test_the_profiler_sees_each_kernel_and_nearly_the_same_peak(monkeypatch, tmp_path, size):
    x, seen = torch.randn(size, size + 1), []
    for most in (sequences.MOST_LAUNCHES, 1):
        monkeypatch.setattr(sequences, "MOST_LAUNCHES", most)
        torch.compiler.reset()
        monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / str(most)))
        ours = compiled(crosswise, reuse_blocks=False)
        ours(x)
        seen.append(profiled(ours, x))
    (result, peak, names), (alone, least, expected) = seen
    assert torch.equal(result, alone) and names == expected and len(names) > 4
    assert least <= peak <= least + sequences.MOST_EARLY_BYTES


def test_a_result_is_allocated_in_the_shape_that_it_is_returned_in(programs):
    assert_matches_eager(lambda x: x.softmax(0).softmax(1).view(3, 2, 4), torch.randn(6, 4))
    assert "reinterpret" not in programs[0].source


def test_a_sequence_refuses_arguments_that_do_not_fit():
    launch, x = compiled_kernel(DOUBLE).load(), torch.ones(8)
    for steps in ([], [(launch, [(0, 0)])], [(launch, [(0, 0), (2, 0), (None, 4)])]):
        with pytest.raises(ValueError, match="every argument"):
            Sequence((1, 0, 0), steps)
    sequence = Sequence((1, 0, 0), [(launch, [(0, 0), (0, 16), (None, 4)])])
    with pytest.raises(TypeError, match="1 tensors"):
        sequence(x, x)
    with pytest.raises(IndexError):
        sequence.step(1, x, x)
    sequence(x)
    assert x.tolist() == [1] * 4 + [2] * 4
