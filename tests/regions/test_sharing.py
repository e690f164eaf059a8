"""Which layers share a trace, and that sharing never changes a result."""

import collections
import copy
import functools
import logging
import random
import types

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.regions.groups import layer_ids
from tests.regions.support import (
    WIDTH,
    Block,
    Graphs,
    Stack,
    assert_same_step,
    chain,
    check,
    rows,
    stack,
)


def scaled(block, x):
    return block.linear(x) * block.scale


def test_the_layers_are_traced_once_and_the_code_around_them_is_compiled():
    with torch.no_grad():
        graphs = check(stack(depth=12), rows(), calls=2)
    assert [graphs.count(op) for op in ("sin", "tanh", "cos")] == [1, 1, 1]


def test_a_first_layer_whose_input_needs_no_gradient_gets_its_own_trace():
    assert check(stack(), rows(), backend="aot_eager").count("tanh") == 2


@torch.no_grad()
def test_a_loop_over_a_slice_of_the_layers():
    def loop(model, x):
        for layer in model.layers[::-2]:
            x = layer(x)
        for i, layer in enumerate(model.layers[1:3]):
            x = layer(x) + i
        assert isinstance(model.layers[:2], nn.ModuleList)
        return x

    assert check(stack(loop=loop), rows()).count("tanh") == 1


def test_the_same_layer_may_be_listed_many_times():
    assert check(Stack([Block()] * 5), rows().requires_grad_()).count("tanh") == 1


@pytest.mark.parametrize(
    ("scales", "traces"),
    [
        ([0.5, 2.0, 0.5, 2.0], 2),
        ([0.0, -0.0, 0.0, -0.0], 2),
        ([1, 1.0, True, 1], 3),
        ([1.0, 2.0, 3.0, 4.0], 4),
        ([torch.full((), i + 1.0) for i in range(4)], 1),
    ],
)
@torch.no_grad()
def test_an_attribute_that_is_read_tells_layers_apart(scales, traces):
    model = Stack([Block(scaled, scale=scale, unread=i) for i, scale in enumerate(scales)])
    assert check(model, rows()).count("tanh") == traces


@torch.no_grad()
def test_layers_that_share_with_none_stay_in_one_graph():
    model = Stack([Block(scaled, scale=float(i)) for i in range(4)])
    assert len(check(model, rows(), backend="aot_eager").graphs) == 1


@torch.no_grad()
def test_equal_settings_objects_and_closures_are_alike():
    def body(block, x):
        return block.act(block.linear(x)) * block.settings.scale

    class Settings:
        def __init__(self, scale):
            self.scale = scale

    def shifted(by):
        return lambda x: x + by

    values = [(2, 1), (2, 1), (3, 1), (2, 5), (2, 1)]
    layers = [Block(body, settings=Settings(a), act=shifted(b)) for a, b in values]
    assert check(Stack(layers), rows()).count("tanh") == 3


@torch.no_grad()
def test_partials_and_a_layers_own_methods_are_alike():
    layers = [Block(lambda block, x: block.act(block.project(x))) for _ in range(4)]
    for layer, slope in zip(layers, (0.1, 0.1, 0.2, 0.1)):
        layer.body = layers[0].body
        layer.act = functools.partial(nn.functional.leaky_relu, negative_slope=slope)
        layer.project = layer.linear.forward
    assert check(Stack(layers), rows()).count("tanh") == 2


