"""Running a node through its own kernel, and taking what that returns into the plan."""

from collections.abc import Iterator, Mapping

import torch
from torch.fx import Node

from .._compat.ops.operators import is_operator, operator_name, schema_of
from .._compat.tensors.examples import storage_of
from ..ir.plan import Argument, Call, CallKind, Ref, Results, View, leaves
from .draft import Draft


def call_for(
    draft: Draft,
    node: Node,
    example: object,
    kind: CallKind,
    target: object,
    args: tuple[Argument, ...],
    kwargs: Mapping[str, Argument],
) -> Argument:
    """Calls `target` on behalf of `node`. It returns something like `example`."""
    examples: dict[str, object] = {}
    results = _name_results(draft, example, examples)
    if "val" not in node.meta and node.users:
        results = draft.fresh_name("r")
    written = frozenset(_written_buffers(target, args, kwargs))
    if kind == "fallback" and not (is_operator(target) and schema_of(target).returns):
        # It runs for an effect that no schema need declare, such as freeing a tensor's memory.
        written |= (
            set(filter(None, map(buffer_name, leaves((args, kwargs))))) & draft.buffers.keys()
        )
    pure = not written and _is_pure(node)
    op = operator_name(target if is_operator(target) else node.target)
    draft.steps.append(Call(target, args, kwargs, results, kind, op, written, pure, (node.name,)))
    draft.learn_symbols(examples)
    if isinstance(node.meta.get("val"), torch.SymInt) and isinstance(results, str):
        draft.exact[node] = Ref(results)
    storages = _argument_storages(draft, node) if kind != "library" else {}

    def adopt(result: Results) -> Argument:
        if not isinstance(result, str):
            return result and tuple(map(adopt, result))
        value, storage = examples.get(result), None
        if isinstance(value, torch.Tensor):
            storage = _aliased_storage(draft, target, args) or storages.setdefault(
                storage_of(value) or result, result
            )
        return draft.adopt(result, value, "result", storage)

    return adopt(results)


def _name_results(draft: Draft, example: object, examples: dict[str, object]) -> Results:
    if example is None:
        return None
    if isinstance(example, list | tuple):
        return tuple([_name_results(draft, part, examples) for part in example])
    name = draft.fresh_name("b" if isinstance(example, torch.Tensor) else "r")
    examples[name] = example
    return name


def _is_pure(node: Node) -> bool:
    """Whether it may be dropped when unused, and run later than kernels that follow it."""
    target = node.target
    if not is_operator(target):
        return getattr(target, "__module__", None) in ("_operator", "math", "torch")
    return (
        target.namespace in ("aten", "prims")
        and bool(schema_of(target).returns)
        and not node.is_impure()
    )


def buffer_name(value: object) -> str | None:
    if isinstance(value, View):
        return value.buffer
    return value.name if isinstance(value, Ref) else None


def _written_buffers(
    target: object, args: tuple[Argument, ...], kwargs: Mapping[str, Argument]
) -> Iterator[str]:
    if not is_operator(target) or not schema_of(target).is_mutable:
        return
    for position, parameter in enumerate(schema_of(target).arguments):
        if parameter.alias_info is not None and parameter.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(parameter.name)
            yield from filter(None, map(buffer_name, leaves(given)))


def _aliased_storage(draft: Draft, target: object, args: tuple[Argument, ...]) -> str | None:
    """Returns the storage that a view op's result shares, by its schema."""
    if is_operator(target) and (target.is_view or target.__name__.startswith("_unsafe_view")):
        buffer = draft.buffers.get(buffer_name(args[0]) or "")
        return buffer.storage if buffer else None
    return None


def _argument_storages(draft: Draft, node: Node) -> dict[int | str, str]:
    """Returns the storage of each tensor argument, by the identity that fake tensors give it."""
    storages: dict[int | str, str] = {}
    for source in node.all_input_nodes:
        example = source.meta.get("val")
        buffer = draft.buffers.get(buffer_name(draft.values[source]) or "")
        if buffer and (identity := storage_of(example)):
            storages[identity] = buffer.storage
    return storages
