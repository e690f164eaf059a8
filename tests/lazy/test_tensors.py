import copy
import math
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import firesteel
from firesteel._core.graph import Wiring
from firesteel.errors import CompileError
from firesteel.lazy import force_fallback, materialize, metrics, run, sync, to_lazy
from tests.lazy.support import through_lazy
from tests.programs import random_program
from tests.support import assert_same, observed


def assert_like_eager(function, *args):
    def seeded(call):
        torch.manual_seed(0)
        return observed(call, args)

    got = seeded(lambda *given: through_lazy(function, *given))
    assert_same(got, seeded(function))


def few(count):
    checks = list(HealthCheck)
    return settings(
        max_examples=count, derandomize=True, deadline=None, suppress_health_check=checks
    )


def runnable_program(random):
    program = random_program(random)
    # Floor division has no derivative.
    assume(not (program.args[0].requires_grad and "//" in program.source))
    return program


@pytest.mark.slow
@few(50)
@given(st.randoms(use_true_random=True))
def test_random_programs(random):
    program = runnable_program(random)
    assert_like_eager(program.function(), *program.args)


@few(100)
@given(st.randoms(use_true_random=True))
def test_random_programs_with_every_op_forced_to_fall_back(random):
    program = runnable_program(random)
    with force_fallback():
        assert_like_eager(program.function(), *program.args)
    assert metrics().executions == 0


def test_writes_reach_bases_and_siblings_but_not_earlier_reads():
    def program(x):
        row, column, before = x[1], x.t()[2], x * 1
        row.mul_(10)
        torch.add(column, 1, out=x[:, 0])
        x[0].unsqueeze_(0).t_().sub_(torch.ones(3, 1, dtype=torch.float64))
        x.as_strided((2,), (4,), 1).zero_()
        return row, column, before, x.clone().transpose_(0, 1), x.flatten()[2:].sum()

    assert_like_eager(program, torch.arange(9.0).view(3, 3))


def test_unlisted_ops_write_back_resize_and_alias():
    def program(x):
        before, row = x + 1, x[0]
        x[:, 1].i0_()
        x.view(torch.int32)[1].zero_()
        grown = torch.mul(x, 2, out=x.new_empty(0))
        return before, row * 1, x.nonzero() + 1, grown, torch.view_as_complex(x).conj() * 1j

    assert_like_eager(program, torch.arange(4.0).view(2, 2))
    reasons = metrics().fallback_reasons
    assert reasons["aten.i0_.default"] == "no manifest lists it"


def test_a_shape_that_depends_on_data_falls_back_with_its_reason():
    x = to_lazy(torch.tensor([1.0, -1.0, 2.0]))
    picked = x[torch.tensor([True, False, True])]
    assert type(picked) is type(x)
    assert picked.tolist() == [1, 2]
    assert metrics().fallback_reasons == {"aten.index.Tensor": "its shape depends on data"}


def test_random_ops_draw_what_eager_draws():
    def program(x):
        first, plain = F.dropout(x), torch.rand(3)
        x[0].normal_()
        dropped = torch.native_dropout(x, 0.3, True)[0]
        return (
            first,
            plain,
            torch.rand_like(x),
            dropped,
            torch.bernoulli(x.sigmoid()),
            torch.rand(1),
        )

    assert_like_eager(program, torch.randn(2, 3))


def test_numbers_keep_their_weak_type():
    def program(half, point, whole, small):
        return (
            *(
                half * 0.1,
                half > 0.3,
                point + 2.5,
                2 - point,
                whole * 0.5,
                whole + 2**40,
                whole / 3,
            ),
            *(
                small + 3,
                small > 1.5,
                half.clamp(-0.5, 1),
                point * 1e300,
                point * -0.0,
                whole + True,
            ),
            *(
                half.masked_fill(half > 0, -math.inf),
                torch.full_like(whole, 7),
                point.add(half, alpha=2),
            ),
        )

    half, whole = torch.randn(3).bfloat16(), torch.arange(3)
    assert_like_eager(program, half, torch.tensor(1.5), whole, whole.to(torch.uint8))


