"""Tracing a class's own `__getattribute__` once for each object and name.

A configuration class may run a hundred instructions for each attribute, and a model may ask it
the same for every layer.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch._dynamo import variables

from .effects import Effects, pending_effects
from .variables import Args, Translator, Variable

_MEMO = "_firesteel_attributes"


def remembered(tx: Translator, args: Args, trace: Callable[[], Variable]) -> Variable:
    """Give the last result, whose guards are in place, if nothing has been changed since."""
    key = _key_of(args)
    if key is None or not tx.output.is_root_tracer():
        return trace()
    memo: dict[Hashable, tuple[Effects, Variable]] = vars(tx.output).setdefault(_MEMO, {})
    before = pending_effects(tx, (), ())
    if key in memo and memo[key][0] == before:
        return memo[key][1]
    last_node = tx.output.graph._root.prev
    result = trace()
    is_pure = tx.output.graph._root.prev is last_node and pending_effects(tx, (), ()) == before
    if is_pure and _outlasts_the_call(result):
        memo[key] = before, result
    return result


def forget(tx: Translator) -> None:
    """Have the next reads traced, for the sake of someone who notes what they touch."""
    vars(tx.output).pop(_MEMO, None)


def _key_of(args: Args) -> Hashable | None:
    if len(args) != 2:
        return None
    owner, name = (
        x.unwrap() if issubclass(type(x), variables.VariableTracker) else x for x in args
    )
    is_outside = type(owner) is variables.UserDefinedObjectVariable and owner.source is not None
    is_named = issubclass(type(name), variables.ConstantVariable)
    return (id(owner.value), name.value) if is_outside and is_named else None


def _outlasts_the_call(result: Any) -> bool:
    """Whether it is a constant or an object from outside, and so not new at each call."""
    return result.source is not None or issubclass(type(result), variables.ConstantVariable)
