"""Collectives in a plan, against kernels that do all their work at the wait.

Until then a result holds NaN and the operand is yet to be read. So reading too soon, or reusing
memory too soon, always shows.
"""

import random

import pytest
import torch

import firesteel
from firesteel import pipeline
from firesteel.ir.plan import Allocate, Call
from tests.support import schedule_and_verify

c10d = torch.ops._c10d_functional
wait = c10d.wait_tensor


def reduced(x, group="group"):
    return c10d.all_reduce(x, "sum", group)


def gathered(x, group="group"):
    return c10d.all_gather_into_tensor(x, 2, group)


@pytest.fixture
def started():
    """The group of each collective, in order. The other rank holds three times what we hold."""
    groups, pending = [], {}

    def begin(result, group, compute):
        groups.append(group)
        pending[result.untyped_storage().data_ptr()] = result, compute
        return result.fill_(torch.nan)

    def all_reduce_(x, op, group, *config):
        total = 4 * x
        return begin(x, group, lambda: total)

    def all_gather(x, size, group, *config):
        result = x.new_empty(2 * len(x), *x.shape[1:])
        return begin(result, group, lambda: torch.cat([x, 3 * x]))

    def wait_tensor(x):
        if entry := pending.pop(x.untyped_storage().data_ptr(), None):
            entry[0].data.copy_(entry[1]())
        return x

    def all_reduce(x, *args):
        return all_reduce_(x.clone(memory_format=torch.contiguous_format), *args)

    with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("all_reduce", all_reduce, "CPU")
        library.impl("all_reduce_", all_reduce_, "CPU")
        library.impl("all_gather_into_tensor", all_gather, "CPU")
        library.impl("wait_tensor", wait_tensor, "CPU")
        yield groups
    assert not pending


@pytest.fixture
def plans(monkeypatch):
    found = []

    def schedule(*args):
        found.append(schedule_and_verify(*args))
        return found[-1]

    monkeypatch.setattr(pipeline, "schedule", schedule)
    return found


def check(f, started, count=2, requires_grad=False, **settings):
    outcomes = []
    for function in f, torch.compile(f, backend="firesteel", fullgraph=True, **settings):
        torch.manual_seed(0)
        args = [torch.randn(4, 4, requires_grad=requires_grad) for _ in range(count)]
        started.clear()
        result = function(*args)
        if requires_grad:
            result.sum().backward()
        outcomes.append(((result, args, [x.grad for x in args]), started.copy()))
    (expected, expected_order), (got, order) = outcomes
    assert order == expected_order
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert not firesteel.stats().fallback_ops


def kinds(plan):
    steps = [step for step in plan.steps if isinstance(step, Call) or hasattr(step, "body")]
    return [step.kind if isinstance(step, Call) else "kernel" for step in steps]


def test_other_work_runs_between_a_start_and_its_wait(started, plans):
    def f(x, y):
        before = y @ y
        total = wait(reduced(x @ y))
        return total + before @ y

    check(f, started)
    # No kernel copies the product: it is reduced where it lies.
    assert kinds(*plans) == ["library", "collective", "library", "library", "wait", "kernel"]


def test_an_operand_is_reused_only_after_the_wait(started, plans):
    def f(x, y):
        both = wait(gathered(x @ y))
        meanwhile = (y @ y) @ y
        return (both[4:] @ meanwhile) @ y

    check(f, started)
    (plan,) = plans
    start, end = (s for s in plan.steps if isinstance(s, Call) and s.kind != "library")
    reuses = [s.reuses if isinstance(s, Allocate) else None for s in plan.steps]
    assert reuses.index(start.args[0].buffer) > plan.steps.index(end)


def test_an_input_is_updated_only_after_the_wait(started):
    def f(x, y):
        both, total = wait(gathered(x)), wait(reduced(y))
        x.mul_(2)
        y[0] = 1
        return both, total

    check(f, started)


def test_a_collective_may_be_waited_for_outside_its_graph(started):
    def f(x):
        return gathered(x @ x), ((x + 1) @ x) @ x

    x = torch.randn(4, 4)
    both, _ = torch.compile(f, backend="firesteel")(x)
    ours = torch.compile(lambda both: wait(both) + 1, backend="firesteel")(both)
    torch.testing.assert_close(ours, wait(f(x)[0]) + 1)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_collective_runs_though_this_rank_ignores_its_result(started, requires_grad):
    def f(x, y):
        wait(reduced(x.detach().sin(), "ignored"))
        return x * wait(reduced(y.detach(), "used"))

    check(f, started, requires_grad=requires_grad)


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, name):
        ctx.name = name
        return wait(reduced(x, name))

    @staticmethod
    def backward(ctx, grad):
        return wait(reduced(grad, f"gradient of {ctx.name}")), None


@pytest.mark.parametrize("reuse_blocks", [False, True])
def test_the_order_is_eagers_wherever_the_graph_is_cut(started, reuse_blocks):
    def f(x, *weights):
        for weight in weights:
            left, right = Summed.apply(x @ weight, "left"), Summed.apply(weight @ x, "right")
            x = left.tanh() * right.tanh()
        return x

    check(f, started, count=4, requires_grad=True, options={"reuse_blocks": reuse_blocks})
    assert (firesteel.stats().blocks > 1) == reuse_blocks


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(started, seed):
    rng = random.Random(seed)
    moves = ["reduce", "gather", "wait", "wait", "matmul", "add", "transpose", "update"]
    program = [(rng.choice(moves), rng.randint(-4, -1), rng.randint(-4, -1)) for _ in range(24)]

    def f(*inputs):
        values, pending = [*inputs], []
        for number, (move, i, j) in enumerate(program):
            x, y = values[i], values[j]
            if move in ("reduce", "gather"):
                pending.append((reduced if move == "reduce" else gathered)(x, f"{number}"))
            elif move == "wait" and pending:
                values.append(wait(pending.pop(0 if i % 2 else -1))[-4:] / 4)
            elif move == "matmul":
                values.append(x @ y.tanh())
            elif move == "add":
                values.append(x + y)
            elif move == "transpose":
                values.append(x.t())
            elif move == "update":
                values.append(x.clone())
                values[-1][0] = 1
        return values[-2:], [wait(x) for x in pending]

    check(f, started, count=4, dynamic=seed % 4 == 0)