CHANGES = {
    "attribute": lambda layer: setattr(layer, "scale", 3.0),
    "frozen": lambda layer: layer.requires_grad_(False),
    "no bias": lambda layer: setattr(layer.linear, "bias", None),
    "new weight": lambda layer: setattr(layer.linear, "weight", nn.Parameter(torch.eye(WIDTH))),
    "strides": lambda layer: setattr(layer.linear.weight, "data", layer.linear.weight.data.t()),
    "new child": lambda layer: setattr(layer, "linear", nn.Identity()),
    "forward": lambda layer: setattr(layer.linear, "forward", torch.neg),
    "hook": lambda layer: layer.linear.register_forward_hook(lambda _, args, out: out + 1),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, args: args[0] * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_one_layer_after_the_first_call_is_seen(change):
    model, reference = stack(scaled, scale=2.0), stack(scaled, scale=2.0)
    graphs = Graphs()
    compiled = firesteel.compile(model, backend=graphs, fullgraph=True)
    x = rows().requires_grad_()
    assert_same_step(compiled, reference, x)
    for changed in (model, reference):
        CHANGES[change](changed.layers[2])
    assert_same_step(compiled, reference, x)
    assert (graphs.count("tanh") == 1) == (change == "new weight")


@torch.no_grad()
def test_a_change_to_an_object_that_all_layers_share_is_seen():
    shared = types.SimpleNamespace(scale=2.0, shift=torch.ones(WIDTH))

    def body(block, x):
        return block.linear(x) * block.shared.scale + block.shared.shift

    model = Stack([Block(body, shared=shared) for _ in range(3)])
    graphs = Graphs()
    compiled = firesteel.compile(model, backend=graphs, fullgraph=True)
    compiled(rows())
    shared.shift = torch.zeros(WIDTH)
    torch.testing.assert_close(compiled(rows()), model(rows()))
    assert graphs.count("tanh") == 1
    shared.scale = 3.0
    torch.testing.assert_close(compiled(rows()), model(rows()))


Pair = collections.namedtuple("Pair", "left right")


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, state, *, extras):
        hidden = torch.tanh(self.linear(state.left) + state.right + extras["shift"][0])
        return Pair(hidden, state.right), {"norm": [hidden.norm(), None, 2]}


def test_arguments_and_results_keep_their_structure():
    def loop(model, x):
        state, total = Pair(x, x), []
        for layer in model.layers:
            state, more = layer(state, extras={"shift": [x + 1], "name": "a"})
            assert state.right is x and more["norm"][1:] == [None, 2]
            total.append(more["norm"][0])
        return state, total

    model = Stack([Structured() for _ in range(4)], loop)
    # The first layer is given one tensor twice.
    assert check(model, rows().requires_grad_(), backend="aot_eager").count("tanh") == 2


class Shared:
    scale = 1


def sets_shared_state(model, x):
    for i, layer in enumerate(model.layers):
        model.layers[0].shared.scale = i
        x = layer(x)
    return x


def sets_the_layers(model, x):
    for i, layer in enumerate(model.layers):
        layer.shared = Shared()
        layer.shared.scale = i
    for layer in model.layers:
        x = layer(x)
    return x


def fills_a_list(model, x):
    model.layers[0].shared.scale = scales = [1.0]
    for layer in model.layers:
        x = layer(x)
        scales[0] += 1.0
    return x


def keeps_the_input(model, x):
    model.layers[0].shared.scale = x = x + 1
    for layer in model.layers:
        x = layer(x)
    return x


@pytest.mark.parametrize(
    "loop", [sets_shared_state, sets_the_layers, fills_a_list, keeps_the_input]
)
@torch.no_grad()
def test_what_the_model_stores_during_the_call_reaches_the_layers(loop):
    def body(block, x):
        scale = block.shared.scale
        return block.linear(x) * (scale[0] if isinstance(scale, list) else scale)

    shared = Shared()
    check(Stack([Block(body, shared=shared) for _ in range(3)], loop), rows())


def counts_calls(block, x):
    block.calls += 1
    return block.linear(x) * block.calls


def draws_a_number(block, x):
    return block.linear(x) + random.uniform(0, 1)


def reads_a_weight_attribute(block, x):
    return block.linear(x) * block.linear.weight.scale


