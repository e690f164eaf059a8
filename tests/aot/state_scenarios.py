"""What goes in and comes out, what is written to, and what shares memory."""

import collections
import contextlib
import functools
import io

import pytest
import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.testing._internal.two_tensor import TwoTensor

from tests.aot.scenario import DEPTH, WIDTH, agree, gradients, inputs, layer, scenario, stack, train

Pair = collections.namedtuple("Pair", ["first", "second"])


@scenario
def nested_inputs_and_outputs_of_every_kind(compile):
    def model(batch, nothing):
        x = batch["pair"].first
        out = stack()(x, batch["pair"].second)
        return {
            "z": (out,),
            "a": [out, x, nothing, "text", 2.5, x.shape[0] * 2],
            "p": Pair([], out),
        }

    compiled = compile(model, dynamic=True)
    for rows in (3, 5):
        x, weights = inputs(rows, grad=False)
        result = compiled({"pair": Pair(x, weights)}, None)
        assert list(result) == ["z", "a", "p"]
        (out,) = result["z"]
        torch.testing.assert_close(out, stack()(x, weights))
        assert result["a"][0] is out and result["a"][1] is x
        assert result["a"][2:] == [None, "text", 2.5, rows * 2]
        assert type(result["p"]) is Pair and result["p"].first == [] and result["p"].second is out


@scenario
def a_graph_that_only_writes(compile):
    def model(x, weights, totals):
        for weight, total in zip(weights, totals):
            x = layer(x, weight) + total
            total.add_(x)

    def observe(model):
        totals = [torch.ones(4, WIDTH) for _ in range(DEPTH)]
        for _ in range(2):
            assert model(*inputs(grad=False), totals) is None
        assert all(total._version > 0 for total in totals)
        return totals

    agree(observe, model, compile)


@scenario
def gradients_use_the_value_that_each_op_read(compile):
    def model(x, weights, scales):
        for weight, scale in zip(weights, scales):
            x = layer(x, weight) * (scale + 1) + x * scale[::2].cos().repeat(2)
            scale.mul_(2)
        return x

    def observe(model):
        x, weights = inputs()
        scales = [torch.linspace(0, 1, WIDTH) for _ in range(DEPTH - 1)]
        scales.append(torch.linspace(0, 1, 2 * WIDTH)[::2])
        out = model(x, weights, scales)
        out.sum().backward()
        return out, scales, gradients(x, weights)

    agree(observe, model, compile)


@scenario(reused=False)
def writes_to_an_input_that_needs_a_gradient_and_to_a_shape(compile):
    def model(x, weights, flipped):
        x.add_(x.clone().sin())
        torch.ops.aten.t_(flipped)
        return stack()(x, weights) + flipped

    def observe(model):
        leaf, weights = inputs()
        x, flipped = leaf + 1, torch.arange(4.0 * WIDTH).view(WIDTH, 4).clone()
        out = model(x, weights, flipped)
        (out.sum() + x.square().sum()).backward()
        return out, x, flipped, flipped.stride(), gradients(leaf, weights)

    agree(observe, model, compile)


@scenario
def a_saved_input_that_changes_is_noticed(compile):
    x, weights = inputs()
    out = compile(stack())(x, weights)
    with torch.no_grad():
        weights[2].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@scenario
def outputs_alias_exactly_as_in_eager(compile):
    def model(x, weights, buffer):
        out = stack()(x, weights)
        return out, out[1:], out.clone(), (out * 2).t(), buffer.view(-1)

    def observe(model):
        x, weights = inputs()
        buffer = torch.zeros(2, 3)
        results = [model(x, weights, buffer) for _ in range(2)]
        results[0][2].mul_(2)
        sum(out.sum() for out in results[0]).backward()
        with torch.no_grad():
            for number, out in enumerate(results[0]):
                out.add_(10**number)
        return [[out.detach() for out in outs] for outs in results], buffer, gradients(x, weights)

    agree(observe, model, functools.partial(compile, dynamic=True), check_stride=True)


@scenario(reused=False, stored=False)
def overlapping_inputs_that_are_written_to(compile):
    def model(head, tail, weights):
        head.mul_(2)
        return stack()(tail, weights)

    def observe(model):
        base, weights = inputs(6, grad=False)
        return model(base[:4], base[2:], weights), base

    agree(observe, model, compile)


@scenario
def reassigned_buffers(compile):
    class Counting(torch.nn.Module):
        def __init__(self, children=()):
            super().__init__()
            self.register_buffer("seen", torch.zeros(WIDTH))
            self.layers = torch.nn.ModuleList(children)

        def forward(self, x, weights):
            for child, weight in zip(self.layers, weights):
                x = child(layer(x, weight), ())
            self.seen = self.seen + x.sum(0)
            return x + self.seen

    eager, original = (Counting(Counting() for _ in range(DEPTH)) for _ in range(2))
    compiled = compile(original)
    for _ in range(3):
        args = inputs(grad=False)
        torch.testing.assert_close(compiled(*args), eager(*args), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(original.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)


@scenario
def sizes_that_depend_on_data(compile):
    def step(x, weight):
        out = layer(x, weight)
        return out + out[out > 0].sum() / WIDTH

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        agree(train, stack(step), compile)


@scenario
def inference_mode(compile):
    agree(torch.inference_mode()(lambda model: model(*inputs())), stack(), compile)


@scenario(reused=False)
def tensor_subclasses(compile):
    def observe(model):
        plain, weights = inputs(grad=False)
        x = TwoTensor(plain, plain * 2).requires_grad_()
        out = model(x, weights)
        loss = out.sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return out.a, out.b, x.grad.a, x.grad.b

    agree(observe, stack(), compile)


_notes = []


@torch.library.custom_op("firesteel_test::note", mutates_args=())
def _note(x: torch.Tensor, text: str) -> None:
    _notes.append((text, x.sum().item()))


_note.register_fake(lambda x, text: None)
_register_effectful_op(torch.ops.firesteel_test.note.default, _EffectType.ORDERED)


class _NoteGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        _note(grad, "backward")
        return grad


@scenario(stored=False)
def effects_run_once_each_and_in_order(compile):
    def step(x, weight):
        out = layer(x, weight)
        _note(out.detach(), "after")
        _note(x.detach(), "before")
        return _NoteGradient.apply(out)

    def observe(model):
        _notes.clear()
        train(model)
        with torch.no_grad():
            model(*inputs())
        forward = ["after", "before"] * DEPTH
        assert [text for text, _ in _notes] == forward + ["backward"] * DEPTH + forward
        return torch.tensor([value for _, value in _notes])

    agree(observe, stack(step), compile)


@scenario
def printing_keeps_its_order(compile):
    def step(x, weight):
        out = layer(x, weight)
        torch._higher_order_ops.print("after {}", (out.detach() > 0).sum())
        torch._higher_order_ops.print("before {}", (x.detach() > 0).sum())
        return out

    def printed(model):
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            train(model)
        return stream.getvalue().splitlines()

    lines = printed(compile(stack(step)))
    assert len(lines) == 2 * DEPTH and lines == printed(stack(step))
