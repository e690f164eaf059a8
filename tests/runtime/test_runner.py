"""The runner: kernels that run together, and the memory that they share."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import accumulate, pairwise

import pytest
import torch

import firesteel
from firesteel import pipeline
from firesteel.runtime import Program, load, native
from firesteel.runtime.actions import Assign, Drop, Invoke, NewTensor, RunKernel
from firesteel.runtime.expressions import Variable, apply, value_of
from firesteel.runtime.listing import format_program
from tests.support import (
    assert_all_match_eager,
    assert_matches_eager,
    assert_raises_like_eager,
    compiled,
    compiled_for_threads,
    recorded_results,
)
from tests.targets.llvm.test_launch import DOUBLE, set_threads  # noqa: F401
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


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_the_result_is_a_tensor(programs, monkeypatch, dynamic):
    made, empty = [], native.empty_strided_cpu
    monkeypatch.setattr(native, "empty_strided_cpu", lambda *x: made.append(x) or empty(*x))
    x = torch.randn(50, 70)
    ours = torch.compile(
        crosswise, backend="firesteel", dynamic=dynamic, options={"reuse_blocks": False}
    )
    torch.testing.assert_close(ours(x), crosswise(x))
    assert len(programs[0].steps) > 4 and len(made) == 1


@pytest.mark.parametrize("threads", [2, 3])
def test_a_team_gives_what_one_thread_does(set_threads, threads):  # noqa: F811
    ours, x = compiled(crosswise, reuse_blocks=False), torch.randn(700, 300)
    set_threads(1)
    alone = ours(x)
    set_threads(threads)
    assert all(torch.equal(ours(x), alone) for _ in range(3))


@pytest.mark.parametrize("grad", [False, True])
def test_kernels_take_sizes_and_floats(programs, grad):
    def scaled(x, scale):
        return (x * scale).softmax(0).softmax(1).softmax(0)

    calls = [(torch.randn(n, n + 2, requires_grad=grad), n / 2) for n in (3, 9, 300)]
    assert_all_match_eager(scaled, calls, dynamic=True)
    launches = [x for program in programs for x in program.actions if isinstance(x, RunKernel)]
    assert any(launch.numbers for launch in launches)


def test_kernels_after_a_failed_check_do_not_run(set_threads):  # noqa: F811
    set_threads(2)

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

    ours, wide = compiled_for_threads(slow, reuse_blocks=False), torch.zeros(30000)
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
def test_the_profiler_sees_each_kernel_and_nearly_the_least_peak(monkeypatch, size):
    x, seen = torch.randn(size, size + 1), []
    for slack in (native.TRAINING_SLACK, 0):
        monkeypatch.setattr(native, "SLACK", slack)
        torch.compiler.reset()
        firesteel.reset()
        ours = compiled(crosswise, reuse_blocks=False)
        ours(x)
        seen.append(profiled(ours, x))
    (result, peak, names), (alone, least, expected) = seen
    assert torch.equal(result, alone) and names == expected and len(names) > 4
    assert peak <= least + native.TRAINING_SLACK


def test_a_large_dead_tensor_is_freed_before_the_next_is_made(monkeypatch):
    length, alive, counts, empty = (
        native.SLACK // 2,
        weakref.WeakSet(),
        [],
        native.empty_strided_cpu,
    )

    def allocate(*layout):
        tensor = empty(*layout)
        alive.add(tensor.untyped_storage())
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(native, "empty_strided_cpu", allocate)
    actions = []
    for old, new in pairwise("xabcd"):
        actions.append(NewTensor(new, torch.float32, torch.device("cpu"), (length,), (1,)))
        actions += [RunKernel("double", (old, new), (length,)), Drop((old,))]
    program = Program(("x",), tuple(actions), (Variable("d"),), {"double": compiled_kernel(DOUBLE)})
    (result,) = load(program)([torch.ones(length)])
    assert (result == 16).all() and counts == [1, 2, 2, 2]


def test_a_result_is_allocated_in_the_shape_that_it_is_returned_in(programs):
    assert_matches_eager(lambda x: x.softmax(0).softmax(1).view(3, 2, 4), torch.randn(6, 4))
    assert "view(" not in format_program(programs[0])


@pytest.mark.parametrize("function", ["add", "sub", "mul", "floordiv", "mod", "min", "truediv"])
def test_sizes_are_computed_as_in_python(function):
    value = apply("max", apply(function, Variable("a"), apply("size", Variable("x"), 1)), -99)
    run = load(Program(("a", "x"), (Assign("n", value),), (Variable("n"), value), {}))
    for a in (-7, 0, 8):
        given = {"a": a, "x": torch.ones(1, 3)}
        assert run([*given.values()]) == (value_of(value, given),) * 2


@pytest.mark.parametrize(
    "action, error, message",
    [
        (RunKernel("double", ("x",), (4,)), ValueError, "every argument"),
        (RunKernel("double", ("x", "y"), (4,)), NameError, "uses y"),
        (
            Assign("n", apply("mod", 1, 0)),
            ZeroDivisionError,
            "zero",
        ),
        (Assign("n", apply("mul", 1 << 62, 4)), OverflowError, "64 bits"),
        (Invoke(Variable("f"), (Variable("x"),), {}, ("a", "b")), ValueError, "2 values"),
        (Assign("n", reduce(partial(apply, "add"), [1] * 205)), ValueError, "too deeply"),
    ],
)
def test_a_program_that_makes_no_sense_raises(action, error, message):
    constants = {"double": compiled_kernel(DOUBLE), "f": torch.unbind}
    with pytest.raises(error, match=message):
        load(Program(("x",), (action,), (), constants))([torch.ones(4)])


def test_a_call_empties_its_list_and_counts_it():
    run, args = load(Program(("x",), (), (Variable("x"),), {})), [3]
    assert run(args) == (3,) and args == []
    with pytest.raises(ValueError, match="takes 1 inputs, not 0"):
        run(args)
