"""The fences around a graph that has streams, on graphs written as Dynamo writes them for a GPU."""

import pytest
import torch
from torch._dynamo import graph_bytecode_inputs as objects
from torch.fx import Graph, GraphModule

from firesteel.blocks.streams import compile_on_one_stream
from firesteel.errors import CompileError

CALLER, SIDE = range(2)


@pytest.fixture
def log(monkeypatch):
    entries = []

    class Stream:
        device = torch.device("cuda:0")

        def __init__(self, name):
            self.stream_id = name

        def wait_stream(self, other):
            entries.append(f"{self.stream_id} waits for {other.stream_id}")

        def record_event(self):
            entries.append(f"{self.stream_id} records")
            return len(entries)

        def synchronize(self):
            entries.append(f"the host waits for {self.stream_id}")

    streams = {CALLER: Stream("caller"), SIDE: Stream("side")}
    table = {number: lambda stream=stream: stream for number, stream in streams.items()}
    monkeypatch.setattr(objects, "index_to_external_object_weakref", table)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: streams[CALLER])
    return entries


def stream(graph, number):
    node = graph.call_function(objects.get_external_object_by_index, (number,))
    node.meta["example_value"] = torch.Stream("cpu")
    return node


def fenced(graph, log):
    module = GraphModule({}, graph)
    return compile_on_one_stream(module, lambda: lambda *x: log.append("work") or module(*x))


def test_waits_come_before_the_work_and_records_after_it(log):
    graph = Graph()
    x, caller, side = graph.placeholder("x"), stream(graph, CALLER), stream(graph, SIDE)
    graph.call_method("wait_stream", (side, caller))
    aside = graph.call_function(torch.neg, (x,))
    done = graph.call_method("record_event", (side,))
    total = graph.call_function(torch.add, (aside, 3))
    graph.call_method("synchronize", (side,))
    graph.output((total, done))
    result, event = fenced(graph, log)(torch.ones(()))
    assert log == [
        *("side waits for caller", "side records", "caller waits for side", "work"),
        *("side waits for caller", "side records", "the host waits for side"),
    ]
    assert (result.item(), event) == (2, 6)


def test_a_with_alone_is_fenced(log):
    graph = Graph()
    aside = graph.call_function(torch.neg, (graph.placeholder("x"),))
    aside.meta["custom"] = {"stream": SIDE}
    graph.output((aside,))
    fenced(graph, log)(torch.ones(()))
    assert log == ["caller waits for side", "work", "side waits for caller"]
    assert not aside.meta["custom"]


def test_a_result_that_an_op_reads_is_refused(log):
    graph = Graph()
    x, is_done = graph.placeholder("x"), graph.call_method("query", (stream(graph, SIDE),))
    graph.output((graph.call_function(torch.add, (x, is_done)),))
    with pytest.raises(CompileError, match="cannot keep the order of query"):
        fenced(graph, log)
