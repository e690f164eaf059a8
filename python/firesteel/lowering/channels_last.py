"""Chooses the stretches of a graph whose images lie channels-last, whatever tracing gave them.

oneDNN and cuDNN transpose each contiguous image that a convolution takes or gives. Images that are
joined by ops which work in any layout form a stretch. A stretch turns channels-last if that spares
more transposing than it costs at its edges, where other ops and the caller need the traced layout.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch.fx import Graph, Node

from .._compat.ops.operators import is_operator, schema_of
from .._compat.tensors.examples import example_size
from . import user
from .draft import Layouts, is_plain
from .images import CONTIGUOUS, is_for_cudnn, order_of
from .ops.convolution import CONVOLUTIONS, is_any_layout_quick, takes_any_layout
from .pointwise import PointwiseLowering
from .table import find_lowering, tensors_of

_UNTAGGED = frozenset(
    {
        *("_to_copy", "convert_element_type", "clone", "cat", "constant_pad_nd", "sum", "mean"),
        *("_native_batch_norm_legit_no_training", "_batch_norm_no_update"),
        *("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d"),
        *("upsample_nearest2d", "upsample_bilinear2d"),
        *("_native_batch_norm_legit", "_native_batch_norm_legit_functional"),
        "_batch_norm_with_update_functional",
        *("native_batch_norm", "native_batch_norm_backward", "batch_norm_backward"),
        *("max_pool2d_with_indices_backward", "avg_pool2d_backward"),
    }
)
# For each element, where a convolution's own transposing costs 1.
_AT_THE_CALLER = 1.25  # Above 1, so that a tie changes nothing.
_AT_ANOTHER_OP = 2.5  # It may be a reduction, which transposes lane by lane.
_AT_A_GPUS_EDGE = 0.75  # A kernel that is there anyway often does the transposing, in tiles.
_AT_A_QUICK_MATMUL = 0.125


def choose_layouts(graph: Graph, free_outputs: Collection[Node] = ()) -> Layouts:
    """Chooses what lies channels-last. The caller takes the `free_outputs` in any layout."""
    convolutions = {
        node
        for target in CONVOLUTIONS
        for node in graph.find_nodes(op="call_function", target=target)
    }
    if not convolutions:
        return Layouts()
    flexible = {node for node in graph.nodes if _is_flexible(node)}
    flexible |= {part for node in flexible for part in _parts(node)}
    stretches = _Stretches()
    gains: dict[Node, float] = defaultdict(float)
    for node in flexible:
        if node.target is operator.getitem:
            continue
        images = [image for image in _ports(node) if order_of(image.meta.get("val"))]
        is_quick = node in convolutions and is_any_layout_quick(node)
        for image in images:
            if node in convolutions:
                gains[image] += _size(image) * (_AT_A_QUICK_MATMUL if is_quick else 1)
            stretches.join(image, image if is_quick else images[0])
        if images:
            # An op that is indifferent follows its result.
            stretches.ops[node] = images[-1]

    totals: dict[Node, float] = defaultdict(float)
    for image in stretches.parents:
        cost = _edge_cost(image, flexible, image in free_outputs)
        totals[stretches.root(image)] += gains[image] - cost * _size(image)
    turned = {node for node, image in stretches.ops.items() if totals[stretches.root(image)] > 0}
    return Layouts(frozenset(flexible), frozenset(turned))


def turned_outputs(graph: Graph, outputs: Collection[Node]) -> list[Node]:
    """Picks the outputs that are made channels-last, if the caller takes any layout."""
    images = [x for x in outputs if order_of(x.meta.get("val")) == CONTIGUOUS]
    turned = choose_layouts(graph, images).channels_last if images else ()
    return [x for x in images if (x.args[0] if x.target is operator.getitem else x) in turned]


def _is_on_gpu(node: Node) -> bool:
    return all(is_for_cudnn(x) for x in tensors_of(node))


class _Stretches:
    def __init__(self) -> None:
        self.parents: dict[Node, Node] = {}
        self.ops: dict[Node, Node] = {}  # For each, an image of the stretch that it belongs to.

    def root(self, image: Node) -> Node:
        while (parent := self.parents.setdefault(image, image)) is not image:
            self.parents[image] = self.parents[parent]
            image = parent
        return image

    def join(self, a: Node, b: Node) -> None:
        self.parents[self.root(a)] = self.root(b)


def _is_flexible(node: Node) -> bool:
    """Whether its lowering takes and gives tensors with any strides, and shows them to nobody."""
    target = node.target
    if not is_operator(target) or target.namespace not in ("aten", "prims"):
        return False
    name = target.overloadpacket.__name__
    is_known = torch.Tag.pointwise in target.tags or name in _UNTAGGED
    is_known = is_known or isinstance(find_lowering(node), PointwiseLowering)
    return (
        (is_known or (target in CONVOLUTIONS and takes_any_layout(node)))
        and not (schema_of(target).is_mutable or target.is_view or node.kwargs.get("pin_memory"))
        and all(map(is_plain, tensors_of(node)))
        and len({x.device for x in tensors_of(node)}) == 1
        and (isinstance(node.meta.get("val"), torch.Tensor) or _parts(node) == list(node.users))
        and find_lowering(node) is not None
        and user.registered_for(target) is None
    )


def _parts(node: Node) -> list[Node]:
    return [part for part in node.users if part.target is operator.getitem]


def _ports(node: Node) -> Iterator[Node]:
    """Yields what a node takes and then gives, but for a convolution's weight and its gradient."""
    if node.target not in CONVOLUTIONS:
        yield from (*node.all_input_nodes, node, *_parts(node))
    elif isinstance(node.meta["val"], torch.Tensor):
        yield from (node.all_input_nodes[0], node)
    else:
        yield from (image for image in node.args[:2] if isinstance(image, Node))
        yield from (part for part in _parts(node) if part.args[1] == 0)


def _edge_cost(image: Node, flexible: set[Node], is_free_output: bool) -> float:
    outside = [
        node
        for node in (image, *image.users)
        if node not in flexible
        and not isinstance(node.meta.get("val"), torch.SymInt)
        and not (is_free_output and node.op == "output")
    ]
    if not outside or order_of(image.meta["val"]) != CONTIGUOUS:
        return 0
    if _is_on_gpu(image):
        return _AT_A_GPUS_EDGE
    return _AT_ANOTHER_OP if any(x.op == "call_function" for x in outside) else _AT_THE_CALLER


def _size(image: Node) -> int:
    return math.prod(map(example_size, image.meta["val"].shape))
