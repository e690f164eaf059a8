"""Where a block's outputs and saved tensors lie in memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from .._compat.tensors.examples import base_of, plain_tensors, storage_of
from ..graph.fake_update import FakeUpdater
from ..graph.metadata import shares_storage
from ..graph.provenance import inherited_meta
from ..graph.strides import copy_in_order, dense_order, same_strides


def promised_outputs(module: torch.nn.Module) -> Sequence[Any]:
    """Dynamo's example of each output. Empty if ATen's outputs do not match them one to one."""
    if not isinstance(module, GraphModule):
        return ()
    (outputs,) = module.graph.output_node().args
    if not isinstance(outputs, (tuple, list)):
        return ()
    examples = [x.meta.get("example_value") if isinstance(x, Node) else x for x in outputs]
    has_subclass = any(len(plain_tensors(x)) > 1 for x in examples if isinstance(x, torch.Tensor))
    return () if has_subclass else examples


def keep_promised_strides(graph: GraphModule, promised: Mapping[int, Any], visible: int) -> None:
    """Give the outputs at these positions the strides that Dynamo saw.

    A decomposition may lay its result out otherwise than the op it replaces. The caller expects
    eager's layout, and the next block has been compiled for it. Those of the first `visible`
    outputs that share memory go on sharing it.
    """
    output = graph.graph.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    sharers: dict[int | None, dict[Node, Any]] = defaultdict(dict)
    for position, node in enumerate(results[:visible]):
        if isinstance(node, Node):
            wanted = sharers[storage_of(node.meta.get("val"))]
            wanted[node] = promised.get(position, wanted.get(node))
    mislaid = [
        wanted
        for wanted in sharers.values()
        if not all(_is_as_promised(node.meta.get("val"), x) for node, x in wanted.items())
    ]
    if not mislaid:
        return
    updater = FakeUpdater(graph)
    with graph.graph.inserting_before(output):
        moved = {node: copy for wanted in mislaid for node, copy in _move(wanted).items()}
    results[:visible] = [moved.get(x, x) if isinstance(x, Node) else x for x in results[:visible]]
    output.args = (tuple(results),)
    updater.update()
    graph.recompile()


def _move(wanted: Mapping[Node, Any]) -> dict[Node, Node]:
    """Copy a tensor that all of these are views of, in the order that gives each its strides."""
    chains = [_viewed_by(node) for node in wanted]
    examples = [x for x in wanted.values() if isinstance(x, torch.Tensor)]
    orders = [dense_order(x) for x in (*examples, *(base_of(x) for x in examples))]
    for base in (node for node in chains[0] if all(node in chain for chain in chains)):
        below = (node for chain in chains for node in reversed(chain[: chain.index(base)]))
        views = list(dict.fromkeys(below))
        for order in orders:
            if order is not None and _suits(base, order, views, wanted):
                return _views_of_a_copy(base, order, views)
    return {}


def _views_of_a_copy(base: Node, order: list[int], views: list[Node]) -> dict[Node, Node]:
    copies = {base: copy_in_order(base, order)}
    for view in views:
        copies[view] = base.graph.node_copy(view, lambda x: copies.get(x, x))
        copies[view].meta = inherited_meta(view)
    return copies


def _viewed_by(node: Node) -> list[Node]:
    """A node, the one that it is a view of, and so on while the views hold for any layout."""
    chain = [node]
    while node.args and isinstance(source := node.args[0], Node):
        if node.target is torch.ops.aten.as_strided.default or not shares_storage(node, source):
            break
        chain.append(node := source)
    return chain


def _suits(base: Node, order: list[int], views: list[Node], wanted: Mapping[Node, Any]) -> bool:
    value = base.meta["val"]
    if not isinstance(value, torch.Tensor) or value.dim() != len(order):
        return False
    dense = value.new_empty([value.shape[dim] for dim in order])
    values: dict[Node, Any] = {base: dense.permute([order.index(dim) for dim in range(len(order))])}
    for view in views:
        args, kwargs = map_arg((view.args, view.kwargs), lambda x: values.get(x, x.meta.get("val")))
        try:
            values[view] = view.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, ValueError):  # No such view of this layout exists.
            return False
    return all(_is_as_promised(values[node], x) for node, x in wanted.items())


def overwritable(graph: GraphModule, donated: Iterable[int]) -> frozenset[int]:
    """Those of the `donated` inputs that have their memory to themselves and clone as they are."""
    values = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    readers = Counter(storage_of(value) for value in values)
    return frozenset(
        position
        for position in donated
        if (storage := storage_of(value := values[position])) is not None
        and readers[storage] == 1
        and statically_known_true(value.storage_offset() == 0)
        and dense_order(value) is not None
    )


def _is_as_promised(actual: Any, wanted: Any) -> bool:
    if storage_of(actual) is None or storage_of(wanted) is None or actual.dim() != wanted.dim():
        return True
    return same_strides(actual, wanted) or dense_order(actual) == dense_order(wanted)
