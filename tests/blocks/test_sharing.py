"""Blocks shared between graphs, and between processes through their keys."""

import os

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import firesteel
from firesteel import aot, driver
from firesteel.blocks.describe import LOCAL, Describer
from firesteel.context.options import Options
from firesteel.context.session import Session
from tests.blocks.layers import counts, inputs, layer, stack


def test_a_deeper_model_finds_all_its_blocks_on_disk():
    def model(x, weights):
        caches = [torch.zeros(0, 4) for _ in weights]
        x, grown = x.exp(), []
        for weight, cache in zip(weights, caches):
            grown.append(torch.cat([cache, x]))
            x = layer(x, weight)
        return x.sum(), grown

    assert counts(model, inputs(4)) == (6, 3)
    assert counts(model, inputs(7)) == (9, 3)
    assert (firesteel.stats().cache_hits, firesteel.stats().cache_misses) == (3, 0)


def test_graphs_split_by_a_break_share_their_blocks():
    def model(x, weights):
        x = stack()(x, weights[:4])
        torch._dynamo.graph_break()
        return stack()(x, weights[4:])

    args = inputs(9)
    torch.testing.assert_close(torch.compile(model, backend="firesteel")(*args), model(*args))
    stats = firesteel.stats()
    assert (stats.graphs, stats.blocks, stats.unique_blocks) == (2, 9, 1)


def test_a_function_of_the_users_is_reused_within_a_graph_and_no_further():
    factor = [2.0]

    @torch.compiler.allow_in_graph
    def scale(x):
        return x * factor[0]

    for factor[0] in (2.0, 0.5):
        model = stack(lambda x, weight: scale(layer(x, weight)))
        ours = torch.compile(model, backend="firesteel", dynamic=False)
        args = inputs(4 + int(factor[0]))
        torch.testing.assert_close(ours(*args), model(*args))
    stats = firesteel.stats()
    assert (stats.blocks, stats.unique_blocks, stats.cache_hits) == (10, 2, 0)


def test_a_graph_of_aten_ops_from_outside_dynamo():
    def model(x, *weights):
        for index, weight in enumerate(weights):
            x = layer(x, weight) + torch.tensor([1.0, 2.0, 3.0, index])
        return (x,)

    x, weights = inputs()
    gm = make_fx(model, tracing_mode="fake")(x, *weights)
    examples = [node.meta["val"] for node in gm.graph.find_nodes(op="placeholder")]
    session = Session()
    run, _ = driver.compile_call(gm, examples, Options(), session)
    torch.testing.assert_close(run(x, *weights), model(x, *weights))
    stats = session.recorder.snapshot()
    assert (stats.blocks, stats.unique_blocks) == (4, 1)


@pytest.fixture
def key_of(monkeypatch):
    """The key of a function's graph, which is not compiled."""

    def key_of(fn, *args, dynamic=False):
        keys = []

        def start_block(gm, example_inputs, key, *_):
            keys.append(key)
            return aot.ready(aot.CompiledBlock(gm, None, (), None))

        torch.compiler.reset()
        monkeypatch.setattr(aot, "start_block", start_block)
        torch.compile(fn, backend="firesteel", fullgraph=True, dynamic=dynamic)(*args)
        (key,) = keys
        return key

    return key_of


def test_a_key_ignores_names_and_notices_all_else(key_of):
    x, y = torch.ones(4, 4), torch.ones(4, 4)

    def subtract(a, b):
        return a.sin() - b

    assert key_of(subtract, x, y) == key_of(lambda p, q: p.sin() - q, y, x)
    sized = key_of(subtract, x, y, dynamic=True)
    assert sized == key_of(lambda p, q: p.sin() - q, x.repeat(2, 2), y.repeat(2, 2), dynamic=True)
    keys = [
        sized,
        key_of(subtract, x, y),
        key_of(subtract, x, x[:]),
        key_of(subtract, x, y.t()),
        key_of(subtract, x, y.double()),
        key_of(subtract, x, torch.ones(5, 4)[1:]),
        key_of(subtract, x, y.clone().requires_grad_()),
        key_of(lambda a, b: -a.sin() - b, x, y),
        key_of(lambda a, b: (lambda s: b - s)(a.sin()), x, y),
        key_of(lambda a, b: (s := a.sin(), s - b), x, y),
        key_of(lambda a, b: a.add_(b), x.clone(), y.clone().requires_grad_()),
        key_of(lambda a, b: a.add_(b), x.clone().requires_grad_() * 1, y.clone().requires_grad_()),
        key_of(lambda a: torch.cond(a.sum() > 0, torch.sin, torch.cos, (a,)), x),
        key_of(lambda a: torch.cond(a.sum() > 0, torch.sin, torch.tan, (a,)), x),
    ]
    assert None not in keys and len(set(keys)) == len(keys)


def test_a_key_holds_the_range_of_a_symbol(key_of):
    def marked(**bounds):
        torch._dynamo.mark_dynamic(x := torch.ones(8), 0, **bounds)
        return key_of(lambda x: x.sin(), x, dynamic=None)

    assert marked(min=4, max=16) == marked(min=4, max=16) != marked(min=4, max=17)


def test_a_custom_op_is_keyed_by_what_tracing_runs_of_it(key_of):
    @torch.library.custom_op("test_blocks::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    keys = []
    for fake in (torch.empty_like, lambda x: x.new_empty(2), torch.empty_like):
        double.register_fake(fake)
        torch.compiler.reset()
        keys.append(key_of(lambda x: double(x), torch.ones(2)))
    assert None not in keys and keys[0] == keys[2] != keys[1]
    double.register_fake(lambda x: x.new_empty(int(os.environ.get("SIZE", 2))))
    torch.compiler.reset()
    assert key_of(lambda x: double(x), torch.ones(2)) is None


def test_constants_read_differently_unless_they_behave_the_same():
    values = [1, 1.0, True, "1", 1j, 0.0, -0.0, (1,), [1], (1, 1), ((1,), 1), slice(1), None, "_"]
    values += [
        10**5000,
        torch.float32,
        torch.device("cpu"),
        "cpu",
        LOCAL,
        torch.ops.aten.add.Tensor,
    ]
    texts = [Describer()(value) for value in values]
    assert len(set(texts)) == len(values)
    assert not any(LOCAL in text or "0x7f" in text for text in texts)
    assert Describer()(float("nan")) == Describer()(float("nan"))
    assert LOCAL in Describer()([object()]) and LOCAL in Describer()(layer)
