import functools

import pytest
import torch

import firesteel
from tests.reporting.models import Layer, Stack, line_of

with_torch = functools.partial(torch.compile, backend="firesteel")


def profiled(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [event.name for event in events if event.name.startswith(("fused_", "aten."))]


def notes(names, op):
    return [name.partition(" ")[2] for name in names if op in name.partition(" ")[0]]


def test_each_layer_has_its_own_name_forward_and_backward_cold_and_warm():
    model, x = Stack(3), torch.randn(4, 8, requires_grad=True)
    line = f"models.py:{line_of(Layer.forward, 'self.act')}"
    expected = [f"(layers.{depth}.act, {line})" for depth in (0, 1, 2)]
    expected += [f"(layers.{depth}.act, {line}, backward)" for depth in (2, 1, 0)]
    for compile, hits in (with_torch, 0), (with_torch, 1), (firesteel.compile, None):
        torch.compiler.reset()
        firesteel.reset()
        compiled = compile(model)
        loss = compiled(x).sum()
        assert firesteel.stats().unique_blocks == 1
        assert hits in (None, firesteel.stats().cache_hits)
        names = profiled(lambda compiled=compiled: compiled(x).sum().backward())
        assert notes(names, "tanh") == expected
        assert notes(names, "aten.mm")[0].startswith("(layers.0.up, ")
    # Its forward ran unwatched, so nothing says which layer each step is for.
    assert notes(profiled(loss.backward), "tanh") == [""] * 3


@pytest.mark.parametrize("reuse", [True, False])
def test_inference_names_layers_too(reuse):
    compiled, x = with_torch(Stack(3), options={"reuse_blocks": reuse}), torch.randn(4, 8)
    with torch.no_grad():
        compiled(x)
        found = notes(profiled(lambda: compiled(x)), "tanh")
    assert [note.split(",")[0] for note in found] == [f"(layers.{at}.act" for at in range(3)]


def test_a_cache_hit_reports_todays_lines():
    def old(x):
        return (x @ x).sin()

    def new(x):
        y = x @ x
        return y.sin()

    x = torch.randn(4, 4)
    with_torch(old)(x)
    firesteel.reset()
    compiled = with_torch(new)
    compiled(x)
    assert firesteel.stats().cache_hits == 1
    product = line_of(new, "@")
    assert profiled(lambda: compiled(x)) == [
        f"aten.mm.default (test_profiler.py:{product})",
        f"fused_sin_0 (test_profiler.py:{product + 1})",
    ]