def is_it_the_last(block, x):
    return block.linear(x) + (1 if block is block.stack[0].layers[-1] else 0)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (counts_calls, "changes Python state"),
        (draws_a_number, "changes Python state"),
        (reads_a_weight_attribute, "attribute of one of its tensors"),
        (is_it_the_last, "refers to the model"),
    ],
)
@torch.no_grad()
def test_layers_that_cannot_share_take_the_whole_graph_path(body, reason, caplog):
    def build():
        model = stack(body, depth=3, calls=0)
        for i, layer in enumerate(model.layers):
            layer.stack = [model]
            layer.linear.weight.scale = i
        return model

    graphs = Graphs()
    compiled, reference = firesteel.compile(build(), backend=graphs, fullgraph=True), build()
    with caplog.at_level(logging.INFO, "firesteel"):
        compiled(rows()), reference(rows())
    assert reason in caplog.text
    assert (len(graphs.graphs), graphs.count("tanh")) == (1, 3)
    results = []
    for model in (compiled, reference):
        random.seed(0)
        results.append(model(rows()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("keepers", "traces"), [({5}, 2), ({2, 5}, 4), ({1, 2, 5}, 6)])
def test_a_few_layers_that_cannot_share_leave_the_others_shared(keepers, traces):
    def body(block, x, kept):
        if block.keeps:
            kept["last"] = x
        return block.linear(x)

    def loop(model, x):
        kept, x = {}, x + model.layers[0].linear.bias
        for layer in model.layers:
            x = layer(x, kept)
        return x * kept["last"]

    model = stack(body, loop, depth=6)
    for at, layer in enumerate(model.layers):
        layer.keeps = at in keepers
    assert check(model, rows(), backend="aot_eager", calls=2).count("tanh") == traces


@pytest.mark.parametrize(("restored", "traces"), [(True, 1), (False, 3)])
@torch.no_grad()
def test_a_flag_that_the_model_has_set_and_a_layer_sets_back(restored, traces):
    class Scope:
        is_open = False

    scope = Scope()

    def body(block, x):
        was_open, scope.is_open = scope.is_open, None
        scope.is_open = (x is not None) if restored else not was_open
        return block.linear(x) + was_open

    def loop(model, x):
        scope.is_open = True
        return chain(model, x)

    assert check(stack(body, loop, depth=3), rows()).count("tanh") == traces


@torch.no_grad()
def test_layers_that_hold_a_built_in_method():
    same, other = {"scale": 2}, {"scale": 3}
    finders = same.get, same.get, other.get
    model = Stack([Block(lambda b, x: b.linear(x) * b.find("scale"), find=f) for f in finders])
    torch.testing.assert_close(firesteel.compile(model, backend="eager")(rows()), model(rows()))


@pytest.mark.slow
def test_layers_with_a_recurrent_module_share(caplog):
    model = stack(lambda block, x: block.gru(x[:, None])[0][:, 0], depth=3)
    for layer in model.layers:
        layer.gru = nn.GRU(WIDTH, WIDTH)
    reference, compiled = copy.deepcopy(model), firesteel.compile(model, fullgraph=True)
    with caplog.at_level(logging.DEBUG, "firesteel.regions"):
        assert_same_step(compiled, reference, rows().requires_grad_())
    assert caplog.text.count("Traced Block") == 1 and "Tracing" not in caplog.text
    for each in (model, reference):
        each.layers[1].gru.bias_ih_l0 = nn.Parameter(torch.ones(3 * WIDTH))
    assert_same_step(compiled, reference, rows().requires_grad_())


FIRST = {}


@torch.no_grad()
def test_a_weight_of_the_first_layer_that_every_layer_reads():
    model = stack(lambda block, x: block.linear(x) + FIRST["bias"])
    FIRST["bias"] = model.layers[0].linear.bias
    graphs = Graphs()
    torch.testing.assert_close(firesteel.compile(model, backend=graphs)(rows()), model(rows()))
    # The first layer alone could find that the two are one.
    assert graphs.count("tanh") == 4


def test_tied_weights_and_buffers_that_change():
    def body(block, x):
        block.steps.add_(1)
        return block.norm(block.linear(x)) * block.steps

    model = stack(body, norm=nn.BatchNorm1d(WIDTH))
    for layer in model.layers:
        layer.register_buffer("steps", torch.zeros(()))
    model.layers[3].linear.weight = model.layers[1].linear.weight
    graphs = check(model, rows().requires_grad_(), backend="aot_eager", calls=2)
    assert graphs.count("tanh") == 1


@torch.no_grad()
def test_the_model_reads_a_buffer_that_a_layer_updates():
    def body(block, x):
        block.steps.add_(1)
        return block.linear(x)

    def loop(model, x):
        for layer in model.layers:
            x = layer(x) + layer.steps
        return x

    model = stack(body, loop, depth=2)
    for layer in model.layers:
        layer.register_buffer("steps", torch.zeros(()))
    check(model, rows(), backend="aot_eager", calls=2)


class Updates(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.update = update

    def forward(self, x):
        return self.update(x, self.linear(x.clone()).tanh())


@pytest.mark.parametrize(
    ("update", "keep", "traces"),
    [
        (lambda x, y: x.add_(y), torch.clone, 1),
        (lambda x, y: x.add_(y), torch.detach, 3),
        (lambda x, y: x.add_(y)[:], torch.clone, 3),
        (lambda x, y: y[:, :], torch.detach, 1),
    ],
    ids=["in place", "in place, beside a view", "view of the input", "view of its own"],
)
def test_views_and_updates_cross_a_layer(update, keep, traces):
    def loop(model, x):
        x = x * 2
        corner = keep(x[0])
        for layer in model.layers:
            x = layer(x)
            x.mul_(0.5)
        return x, corner + 1

    model = Stack([Updates(update) for _ in range(3)], loop)
    with torch.no_grad():
        assert check(model, rows(), backend="aot_eager").count("tanh") == traces


def test_a_tensor_that_comes_to_need_a_gradient_in_place():
    def loop(model, x):
        total = torch.zeros_like(x)
        for layer in model.layers:
            total += layer(x)
        return total

    check(stack(loop=loop, depth=3), rows(), backend="aot_eager")


@torch.no_grad()
def test_weights_of_a_tensor_subclass():
    model = stack(lambda block, x: x * block.scale, depth=3)
    for i, layer in enumerate(model.layers):
        layer.scale = nn.Parameter(TwoTensor(rows() + i, rows() - i))
    result = firesteel.compile(model, backend="aot_eager", fullgraph=True)(rows())
    expected = model(rows())
    torch.testing.assert_close((result.a, result.b), (expected.a, expected.b))


@torch.no_grad()
def test_layers_with_weights_of_a_tensor_subclass_share():
    model = stack(lambda block, x: x * (block.scale * 2).a + (block.scale + 1).b)
    for i, layer in enumerate(model.layers):
        layer.scale = nn.Parameter(TwoTensor(rows() + i, rows() - i))
    graphs = Graphs("aot_eager")
    compiled = firesteel.compile(model, backend=graphs, fullgraph=True)
    torch.testing.assert_close(compiled(rows()), model(rows()))
    assert graphs.count("tanh") == 1
    model.layers[2].scale = nn.Parameter(TwoTensor(rows()[0], -rows()[0]))
    torch.testing.assert_close(compiled(rows()), model(rows()))


def test_a_gradient_hook_on_a_value_between_the_layers():
    def loop(model, x):
        hidden = model.layers[0](x)
        hidden.register_hook(lambda gradient: gradient * 2)
        return model.layers[1](hidden)

    check(stack(loop=loop, depth=2), rows().requires_grad_(), backend="aot_eager")


def test_dropout_draws_anew_in_each_layer():
    model = stack(lambda block, x: nn.functional.dropout(block.linear(x)))
    assert check(model, rows(8).requires_grad_(), calls=2).count("tanh") == 1


CONTEXTS = {
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_some_layers_run_inside_a_context(context):
    enter = CONTEXTS[context]

    def loop(model, x):
        with enter():
            y = model.layers[0](x) + model.layers[1](x)
            y = y @ torch.eye(WIDTH)
        return y, model.layers[2](x) + model.layers[3](x)

    assert check(stack(loop=loop), rows(), backend="aot_eager").count("tanh") == 2
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_inference_mode_inside_and_outside():
    def loop(model, x):
        with torch.inference_mode():
            return model.layers[1](model.layers[0](x)) + 1

    assert check(stack(loop=loop, depth=2), rows(), backend="aot_eager").count("tanh") == 1
    with torch.inference_mode():
        assert check(stack(), rows(), backend="aot_eager").count("tanh") == 1


def test_an_error_inside_a_context_leaves_the_modes_as_they_were():
    def loop(model, x, index):
        with torch.no_grad():
            return model.layers[1](model.layers[0](x)[index])

    compiled = firesteel.compile(stack(loop=loop, depth=2))
    with pytest.raises(IndexError):
        compiled(rows(), torch.tensor([0, 1, 7]))
    assert torch.is_grad_enabled()


def test_checkpointing_in_the_loop():
    def loop(model, x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    graphs = check(stack(loop=loop), rows().requires_grad_(), backend="aot_eager")
    assert graphs.count("tanh") == graphs.count("tag_activation_checkpoint") == 1


@pytest.mark.parametrize(("dynamic", "traces"), [(True, 1), (None, 2), (False, 3)])
@torch.no_grad()
def test_dynamic_means_what_it_does_in_torch_compile(dynamic, traces):
    def body(block, x, count):
        return block.linear(x) * block.scale / (x.shape[0] + count)

    def loop(model, x, temperature):
        x = torch.cat([x, x[1:]])
        for layer in model.layers:
            x = layer(x, x.shape[0] + 1)
        return x * (x.shape[0] + 1) / temperature

    model = stack(body, loop, scale=0.5)
    graphs = Graphs("aot_eager")
    compiled = firesteel.compile(model, backend=graphs, dynamic=dynamic, fullgraph=True)
    for count in (3, 5, 7):
        torch.testing.assert_close(compiled(rows(count), 0.5), model(rows(count), 0.5))
    assert graphs.count("tanh") == traces


@torch.no_grad()
def test_a_float_argument_stays_dynamic():
    def loop(model, x, temperature):
        return model.layers[1](model.layers[0](x + 1)) * temperature

    model = stack(loop=loop, depth=2)
    graphs = Graphs("aot_eager")
    compiled = firesteel.compile(model, backend=graphs, dynamic=True, fullgraph=True)
    for temperature in (0.5, 0.7, 0.9):
        torch.testing.assert_close(compiled(rows(), temperature), model(rows(), temperature))
    assert graphs.count("tanh") == 1


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_a_piece_gets_the_strides_that_it_was_compiled_for(dynamic):
    seen = []

    def transposes_its_results(gm, examples):
        def run(*args):
            seen.extend(arg.is_contiguous() for arg in args if isinstance(arg, torch.Tensor))
            return [result.t().contiguous().t() for result in gm(*args)]

        return run

    check(stack(), rows(), backend=transposes_its_results, dynamic=dynamic)
    assert seen and all(seen)


@torch.no_grad()
def test_inputs_that_overlap_and_are_updated():
    def loop(model, x, y):
        x.add_(1)
        return model.layers[1](model.layers[0](y * 2))

    model = stack(loop=loop, depth=2)
    compiled = firesteel.compile(model, backend="aot_eager")
    ours, theirs = ((x[:3], x[1:]) for x in (rows(4), rows(4)))
    torch.testing.assert_close(compiled(*ours), model(*theirs))


@torch.no_grad()
def test_sizes_that_were_equal_may_come_to_differ():
    def loop(model, x, y):
        return model.layers[0](x), model.layers[1](y)

    model = stack(lambda block, x: block.linear(x) / x.shape[0], loop, depth=2)
    compiled = firesteel.compile(model, backend="aot_eager")
    for first, second in [(2, 2), (3, 3), (5, 6)]:
        x, y = rows(first), rows(second)
        torch.testing.assert_close(compiled(x, y), model(x, y))


@torch.no_grad()
def test_a_size_that_depends_on_data():
    def loop(model, x):
        x = x[x[:, 0] > 0]
        return model.layers[1](model.layers[0](x))

    check(stack(loop=loop, depth=2), rows(8), backend="aot_eager")


def breaks(block, x):
    x = block.linear(x) * block.index
    torch._dynamo.graph_break()
    return x


@torch.no_grad()
def test_a_graph_break_in_every_layer_passes_the_recompile_limit(caplog):
    model = Stack([Block(breaks, index=i + 2) for i in range(10)])
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert check(model, rows(), fullgraph=False).count("linear") == 10
    assert caplog.text.count("a graph break in Block") == 1
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        firesteel.compile(model, fullgraph=True)(rows())


@torch.no_grad()
def test_a_graph_break_in_the_loop_is_announced(caplog):
    def loop(model, x):
        for layer in model.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x

    assert check(stack(loop=loop), rows(), fullgraph=False).count("tanh") == 1
    assert "a graph break in Block or in the loop" in caplog.text


@torch.no_grad()
def test_graph_breaks_around_the_loop(caplog):
    class Broken(Stack):
        def forward(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            for layer in self.layers:
                x = layer(x)
            torch._dynamo.graph_break()
            return x.cos()

    graphs = check(Broken([Block() for _ in range(4)]), rows(), fullgraph=False)
    assert [graphs.count(op) for op in ("sin", "tanh", "cos")] == [1, 1, 1]
    assert not caplog.text


def test_an_error_in_a_layer_is_the_one_that_eager_raises():
    def body(block, x):
        raise ValueError("no such input")

    with pytest.raises(ValueError, match="no such input"):
        firesteel.compile(stack(body), backend="eager")(rows())


@torch.no_grad()
def test_other_backends_still_see_every_layer():
    model = stack()
    firesteel.compile(copy.deepcopy(model), backend="eager")(rows())
    graphs = Graphs()
    torch.compile(model, backend=graphs)(rows())
    assert graphs.count("tanh") == 4


WAYS_TO_CALL = {
    "module": lambda model: torch.compile(model, backend="firesteel"),
    "in place": lambda model: model.compile(backend="firesteel") or model,
    "method": lambda model: torch.compile(model.forward, backend="firesteel"),
    "function": lambda model: torch.compile(lambda x: model(x), backend="firesteel"),
    "list": lambda model: functools.partial(
        torch.compile(
            lambda layers, x: chain(types.SimpleNamespace(layers=layers), x), backend="firesteel"
        ),
        list(model.layers),
    ),
}


def layer_traces(caplog):
    return caplog.text.count("for the layers like it")


@pytest.mark.parametrize("way", WAYS_TO_CALL)
@torch.no_grad()
def test_the_backend_traces_a_layer_once(way, caplog):
    caplog.set_level(logging.DEBUG, "firesteel.regions")
    torch.testing.assert_close(WAYS_TO_CALL[way](stack(depth=6))(rows()), stack(depth=6)(rows()))
    assert (layer_traces(caplog), firesteel.stats().blocks) == (1, 8)


@torch.no_grad()
def test_without_reuse_every_layer_is_traced(caplog):
    caplog.set_level(logging.DEBUG, "firesteel.regions")
    firesteel.compile(stack(), options={"reuse_blocks": False})(rows())
    assert (layer_traces(caplog), firesteel.stats().blocks) == (0, 1)


def test_a_layers_own_hooks_may_differ_and_keep_what_they_see():
    kept = [{}, {}]

    def build(seen):
        model = stack()
        for at, layer in enumerate(model.layers):
            layer.register_forward_hook(lambda _, args, y, at=at: seen.__setitem__(at, y))
        model.layers[1].register_forward_pre_hook(lambda _, args: args[0] * 2)
        return model

    graphs = Graphs()
    compiled = firesteel.compile(build(kept[0]), backend=graphs, fullgraph=True)
    assert_same_step(compiled, build(kept[1]), rows().requires_grad_())
    torch.testing.assert_close(*kept)
    assert graphs.count("tanh") == 1


@pytest.mark.parametrize(
    "shifts, traces",
    [((1, 1, 1, 1), 1), ((1, 2, 1, 2), 2), ([torch.tensor([x]) for x in range(4)], 1)],
)
@torch.no_grad()
def test_hooks_inside_a_layer_are_a_part_of_it(shifts, traces):
    def shifting(by):
        return lambda _, args, y: y + by

    model = stack()
    for layer, shift in zip(model.layers, shifts):
        layer.linear.register_forward_hook(shifting(shift))
    graphs = Graphs()
    compiled = firesteel.compile(model, backend=graphs, fullgraph=True)
    torch.testing.assert_close(compiled(rows()), model(rows()))
    assert graphs.count("tanh") == traces
    model.layers[2].linear.register_forward_pre_hook(lambda _, args: -args[0])
    torch.testing.assert_close(compiled(rows()), model(rows()))


COLLECTED = []


@pytest.mark.parametrize("reads_it, traces", [(False, 1), (True, 4)])
@torch.no_grad()
def test_the_model_collects_tensors_in_a_list(reads_it, traces):
    def loop(model, x):
        COLLECTED.clear()
        for layer in model.layers:
            x = layer(x)
            COLLECTED.append(x)
        return x

    def body(block, x):
        return block.linear(x) + (len(COLLECTED) if reads_it else 0)

    assert check(stack(body, loop), rows()).count("tanh") == traces


class Halves(Block):
    def forward(self, left, right):
        joined = super().forward(torch.cat([left, right]))
        return joined[:1], joined[1:]


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_that_are_views_of_one_tensor(dynamic):
    def loop(model, x):
        left, right = (x * 2).split([1, x.shape[0] - 1])
        for layer in model.layers:
            left, right = layer(left, right)
        return left, right

    model = Stack([Halves() for _ in range(4)], loop)
    graphs = check(model, rows(4).requires_grad_(), backend="aot_eager", dynamic=dynamic)
    assert graphs.count("tanh") == 1


def test_a_layer_asks_whether_a_tensor_is_a_leaf():
    def body(block, x):
        return block.linear(x) + (1 if x.is_leaf else 0)

    def loop(model, x):
        return [layer(y) for layer, y in zip(model.layers, (x, x * 1, x, x * 2))]

    model = stack(body, loop)
    assert check(model, rows().requires_grad_()).count("tanh") == 2


class Aliased:
    """Its `width` is another name for its `size`."""

    def __getattribute__(self, name):
        return super().__getattribute__("size" if name == "width" else name)


def test_an_attribute_that_a_class_computes_follows_each_change():
    def widths(x, settings):
        first = settings.width + settings.width
        settings.size += 1
        return x * first + settings.width

    compiled = torch.compile(widths, backend="firesteel", fullgraph=True)
    ours, eager = Aliased(), Aliased()
    ours.size = eager.size = 2
    for _ in range(2):
        torch.testing.assert_close(compiled(rows(), ours), widths(rows(), eager))


def test_a_norm_that_holds_its_activation_is_no_layer():
    class Activated(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(4)
            self.activation = nn.ReLU()

    layers = [nn.Sequential(nn.Linear(4, 4), Activated()) for _ in range(3)]
    assert not layer_ids(nn.Sequential(*[part for layer in layers for part in layer]))
    assert sorted(layer_ids(nn.Sequential(*layers))) == sorted(map(id, layers))


@pytest.mark.parametrize(
    ("body", "traces"),
    [
        (lambda block, x, table: block.linear(x) + table, 2),  # The first takes no gradient.
        (lambda block, x, table: block.linear(x) + table * (1 + table.persistent), 4),
    ],
)
def test_a_layer_may_be_given_a_buffer(body, traces):
    def loop(model, x):
        for layer in model.layers:
            x = layer(x, model.table)
        return x

    model = stack(body, loop)
    model.table = nn.Buffer(rows())
    assert check(model, rows()).count("tanh") == traces
