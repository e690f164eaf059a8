"""Floating-point operations of matmuls, convolutions and attention, as `FlopCounterMode` counts.

Counts come from the shapes in the metadata. With symbolic sizes they are SymInts.
"""

import functools
import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    statically_known_true,
)
from torch.utils.flop_counter import flop_registry

from .._compat.aot.subgraph_calls import higher_order_name
from .._compat.tensors.fake_ops import TorchDispatchMode, fake_mode_of, faking
from ..pytree import tree_leaves

Count = int | torch.SymInt

# Where the query is among the arguments. torch 2.11 counts only some of these ops.
_ATTENTION = {"flex_attention": 0, "flex_attention_backward": 0}
_ATTENTION |= {"firesteel.attention": 0, "firesteel.attention_backward": 4} | {
    f"aten._scaled_dot_product_{kernel}{suffix}": position
    for kernel in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
    )
    for suffix, position in (("", 0), ("_backward", 1))
}
# Where a loop's list of tensors to step through is.
_LOOPS = {"map_impl": 1, "scan": 2}


class _Unknown(Exception):
    """There is arithmetic to count, but how much is not known before the graph runs."""


def node_flops(node: Node) -> Count | None:
    """Count a node's FLOPs. None without a formula, without metadata, or if data decides."""
    try:
        return _count(node)
    except _Unknown:
        return None


def graph_flops(gm: GraphModule) -> Count | None:
    """Sum the FLOPs of the ops that have a formula. None if the count of one is unknown."""
    try:
        return _total(gm)
    except _Unknown:
        return None


def _total(gm: GraphModule) -> Count:
    return sum(count for node in gm.graph.nodes if (count := _count(node)) is not None)


def _count(node: Node) -> Count | None:
    target = node.target
    has_formula = _has_formula(target)
    if higher_order_name(target) and not has_formula:
        return _count_subgraphs(node)
    if not has_formula and not _is_composite(target):
        return None
    args, kwargs = map_arg((node.args, node.kwargs), _value)
    mode = fake_mode_of(tree_leaves((args, kwargs)))
    try:
        with faking(mode), mode.shape_env.suppress_guards() if mode.shape_env else nullcontext():
            if has_formula:
                return _apply_formula(target, args, kwargs, _value(node))
            with _Counter() as counter:
                target(*args, **kwargs)  # type: ignore[operator]
            return sum(counter.counts) if counter.counts else None
    except GuardOnDataDependentSymNode:
        raise _Unknown from None


def _value(node: Node) -> Any:
    if "val" in node.meta:
        return node.meta["val"]
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(node.graph.owning_module)
    raise _Unknown


def _family(target: object) -> Any:
    return getattr(target, "overloadpacket", target)


def _name(target: object) -> str:
    return higher_order_name(target) or str(_family(target))


def _has_formula(target: object) -> bool:
    return _family(target) in flop_registry or _name(target) in _ATTENTION


def _is_composite(target: Any) -> bool:
    """Tell whether the op is made of others, as `linear` is. Only a pass adds such a one."""
    composite = torch.DispatchKey.CompositeImplicitAutograd
    return hasattr(target, "overloadpacket") and target.has_kernel_for_dispatch_key(composite)


def _apply_formula(target: object, args: Sequence[Any], kwargs: Any, result: object) -> Count:
    name = _name(target)
    if name not in _ATTENTION:
        return flop_registry[_family(target)](*args, **kwargs, out_val=result)
    query, key, value = args[_ATTENTION[name] :][:3]
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    if name.endswith("_backward"):  # the scores again, and two products for each forward one
        return 2 * scores * (3 * query.shape[-1] + 2 * value.shape[-1])
    return 2 * scores * (query.shape[-1] + value.shape[-1])


def _count_subgraphs(node: Node) -> Count | None:
    attributes = [_value(x) for x in node.all_input_nodes if x.op == "get_attr"]
    totals = [_total(gm) for gm in attributes if isinstance(gm, GraphModule)]
    if all(statically_known_true(total == 0) for total in totals):
        return None
    name = higher_order_name(node.target)
    if name == "invoke_subgraph":
        return totals[0]
    if name in ("cond", "switch"):
        return functools.reduce(torch.sym_max, totals)
    if name in _LOOPS:
        stepped: Any = node.args[_LOOPS[name]]
        return totals[0] * _value(stepped[0]).shape[0]
    raise _Unknown


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: list[Count] = []

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _has_formula(op) and _is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs)
        if _has_formula(op):
            self.counts.append(_apply_formula(op, args, kwargs, result))
        return result
