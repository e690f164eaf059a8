"""Blocks whose sizes and floats change from call to call."""

import pytest
import torch

import firesteel
from tests.blocks.layers import counts, inputs, layer, stack
from tests.support import compiled


def with_symbolic_rows(*tensors):
    for tensor in tensors:
        torch._dynamo.mark_dynamic(tensor, 0)
    return tensors


def test_each_layer_has_a_cache_of_its_own_length():
    def model(x, weights, caches):
        grown = []
        for weight, cache in zip(weights, caches):
            grown.append(torch.cat([cache, x]))
            x = layer(x + grown[-1].sum(0) / grown[-1].shape[0], weight)
        return x, grown

    calls = [
        (*inputs(), with_symbolic_rows(*(torch.randn(length, 4) for length in lengths)))
        for lengths in [(5, 6, 7, 8), (9, 2, 2, 30)]
    ]
    assert counts(model, *calls, dynamic=None) == (4, 1)


@pytest.mark.parametrize("grad", [False, True])
def test_a_block_is_given_the_symbols_that_its_inputs_hide(grad):
    def model(x, other, weights):
        rows = x.shape[0]
        y = torch.cat([x, other, x])
        for weight in weights:
            y = layer(y, weight) * rows**-0.5
        return y[: rows + 1], rows * 2

    def call(rows, other_rows):
        x, weights = inputs(rows=rows, grad=grad)
        return (*with_symbolic_rows(x, torch.randn(other_rows, 4)), weights)

    assert counts(model, call(3, 5), call(7, 2), dynamic=None) == (6, 3)


def test_a_guard_added_for_one_instance_is_installed_for_all():
    @torch.compiler.allow_in_graph
    def shrink_if_long(cache):
        return cache.sum(0) * (0.5 if cache.shape[0] > 6 else 1.0)

    def model(x, weights, caches):
        for weight, cache in zip(weights, caches):
            x = layer(x + shrink_if_long(cache), weight)
        return x

    calls = [
        (*inputs(), with_symbolic_rows(*(torch.randn(length, 4) for length in lengths)))
        for lengths in [(2, 3, 5, 6), (2, 3, 9, 6)]
    ]
    counts(model, *calls, dynamic=None)
    assert firesteel.stats().graphs == 2


def test_sizes_that_depend_on_data_stay_inside_a_block():
    def step(x, weight):
        return layer(x, weight) + x[x > 0].sum() * 0.1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert counts(stack(step), inputs(), (-inputs()[0], inputs()[1])) == (4, 1)


def test_a_size_that_depends_on_data_does_not_cross_a_cut():
    def model(x, weights):
        return stack()(x[x[:, 0] > 0], weights)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert counts(model, inputs(rows=8)) == (1, 1)


def test_a_float_that_changes_compiles_no_more_than_twice():
    def model(x, weights, scale):
        for weight in weights:
            x = layer(x, weight) * scale
        return x

    counts(model, *((*inputs(), scale) for scale in (0.5, 0.6, 0.7, 0.8)), dynamic=None)
    stats = firesteel.stats()
    assert (stats.graphs, stats.blocks, stats.unique_blocks) == (2, 8, 2)


def test_floats_that_must_be_constants_cost_one_more_trace_in_all():
    traces = []

    def backend(gm, example_inputs):
        traces.append(gm)
        return torch._dynamo.lookup_backend("firesteel")(gm, example_inputs)

    def model(x, weights, slopes):
        for weight, slope in zip(weights, slopes):
            x = torch.nn.functional.softplus(layer(x, weight), slope)
        return x

    ours = torch.compile(model, backend=backend, dynamic=True, fullgraph=True)
    args = (*inputs(6), [float(text) for text in ["2", "2", "2", "3", "2", "2"]])
    torch.testing.assert_close(ours(*args), model(*args))
    assert len(traces) <= 2
    assert (firesteel.stats().blocks, firesteel.stats().unique_blocks) == (6, 2)


def test_static_and_symbolic_sizes_do_not_share_code():
    model = compiled(stack(), dynamic=None)
    for rows in (3, 5, 7):
        torch.testing.assert_close(model(*inputs(rows=rows)), stack()(*inputs(rows=rows)))
    assert (firesteel.stats().graphs, firesteel.stats().unique_blocks) == (2, 2)
