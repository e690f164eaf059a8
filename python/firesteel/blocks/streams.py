"""Keeps the order that a graph's streams and events give, with all its kernels on one stream.

The kernels run on the caller's stream, after all that the graph's streams have been given or told
to wait for. Whatever those streams get later, or waits for the graph's events, comes after them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import Graph, GraphModule, Node

from .._compat.dynamo.streams import stream_numbered, stream_op, take_stream_of
from .._compat.tensors.examples import example_of
from ..errors import CompileError

Compiled = Callable[..., Sequence[Any]]


def compile_on_one_stream(gm: GraphModule, compile_graph: Callable[[], Compiled]) -> Compiled:
    """Takes streams and events out of the graph, compiles the rest, and fences that in."""
    if not torch.cuda.is_initialized():
        return compile_graph()
    graphs = [module.graph for module in gm.modules() if isinstance(module, GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes]
    ops = {node: op for node in nodes if (op := stream_op(node))}
    numbers = {number for node in nodes if (number := take_stream_of(node)) is not None}
    numbers.update(*[op.streams for op in ops.values()])
    if not ops and not numbers:
        return compile_graph()

    for node in ops:
        is_read = any(user not in ops and user.op != "output" for user in node.users)
        if node.graph is not gm.graph or is_read:
            _refuse(node, "it is inside a higher-order op, or its result goes to another op")
    work = [node for node in gm.graph.nodes if node.op.startswith("call") and node not in ops]
    for node, op in ops.items():
        if op.blocks_the_host and _orders_the_cpu(node, work):
            _refuse(node, "CPU tensors are used after it and copied to or from a GPU before it")
    control = [node for node, op in ops.items() if op.name != "record_stream"]
    lends_inputs = len(control) < len(ops)
    # What lies among the work runs on both sides of it: the waits count first, the records last.
    lookups = {node for node in control if not ops[node].name}
    early = [node for node in control if node in lookups or (work and node < work[-1])]
    late = [node for node in control if node in lookups or not work or node > work[0]]
    output = gm.graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    returned = {at: x for at, x in enumerate(results) if isinstance(x, Node) and x in ops}
    before, after = _function_of(early, {}), _function_of(late, returned)
    output.args = (tuple(None if at in returned else x for at, x in enumerate(results)),)
    for node in reversed(ops):
        gm.graph.erase_node(node)
    gm.recompile()
    return _fenced(compile_graph(), before, after, sorted(numbers), lends_inputs)


def _fenced(
    compiled: Compiled,
    before: Callable[[], object],
    after: Callable[[], Sequence[tuple[int, object]]],
    numbers: list[int],
    lends_inputs: bool,
) -> Compiled:
    def run_between_fences(*args: Any) -> Sequence[Any]:
        before()
        streams = map(stream_numbered, numbers)
        pairs = [(torch.accelerator.current_stream(side.device), side) for side in streams]
        pairs = [(own, side) for own, side in pairs if own.stream_id != side.stream_id]
        for own, side in pairs:
            own.wait_stream(side)
        results = list(compiled(*args))
        for own, side in pairs:
            side.wait_stream(own)
            # The allocator has to know of each stream that uses memory which is another's.
            _lend(results, side)
            _lend(args if lends_inputs else (), own)
        for at, value in after():
            results[at] = value
        return tuple(results)

    return run_between_fences


def _lend(values: Sequence[object], stream: torch.Stream) -> None:
    for x in values:
        if type(x) is torch.Tensor and x.device == stream.device and x.layout is torch.strided:
            x.record_stream(stream)


def _function_of(nodes: list[Node], returned: dict[int, Node]) -> Callable[[], Any]:
    """Runs the nodes, and those of the earlier ones whose results they need."""
    graph, copies = Graph(), dict[Node, Node]()

    def copy_of(node: Node) -> Node:
        if stream_op(node) is None:
            _refuse(node, "a stream or an event depends on its result")
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node in nodes:
        copy_of(node)
    graph.output(tuple((at, copy_of(node)) for at, node in returned.items()))
    return GraphModule({}, graph).forward


def _orders_the_cpu(wait: Node, work: list[Node]) -> bool:
    """Whether the wait may be what keeps the CPU off a tensor that is still being copied."""

    def devices(node: Node) -> set[str]:
        examples = map(example_of, (node, *node.all_input_nodes))
        return {x.device.type for x in examples if isinstance(x, torch.Tensor)}

    def may_not_block(node: Node) -> bool:
        return bool(node.kwargs.get("non_blocking")) or any(x is True for x in node.args)

    copies = any(len(devices(node)) > 1 and may_not_block(node) for node in work if node < wait)
    return copies and any("cpu" in devices(node) for node in work if node > wait)


def _refuse(node: Node, reason: str) -> NoReturn:
    from ..graph.provenance import origin_of  # A warm start loads no stage.

    raise CompileError(
        f"firesteel cannot keep the order of {node.name} among CUDA streams: {reason}.\n"
        f"  at {origin_of(node)}\n"
        "  Move it out of the compiled function, or put torch._dynamo.graph_break() after it."
    )
