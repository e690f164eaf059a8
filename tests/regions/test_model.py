"""What `firesteel.compile` returns behaves as the model does."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import torch
from torch import nn

import firesteel
from tests.regions.support import WIDTH, Block, Graphs, assert_same_step, rows, stack


def dropped(block, x):
    return nn.functional.dropout(block.linear(x), training=block.training)


def test_it_is_the_model_in_all_but_its_forward():
    model = stack()
    attributes = dict(vars(model))
    graphs = Graphs()
    compiled = firesteel.compile(model, backend=graphs)
    assert isinstance(compiled, type(model)) and repr(compiled) == repr(model)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert type(compiled).forward is type(model).forward

    expected = model(rows())
    assert not graphs.graphs
    torch.testing.assert_close(compiled(rows()), expected)
    assert graphs.graphs and vars(model) == attributes


@torch.no_grad()
def test_modes_dtypes_and_weights_follow():
    model, reference = stack(dropped), stack(dropped)
    model.head = reference.head = None
    compiled = firesteel.compile(model, backend="eager")
    assert_same_step(compiled, reference, rows())
    assert compiled.eval() is compiled and not model.training
    assert_same_step(compiled, reference.eval(), rows())
    assert compiled.to(torch.float64) is compiled
    assert_same_step(compiled, reference.double(), rows().double())
    halved = {name: weight / 2 for name, weight in reference.state_dict().items()}
    for loaded in (compiled, reference):
        loaded.load_state_dict(copy.deepcopy(halved), assign=True)
    assert_same_step(compiled, reference, rows().double())


def test_a_weight_between_the_layers_is_frozen_or_cast_later():
    def loop(model, x):
        x = model.first(x.to(model.first.weight.dtype)).float()
        return model.layers[1](model.layers[0](x))

    model = stack(loop=loop, depth=2)
    model.first = nn.Linear(WIDTH, WIDTH)
    reference = copy.deepcopy(model)
    compiled = firesteel.compile(model, backend="aot_eager")
    for change in (lambda m: m, lambda m: m.double(), lambda m: m.requires_grad_(False)):
        change(compiled.first), change(reference.first)
        assert_same_step(compiled, reference, rows())


@pytest.mark.parametrize("place", ["", "layers.1", "layers.1.linear", "first"])
@torch.no_grad()
def test_hooks_come_and_go(place):
    def loop(model, x):
        x = model.first(x)
        for layer in model.layers:
            x = layer(x)
        return x

    model = stack(loop=loop, depth=3)
    model.first = nn.Linear(WIDTH, WIDTH)
    compiled = firesteel.compile(model, backend="eager", fullgraph=True)
    compiled(rows())
    seen = []
    handle = compiled.get_submodule(place).register_forward_hook(lambda _, __, y: seen.append(y))
    compiled(rows()), model(rows())
    handle.remove()
    compiled(rows())
    assert len(seen) == 2
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("options", [{}, {"reuse_blocks": False}])
@pytest.mark.parametrize(
    ("register", "hook"),
    [
        (nn.modules.module.register_module_forward_hook, lambda module, args, y: y * 2),
        (nn.modules.module.register_module_forward_pre_hook, lambda module, args: args[0] * 2),
    ],
)
@torch.no_grad()
def test_a_hook_for_all_modules_comes_and_goes(register, hook, options):
    model = stack(depth=2)
    compiled = torch.compile(lambda x: model(x), backend="firesteel", options=options)
    before = compiled(rows())
    with register(hook):
        torch.testing.assert_close(compiled(rows()), model(rows()))
        assert not torch.allclose(before, model(rows()))
    torch.testing.assert_close(compiled(rows()), before)


def test_gradient_hooks_run():
    model = stack()
    seen = []
    model.layers[2].linear.weight.register_hook(lambda _: seen.append("weight"))
    compiled = firesteel.compile(model, backend="aot_eager")
    compiled(rows()).sum().backward()
    model.layers[1].register_full_backward_hook(lambda *_: seen.append("layer"))
    compiled(rows()).sum().backward()
    assert seen == ["weight", "weight", "layer"]


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
@torch.no_grad()
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate):
    model = stack()
    compiled = firesteel.compile(model)
    expected = compiled(rows())
    second = duplicate(compiled)
    model.layers[2].linear.weight.zero_()
    graphs = firesteel.stats().graphs
    torch.testing.assert_close(second(rows()), expected)
    assert firesteel.stats().graphs > graphs


@torch.no_grad()
def test_wrapping_forward_leaves_the_original_alone():
    model = stack()
    compiled = firesteel.compile(model, backend="eager")
    inner = compiled.forward
    compiled.forward = lambda x: inner(x) + 1
    torch.testing.assert_close(compiled(rows()), model(rows()) + 1)


@torch.no_grad()
def test_a_sequential_can_be_sliced():
    model = nn.Sequential(*(Block() for _ in range(4)))
    graphs = Graphs()
    compiled = firesteel.compile(model, backend=graphs, fullgraph=True)
    torch.testing.assert_close(compiled(rows()), compiled[2:](compiled[:2](rows())))
    assert (len(compiled), graphs.count("tanh")) == (4, 1)


@pytest.mark.parametrize("outer", [firesteel.compile, torch.compile])
@torch.no_grad()
def test_compiling_it_again_or_inside_another_model(outer):
    model = stack()
    compiled = firesteel.compile(model, backend="eager")
    for again in (compiled, nn.Sequential(compiled, nn.Identity())):
        result = outer(again, backend="eager", fullgraph=True)(rows())
        torch.testing.assert_close(result, model(rows()))


@pytest.mark.parametrize("step", ["inference", "forward", "backward"])
@pytest.mark.parametrize(
    ("compile", "backend"),
    [
        (firesteel.compile, "aot_eager"),
        (firesteel.compile, "firesteel"),
        (torch.compile, "firesteel"),
    ],
)
def test_weights_and_inputs_are_freed_with_the_model(compile, backend, step):
    model, x = stack(), rows()
    compiled = compile(model, backend=backend)
    with torch.set_grad_enabled(step != "inference"):
        loss = compiled(x).sum()
    if step == "backward":
        loss.backward()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, *model.parameters())]
    del model, compiled, x, loss
    gc.collect()
    assert not any(storage() is not None for storage in storages)


@torch.no_grad()
def test_functions_and_models_without_repeats_are_one_graph():
    @firesteel.compile(fullgraph=True)
    def function(x):
        return x.sin() + 1

    torch.testing.assert_close(function(rows()), rows().sin() + 1)
    for model in (Block(), nn.LazyLinear(2)):
        torch.testing.assert_close(firesteel.compile(model)(rows()), model(rows()))
    assert firesteel.stats().graphs == 3


@torch.no_grad()
def test_mode_and_options_reach_the_backend():
    seen = []

    def backend(gm, examples, **options):
        seen.append(options)
        return gm

    firesteel.compile(stack(), backend=backend, mode="max-autotune")(rows())
    firesteel.compile(stack(), backend=backend, options={"target": "llvm"})(rows())
    assert seen == [{"mode": "max-autotune"}] * 3 + [{"options": {"target": "llvm"}}] * 3
    with pytest.raises(Exception, match="no option 'fast'"):
        firesteel.compile(stack(), options={"fast": True})(rows())
    with pytest.raises(TypeError, match="fulgraph"):
        firesteel.compile(stack(), fulgraph=True)


def test_disable_returns_the_model():
    model = stack()
    assert firesteel.compile(model=model, disable=True) is model
