"""Walks an ATen graph and writes its plan."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._compat.ops.operators import TorchDynamoException, operator_name, operator_path
from .._compat.tensors.examples import storage_of
from ..context.options import Options
from ..errors import CompileError
from ..graph.provenance import origin_of
from ..ir.plan import Argument, Plan, Ref, View, leaves
from ..ir.target import Targets
from ..runtime import Program
from . import user
from .channels_last import choose_layouts
from .draft import Decline, Draft, is_plain
from .op import Op
from .ops.custom import call_own_kernel
from .table import find_lowering, tensors_of


def lower(
    gm: GraphModule,
    options: Options,
    targets: Targets,
    compile_subgraph: Callable[[GraphModule], Program],
) -> Plan:
    draft = Draft(options, targets, compile_subgraph)
    draft.inline = functools.partial(_lower_on, draft)
    draft.layouts = choose_layouts(gm.graph)
    inputs = _take_inputs(draft, gm.graph.find_nodes(op="placeholder"))
    return draft.finish(inputs, _lower_nodes(draft, gm, inside_users=False))


def _take_inputs(draft: Draft, placeholders: list[Node]) -> list[str]:
    examples = {f"arg{at}": node.meta.get("val") for at, node in enumerate(placeholders)}
    draft.learn_symbols(examples)
    storages: dict[int | None, str] = {}
    for node, (name, example) in zip(placeholders, examples.items()):
        identity = storage_of(example)
        storage = storages.setdefault(identity, name) if identity else name
        # A loop's body is traced with example numbers for the ones that it carries.
        is_number = isinstance(example, int | float)
        draft.values[node] = (
            Ref(name) if is_number else draft.adopt(name, example, "input", storage)
        )
        if isinstance(example, torch.SymInt):
            draft.exact[node] = Ref(name)
    return list(examples)


def _lower_on(draft: Draft, gm: GraphModule, values: Sequence[Argument]) -> tuple[Argument, ...]:
    draft.values.update(zip(gm.graph.find_nodes(op="placeholder"), values, strict=True))
    return _lower_nodes(draft, gm, inside_users=False)


def _lower_nodes(draft: Draft, gm: GraphModule, inside_users: bool) -> tuple[Argument, ...]:
    """Returns what the graph returns. A user's lowering may itself use the op that it replaces."""
    for node in gm.graph.nodes:
        try:
            if node.op == "get_attr":
                draft.values[node] = _take_constant(draft, gm, node)
            elif node.op not in ("placeholder", "output"):
                draft.values[node] = _lower_call(draft, node, inside_users)
        except (CompileError, TorchDynamoException):
            raise
        except Exception as error:
            raise CompileError(
                f"firesteel cannot compile {operator_name(node.target)}: {error}\n"
                f"  at {origin_of(node)}"
            ) from error
    (returned,) = _arguments(draft, gm.graph.output_node(), exact=False)[0]
    return tuple(returned) if isinstance(returned, list | tuple) else (returned,)


def _take_constant(draft: Draft, gm: GraphModule, node: Node) -> Argument:
    value = functools.reduce(getattr, str(node.target).split("."), gm)
    if isinstance(value, GraphModule):
        return value
    name = draft.fresh_name("constant")
    draft.constants[name] = value
    return draft.adopt(name, value, "constant")


def _lower_call(draft: Draft, node: Node, inside_users: bool) -> Argument:
    if node.op != "call_function":
        raise ValueError(f"a {node.op} node has no place in an ATen graph")
    args, kwargs = _arguments(draft, node, exact=False)
    match args if node.target is operator.getitem else ():
        case list() | tuple() as parts, int() | slice() as position:
            return parts[position]
        case dict() as named, name:
            return named[name]
    op = Op(draft, node)
    result: Argument
    function = None if inside_users else user.registered_for(node.target)
    if function and all(map(is_plain, tensors_of(node))):
        result = user.as_result(op, _inline(draft, node, function), function)
    else:
        result = _lower_built_in(op, args, kwargs)
    op.flush()
    return result


def _lower_built_in(op: Op, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Argument:
    if lowering := find_lowering(op.node):
        try:
            return _checked(op, lowering(op, *args, **kwargs))
        except Decline:
            op.abandon()  # What it has written so far is dead code.
    if operator_path(op.target) and tensors_of(op.node):
        _restore_strides(op.draft, op.node)
        args, kwargs = _arguments(op.draft, op.node, exact=False)
        return call_own_kernel(op, args, kwargs)
    args, kwargs = _arguments(op.draft, op.node, exact=True)
    return op.call("glue", op.target, *args, **kwargs)


def _inline(draft: Draft, node: Node, function: Callable[..., object]) -> list[Argument]:
    gm = user.traced(function, node)
    for placeholder, source in zip(gm.graph.find_nodes(op="placeholder"), node.all_input_nodes):
        draft.values[placeholder] = draft.values[source]
    for inner in gm.graph.nodes:
        inner.meta |= {key: node.meta[key] for key in _PROVENANCE if key in node.meta}
        inner.name = node.name  # Its kernels are reported as the op's.
    return list(_lower_nodes(draft, gm, inside_users=True))


_PROVENANCE = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack")


def _checked(op: Op, result: Argument) -> Argument:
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


def _restore_strides(draft: Draft, node: Node) -> None:
    """Copies the arguments that lie otherwise than traced. Later readers get the copies."""
    for source in node.all_input_nodes:
        if source in draft.layouts.flexible and isinstance(value := draft.values[source], View):
            strides = draft.sizes.indices(source.meta["val"].stride())
            if value.strides != strides:
                op = Op(draft, source)
                traced = draft.temporary(value.dtype, value.device, value.sizes, strides)
                draft.values[source] = op.copy(traced, value)
                op.flush()


def _arguments(
    draft: Draft, node: Node, exact: bool
) -> tuple[tuple[Argument, ...], dict[str, Argument]]:
    if node not in draft.layouts.flexible:
        _restore_strides(draft, node)

    def value_of(source: Node) -> Any:
        return (exact and draft.exact.get(source)) or draft.values[source]

    # torch's type for arguments does not have what stands for a node here.
    args: Any = map_arg(node.args, value_of)
    kwargs: Any = map_arg(node.kwargs, value_of)
    return tuple(args), dict(kwargs)
