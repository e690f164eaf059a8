"""Layers and calls that differ in something that no shape, dtype or attribute shows."""

import copy

import pytest
import torch
from torch import nn

import firesteel
from tests.regions.support import WIDTH, Block, Stack, assert_same_step, check, rows, stack

ODD = 2


def with_buffers(body):
    model = stack(body)
    for layer in model.layers:
        layer.register_buffer("first", torch.zeros(WIDTH))
        layer.register_buffer("second", torch.zeros(WIDTH))
    return model


def updates_first(block, x):
    block.first.add_(1)
    return block.linear(x) + block.second


def compares_them(block, x):
    return block.linear(x) + (1 if block.first is block.second else block.first)


@pytest.mark.parametrize(
    ("body", "tie"),
    [(updates_first, lambda x: x), (updates_first, lambda x: x[:]), (compares_them, lambda x: x)],
    ids=["updated", "updated view", "compared"],
)
@torch.no_grad()
def test_two_buffers_of_one_layer_come_to_be_tied(body, tie):
    model, reference = with_buffers(body), with_buffers(body)
    compiled = firesteel.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_step(compiled, reference, rows())
    for changed in (model, reference):
        changed.layers[ODD].second = tie(changed.layers[ODD].first)
    assert_same_step(compiled, reference, rows())


@torch.no_grad()
def test_one_layer_holds_a_child_twice():
    def body(block, x):
        return sum(child(x) for child in block.children())

    model = stack(body, other=nn.Linear(WIDTH, WIDTH))
    model.layers[ODD].other = model.layers[ODD].linear
    assert check(model, rows()).count("tanh") == 2


def complex_rows():
    return torch.complex(rows(), rows().cos())


@torch.no_grad()
def test_one_argument_is_a_negated_view():
    def loop(model, parts):
        return [layer(part) for layer, part in zip(model.layers, parts)]

    model = stack(lambda block, x: x * block.linear.bias, loop, depth=3)
    parts = [complex_rows().imag, complex_rows().conj().imag, complex_rows().imag]
    assert check(model, parts, backend="firesteel").count("tanh") == 2


@torch.no_grad()
def test_one_layers_tensor_is_a_conjugated_view():
    model = stack(lambda block, x: x + block.shift.imag, shift=complex_rows())
    model.layers[ODD].shift = complex_rows().conj()
    torch.testing.assert_close(firesteel.compile(model)(rows()), model(rows()))


class Conjugates(Block):
    def forward(self, z):
        return (z + z.imag * self.linear.bias).conj()


@torch.no_grad()
def test_a_result_is_a_conjugated_view():
    check(Stack([Conjugates() for _ in range(3)]), complex_rows(), backend="firesteel")


def test_one_argument_is_a_leaf():
    def loop(model, x):
        return model.layers[0](x), model.layers[1](x * 1)

    model = stack(lambda block, x: block.linear(x) + (1 if x.is_leaf else 0), loop, depth=2)
    check(model, rows().requires_grad_())


@torch.no_grad()
def test_a_layer_index_that_is_no_number():
    model = Stack([Block(layer_idx=[at]) for at in range(3)])
    assert check(model, rows()).count("tanh") == 1


class WithAside(Block):
    """The derivative of its second result is infinite."""

    def forward(self, x, shift):
        return super().forward(x + shift.detach()), (self.head(x) * 0).sqrt()


def drops_it(model, x):
    for layer in model.layers:
        x, _ = layer(x, x)
    return x


def counts_it(model, x):
    shift, counts = model.first(x), []
    for layer in model.layers:
        x, aside = layer(x, shift)
        counts.append((aside >= 0).sum())
    return x, counts


@pytest.mark.parametrize("loop", [drops_it, counts_it])
def test_a_result_that_gets_no_gradient_passes_none_on(loop):
    model = Stack([WithAside(head=nn.Linear(WIDTH, 1)) for _ in range(3)], loop)
    model.first = nn.Linear(WIDTH, WIDTH)
    assert check(model, rows().requires_grad_(), backend="aot_eager").count("tanh") == 1


def stored_in_a_view(hidden):
    total = torch.zeros(2, *hidden.shape)
    total[1].add_(hidden)
    return total


def detached_after_use(hidden):
    doubled = hidden * 2
    result = doubled + 1
    doubled.detach_()
    return result


@pytest.mark.parametrize("use", [stored_in_a_view, detached_after_use])
def test_a_gradient_that_takes_a_hidden_way_still_arrives(use):
    model = stack(loop=lambda model, x: use(model.layers[1](model.layers[0](x))), depth=2)
    compiled = firesteel.compile(model, backend="eager", fullgraph=True)
    assert_same_step(compiled, copy.deepcopy(model), rows().requires_grad_())
