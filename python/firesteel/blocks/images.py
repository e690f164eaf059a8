"""Chooses, before any cut is made, the images that lie channels-last if they cross one.

Convolutions are quickest in that layout. A block takes and gives such an image through a copy,
which costs nothing, since the block keeps it channels-last on both sides of that.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from .._compat.dynamo import nodes
from .._compat.dynamo.fakes import channels_last_like
from .._compat.tensors.examples import example_of
from ..context.job import FROM_A_CUT
from .calls import call_name
from .flat import FlatGraph, storages_in, storages_of
from .layers import Template, call_layer, layer_call, layer_nodes

_CONVOLUTION = "conv2d"
_ORIGIN: tuple[str, ...] = ("stack_trace", "nn_module_stack")
# The calls that are as quick in any layout.
_INDIFFERENT = frozenset(
    f"{_CONVOLUTION} batch_norm add iadd mul imul cat mean dropout max_pool2d avg_pool2d "
    "adaptive_avg_pool2d relu relu6 leaky_relu gelu silu sigmoid hardtanh hardswish hardsigmoid "
    "tanh".split()
)


def turned_images(flat: FlatGraph) -> frozenset[int]:
    """Find the values that come from a convolution, and whose readers take any layout."""
    rows, first = flat.order.rows, len(flat.order.leaves)
    calls = layer_nodes(rows[0].graph) if rows else []
    templates = {x: _Convolved(x.graph.nodes) for x in {layer_call(n).template for n in calls}}
    if not any(call.name == _CONVOLUTION for call in flat.calls) and not any(templates.values()):
        return frozenset()
    # A copy would part these from the tensors that share their memory.
    shared = storages_of([*flat.order.leaf_examples, *(flat.examples[x] for x in flat.results)])
    last_writes = {storage: row for row, _, storages in flat.writes() for storage in storages}
    convolved = _Convolved(rows, templates)
    return frozenset(
        first + row
        for row, (node, example) in enumerate(zip(rows, flat.order.row_examples))
        if node in convolved
        and _is_worth_turning(example)
        and all(x not in shared and last_writes.get(x, -1) <= row for x in storages_in(example))
        and all(_takes_any_layout(reader, node) for reader in node.users)
    )


class _Convolved(set[Node]):
    """The nodes whose results have met only indifferent calls since a convolution."""

    def __init__(
        self, rows: Iterable[Node], templates: "dict[Template, _Convolved] | None" = None
    ) -> None:
        for node in rows:
            sources = node.all_input_nodes
            if sources and sources[0].target is call_layer and templates:
                template = layer_call(sources[0]).template
                results: Any = template.graph.output_node().args[0]
                is_convolved = results[node.args[1]] in templates[template]
            else:
                is_convolved = _is_indifferent(node) and (
                    call_name(node.target) == _CONVOLUTION or not self.isdisjoint(sources)
                )
            if is_convolved:
                self.add(node)


def _is_indifferent(node: Node) -> bool:
    return node.op.startswith("call") and call_name(node.target).strip("_") in _INDIFFERENT


def _is_worth_turning(example: Any) -> bool:
    if type(example) is not nodes.PlainExample or example.dim() != 4:
        return False
    return nodes.is_plainly_contiguous(example) and example.is_floating_point()


def _takes_any_layout(reader: Node, image: Node) -> bool:
    if reader.target is not call_layer:
        return _is_indifferent(reader)
    template = layer_call(reader).template
    inputs = template.graph.find_nodes(op="placeholder")[len(template.paths) :]
    own = [x for x, given in zip(inputs, reader.args[1:]) if given is image]
    return all(_is_indifferent(user) for x in own for user in x.users)


def turn(image: Node) -> Node:
    """Add a node for the image as it crosses a cut."""
    return _copy(image, to_channels_last, channels_last_like(example_of(image)))


def take_turned(placeholder: Node) -> Node:
    """Make an input channels-last, and add a node for it as it was traced."""
    traced = example_of(placeholder)
    placeholder.meta["example_value"] = channels_last_like(traced)
    node = _copy(placeholder, from_channels_last, traced)
    node.meta["custom"] = {FROM_A_CUT: True}
    return node


def _copy(image: Node, function: Any, example: torch.Tensor) -> Node:
    node = image.graph.call_function(function, (image,))
    node.meta = {key: image.meta[key] for key in _ORIGIN if key in image.meta}
    node.meta["example_value"] = example
    return node


def to_channels_last(image: torch.Tensor) -> torch.Tensor:
    return _Relaid.apply(image, torch.channels_last, torch.contiguous_format)


def from_channels_last(image: torch.Tensor) -> torch.Tensor:
    return _Relaid.apply(image, torch.contiguous_format, torch.channels_last)


class _Relaid(torch.autograd.Function):
    """Copies an image into one layout, and its gradient into another."""

    @staticmethod
    def forward(
        ctx: Any, image: torch.Tensor, there: torch.memory_format, back: torch.memory_format
    ) -> torch.Tensor:
        ctx.back = back
        return image.clone(memory_format=there)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient.contiguous(memory_format=ctx.back), None, None
