"""Gradients, and what autograd offers around them."""

import functools
import warnings
import weakref

import torch
import torch.nn.functional as F
from torch.utils import checkpoint

import firesteel
from tests.aot.scenario import DEPTH, WIDTH, agree, gradients, inputs, layer, scenario, stack, train


@scenario
def gradients_in_every_use_of_one_graph(compile):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*boxed.*")
        compiled = agree(train, stack(), compile)

    def transposed_incoming_gradient(model):
        x, weights = inputs()
        model(x, weights).backward(torch.arange(4.0 * WIDTH).view(WIDTH, 4).t())
        return gradients(x, weights)

    def retained_graph(model):
        x, weights = inputs()
        loss = model(x, weights).square().sum()
        loss.backward()
        loss = model(x, weights).square().sum()
        loss.backward(retain_graph=True)
        once_more = torch.autograd.grad(loss, weights, retain_graph=True)
        loss.backward()
        return once_more, gradients(x, weights)

    def gradient_hooks(model):
        x, weights = inputs()
        seen = []
        weights[1].register_hook(lambda grad: grad * 2)
        weights[2].register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))
        for _ in range(2):
            model(x, weights).sum().backward()
        return seen, gradients(x, weights)

    def saved_tensor_hooks(model):
        packed, unpacked = [], []

        def pack(tensor):
            packed.append(tensor.detach().clone())
            return len(packed) - 1

        def unpack(index):
            unpacked.append(index)
            return packed[index]

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            result = train(model)
        assert packed and sorted(unpacked) == list(range(len(packed)))
        return result

    for use in (transposed_incoming_gradient, retained_graph, gradient_hooks, saved_tensor_hooks):
        agree(use, stack(), lambda _: compiled)

    assert firesteel.stats().graphs == 1


@scenario
def activations_die_during_backward(compile):
    saved, alive = [], []

    def pack(tensor):
        if tensor.shape == x.shape and not tensor.requires_grad:
            saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    x, weights = inputs()
    compiled = compile(stack())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = compiled(x, weights)
    x.register_hook(lambda _: alive.extend(ref for ref in saved if ref() is not None))
    out.sum().backward()
    assert len(saved) >= DEPTH
    # The gradient of `x` may be in the memory of one of them, and so may what is on its way there.
    assert len({id(ref()) for ref in alive}) <= 2


@scenario
def frozen_and_tied_weights_and_an_unused_output(compile):
    def model(x, weights):
        hidden = stack()(x, [weights[0], weights[1], weights[0]])
        return hidden, layer(hidden, weights[2])

    def observe(model):
        x, weights = inputs()
        x.requires_grad_(False)
        weights[1].requires_grad_(False)
        hidden, _ = model(x, weights)
        hidden.sum().backward()
        # A compiled graph gives zeros for what only an unused output depends on.
        assert weights[2].grad is None or not weights[2].grad.any()
        return hidden, x.grad, weights[0].grad, weights[1].grad

    agree(observe, model, compile)


class _ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x)
        ctx.limit = limit
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return (grad * x).clamp(-ctx.limit, ctx.limit), None


@scenario
def custom_autograd_function(compile):
    agree(train, stack(lambda x, w: _ClipGradient.apply(layer(x, w), 0.25)), compile)


@scenario
def compiled_autograd(compile):
    def observe(model):
        x, weights = inputs()
        loss = model(x, weights).sum()
        with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
            loss.backward()
        return gradients(x, weights)

    agree(observe, stack(), compile)


@scenario(reused=False, stored=False)
def hooks_on_intermediates(compile):
    def step(x, weight):
        x = layer(x, weight)
        x.register_hook(lambda grad: grad * 3)
        return x + 1

    def observe(model):
        with torch._dynamo.compiled_autograd._enable(compile):
            return train(model)

    compiled = compile(stack(step))
    torch.testing.assert_close(observe(compiled), train(stack(step)), rtol=1e-4, atol=1e-4)


@scenario(stored=False)
def saved_tensor_hooks_that_are_graphs(compile):
    # They round, so a gradient that never went through them is another one.
    pack = torch.fx.symbolic_trace(lambda x: x.to(torch.bfloat16))
    unpack = torch.fx.symbolic_trace(lambda x: x.to(torch.float32))
    _, exact = train(stack())
    compiled = compile(stack())
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        _, rounded = train(compiled)
    torch.testing.assert_close(rounded, exact, rtol=0.05, atol=0.05)
    assert not torch.allclose(rounded[0], exact[0], rtol=1e-4, atol=1e-5)


@scenario
def autocast_with_a_gradient_scaler(compile):
    def step(x, weight):
        return F.linear(layer(x, weight), weight).float()

    def model(x, weights):
        hidden = stack(step)(x, weights)
        return hidden, hidden @ weights[0]

    def observe(model, dtype):
        x, weights = inputs()
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        with torch.autocast("cpu", dtype=dtype):
            hidden, low = model(x, weights)
        scaler.scale(low.float().sum() + hidden.sum()).backward()
        scaler.step(torch.optim.SGD(weights, lr=0.1))
        assert low.dtype == dtype
        return hidden, low, weights, gradients(x, weights)[1:]

    compiled = compile(model)
    for dtype in (torch.bfloat16, torch.float16):
        observe_in_dtype = functools.partial(observe, dtype=dtype)
        agree(observe_in_dtype, model, lambda _: compiled, rtol=0.05, atol=0.03)


def _checkpointed(step, **keywords):
    """Two regions, since one alone is a single node, which is too small to be made a block."""
    region = functools.partial(checkpoint.checkpoint, step, use_reentrant=False, **keywords)
    return lambda x, *others: region(region(x, *others), *others)


def _saved_activations(model):
    shapes = []

    def pack(tensor):
        shapes.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(*inputs())
    return shapes.count((4, WIDTH))


@scenario
def checkpointing_saves_only_the_inputs_of_layers(compile):
    compiled = agree(train, stack(_checkpointed(layer)), compile)
    assert _saved_activations(compiled) == 2 * DEPTH


@scenario
def selective_checkpointing_follows_its_policy(compile):
    keep_products = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    compiled = agree(train, stack(_checkpointed(layer, context_fn=keep_products)), compile)
    assert _saved_activations(compiled) == 3 * 2 * DEPTH


@scenario
def checkpointed_dropout_replays_its_mask(compile):
    def model(x):
        for _ in range(DEPTH):
            x = _checkpointed(lambda x: F.dropout(x, 0.25))(x)
        return x

    compiled = compile(model)
    outs = []
    for _ in range(2):
        # The first call compiles, and that must use up no random numbers.
        torch.manual_seed(1)
        x = torch.ones(512, requires_grad=True)
        out = compiled(x)
        torch.rand(3)
        out.sum().backward()
        torch.testing.assert_close(x.grad, out.detach())
        outs.append(out)
    assert torch.equal(*outs)
    # Layers that shared their masks would keep more than half.
    assert abs(outs[0].count_nonzero() / 512 - 0.75 ** (2 * DEPTH)) < 0.1


@scenario
def dynamic_sizes_reach_backward(compile):
    def step(x, weight):
        return layer(x, weight) - x.mean(0)

    compiled = compile(stack(step), dynamic=True)
    for rows in (3, 5, 16):
        agree(functools.partial(train, rows=rows), stack(step), lambda _: compiled)
    assert firesteel.stats().graphs == 1