def test_changing_numbers_compile_once():
    def step(x, n):
        x = x.add(x, alpha=0.5 * n).addcmul(x, x, value=n / 8).lerp(x, 0.1 * n)
        return (x / n).clamp(max=3.0 * n) + (x > n)

    x = torch.randn(4)
    for n in (1.5, 2.5, 3.5):
        assert_close(materialize(step(to_lazy(x), n)), step(x, n))
    assert (metrics().compiles, metrics().cache_hits) == (1, 2)


def test_plain_tensors_are_independent_of_lazy_ones():
    plain = torch.ones(2)
    x = to_lazy(plain)
    y = x + plain
    plain.numpy()[:] = 5
    materialize(x).zero_()
    assert (x.tolist(), y.tolist(), plain.add_(y).tolist()) == ([1, 1], [2, 2], [7, 7])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x @ x,
        lambda x: x + x.t(),
        lambda x: x.sum(5),
        lambda x: x.t().view(6),
        lambda x: x[0].add_(x * 2),
        lambda x: x.long().mul_(0.5),
        lambda x: x[0].copy_(x * 2),
        lambda x: x[0].expand(2, 3).add_(1),
        lambda x: x + torch.ones(3, device="meta"),
    ],
)
def test_mistakes_raise_eagers_error_at_the_call(mistake):
    with pytest.raises((RuntimeError, IndexError)) as eager:
        mistake(torch.ones(2, 3))
    with pytest.raises(eager.type) as ours:
        mistake(to_lazy(torch.ones(2, 3)))
    assert str(ours.value) == str(eager.value)
    assert metrics().executions == 0


def test_layouts_are_known_and_calls_counted_with_nothing_run():
    def program(x):
        y = F.conv2d(x.contiguous(memory_format=torch.channels_last), torch.ones(4, 2, 1, 1))
        return (y.exp_().exp_()[1:] > 0).mT

    got, want = program(to_lazy(torch.ones(2, 2, 3, 3))), program(torch.ones(2, 2, 3, 3))
    assert (got.shape, got.stride(), got.dtype) == (want.shape, want.stride(), want.dtype)
    counts = metrics(reset=True)
    assert (counts.recorded["aten.exp_.default"], counts.recorded.total()) == (2, 7)
    assert counts.executions == 0
    assert metrics() == type(counts)()


@pytest.mark.parametrize(
    "read",
    [float, bool, torch.Tensor.item, lambda x: x.tolist(), lambda x: x.numpy(), "{:.1f}".format],
)
def test_reading_gives_the_value(read):
    x = torch.tensor(2.0)
    assert read(to_lazy(torch.zeros(())).copy_(x)) == read(x)


def test_dead_results_are_not_computed_and_nothing_runs_twice():
    x = to_lazy(torch.ones(2))
    x[torch.tensor([99])]
    y = -x
    assert repr(y) == "lazy(tensor([-1., -1.]))"
    sync()
    assert (y.tolist(), metrics().executions) == ([-1, -1], 1)
    assert (-x).tolist() == [-1, -1]
    assert (metrics().compiles, metrics().cache_hits, firesteel.stats().graphs) == (1, 1, 1)


def test_a_failure_while_running_spoils_only_what_depends_on_it():
    x = to_lazy(torch.ones(2))
    bad, good = x[torch.tensor([99])] + 1, x + 1
    with pytest.raises(IndexError):
        sync()
    assert good.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match=r"no value: aten\.index"):
        bad.tolist()


def test_a_long_trace_is_run_in_parts(monkeypatch):
    monkeypatch.setattr(run, "MAX_NODES", 9)
    x = to_lazy(torch.zeros(1))
    for _ in range(2000):
        x = x + 1
    assert x.item() == 2000
    assert (metrics().executions, metrics().compiles) == (500, 1)


def test_a_long_chain_needs_no_recursion():
    x = to_lazy(torch.ones(2))
    for _ in range(3001):
        x = -x
    assert x.tolist() == [-1, -1]


