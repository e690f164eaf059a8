"""Ops that run their own kernels but need care: those with effects, and those that write."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._compat.ops.operators import OpOverload, is_operator, schema_of
from ...ir.plan import Argument, View, leaves
from ..draft import Decline
from ..op import Family, Op
from ..shapes import contiguous

lowers = Family()


def call_own_kernel(op: Op, args: tuple[Argument, ...], kwargs: dict[str, Argument]) -> Argument:
    """Calls an op's kernel on tensors with eager's strides, or contiguous ones if it asks."""
    if not is_operator(op.target) or torch.Tag.needs_contiguous_strides not in op.target.tags:
        return op.call("fallback", op.target, *args, **kwargs)
    parameters = schema_of(op.target).arguments
    written = {parameter.name for parameter in _written_parameters(op.target)}
    copied_back: list[tuple[View, View]] = []

    def prepared(name: str, value: Argument) -> Argument:
        if isinstance(value, list | tuple):
            return [prepared(name, item) for item in value]
        if not isinstance(value, View):
            return value
        given = contiguous(op, value)
        if given is not value and name in written:
            copied_back.append((value, given))
        return given

    result = op.call(
        "fallback",
        op.target,
        *[prepared(parameter.name, arg) for parameter, arg in zip(parameters, args)],
        **{name: prepared(name, value) for name, value in kwargs.items()},
    )
    for original, copy in copied_back:
        op.copy(original, copy)
    return result


def _call_inner(
    op: Op,
    target: OpOverload,
    examples: Sequence[object],
    args: tuple[Argument, ...],
    kwargs: dict[str, Argument],
) -> tuple[Argument, ...]:
    """Calls the op inside a wrapper, which spreads its results out and has None for no result."""
    count = len(schema_of(target).returns)
    inner = op.part(target, tuple(examples[:count]) if count > 1 else examples[0])
    result = call_own_kernel(inner, args, kwargs)
    inner.flush()
    return tuple(result) if count > 1 and isinstance(result, tuple) else (result,)


@lowers("higher_order::with_effects")
def with_effects(
    op: Op, token: Argument, target: object, *args: Argument, **kwargs: Argument
) -> Argument:
    """Calls an op that has effects. Calls keep their order, so the token just passes through."""
    if not is_operator(target):
        raise Decline
    return token, *_call_inner(op, target, op.example[1:], args, kwargs)


@lowers("prims::_make_token")
def make_token(op: Op) -> Argument:
    return op.output()


@lowers("prims::_sink_tokens")
def sink_tokens(op: Op, tokens: Argument) -> None:
    """Does nothing: ordered calls are kept whether or not anything uses their token."""


def _writable_copies(op: Op, tensors: Iterable[Argument]) -> list[View | None]:
    """Copies what an op will write.

    The scheduler drops a copy when nothing reads the old value again.
    """
    copies = []
    for x in tensors:
        if x is not None and not isinstance(x, View):
            raise Decline
        copies.append(x and op.copy(op.draft.temporary(x.dtype, x.device, x.sizes, x.strides), x))
    return copies


def _written_parameters(target: object) -> list[torch.Argument]:
    if not is_operator(target):
        raise Decline
    return [p for p in schema_of(target).arguments if p.alias_info and p.alias_info.is_write]


@lowers("higher_order::auto_functionalized")
def functionalized(op: Op, target: OpOverload, **kwargs: Argument) -> Argument:
    """Returns the op's results, then the new value of each argument that it writes."""
    names = [parameter.name for parameter in _written_parameters(target)]
    for name in names:
        given = kwargs.get(name)
        copies = _writable_copies(op, leaves(given))
        kwargs[name] = copies if isinstance(given, list | tuple) else copies[0]
    return *_call_inner(op, target, op.example, (), kwargs), *[kwargs[name] for name in names]


@lowers("higher_order::auto_functionalized_v2")
def functionalized_on_bases(
    op: Op, target: OpOverload, *, _all_bases: list[Argument], **kwargs: Any
) -> Argument:
    """Calls an op that writes to views of bases, on copies. Returns the new bases last."""
    parameters = _written_parameters(target)
    bases = _writable_copies(op, _all_bases)

    def view(prefix: str) -> View | None:
        position = kwargs.pop(f"{prefix}_base_index")
        kwargs.pop(f"{prefix}_alias", None)
        if position is None or (base := bases[position]) is None:
            return None
        if f"{prefix}_storage_offset" in kwargs:
            layout = [kwargs.pop(f"{prefix}_{key}") for key in ("size", "stride", "storage_offset")]
            start = op.draft.sizes.index(op.example[position - len(bases)].storage_offset())
            return base.restrided(layout[0], layout[1], layout[2] - start)
        if f"{prefix}_slice_dim" in kwargs:
            dim, start, end = (
                kwargs.pop(f"{prefix}_slice_{key}") for key in ("dim", "start", "end")
            )
            return base.narrowed(dim, start, end - start)
        return base

    for parameter in parameters:
        name = parameter.name
        if f"_{name}_length" not in kwargs:
            kwargs[name] = view(f"_{name}")
        elif (length := kwargs.pop(f"_{name}_length")) is None:
            kwargs[name] = None
        else:
            kwargs[name] = [view(f"_{name}_{at}") for at in range(length)]
    return *_call_inner(op, target, op.example, (), kwargs), *bases
