"""What may cross a cut, and what keeps a graph whole."""

import contextlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import firesteel
from firesteel.runtime.tensors import with_strides
from tests.blocks.layers import counts, inputs, layer, stack
from tests.support import compiled


def test_a_shared_value_gets_the_gradients_of_all_layers():
    def model(x, weights):
        table = x[:1].cos().expand_as(x)
        x = x.exp()
        for weight in weights:
            x = layer(x * table, weight)
        return x

    assert counts(model, inputs(grad=True)) == (5, 2)


def test_layers_before_a_detach_get_no_gradient():
    def model(x, weights):
        return layer(stack()(x, weights[:-1]).detach(), weights[-1])

    assert counts(model, inputs(5, grad=True)) == (1, 1)


def test_layers_whose_result_goes_unused_get_no_gradient():
    def model(x, weights):
        return stack()(x, weights).cos().shape[0] * x

    assert counts(model, inputs(grad=True)) == (1, 1)


def test_a_gradient_passes_through_an_update_whose_result_is_not_read():
    def step(x, weight):
        y = torch.ones(3, 4)
        y[1:] = layer(x, weight)[1:]
        return y * 2

    assert counts(stack(step), inputs(grad=True)) == (4, 1)


@pytest.mark.parametrize("grad", [False, True])
def test_each_layer_updates_its_own_cache(grad):
    def model(x, weights, caches, position):
        first_row = caches[0][0] * 0.5
        for weight, cache in zip(weights, caches):
            cache.index_copy_(0, position, x[:1].detach())
            x = layer(x + cache.sum(0) + first_row, weight)
        return x

    args = (*inputs(grad=grad), [torch.ones(5, 4) for _ in range(4)], torch.tensor([0]))
    # In training, the first layer stays with the read of its cache that comes before the update.
    assert counts(model, args) == ((4, 2) if grad else (5, 2))


def test_caches_that_share_memory_keep_the_graph_whole():
    def model(x, weights, caches):
        for weight, cache in zip(weights, caches):
            x = layer(x + cache.add_(1), weight)
        return x

    memory = torch.zeros(10)
    assert counts(model, (*inputs(), [memory[i : i + 4] for i in range(0, 8, 2)])) == (1, 1)


@pytest.mark.parametrize("grad, expected", [(False, (5, 2)), (True, (1, 1))])
def test_a_value_updated_by_every_layer_crosses_only_in_inference(grad, expected):
    def model(x, weights):
        x = x.neg()
        for weight in weights:
            x += layer(x * 1, weight)
        return x

    assert counts(model, inputs(grad=grad)) == expected


def test_a_view_and_its_base_do_not_cross_before_an_update():
    def model(x, weights):
        total = x.exp()
        row = total[0]
        for weight in weights:
            x = layer(x + row, weight)
            total.add_(x)
        return x, total

    assert counts(model, inputs()) == (1, 1)


def renormalize(table):
    return F.embedding(torch.arange(3), table, max_norm=0.5)


def observe(table):
    on, scale, zero = torch.ones(1, dtype=torch.long), torch.ones(1), torch.zeros(1).int()
    statistics = table[1, :1], table[1, 1:2], scale, zero
    return torch.fused_moving_avg_obs_fake_quant(table * 3, on, on, *statistics, 0.5, 0, 255, 0)


@pytest.mark.parametrize("update", [renormalize, observe])
def test_an_update_that_no_name_shows_reaches_a_view(update):
    def model(x, weights, table):
        row = table[1]
        return stack(lambda x, weight: layer(x + update(table) + row, weight))(x, weights)

    assert counts(model, (*inputs(), torch.ones(3, 4)), tolerance={"atol": 1e-4, "rtol": 0}) == (
        1,
        1,
    )


def test_a_value_is_reshaped_in_place_after_the_layers_have_read_it():
    def model(x, weights):
        shift = x.exp()
        y = stack(lambda x, weight: layer(x + shift, weight))(x, weights)
        return y.t() + shift.t_()

    assert counts(model, inputs()) == (1, 1)


