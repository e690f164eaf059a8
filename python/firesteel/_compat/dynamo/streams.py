"""The nodes that Dynamo writes for CUDA's streams and events."""

from typing import NamedTuple, cast

import torch
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.fx import Node

from ..tensors.examples import example_of

_DEVICE_WAITS = (torch.cuda.synchronize, torch.accelerator.synchronize)
# Of each op in the `streams` namespace, the arguments that are numbers of streams.
_STREAM_ARGUMENTS = {
    **dict.fromkeys(("fork", "join", "wait_stream"), (0, 1)),
    **dict.fromkeys(("record_event", "wait_event", "record_stream"), (1,)),
    "synchronize_stream": (0,),
}


class StreamOp(NamedTuple):
    name: str  # Such as "wait_event". Empty for a node that only gives a stream or an event.
    streams: tuple[int, ...] = ()  # The numbers of those that it names.

    @property
    def blocks_the_host(self) -> bool:
        return self.name.startswith("synchronize")


def stream_op(node: Node) -> StreamOp | None:
    """What the node does with streams or events, if anything."""
    if node.op not in ("call_function", "call_method"):
        return None
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    example = example_of(node)
    if node.target is get_external_object_by_index and isinstance(example, torch.Stream):
        return StreamOp("", cast(tuple[int], node.args))
    if isinstance(node.target, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        if not str(node.target).startswith("streams."):
            return None
        name = name.partition(".")[0]
        numbers = [node.args[at] for at in _STREAM_ARGUMENTS.get(name, ())]
        return StreamOp(name, tuple([number for number in numbers if isinstance(number, int)]))
    if name in ("wait_stream", "wait_event", "record_event", "record_stream", "set_stream"):
        return StreamOp(name)
    if name in ("synchronize", "query") and (
        node.op == "call_method" or node.target in _DEVICE_WAITS
    ):
        return StreamOp(name)
    return StreamOp("") if isinstance(example, torch.Stream | torch.Event) else None


def stream_numbered(number: int) -> torch.Stream:
    """While a compiled frame runs: the stream that Dynamo has given this number."""
    return cast(torch.Stream, get_external_object_by_index(number))


def has_own_stream(node: Node) -> bool:
    return "stream" in (node.meta.get("custom") or ())


def take_stream_of(node: Node) -> int | None:
    """The number of the stream whose `with` the node was traced in. The node forgets it."""
    custom = node.meta.get("custom")
    if not custom or "stream" not in custom:
        return None
    node.meta["custom"] = {key: value for key, value in custom.items() if key != "stream"}
    return custom["stream"]
