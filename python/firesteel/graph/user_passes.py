"""Running the passes given to `firesteel.register_pass`, and checking what they leave."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..errors import CompileError
from ..pytree import tree_leaves
from .analysis import Analysis
from .metadata import same_sizes, same_type

aten = torch.ops.aten


def run_user_passes(
    gm: GraphModule,
    passes: Sequence[Callable[..., object]],
    role: str,
    is_called: Callable[[Node], bool] = lambda node: False,
) -> None:
    """After each pass the metadata is right, and the graph takes and returns what it did before."""
    analysis = Analysis(gm, role, is_called)
    inputs = gm.graph.find_nodes(op="placeholder")
    promised = [x.meta.get("val") if isinstance(x, Node) else x for x in _outputs(gm)]
    for user_pass in passes:
        graph = gm.graph
        try:
            returned = user_pass(gm, analysis)
            if gm.graph is not graph or (isinstance(returned, GraphModule) and returned is not gm):
                raise CompileError("it made a new graph. A pass edits the one it is given")
            if graph.find_nodes(op="placeholder") != inputs:
                raise CompileError("it changed the graph's inputs")
            graph.lint()
            if waiting := analysis.update():
                raise CompileError(f"it left the node {waiting[0].name} without metadata")
            _keep_outputs(gm, promised)
            analysis.update()
        except torch._dynamo.exc.RestartAnalysis:
            raise
        except Exception as error:
            reason = error if isinstance(error, CompileError) else repr(error)
            raise CompileError(
                f"The pass {_describe(user_pass)} failed on the {role} graph: {reason}\n"
                "  Fix the pass, or remove it with the handle that register_pass returned."
            ) from error
    gm.recompile()


def _describe(user_pass: Callable[..., object]) -> str:
    code = getattr(user_pass, "__code__", None)
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})" if code else repr(user_pass)


def _outputs(gm: GraphModule) -> list[Any]:
    return tree_leaves(gm.graph.output_node().args)


def _keep_outputs(gm: GraphModule, promised: list[Any]) -> None:
    """The caller, the next block and the backward graph are compiled for the old outputs."""
    outputs = _outputs(gm)
    if len(outputs) != len(promised):
        raise CompileError(f"the graph had {len(promised)} outputs, and now has {len(outputs)}")
    for position, (node, old) in enumerate(zip(outputs, promised)):
        if not isinstance(old, torch.Tensor):
            continue
        new = node.meta.get("val") if isinstance(node, Node) else node
        if not same_type(old, new):
            raise CompileError(f"output {position} was {_show(old)}, and is now {_show(new)}")
        if old.layout == torch.strided and not same_sizes(_steps(old), _steps(new)):
            order = _dense_order(old)
            if order is None:
                raise CompileError(
                    f"output {position} was a view with strides {old.stride()}, "
                    f"and now has {new.stride()}"  # type: ignore[union-attr]
                )
            outputs[position] = _copy_in_order(node, order)
    output = gm.graph.output_node()
    nodes = (x for x in outputs if isinstance(x, Node))
    output.args = map_arg(output.args, lambda _: next(nodes))


def _show(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device}"


def _long_dims(tensor: torch.Tensor) -> list[int]:
    """The dims whose strides matter."""
    if statically_known_true(tensor.numel() == 0):
        return []
    return [dim for dim, size in enumerate(tensor.shape) if not statically_known_true(size == 1)]


def _steps(tensor: Any) -> list[Any]:
    return [tensor.stride(dim) for dim in _long_dims(tensor)]


def _dense_order(tensor: torch.Tensor) -> list[int] | None:
    """All dims, outermost first, if the elements certainly fill a range once."""
    left, step = _long_dims(tensor), 1
    order: list[int] = []
    while left:
        dim = next((d for d in left if statically_known_true(tensor.stride(d) == step)), None)
        if dim is None:
            return None
        left.remove(dim)
        order.insert(0, dim)
        step *= tensor.shape[dim]
    return [dim for dim in range(tensor.dim()) if dim not in order] + order


def _copy_in_order(node: Node, order: list[int]) -> Node:
    graph = node.graph
    with graph.inserting_before(graph.output_node()):
        node = graph.call_function(aten.permute.default, (node, order))
        contiguous: dict[str, Any] = {"memory_format": torch.contiguous_format}
        node = graph.call_function(aten.clone.default, (node,), contiguous)
        back = [order.index(dim) for dim in range(len(order))]
        return graph.call_function(aten.permute.default, (node, back))
