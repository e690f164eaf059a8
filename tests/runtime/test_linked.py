"""A call of many blocks as one program of the runner."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import firesteel
from firesteel.runtime import Program, load, native
from firesteel.runtime.actions import Drop, Invoke, NewTensor, RunKernel
from firesteel.runtime.checks import require_order
from firesteel.runtime.direct import Direct
from firesteel.runtime.expressions import Variable, apply
from firesteel.runtime.gathering import gatherer
from firesteel.runtime.linked import Given, Held, Hop, LinkedCall, Made, Sizes, SizeSource, Use
from firesteel.runtime.linked_loading import load_call
from firesteel.runtime.prologue import Instruction, Recipe, Slot, WithPrologue
from tests.targets.llvm.test_launch import DOUBLE, set_threads  # noqa: F401
from tests.targets.llvm.test_launch import compiled as compiled_kernel

X, Y = Variable("x"), Variable("y")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def python_calls(function, *args):
    events = []
    function(*args)  # The second call takes the snapshots.
    gc.collect()
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return events.count("call")


@torch.no_grad()
def test_a_call_of_32_layers_makes_few_python_calls():
    model, x = nn.Sequential(*[Layer() for _ in range(32)]), torch.randn(4, 16)
    ours = firesteel.compile(model)
    torch.testing.assert_close(ours(x), model(x))
    assert python_calls(ours, x) <= 150 < python_calls(model, x)


def new(name, length):
    return NewTensor(name, torch.float32, torch.device("cpu"), (length,), (1,))


def block_of(actions, inputs=("x",), written=(), prologue=(), marks=(), **constants):
    constants["double"] = compiled_kernel(DOUBLE)
    program = Program(inputs, tuple(actions), (Y,), constants, written=frozenset(written))
    run = WithPrologue(load(program), prologue) if prologue else load(program)
    return SimpleNamespace(call=None, direct=Direct(run, written, marks), programs=(program,))


def quadrupling(length, **settings):
    """Has one buffer that only kernels see."""
    first = [new("half", length), RunKernel("double", ("x", "half"), (length,)), Drop(("x",))]
    second = [new("y", length), RunKernel("double", ("half", "y"), (length,)), Drop(("half",))]
    return block_of(first + second, **settings)


def chained(blocks, strides=None):
    values = [Given(0), *map(Made, range(len(blocks)))]
    uses = [
        Use(at, (values[at],), (made,), ((made, strides),) if strides else ())
        for at, made in enumerate(values[1:])
    ]
    call = LinkedCall(1, (), {}, tuple(uses), (values[-1],))
    return load_call(call, blocks, [None] * len(uses))


def test_blocks_share_one_arena(monkeypatch):
    arenas, empty = [], native.empty_bytes
    monkeypatch.setattr(native, "empty_bytes", lambda count: arenas.append(count) or empty(count))
    (result,) = chained([quadrupling(20000)] * 5, Sizes((1,)))(torch.ones(20000))
    assert (result == 4**5).all() and arenas == [80000]


def test_no_kernel_runs_until_the_last_block_is_queued(monkeypatch):
    seen = []
    monkeypatch.setattr(native, "empty_strided_cpu", lambda sizes, *_: torch.zeros(sizes))
    block = quadrupling(100, marks=((0, lambda result: seen.append(result.clone())),))
    (result,) = chained([block] * 3, Sizes((1,)))(torch.ones(100))
    assert len(seen) == 1 and not seen[0].any() and (result == 4**3).all()


def test_a_block_frees_the_value_that_it_is_the_last_to_read(monkeypatch):
    length, alive, counts = native.SLACK // 2, weakref.WeakSet(), []
    empty = native.empty_strided_cpu

    def allocate(*layout):
        alive.add((tensor := empty(*layout)).untyped_storage())
        counts.append(len(alive))
        return tensor

    monkeypatch.setattr(native, "empty_strided_cpu", allocate)
    (result,) = chained([quadrupling(length)] * 3)(torch.ones(length))
    assert (result == 64).all() and counts == [1, 2, 2, 2, 2, 2]


def test_other_strides_are_mended_after_the_kernels_that_make_the_value():
    look = block_of([Invoke(Variable("f"), (X,), {}, "y")], f=torch.detach)
    call = LinkedCall(
        1,
        (),
        {"n": SizeSource(0, "size", 0)},
        (
            Use(0, (Given(0),), (Made(0),), ((Made(0), Sizes((apply("sub", Variable("n"), 6),))),)),
            Use(1, (Made(0),), (Made(1),)),
        ),
        (Made(1), Sizes((Variable("n"),), torch.Size)),
    )
    result, size = load_call(call, [quadrupling(8), look], [None] * 2)(torch.arange(8.0))
    assert torch.equal(result, 4 * torch.arange(8.0)) and result.stride() == (2,)
    assert type(size) is torch.Size and size == (8,)


def writing(length):
    actions = [RunKernel("double", ("x", "y"), (length,))]
    return block_of(actions, inputs=("x", "y"), written=(1,))


def test_a_frozen_weight_is_read_after_an_earlier_block_has_written_it():
    recipe = Recipe((0,), (None,), (Instruction(torch.neg, (Slot(0),), {}, None),), (Slot(1),))
    frozen = block_of([], inputs=("x", "y"), prologue=(recipe,))
    uses = Use(0, (Given(0), Given(1)), (Made(0),)), Use(1, (Given(1),), (Made(1),))
    run = load_call(LinkedCall(2, (), {}, uses, (Made(1),)), [writing(4), frozen], [None] * 2)
    weight = torch.zeros(4)
    for count in (1, 2):
        (result,) = run(torch.full((4,), float(count)), weight)
        assert (result == -2 * count).all() and weight._version == count


def test_a_block_that_fails_leaves_what_earlier_ones_wrote():
    broken = block_of([RunKernel("double", ("x", "lost"), (4,))])
    uses = Use(0, (Given(0), Given(1)), (Made(0),)), Use(1, (Made(0),), (Made(1),))
    run = load_call(LinkedCall(2, (), {}, uses, (Made(1),)), [writing(4), broken], [None] * 2)
    with pytest.raises(NameError, match="uses lost"):
        run(torch.ones(4), state := torch.zeros(4))
    assert (state == 2).all()


@pytest.mark.parametrize("length", [50, 300000])
def test_many_threads_call_at_once(set_threads, length):  # noqa: F811
    set_threads(2)
    run = chained([quadrupling(length)] * 4)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: run(torch.full((length,), float(n)))[0], range(24)))
    assert all((result == 256 * n).all() for n, result in enumerate(results))


def test_held_tensors_are_fetched_in_their_order():
    a, b = (
        (Hop("attribute", "table"), Hop("item", "a")),
        (Hop("attribute", "table"), Hop("item", 0)),
    )
    held = Held(2, a), Held(2, b), Held(0, b), Held(3, a), Held(3, b), Held(2, a)
    first, second, third = (SimpleNamespace(table={"a": n, 0: -n}) for n in (1, 2, 3))
    gather = gatherer(LinkedCall(4, held, {}, (), ()))
    assert gather((first, "x", second, third)) == [None, "x", None, None, 2, -2, -1, 3, -3, 2]


def test_a_check_of_sizes_waits_for_no_kernel(monkeypatch):
    seen = []
    monkeypatch.setattr(native, "empty_strided_cpu", lambda sizes, *_: torch.zeros(sizes))
    check = Invoke(Variable("check"), ((1, 2), "RuntimeError", "out of order"), {}, None)
    actions = [new("y", 9), RunKernel("double", ("x", "y"), (9,)), check]
    marks = ((0, lambda result: seen.append(result.clone())),)
    (result,) = chained([block_of(actions, marks=marks, check=require_order)] * 2)(torch.ones(9))
    assert not seen[0].any() and (result == 4).all()
