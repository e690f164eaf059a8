"""Sees an `ExportedProgram` as a function with example arguments and dynamic shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .._compat.tensors import symbols
from ..pytree import tree_flatten, tree_unflatten
from .contents import Varying
from .examples import ByArgument, Declared


class Unpacked(NamedTuple):
    function: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]
    dynamic_shapes: object


def unpack(
    program: ExportedProgram, args: Sequence[object], kwargs: Mapping[str, object]
) -> Unpacked:
    if not args and not kwargs:
        if program.example_inputs is None:
            raise TypeError("firesteel.save needs args, since this program has no example inputs.")
        args, kwargs = program.example_inputs
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    examples = [node.meta.get("val") for node, spec in inputs if spec.kind is InputKind.USER_INPUT]
    count = program.call_spec.in_spec.num_leaves
    _, exported_kwargs = program.call_spec.in_spec.unflatten([None] * count)
    if exported_kwargs.keys() == kwargs.keys():
        kwargs = {name: kwargs[name] for name in exported_kwargs}
    leaves, structure = tree_flatten((tuple(args), dict(kwargs)))
    if len(leaves) != count or exported_kwargs.keys() != kwargs.keys():
        raise TypeError("firesteel.save needs arguments like those that were exported.")

    def shape_of(example: object) -> object:
        if isinstance(example, torch.Tensor):
            return [*map(shape_of, example.shape)]
        return _declared(program, example) if isinstance(example, torch.SymInt) else None

    positional, named = tree_unflatten([*map(shape_of, examples)], structure)
    if any(str(node.target).startswith("wrap_with_") for node in program.graph.nodes):
        program = program.run_decompositions({})  # Dynamo cannot trace those with dynamic sizes.
    # Calling the module itself would run checks that Dynamo cannot trace.
    return Unpacked(program.module().forward, args, kwargs, ByArgument(positional, named))


def _declared(program: ExportedProgram, size: torch.SymInt) -> Declared | None:
    expression = symbols.expression(size)
    if expression.is_number:
        return None
    (symbol, *others) = expression.free_symbols
    offset, scale = expression.subs(symbol, 0), expression.coeff(symbol)
    if others or not (scale.is_Integer and scale > 0) or expression != scale * symbol + offset:
        return Declared(Varying(str(expression)), None, None, "dynamic")
    allowed = program.range_constraints.get(symbol)
    low, high = (
        int(end) if end is not None and end.is_finite and abs(end) < 1 << 62 else None
        for end in (allowed and allowed.lower, allowed and allowed.upper)
    )
    # Export says "from 2" of a size whose range nobody gave, and runs it at 1 too.
    low = None if (low, high) == (2, None) else low
    return Declared(Varying(symbol.name, int(scale), int(offset)), low, high, "auto")
