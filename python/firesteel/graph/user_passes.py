"""Running the passes given to `firesteel.register_pass`, and checking what they leave."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .._compat.tensors.examples import storage_of
from .._compat.tensors.fake_ops import RestartAnalysis
from ..errors import CompileError
from ..pytree import tree_leaves
from .analysis import Analysis
from .metadata import same_type
from .strides import copy_in_order, copy_with_strides, dense_order, same_strides


def run_user_passes(
    gm: GraphModule,
    passes: Sequence[Callable[..., object]],
    role: str,
    is_called: Callable[[Node], bool] = lambda node: False,
) -> None:
    """Run the passes. After each, metadata is right and the graph's signature is as before."""
    analysis = Analysis(gm, role, is_called)
    inputs = gm.graph.find_nodes(op="placeholder")
    promised = [x.meta.get("val") if isinstance(x, Node) else x for x in _outputs(gm)]
    written = _written_inputs(gm)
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
            if _written_inputs(gm) != written:
                raise CompileError("it changed which of the graph's inputs are written to")
            _keep_outputs(gm, promised)
            analysis.update()
            _keep_aliasing(gm, promised, role)
            analysis.update()
        except RestartAnalysis:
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
    """Hold the outputs to the old ones, which the caller and later graphs are compiled for."""
    output, outputs = gm.graph.output_node(), _outputs(gm)
    if len(outputs) != len(promised):
        raise CompileError(f"the graph had {len(promised)} outputs, and now has {len(outputs)}")
    for position, (node, old) in enumerate(zip(outputs, promised)):
        if not isinstance(old, torch.Tensor):
            continue
        new: Any = node.meta.get("val") if isinstance(node, Node) else node
        if not same_type(old, new):
            raise CompileError(f"output {position} was {_show(old)}, and is now {_show(new)}")
        if old.layout == torch.strided and not same_strides(old, new):
            order = dense_order(old)
            if order is None:
                raise CompileError(
                    f"output {position} was a view with strides {old.stride()}, "
                    f"and now has {new.stride()}"
                )
            with gm.graph.inserting_before(output):
                outputs[position] = copy_in_order(node, order)
    _set_outputs(gm, outputs)


def _keep_aliasing(gm: GraphModule, promised: list[Any], role: str) -> None:
    """Have each output share memory with the same inputs and outputs as before."""
    inputs = {storage_of(x.meta.get("val")) for x in gm.graph.find_nodes(op="placeholder")}
    # What each storage has become, or None for a copy that is made here.
    successors: dict[int | None, int | None] = {storage: storage for storage in inputs}
    outputs = _outputs(gm)
    for position, (node, old) in enumerate(zip(outputs, promised)):
        if (was := storage_of(old)) is None:
            continue
        now = storage_of(node.meta["val"])
        if was not in successors and now not in successors.values():
            successors[was] = now
        elif successors.setdefault(was, None) != now:
            # In training, most outputs are saved tensors, and AOTAutograd remakes the user's views.
            if role == "inference" and _is_shared(was, inputs, promised):
                raise CompileError(f"output {position} no longer shares the memory that it did")
            if now in successors.values():
                with gm.graph.inserting_before(gm.graph.output_node()):
                    outputs[position] = copy_with_strides(node)
    _set_outputs(gm, outputs)


def _is_shared(storage: int, inputs: set[int | None], outputs: list[Any]) -> bool:
    return storage in inputs or [*map(storage_of, outputs)].count(storage) > 1


def _written_inputs(gm: GraphModule) -> set[Node]:
    writes = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {
        node.all_input_nodes[0] for node in writes if node.all_input_nodes[0].op == "placeholder"
    }


def _set_outputs(gm: GraphModule, outputs: list[Any]) -> None:
    output = gm.graph.output_node()
    nodes = (x for x in outputs if isinstance(x, Node))
    output.args = map_arg(output.args, lambda _: next(nodes))


def _show(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} on {value.device}"
