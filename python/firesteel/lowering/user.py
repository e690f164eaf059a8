"""Lowerings that users register: functions of torch ops, traced into the graph in an op's place."""

from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._compat.aot.retracing import retrace
from .._compat.ops.operators import operator_path
from ..ir.kernel import Index
from ..ir.plan import Argument, View, leaves
from ..user_code import extensions
from .decompositions import decompositions
from .op import Op


def registered_for(target: object) -> Callable[..., object] | None:
    """Finds the newest lowering for this overload, or else for its packet."""
    found = extensions.lowerings_of(operator_path(target) or ())
    return found[-1] if found else None


def traced(function: Callable[..., object], node: Node) -> GraphModule:
    """Traces the function of a node's arguments into a graph of its inputs, in their order."""
    sources = node.all_input_nodes

    def of_inputs(*inputs: torch.Tensor) -> list[object]:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(sources, inputs)).__getitem__)
        return list(leaves(function(*args, **kwargs)))

    return retrace(of_inputs, [source.meta["val"] for source in sources], decompositions())


def as_result(
    op: Op, values: Sequence[Argument], function: Callable[..., object]
) -> View | tuple[View, ...]:
    """Copies the function's values into fresh results that are laid out as in eager."""
    examples = list(op.example) if op.has_several else [op.example]
    wanted = [_describe(x.dtype, op.draft.sizes.indices(x.shape)) for x in examples]
    got = [_describe(v.dtype, v.sizes) if isinstance(v, View) else repr(v) for v in values]
    if got != wanted:
        code = getattr(function, "__code__", None)
        place = f" registered at {code.co_filename}:{code.co_firstlineno}" if code else ""
        raise ValueError(
            f"its lowering returned {', '.join(got)}, but the op gives {', '.join(wanted)}. "
            f"Fix the lowering{place}, or remove it to run this op through its own kernel."
        )
    tensors = [value for value in values if isinstance(value, View)]
    if not op.has_several:
        return op.copy(op.output(), tensors[0])
    return tuple([op.copy(op.output(at), value) for at, value in enumerate(tensors)])


def _describe(dtype: torch.dtype, sizes: Sequence[Index]) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(sizes)}"
