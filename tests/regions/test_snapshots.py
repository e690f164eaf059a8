"""Once snapshots stand in for guards, every change to a model is still seen."""

import gc
import weakref

import pytest
import torch
from torch import nn

import firesteel
from firesteel._compat import snapshots
from firesteel._compat.dynamo import shortcuts
from firesteel.regions import remembering
from tests.support import assert_same, recorded_results


class Part(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(8, width), nn.Linear(width, 8)
        self.square = nn.Parameter(torch.randn(8, 8))
        self.shift = nn.Buffer(torch.randn(8))
        self.activations = nn.ModuleDict({"first": nn.ReLU(), "second": nn.Softplus()})
        self.factor, self.powers, self.terms = 0.5, (1, 2), [1.0]

    def forward(self, x):
        y = self.up(x)
        for activation in self.activations.values():
            y = activation(y)
        y = (self.down(y) @ self.square + self.shift) * self.factor
        return x + y.tanh() ** self.powers[1] + sum(self.terms)


class Doubling(nn.ReLU):
    def forward(self, x):
        return 2 * x


def replace_twice(name, make):
    """The second value is likely to lie where the original did."""

    def change(part):
        for number in (3, 4):
            setattr(part, name, make(number))

    return change


def transpose(part):
    part.square.data = part.square.data.t()


def reorder(part):
    part.activations["first"] = part.activations.pop("first")


def replace_class(part):
    part.activations["first"].__class__ = Doubling


def negate_lazily(part):
    part.shift.data = torch.complex(part.shift, part.shift).conj().imag


CHANGES = {
    "number": replace_twice("factor", lambda n: n / 16),
    "tuple": replace_twice("powers", lambda n: (1, n)),
    "list": lambda part: part.terms.append(2.0),
    "item": lambda part: part.terms.__setitem__(0, 3.0),
    "hook": lambda part: part.up.register_forward_hook(lambda *args: -args[2]),
    "forward": lambda part: setattr(part.down, "forward", lambda y: y[:, :8]),
    "bias": lambda part: setattr(part.up, "bias", None),
    "child": lambda part: part.activations.update({"second": nn.Sigmoid()}),
    "strides": transpose,
    "size": lambda part: setattr(part.shift, "data", torch.ones(1)),
    "order": reorder,
    "class": replace_class,
    "negation": negate_lazily,
}


@pytest.fixture(params=["repeated", "distinct"])
def settled(request, monkeypatch):
    """A model, its compiled form, and the snapshots that stand in for its guards."""
    is_repeated = request.param == "repeated"
    taken = recorded_results(monkeypatch, remembering if is_repeated else shortcuts, "snapshot_of")
    torch.manual_seed(0)
    model = nn.Sequential(*[Part(8 if is_repeated else 8 + at) for at in range(4)])
    ours = firesteel.compile(model, backend="eager")
    for _ in range(3):
        ours(torch.ones(2, 8))
    assert taken and all(taken)
    return [model, ours, taken]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_seen(settled, change):
    (model, ours, _), x = settled, torch.randn(2, 8)
    before = ours(x)
    change(model[2])
    for _ in range(2):
        assert_same([ours(x)], [model(x)])
    assert not torch.allclose(before, model(x))


def test_an_unchanged_model_takes_no_more_snapshots(settled):
    _, ours, taken = settled
    count = len(taken)
    for _ in range(40):
        ours(torch.randn(2, 8))
    assert len(taken) == count


def test_a_model_that_keeps_changing_takes_few(settled):
    model, ours, taken = settled
    count = len(taken)
    for step in range(200):
        model[1].unread = [step] * (step % 3)
        model[1].step = 1000 + step
        ours(torch.randn(2, 8))
    assert count < len(taken) <= 3 * count


def test_snapshots_keep_nothing_alive(settled):
    model, ours, taken = settled
    watched = [weakref.ref(x) for x in (model[3], model[3].up, model[3].square)]
    del model, ours, settled[:]
    gc.collect()
    assert taken and not any(reference() is not None for reference in watched)


def test_an_input_that_is_a_buffer_is_told_from_one_that_is_not(monkeypatch):
    class Updating(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.Sequential(*[Part(8 + at) for at in range(4)])
            self.total = nn.Buffer(torch.zeros(2, 8))

        def forward(self, x):
            return self.parts(x) + (1 if x is self.total else self.total)

    pruned, model = recorded_results(monkeypatch, shortcuts, "_pruned"), Updating()
    ours = firesteel.compile(model, backend="eager")
    for x in (*torch.randn(3, 2, 8), model.total):
        assert_same([ours(x)], [model(x)])
    assert pruned[0] is not None


def test_a_recompile_still_names_its_reason(settled):
    _, ours, _ = settled
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        pytest.raises(Exception, match="size"),
    ):
        ours(torch.ones(3, 8))


def test_a_snapshot_refuses_what_it_cannot_reach_or_would_be_slow_for():
    inner = [1]
    assert snapshots.snapshot_of({"inner": inner}, [inner])
    assert not snapshots.snapshot_of({"between": [inner]}, [inner])
    sparse = torch.eye(2).to_sparse_csr()
    assert not snapshots.snapshot_of([sparse], [sparse])
    assert not snapshots.snapshot_of({"large": tuple(range(100_000))}, [])


def test_a_snapshot_sees_a_renamed_key_and_a_weight_that_stops_training():
    weight = nn.Parameter(torch.ones(2))
    table = {"weight": weight}
    snapshot = snapshots.snapshot_of(table, [weight])
    assert snapshot.holds_for(table) and not snapshot.holds_for(dict(table))
    weight.requires_grad_(False)
    assert not snapshot.holds_for(table)
    weight.requires_grad_(True)
    table["other"] = table.pop("weight")
    assert not snapshot.holds_for(table)
