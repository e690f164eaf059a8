"""Which inputs of a graph are a model's weights."""

from collections.abc import Collection

from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._subclasses.fake_tensor import unset_fake_temporarily as outside_tracing
from torch.fx import Graph, Node

__all__ = ["outside_tracing"]

# In the `meta` of an input that stands for one of another graph: what `is_weight` says of that.
WEIGHT = "firesteel_weight"


def is_weight(node: Node) -> bool:
    """Whether a Dynamo input is a parameter or a buffer."""
    argument = node.meta.get("grapharg")
    if argument is None or not argument.is_tensor:
        return node.meta.get(WEIGHT, False)
    table = getattr(getattr(argument.source, "base", None), "member", None)
    is_parameter = getattr(node.meta["example_value"], "_is_param", False)
    return is_parameter or table in ("_parameters", "_buffers")


def traced_positions(graph: Graph, given: Collection[int]) -> frozenset[int]:
    """Where these inputs are in AOTAutograd's graph, less those that it merged or took apart."""
    origins = [node.meta.get("desc") for node in graph.find_nodes(op="placeholder")]
    return frozenset(
        position
        for position, origin in enumerate(origins)
        if type(origin) is PlainAOTInput and origin.idx in given
    )
