"""Lowerings that users register: functions of torch ops, traced into the graph in an op's place."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._compat.aot.retracing import retrace
from .._compat.ops.operators import operator_path
from ..ir.plan import View, leaves
from ..user_code import extensions
from .op import Op


def registered_for(target: Any) -> Callable[..., Any] | None:
    """The newest for this overload, or else for its packet."""
    path = operator_path(target) or ()
    found = extensions.registered(("lowering", *path[:2])) + extensions.registered(
        ("lowering", *path)
    )
    return found[-1] if found else None


def traced(function: Callable[..., Any], node: Node, rewrites: Any) -> GraphModule:
    """A graph of the node's inputs, in their order, that computes the function of its arguments."""
    sources = node.all_input_nodes

    def of_inputs(*inputs: Any) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(sources, inputs)).__getitem__)
        return list(leaves(function(*args, **kwargs)))

    return retrace(of_inputs, [source.meta["val"] for source in sources], rewrites)


def as_result(op: Op, values: list[Any], function: Callable[..., Any]) -> Any:
    """The function's values as the op gives its own: fresh, and laid out as in eager."""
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
    if not op.has_several:
        return op.copy(op.output(), values[0])
    return tuple([op.copy(op.output(at), value) for at, value in enumerate(values)])


def _describe(dtype: torch.dtype, sizes: Any) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(sizes)}"
