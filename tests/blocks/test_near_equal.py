"""Layers that look alike and are not. Reuse must never change a result."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.blocks.layers import counts, inputs, layer, stack

DEPTH = 5
ODD = 2


def with_constant(usual, odd, use):
    def model(x, weights):
        shown = []
        for index, weight in enumerate(weights):
            x = layer(x, weight)
            shown.append(use(x, odd if index == ODD else usual))
        return shown

    return model


@pytest.mark.parametrize(
    "usual, odd, use",
    [
        (0.0, -0.0, lambda x, c: x * c),
        (1, 1.0, lambda x, c: (x > 0) * c),
        (1, True, lambda x, c: (x > 0) * c),
    ],
    ids=["sign of zero", "int and float", "int and bool"],
)
def test_one_layer_has_another_constant(usual, odd, use):
    assert counts(with_constant(usual, odd, use), inputs(DEPTH)) == (5, 2)


def test_nan_equals_itself():
    def step(x, weight):
        return layer(x, weight).masked_fill(x > 9, float("nan"))

    assert counts(stack(step), inputs(DEPTH)) == (5, 1)


def test_one_weight_has_other_strides():
    x, weights = inputs(DEPTH)
    weights[ODD] = weights[ODD].t()
    assert counts(stack(), (x, weights)) == (5, 2)


def test_one_weight_is_frozen():
    x, weights = inputs(DEPTH, grad=True)
    weights[ODD].requires_grad_(False)
    assert counts(stack(), (x, weights)) == (5, 2)


def test_one_layer_runs_under_autocast():
    def model(x, weights):
        for index, weight in enumerate(weights):
            with torch.autocast("cpu", torch.bfloat16, enabled=index == ODD):
                x = layer(x, weight)
        return x

    assert counts(model, inputs(DEPTH), tolerance={"atol": 2e-2, "rtol": 0}) == (5, 2)


def test_one_layer_has_its_operands_swapped():
    def model(x, weights):
        for index, weight in enumerate(weights):
            y = layer(x, weight)
            x = x - y if index == ODD else y - x
        return x

    assert counts(model, inputs(DEPTH)) == (5, 2)


def test_tied_weights_gather_the_gradients_of_all_layers():
    x, (first, second) = inputs(2, grad=True)
    assert counts(stack(), (x, [first, second, first, first])) == (4, 1)


def test_one_layer_has_two_inputs_that_share_memory():
    def model(x, pairs):
        for first, second in pairs:
            x = (x @ first).tanh() @ second + x
        return x

    x, weights = inputs(2 * DEPTH)
    weights[2 * ODD] = weights[2 * ODD + 1][:]
    assert counts(model, (x, list(zip(weights[::2], weights[1::2])))) == (5, 2)


@pytest.mark.parametrize("grad", [False, True])
def test_an_intermediate_of_one_layer_is_returned(grad):
    def model(x, weights):
        for index, weight in enumerate(weights):
            hidden = (x @ weight).tanh()
            x = (hidden @ weight).sin() + x
            if index == ODD:
                kept = hidden
        return x, kept

    assert counts(model, inputs(DEPTH, grad)) == (5, 2)


@pytest.mark.parametrize("grad, expected", [(False, (5, 1)), (True, (5, 2))])
def test_a_value_that_one_layer_does_not_return_is_computed_only_if_harmless(grad, expected):
    def model(x, pairs):
        shown = []
        for index, (weight, probe) in enumerate(pairs):
            x = layer(x, weight)
            value = (x * probe).exp()
            shown += [value] * (index != ODD)
        return x, shown

    x, weights = inputs(DEPTH, grad)
    probes = [torch.ones(4, requires_grad=grad) for _ in weights]
    assert counts(model, (x, list(zip(weights, probes)))) == expected


def test_dropout_draws_new_numbers_in_each_layer_and_in_eager_order():
    def model(x, weights):
        masks = []
        for weight in weights:
            masks.append(torch.nn.functional.dropout(torch.ones_like(x), 0.5))
            x = layer(x * masks[-1], weight)
        return x, masks

    assert counts(model, inputs(DEPTH, grad=True), eager_random=True) == (5, 1)
    _, masks = torch.compile(model, backend="firesteel")(*inputs(DEPTH, rows=16))
    assert len({tuple(mask.flatten().tolist()) for mask in masks}) == DEPTH


def _update_in_place(x, weight, state):
    return x.add_(layer(x * 1, weight))


def _update_through_view(x, weight, state):
    y = layer(x, weight)
    y[0].mul_(0.5)
    return y


def _update_last_view(x, weight, state):
    y = layer(x, weight)
    state["view"].mul_(0.5)
    state["view"] = y[1:]
    return y * 1


def _update_buffer(x, weight, state):
    state["buffer"].add_(x.detach().mean())
    return layer(x + state["buffer"], weight)


def _transpose_in_place(x, weight, state):
    return layer(x, weight).t().clone().t_()


def _return_intermediate(x, weight, state):
    state["shown"].append(layer(x, weight))
    return state["shown"][-1].cos()


def _without_grad(x, weight, state):
    with torch.no_grad():
        y = layer(x, weight)
    return x + y


STEPS = [
    lambda x, weight, state: layer(x, weight),
    lambda x, weight, state: layer(x, weight) + state["shared"],
    lambda x, weight, state: layer(x.detach(), weight),
    lambda x, weight, state: layer(x, weight).t().contiguous().t(),
    _update_in_place,
    _update_through_view,
    _update_last_view,
    _update_buffer,
    _transpose_in_place,
    _return_intermediate,
    _without_grad,
]


@pytest.mark.slow
@settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    usual=st.sampled_from(STEPS),
    odd=st.dictionaries(st.integers(0, 5), st.sampled_from(STEPS), min_size=1, max_size=2),
    grad=st.booleans(),
)
def test_generated_models_match_eager_with_and_without_reuse(usual, odd, grad):
    def model(x, weights, buffer):
        state = {"buffer": buffer, "shared": x.cos(), "view": (x * 2)[1:], "shown": []}
        x = x * 1
        for index, weight in enumerate(weights):
            x = odd.get(index, usual)(x, weight, state)
        return x, state["view"], state["shown"]

    args = (*inputs(6, grad), torch.zeros(4))
    tolerance = {"atol": 1e-4, "rtol": 1e-4}
    blocks, unique = counts(model, args, tolerance=tolerance)
    assert unique < blocks or blocks == 1
    assert counts(model, args, tolerance=tolerance, reuse_blocks=False) == (1, 1)