def test_an_update_makes_an_input_require_a_gradient():
    def model(x, weights, total):
        return stack()(total.add_(x).sin(), weights)

    assert counts(model, (*inputs(grad=True), torch.ones(3, 4))) == (5, 2)


def test_as_strided_sees_the_whole_of_a_storage():
    def model(x, weights):
        corner = x.exp()[:1, :1]
        return stack()(x, weights) + corner.as_strided((3, 4), (4, 1))

    assert counts(model, inputs()) == (1, 1)


@pytest.mark.parametrize(
    "region",
    [torch.no_grad, lambda: torch.autocast("cpu", torch.bfloat16)],
    ids=["no_grad", "autocast"],
)
def test_layers_inside_a_region_are_reused(region):
    def model(x, weights):
        with region():
            y = stack()(x.exp(), weights)
        return (y @ weights[0]) * x

    args = inputs(grad=region is torch.no_grad)
    assert counts(model, args, tolerance={"atol": 5e-2, "rtol": 0}) == (6, 3)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("around_each", [True, False])
def test_each_piece_keeps_the_choice_of_attention_kernel(around_each):
    def kernel(is_on):
        return sdpa_kernel(SDPBackend.MATH) if is_on else contextlib.nullcontext()

    def model(x, weights):
        with kernel(not around_each):
            for weight in weights:
                x = layer(x, weight)[None, None]
                with kernel(around_each):
                    x = F.scaled_dot_product_attention(x, x, x)
                x = x[0, 0] * 2
        return x

    assert counts(model, inputs()) == (4, 1)
    assert not [op for op in firesteel.stats().library_ops if "attention" in op]
    assert torch.backends.cuda.flash_sdp_enabled()


def test_layers_inside_inference_mode_share_a_block():
    def model(x, weights):
        with torch.inference_mode():
            return stack()(x, weights)

    x, weights = inputs()
    ours = torch.compile(model, backend="firesteel")(x, weights)
    torch.testing.assert_close(ours, model(x, weights))
    assert not ours.requires_grad and torch.is_grad_enabled()
    assert (firesteel.stats().blocks, firesteel.stats().unique_blocks) == (4, 1)


def test_layers_under_vmap_are_not_cut():
    def model(x, weights):
        return stack()(torch.vmap(lambda row: stack()(row, weights))(x) * 2, weights)

    assert counts(model, inputs()) == (5, 2)


def test_subgraphs_are_compared_by_what_they_hold():
    def model(x, weights):
        for index, weight in enumerate(weights):
            step = (lambda x, w: layer(x, w).cos()) if index == 4 else layer
            x = checkpoint(step, x, weight, use_reentrant=False)
        return x

    assert counts(model, inputs(5, grad=True)) == (5, 2)


def test_inputs_constants_and_repeats_are_returned_as_they_are():
    def model(x, weights):
        y = stack()(x, weights)
        return y, y, x[0], y[1], weights[2].t()

    assert counts(model, inputs()) == (5, 2)


def test_a_value_is_freed_after_its_last_reader():
    seen, alive = [], []

    @torch.library.custom_op("test_blocks::watch", mutates_args=())
    def watch(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(ref() is not None for ref in seen))
        seen.append(weakref.ref(result := x.clone()))
        return result

    watch.register_fake(torch.empty_like)
    compiled(stack(lambda x, weight: watch(layer(x, weight))))(*inputs(6))
    assert firesteel.stats().blocks == 6
    assert len(alive) == 6 and max(alive) <= 1


@pytest.mark.parametrize("strides", [(1, 3), (4, 1), (16, 2), (0, 1)])
def test_a_value_is_given_the_strides_that_its_readers_expect(strides):
    tensor = torch.arange(4.0).repeat(3, 1)
    result = with_strides(tensor, strides)
    assert result.stride() == strides and torch.equal(result, tensor)
    assert (result is tensor) == (strides == tensor.stride())
