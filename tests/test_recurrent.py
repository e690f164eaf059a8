"""`nn.LSTM` and `nn.GRU`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel._compat.ops import recurrent
from tests.support import assert_same, compiled, observed

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def step(call, model, *args):
    """The results, the inputs and their gradients, and then the gradients of the weights."""
    model.zero_grad()
    return [*observed(call, args), *(weight.grad for weight in model.parameters())]


def assert_like_eager(ours, model, *args, eager=None):
    assert_same(step(ours, model, *args), step(eager or model, model, *args), **CLOSE)


@pytest.fixture(params=["small LSTM", "large LSTM", "GRU"])
def kind(request, monkeypatch):
    if request.param == "large LSTM":
        monkeypatch.setattr(recurrent, "LARGEST_OWN_LSTM", 0)
    return nn.GRU if request.param == "GRU" else nn.LSTM


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_layers_in_both_directions_with_given_states(kind):
    model = kind(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    states = [torch.randn(4, 2, 4, requires_grad=True) for _ in range(2)]
    x = torch.randn(2, 5, 3, requires_grad=True)
    assert_like_eager(compiled(model), model, x, tuple(states) if kind is nn.LSTM else states[0])
    assert not firesteel.stats().fallback_ops


def test_one_compile_serves_every_length_and_batch(kind):
    model = kind(3, 4, bias=False)
    ours = compiled(model, dynamic=True)
    for length, batch in [(5, 2), (300, 7)]:
        assert_like_eager(ours, model, torch.randn(length, batch, 3) / length)
    assert firesteel.stats().graphs == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_on_one_unbatched_step_and_from_the_disk(kind, mode):
    model, x = kind(3, 4), torch.randn(1, 3)
    for hits in (0, 1):
        torch.compiler.reset()
        firesteel.reset()
        with mode():
            assert_same(observed(compiled(model), [x]), observed(model, [x]), **CLOSE)
        assert firesteel.stats().cache_hits == hits


def test_dropout_lies_between_layers_in_training(kind):
    model, x = kind(3, 4, num_layers=2, dropout=0.5), torch.randn(5, 2, 3)
    results = []
    for call in (compiled(model, eager_random=True), model):
        torch.manual_seed(1)
        results.append(step(call, model, x))
    assert_same(*results, **CLOSE)


@pytest.mark.parametrize(("width", "op"), [(23, "lstm_steps"), (200, "mkldnn_rnn_layer")])
def test_an_lstms_size_chooses_its_kernel_and_large_inputs_saturate(width, op):
    model, x = nn.LSTM(3, width), torch.randn(5, 6, 3)
    x[0] *= 1000
    ours = compiled(model)
    assert_same(step(ours, model, x), step(model, model, x), rtol=1e-3, atol=1e-3)
    assert any(op in name for name in firesteel.stats().library_ops)
    x[2, 1] = torch.nan
    assert torch.equal(ours(x)[0].isnan(), model(x)[0].isnan())


def test_under_a_checkpoint(kind):
    model = kind(3, 4)

    def last(x):
        return checkpoint(lambda x: model(x.sin())[0], x, use_reentrant=False)[-1]

    assert_like_eager(compiled(last), model, torch.randn(5, 2, 3, requires_grad=True), eager=last)


class Residual(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.recurrent = nn.LayerNorm(4), kind(4, 4)

    def forward(self, x):
        return x + self.recurrent(self.norm(x))[0]


@pytest.mark.slow
def test_repeated_layers_keep_their_own_weights_as_those_change(kind):
    model, x = nn.Sequential(*(Residual(kind) for _ in range(3))), torch.randn(5, 2, 4)
    ours = firesteel.compile(model, fullgraph=True)
    assert_like_eager(ours, model, x)
    model[1].recurrent.weight_hh_l0 = nn.Parameter(model[0].recurrent.weight_hh_l0 * 2)
    assert_like_eager(ours, model, x)


def test_weights_that_are_swapped_behind_the_modules_back(kind):
    model, x = Residual(kind), torch.randn(5, 2, 4)
    ours, twin = torch.compile(model, backend="firesteel"), copy.deepcopy(model)
    assert_like_eager(ours, model, x)
    for each in (model, twin):
        each.recurrent._parameters["weight_hh_l0"] = nn.Parameter(each.recurrent.weight_hh_l0 * 2)
    torch.testing.assert_close(ours(x), twin(x), **CLOSE)


def packed(model, x):
    sequence = pack_padded_sequence(x * 2, [5, 3])
    return pad_packed_sequence(model(sequence)[0])[0].sin()


def in_bfloat16(model, x):
    with torch.autocast("cpu"):
        return model(x * 2)[0].float().sin()


def by_functorch(model, x):
    return torch.func.grad(lambda x: model(x * 2)[0].sin().sum())(x)


def plainly(model, x):
    return model(x * 2)[0].sin()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: nn.LSTM(3, 4), packed),
        (lambda: nn.GRU(3, 4), in_bfloat16),
        (lambda: nn.LSTM(3, 4, proj_size=2), plainly),
        (lambda: nn.GRU(3, 4), by_functorch),
        (lambda: nn.RNN(3, 4), plainly),
        (lambda: nn.utils.parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0"), plainly),
    ],
)
def test_any_other_form_runs_eagerly(make, call):
    model = make()

    def eager(x):
        return call(model, x)

    ours = torch.compile(eager, backend="firesteel")
    assert_like_eager(ours, model, torch.randn(5, 2, 3), eager=eager)
    assert not firesteel.stats().library_ops


def test_other_backends_are_left_as_they_were():
    model = nn.GRU(3, 4)
    compiled(model)(torch.randn(2, 2, 3))
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(model, backend="eager", fullgraph=True)(torch.randn(2, 2, 3))