def test_the_ambient_state_of_a_read_does_not_change_what_was_recorded():
    x = torch.randn(3, 3)
    product, ratio = to_lazy(x) @ x, to_lazy(torch.arange(3)).sin()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.device("meta"):
            sync()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close([materialize(product), materialize(ratio)], [x @ x, torch.arange(3).sin()])


def test_threads_keep_their_own_traces():
    x, made = to_lazy(torch.ones(2)), []
    thread = threading.Thread(target=lambda: made.append(x * 3))
    mine = x * 2
    thread.start()
    thread.join()
    sync()
    assert (mine.tolist(), metrics().executions) == ([2, 2], 1)
    assert ((made[0] * 2).tolist(), metrics().executions) == ([6, 6], 3)


def test_one_op_can_be_forced_to_fall_back():
    x = to_lazy(torch.ones(2))
    with force_fallback("aten.neg.default"):
        y = -x
        y.exp()
    assert (metrics().fallbacks, metrics().recorded) == (
        {"aten.neg.default": 1},
        {"aten.exp.default": 1},
    )
    with pytest.raises(ValueError, match="not an overload"), force_fallback("neg"):
        pass


def test_assigning_data_changes_values_and_type():
    model = to_lazy(torch.nn.Linear(2, 2))
    model.bias.data = torch.ones(3, dtype=torch.float64)
    assert_close(materialize(copy.deepcopy(model).bias), torch.ones(3, dtype=torch.float64))


@pytest.mark.parametrize("value", [[1.0], torch.eye(2).to_sparse(), torch.ones(1, device="meta")])
def test_what_cannot_be_lazy_is_refused(value):
    with pytest.raises(TypeError):
        to_lazy(value)


def test_the_hash_follows_labels_wiring_and_results():
    def digest(rows, results):
        wiring = Wiring()
        for label, operands in rows:
            wiring.push(label, operands)
        return wiring.needed(results)[1]

    leaves = [(1, []), (1, [])]
    same = digest([*leaves, (2, [0, 1])], [2])
    assert digest([(9, []), *leaves, (2, [1, 2])], [3]) == same
    others = [
        ([*leaves, (2, [1, 0])], [2]),
        ([*leaves, (3, [0, 1])], [2]),
        ([*leaves, (2, [0, 1])], [0, 2]),
    ]
    assert same not in [digest(*other) for other in others]
    with pytest.raises(ValueError, match="no such row"):
        digest([(1, [0])], [0])


def test_a_failure_to_compile_names_the_op_and_the_line(monkeypatch):
    def broken(op, x):
        raise ValueError("no way")

    monkeypatch.setattr("firesteel.lowering.driver.find_lowering", lambda node: broken)
    y = -to_lazy(torch.ones(11))
    with pytest.raises(CompileError, match=r"(?s)aten\.neg.*test_tensors\.py"):
        sync()
    assert y.tolist() == [-1] * 11


def test_a_trace_that_holds_too_much_is_run(monkeypatch):
    monkeypatch.setattr(run, "MAX_HELD_BYTES", 1000)
    total = to_lazy(torch.zeros(100))
    for _ in range(6):
        total = total + to_lazy(torch.ones(100))
    assert metrics().executions == 2
    assert total.tolist() == [6] * 100


def test_a_split_at_positions_that_are_still_pending():
    def pieces(x, at):
        by_name = torch.tensor_split(x, tensor_indices_or_sections=at * 2)
        return x.tensor_split(at + 1), by_name, torch.tensor_split(at, at), F.embedding(at, x)

    assert_like_eager(pieces, torch.randn(7, 2, requires_grad=True), torch.tensor([1, 3]))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_packed_sequences(kind):
    def step(layer, x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        padded, lengths = torch.nn.utils.rnn.pad_packed_sequence(layer(packed)[0])
        return padded, lengths, *torch.autograd.grad(padded.sum(), [x, layer.weight_hh_l0])

    args = kind(2, 3), torch.randn(3, 2, 2, requires_grad=True), torch.tensor([2, 3])
    want = step(*args)
    assert_close([*map(materialize, step(*map(to_lazy, args)))], [*want])
