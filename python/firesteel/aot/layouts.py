"""Where a block's outputs and saved tensors lie in memory."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._compat.examples import example_size, plain_tensors, storage_of
from ..graph.fake_update import FakeUpdater

aten = torch.ops.aten

_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "original_aten")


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
        if not isinstance(node, Node) or _same_strides(node.meta.get("val"), wanted):
            continue
        order = _dense_order(wanted)
        if order is not None and node not in moved:
            updater = updater or FakeUpdater(graph)
            with graph.graph.inserting_before(output):
                moved[node] = _copy_in_order(node, order)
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
        and _dense_order(value) is not None
    )


def copy_with_strides(node: Node) -> Node:
    """Insert a copy of `node` that has the same strides, gaps included. It has no metadata."""
    if _dense_order(node.meta["val"]) is None:
        return call_on(aten.copy.default, node, node)
    return call_on(aten.clone.default, node)


def _same_strides(actual: Any, wanted: Any) -> bool:
    if storage_of(actual) is None or storage_of(wanted) is None or actual.dim() != wanted.dim():
        return True
    return all(
        statically_known_true(size <= 1) or statically_known_true(have == want)
        for size, have, want in zip(actual.shape, actual.stride(), wanted.stride())
    ) or _dense_order(actual) == _dense_order(wanted)


def _dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The dims longer than 1, outermost first, if the elements certainly fill a range once."""
    dims = [dim for dim, size in enumerate(tensor.shape) if not statically_known_true(size <= 1)]
    order = sorted(dims, key=lambda dim: -example_size(tensor.stride(dim)))
    expected: Any = 1
    for dim in reversed(order):
        if not statically_known_true(tensor.stride(dim) == expected):
            return None
        expected *= tensor.shape[dim]
    return order


def _copy_in_order(node: Node, order: list[int]) -> Node:
    dims = range(node.meta["val"].dim())
    order = [dim for dim in dims if dim not in order] + order
    permuted = call_on(aten.permute.default, node, order)
    copied = call_on(aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return call_on(aten.permute.default, copied, [order.index(dim) for dim in dims])


def call_on(op: Any, source: Node, *args: Any, **kwargs: Any) -> Node:
    """Insert a call that comes from the same line as its first argument. It has no metadata."""
    result = source.graph.call_function(op, (source, *args), kwargs)
    result.meta = {key: source.meta[key] for key in _PROVENANCE if key in source.meta}
    return result
