"""From the rows of a trace to the FX graph that the compiler takes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx
from torch.fx.node import Argument

from .._compat.tensors import dispatch
from . import nodes, scalars
from .layout import LazyLayout
from .shapes import Args, Kwargs, Results, infer, on_meta
from .trace import Tape

aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class _Term:
    node: fx.Node
    # For an op with several results, None and a list.
    layout: Any
    meta: Any


def build_graph(
    trace: Tape, rows: Sequence[int], results: Sequence[int]
) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """Build the graph, which takes the input rows in order, and an example of each input."""
    builder = _Builder()
    terms = {row: builder.input(trace.nodes[row]) for row in rows if row in trace.inputs}
    examples = [term.node.meta["val"] for term in terms.values()]
    for row in rows:
        if row not in terms:
            operands = [terms[operand] for operand in trace.wiring.operands(row)]
            terms[row] = builder.add(trace.nodes[row], operands)
    builder.graph.output(tuple(terms[row].node for row in results))
    return dispatch.GraphModuleWithoutCode(torch.nn.Module(), builder.graph), examples


class _Builder:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._mode = dispatch.FakeTensorMode(shape_env=dispatch.ShapeEnv())
        self._inferred: dict[str, Results] = {}
        self._origin = ""

    def input(self, node: nodes.Node) -> _Term:
        assert isinstance(node, nodes.Primitive)
        return self._term(self.graph.placeholder(f"input_{len(self.graph.nodes)}"), node.layout)

    def add(self, node: nodes.Node, operands: list[_Term]) -> _Term:
        if isinstance(node, nodes.OpNode):
            return self._add_op(node, operands)
        assert isinstance(node, nodes.Primitive)
        first, layout = operands[0], node.layout
        if isinstance(node, nodes.Item):
            item = self.graph.call_function(operator.getitem, (first.node, node.position))
            item.meta["val"] = first.node.meta["val"][node.position]
            return _Term(item, layout, first.meta[node.position])
        if isinstance(node, nodes.Cast):
            return self._cast(first, layout)
        args = (*operands, list(layout.shape), list(layout.strides), layout.offset)
        if isinstance(node, nodes.Window):
            return self._call(aten.as_strided.default, args, {}, Results((layout,), None, True))
        updated = Results((first.layout,), None, False)
        return self._call(aten.as_strided_scatter.default, args, {}, updated)

    def _add_op(self, node: nodes.OpNode, operands: list[_Term]) -> _Term:
        self._origin = node.origin
        remaining = iter(operands)
        converts = node.scalar is not None and node.op not in scalars.SELECTIONS
        dtype = node.scalar.layout.dtype if node.scalar else None

        def fill(value: object) -> object:
            if not isinstance(value, LazyLayout | nodes.Number):
                return value
            term = next(remaining)
            if converts and term.layout.dtype is not dtype:
                return self._emit(aten._to_copy.default, term, dtype=dtype)
            return term

        args = nodes.substitute(node.args, fill)
        kwargs = dict(zip(node.kwargs, nodes.substitute(tuple(node.kwargs.values()), fill)))
        if node.scalar is None:
            return self._call(node.op, args, kwargs, node.results)
        result = cast(_Term, scalars.FORMULAS[node.op](self._emit, *args, **kwargs))
        assert node.layout is not None
        is_new = all(result is not operand for operand in operands)
        return (
            result if is_new and result.layout is node.layout else self._cast(result, node.layout)
        )

    def _cast(self, source: _Term, layout: LazyLayout) -> _Term:
        results = Results((layout,), None, False)
        geometry = list(layout.shape), list(layout.strides)
        options = {"dtype": layout.dtype, "device": layout.device}
        empty = self._call(aten.empty_strided.default, geometry, options, results)
        return self._call(aten.copy.default, (empty, source), {}, results)

    def _emit(self, op: dispatch.OpOverload, *args: object, **kwargs: object) -> _Term:
        layouts = tuple(arg.layout if isinstance(arg, _Term) else arg for arg in args)
        key = repr((op, layouts, kwargs))
        if key not in self._inferred:
            self._inferred[key] = infer(op, layouts, kwargs)
        return self._call(op, args, kwargs, self._inferred[key])

    def _call(self, op: dispatch.OpOverload, args: Args, kwargs: Kwargs, results: Results) -> _Term:
        def unwrap(value: object) -> object:
            return value.node if isinstance(value, _Term) else value

        values = cast(tuple[Argument, ...], nodes.substitute((*args, *kwargs.values()), unwrap))
        keywords = dict(zip(kwargs, values[len(args) :]))
        node = self.graph.call_function(op, values[: len(args)], keywords)
        node.meta["stack_trace"] = self._origin
        base = cast(_Term, args[0]).meta if results.are_views else None
        if results.container is None:
            return self._term(node, results.values[0], base)
        metas = [_meta(x, base) if isinstance(x, LazyLayout) else None for x in results.values]
        node.meta["val"] = results.container(
            x if meta is None else dispatch.FakeTensor(self._mode, meta, x.device)
            for x, meta in zip(results.values, metas)
        )
        return _Term(node, None, metas)

    def _term(self, node: fx.Node, layout: LazyLayout, base: torch.Tensor | None = None) -> _Term:
        meta = _meta(layout, base)
        node.meta["val"] = dispatch.FakeTensor(self._mode, meta, layout.device)
        return _Term(node, layout, meta)


def _meta(layout: LazyLayout, base: torch.Tensor | None) -> torch.Tensor:
    """Make an example in its base's memory, since blocks are cut by who shares memory."""
    return on_meta(layout) if base is None else layout.over(base.untyped_storage())
