"""Branches, loops and nested regions. Each body is compiled once, as a program of its own."""

from collections.abc import Callable, Mapping, Sequence

from torch.fx import GraphModule

from ..._core.index import proves_le
from ...ir.plan import Argument, View
from ...runtime import control
from ..draft import Decline
from ..op import Family, Op

lowers = Family()


def _run(op: Op, function: Callable[..., object], *args: Argument, **options: Argument) -> Argument:
    if options.get("mutated_arg_indices"):
        raise Decline

    def compiled(arg: Argument) -> Argument:
        if isinstance(arg, list | tuple):
            return [compiled(item) for item in arg]
        return op.draft.program_of(arg) if isinstance(arg, GraphModule) else arg

    return op.call("glue", function, *map(compiled, args))


for _name, _function in {
    "cond": control.cond,
    "switch": control.switch,
    "while_loop": control.while_loop,
    "while_loop_stack_output": control.while_loop_history,
}.items():
    lowers(f"higher_order::{_name}")(
        lambda op, *args, function=_function, **options: _run(op, function, *args, **options)
    )


def _require_steps(sequences: Sequence[Argument]) -> None:
    """Decline a loop that may have no step, and so no result to take the shape of."""
    if not sequences or not all(
        isinstance(x, View) and proves_le(1, x.sizes[0]) for x in sequences
    ):
        raise Decline


@lowers("higher_order::scan")
def scan(
    op: Op,
    body: GraphModule,
    start: Argument,
    xs: Sequence[Argument],
    captured: Argument,
    **options: Argument,
) -> Argument:
    _require_steps(xs)
    return _run(op, control.scan, body, start, xs, captured, **options)


@lowers("higher_order::map_impl")
def map_rows(
    op: Op, body: GraphModule, xs: Sequence[Argument], captured: Argument, **options: Argument
) -> Argument:
    _require_steps(xs)
    return _run(op, control.map_rows, body, xs, captured, **options)


@lowers("higher_order::associative_scan")
def associative_scan(
    op: Op, combine: GraphModule, xs: Sequence[Argument], captured: Argument
) -> Argument:
    _require_steps(xs)
    return _run(op, control.associative_scan, combine, xs, captured)


@lowers("higher_order::invoke_subgraph")
def nested_region(op: Op, body: GraphModule, identifier: Argument, *operands: Argument) -> Argument:
    return _run(op, control.invoke, body, *operands)


@lowers(
    *(f"higher_order::{name}" for name in ("invoke_quant", "invoke_quant_packed", "foreach_map"))
)
def marked_region(op: Op, body: GraphModule, *operands: Argument, **marks: Argument) -> Argument:
    return _run(op, control.invoke, body, *operands)


@lowers("higher_order::hints_wrapper")
def hinted_region(
    op: Op,
    body: GraphModule,
    args: Sequence[Argument],
    kwargs: Mapping[str, Argument],
    hints: Argument,
) -> Argument:
    return _run(op, control.invoke, body, *args, *kwargs.values())


@lowers("higher_order::control_deps")
def ordered_region(op: Op, after: Argument, body: GraphModule, *operands: Argument) -> Argument:
    """Call a body with what it must follow as an argument, which orders it like any other use."""
    program = op.draft.program_of(body)
    return op.call("glue", control.invoke_after, after, program, not op.has_several, *operands)
