import gc
import inspect
import time

import pytest
import torch

import firesteel
from firesteel._compat.versions import check_torch_version
from firesteel.backend import backend
from firesteel.context.counters import Stats


def model(x):
    return (x @ x.t()).relu() + 1


def run(function=model, **keywords):
    x = torch.arange(6.0).view(2, 3)
    compiled = torch.compile(function, backend="firesteel", **keywords)
    torch.testing.assert_close(compiled(x), function(x))


def test_the_entry_point_is_the_backend():
    assert torch._dynamo.lookup_backend("firesteel") is backend


@pytest.mark.parametrize("mode", [None, *torch._inductor.list_mode_options()])
def test_every_mode_of_torch_is_accepted(mode):
    run(mode=mode)
    assert firesteel.stats().graphs == 1


@pytest.mark.skipif(
    "name" not in inspect.signature(torch.compile).parameters, reason="this torch has no names"
)
def test_a_named_region_is_accepted():
    run(name="region")
    assert firesteel.stats().graphs == 1


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"no option 'reuse'.*reuse_blocks"):
        run(options={"reuse": False})


def test_each_side_of_a_graph_break_is_a_graph():
    def broken(x):
        y = model(x)
        torch._dynamo.graph_break()
        return y * y

    run(broken)
    stats = firesteel.stats()
    assert (stats.graphs, stats.cache_misses, stats.cache_hits) == (2, 2, 0)
    assert sum(stats.library_ops.values()) == 1


def test_the_phases_add_up_to_the_time_in_the_backend_and_backward_adds_none(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(time, "perf_counter", lambda: float(next(ticks)))
    spans = []

    def timed(*args):
        start = time.perf_counter()
        compiled = backend(*args)
        spans.append(time.perf_counter() - start)
        return compiled

    x = torch.ones(2, 3, requires_grad=True)
    torch.compile(model, backend=timed)(x).sum().backward()
    seconds = firesteel.stats().seconds
    assert {"aot_autograd", "cache", "load"} <= seconds.keys()
    assert min(seconds.values()) > 0
    # The clock moves on each reading, and two readings are this test's.
    assert sum(seconds.values()) == spans[0] - 2


def test_torch_reset_drops_compiled_code_and_ours_the_counters_too():
    run()
    assert backend.session.blocks
    torch.compiler.reset()
    assert not backend.session.blocks and not backend.session.kernels
    assert firesteel.stats().graphs == 1
    firesteel.reset()
    assert firesteel.stats() == Stats()


def test_a_graph_that_did_not_come_from_dynamo():
    x = torch.arange(6.0).view(2, 3)
    graph = torch.fx.symbolic_trace(lambda x: (model(x),))
    torch.testing.assert_close(backend(graph, [x])(x)[0], model(x))


@pytest.mark.parametrize("version", ["2.11.0", "2.16.1+cu130", "2.16.0a0+git1234"])
def test_versions_in_range_pass(version):
    assert check_torch_version(version) is None


@pytest.mark.parametrize("version", ["2.9.1", "2.17.0.dev20270101", "3.12.0"])
def test_another_torch_is_refused_by_name(version):
    with pytest.raises(RuntimeError) as raised:
        check_torch_version(version)
    assert f"torch 2.11 to 2.16, and this is torch {version}" in str(raised.value)


@pytest.mark.parametrize("collecting", [True, False])
def test_the_garbage_collector_is_left_as_it_was(collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        firesteel.compile(torch.nn.Linear(2, 2))(torch.ones(2))
        assert gc.isenabled() == collecting
    finally:
        gc.enable()
