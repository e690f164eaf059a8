"""Where a block's outputs and saved tensors lie in memory."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat.examples import plain_tensors, storage_of
from ..graph.fake_update import FakeUpdater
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


def keep_promised_strides(graph: GraphModule, promised: Mapping[int, Any]) -> None:
    """Give the outputs at these positions the strides that Dynamo saw.

    A decomposition may lay its result out otherwise than the op it replaces. The caller expects
    eager's layout, and the next block has been compiled for it.
    """
    output = graph.graph.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    moved: dict[Node, Node] = {}
    updater = None
    for position, wanted in promised.items():
        node = results[position]
        if not isinstance(node, Node) or _is_as_promised(node.meta.get("val"), wanted):
            continue
        order = dense_order(wanted)
        if order is not None and node not in moved:
            updater = updater or FakeUpdater(graph)
            with graph.graph.inserting_before(output):
                moved[node] = copy_in_order(node, order)
        results[position] = moved.get(node, node)
    if updater:
        output.args = (tuple(results),)
        updater.update()
        graph.recompile()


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
