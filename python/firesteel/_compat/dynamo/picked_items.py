"""One trace for layers that each pick their own slot, as in `cache.layers[self.layer_idx]`.

After a graph break in its loop, each layer is a frame. Dynamo would fix the number, and trace the
frame again for every layer. Here the slot is guarded and fetched by the expression itself.
"""

import dataclasses
import functools
import operator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch._dynamo import guards, variables
from torch._dynamo.bytecode_transformation import create_binary_subscr
from torch._dynamo.source import AttrSource, get_local_source_name
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lazy import LazyConstantVariable
from torch._guards import ChainedSource, Source

from ..patches import Patch
from .reads import Reals
from .variables import Args, Kwargs, Traces, Translator, Variable

_STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclasses.dataclass(frozen=True)
class PickedItem(ChainedSource):
    index: Source

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.base)
        codegen(self.index)
        codegen.append_output(create_binary_subscr())

    @functools.cached_property
    def _name_template(self) -> str:
        return "{0}[" + self.index.name.replace("{", "{{").replace("}", "}}") + "]"


def guarding_picked_items() -> AbstractContextManager[object]:
    def manager_for(original: Any, builder: Any, source: Source) -> object:
        if type(source) is not PickedItem:
            return original(builder, source)
        known = builder._cached_guard_managers
        if source.name not in known:
            item = builder.get(source)
            known[source.name] = builder.guard_manager.root.lambda_manager(
                python_lambda=eval(f"lambda L: {source.name}", {**guards._get_closure_vars()}),
                source=source.name,
                example_value=item,
                guard_manager_enum=builder.get_guard_manager_type(source, item),
            )
        return known[source.name]

    return Patch.GUARD_MANAGER.around(manager_for)


def picking_items(compiler: object) -> list[AbstractContextManager[object]]:
    """Give the contexts in which `compiler`'s frame leaves such numbers open."""
    # The graph that each was picked for, the number, and the item.
    picks: list[tuple[object, Variable, object]] = []

    def builtin_call(
        original: Traces, self: Variable, tx: Translator, args: Args, kwargs: Kwargs
    ) -> Variable:
        is_pick = self.fn is operator.getitem and tx.output.compiler_fn is compiler
        if is_pick and len(args) == 2 and (item := _slot_picked(tx, *args)) is not None:
            slots, index = args
            guards.install_guard(index.source.make_guard(guards.GuardBuilder.TYPE_MATCH))
            picks.append((tx.output, index, item))
            return VariableBuilder(tx, PickedItem(slots.source, index.source))(item)
        return original(self, tx, args, kwargs)

    def end_graph(original: Any, output: Any, *args: object, **kwargs: object) -> object:
        # With another number, the slot might be an object that the trace took for another.
        met = output.side_effects.keepalive
        for graph, index, item in picks:
            if graph is output and any(type(x) is type(item) and x is not item for x in met):
                index.realize()
        return original(output, *args, **kwargs)

    return [Patch.BUILTIN_CALL.around(builtin_call), Patch.END_GRAPH.around(end_graph)]


def _slot_picked(tx: Translator, slots: Variable, index: Variable) -> object | None:
    """Find the plain object that a number of the frame's own layer picks from an unchanged list."""
    if type(index) is not LazyConstantVariable or index.is_realized():
        return None
    if index.peek_type() is not int or not isinstance(index.source, AttrSource):
        return None
    if get_local_source_name(index.source) is None or get_local_source_name(slots.source) is None:
        return None
    if type(slots.realize()) is not variables.ListVariable:
        return None
    if tx.output.side_effects.is_modified(slots.realize()):
        return None
    reals, number = Reals(tx), index.peek_value()
    holders, items = [*reals.along(index.source.base)], [*reals.along(slots.source)][-1]
    if not isinstance(holders[-1], nn.Module) or any(isinstance(x, _STACKS) for x in holders):
        return None
    if type(items) is not list or not 0 <= number < len(items):
        return None
    item = items[number]
    is_plain = hasattr(item, "__dict__") and not (callable(item) or isinstance(item, torch.Tensor))
    return item if is_plain else None
