"""Walks an ATen graph and writes its plan."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._compat.operators import (
    TorchDynamoException,
    is_operator,
    operator_name,
    operator_path,
    schema_of,
    storage_id,
)
from ..errors import CompileError
from ..graph.provenance import origin_of
from ..ir.plan import Plan, Ref, View, leaves
from ..options import Options
from ..runtime import Program
from .calls import call_node
from .draft import Decline, Draft, is_plain
from .op import Lowering, Op
from .ops import ANY_TENSORS, PLAIN_TENSORS


def lower(
    gm: GraphModule, options: Options, compile_subgraph: Callable[[GraphModule], Program]
) -> Plan:
    draft = Draft(options, compile_subgraph)
    inputs = _take_inputs(draft, gm.graph.find_nodes(op="placeholder"))
    for node in gm.graph.nodes:
        try:
            if node.op == "get_attr":
                draft.values[node] = _take_constant(draft, gm, node)
            elif node.op not in ("placeholder", "output"):
                draft.values[node] = _lower_call(draft, node)
        except (CompileError, TorchDynamoException):
            raise
        except Exception as error:
            raise CompileError(
                f"firesteel cannot compile {operator_name(node.target)}: {error}\n"
                f"  at {origin_of(node)}"
            ) from error
    (returned,) = _arguments(draft, gm.graph.output_node(), exact=False)[0]
    return draft.finish(inputs, tuple(returned))


def _take_inputs(draft: Draft, placeholders: list[Node]) -> list[str]:
    examples = {f"arg{at}": node.meta.get("val") for at, node in enumerate(placeholders)}
    draft.learn_symbols(examples)
    storages: dict[int | None, str] = {}
    for node, (name, example) in zip(placeholders, examples.items()):
        identity = storage_id(example) if isinstance(example, torch.Tensor) else None
        storage = storages.setdefault(identity, name) if identity else name
        draft.values[node] = draft.adopt(name, example, "input", storage)
        if isinstance(example, torch.SymInt):
            draft.exact[node] = Ref(name)
    return list(examples)


def _take_constant(draft: Draft, gm: GraphModule, node: Node) -> Any:
    value = functools.reduce(getattr, str(node.target).split("."), gm)
    if isinstance(value, GraphModule):
        return value
    name = draft.fresh_name("constant")
    draft.constants[name] = value
    return draft.adopt(name, value, "constant")


def _lower_call(draft: Draft, node: Node) -> Any:
    if node.op != "call_function":
        raise ValueError(f"a {node.op} node has no place in an ATen graph")
    args, kwargs = _arguments(draft, node, exact=False)
    if node.target is operator.getitem and isinstance(args[0], list | tuple):
        return args[0][args[1]]
    if lowering := _find_lowering(node):
        op = Op(draft, node)
        try:
            return _run_lowering(lowering, op, args, kwargs)
        except Decline:
            pass  # What it wrote so far is dead code.
    if operator_path(node.target) and _tensors(node):
        return call_node(draft, node, "fallback", node.target, args, kwargs)
    return call_node(draft, node, "glue", node.target, *_arguments(draft, node, exact=True))


def _run_lowering(lowering: Lowering, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = lowering(op, *args, **kwargs)
    op.flush()
    for got, example in zip(leaves(result), leaves(op.example)):
        if isinstance(got, View) and isinstance(example, torch.Tensor):
            sizes = op.draft.sizes.indices(example.shape)
            differs = any(a != b for a, b in zip(got.sizes, sizes) if type(a) is type(b) is int)
            if got.dtype is not example.dtype or got.rank != len(sizes) or differs:
                raise ValueError(
                    f"its lowering returned {got.dtype}{list(got.sizes)}, "
                    f"but the op gives {example.dtype}{list(sizes)}"
                )
    return result


def _arguments(draft: Draft, node: Node, exact: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def value_of(source: Node) -> Any:
        return (exact and draft.exact.get(source)) or draft.values[source]

    return tuple(map_arg(node.args, value_of)), dict(map_arg(node.kwargs, value_of))


def _find_lowering(node: Node) -> Lowering | None:
    path = operator_path(node.target)
    if path is None:
        return None
    packet = f"{path[0]}::{path[1]}"
    names = [f"{packet}.{path[-1]}"]
    # A packet's lowering is not for its overloads that write to an `out` argument.
    if not (is_operator(node.target) and any(a.is_out for a in schema_of(node.target).arguments)):
        names.append(packet)
    for name in names:
        if name in ANY_TENSORS:
            return ANY_TENSORS[name]
        if name in PLAIN_TENSORS:
            return PLAIN_TENSORS[name] if all(map(is_plain, _tensors(node))) else None
    return None


def _tensors(node: Node) -> list[torch.Tensor]:
    examples = [source.meta.get("val") for source in (node, *node.all_input_nodes)]
    return [example for example in leaves(examples) if isinstance(example, torch.Tensor)]
