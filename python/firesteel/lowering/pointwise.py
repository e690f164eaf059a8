"""Turns a formula on elements into a lowering, with eager's broadcasting and type promotion."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch.fx.node import map_arg

from .._compat.operators import common_dtype, schema_of
from ..ir.plan import View
from ..ir.value import Value
from .numbers import require_fit
from .op import Family, Lowering, Op

Formula = Callable[..., Value | tuple[Value, ...]]
_Formula = TypeVar("_Formula", bound=Formula)

# The type that operands are converted to before the formula sees them:
#   "result"   the result's. Bools arrive as uint8, where sum is "or" and product is "and".
#   "bits"     the result's, bools too.
#   "common"   that of the operands together, for comparisons.
#   "truth"    bool.
Promotion = Literal["result", "bits", "common", "truth"]


def pointwise(
    family: Family, *names: str, promotion: Promotion = "result"
) -> Callable[[_Formula], _Formula]:
    """Tensor and Scalar arguments reach the formula as values; the others as they are."""

    def add(formula: _Formula) -> _Formula:
        family(*names)(as_lowering(formula, promotion))
        return formula

    return add


def as_lowering(formula: Formula, promotion: Promotion = "result") -> Lowering:
    def lowering(op: Op, *args: Any, **kwargs: Any) -> View | tuple[View, ...]:
        result = op.output(0 if op.has_several else None)
        dtype = _operand_type(op, promotion, result, args)
        parameters = schema_of(op.target).arguments
        is_operand = {p.name: str(p.type) in _OPERAND_TYPES for p in parameters}
        for name, given in (*zip(is_operand, args), *kwargs.items()):
            if is_operand[name] and name not in _WRAPPING:
                require_fit(op, given, dtype)
        loop = op.loop(result.sizes)

        def convert(name: str, given: Any) -> Any:
            if given is None or not is_operand[name]:
                return given
            # An op that computes in float32 sees a Python number in full; a comparison does not.
            value = loop.read(given, dtype)
            if promotion == "common":
                return value.rounded(dtype)
            return value.to(torch.uint8) if (promotion, dtype) == ("result", torch.bool) else value

        values = formula(
            *[convert(parameter.name, arg) for parameter, arg in zip(parameters, args)],
            **{name: convert(name, value) for name, value in kwargs.items()},
        )
        if isinstance(values, Value):
            return loop.write(values)
        return tuple([loop.write(value, position) for position, value in enumerate(values)])

    return lowering


_OPERAND_TYPES = frozenset({"Tensor", "Optional[Tensor]", "number", "Optional[number]"})
# A number in the place of one of these tensors wraps or rounds to fit.
_WRAPPING = frozenset({"self", "other"})


def _operand_type(op: Op, promotion: Promotion, result: View, args: tuple[Any, ...]) -> torch.dtype:
    if promotion == "truth":
        return torch.bool
    if promotion != "common":
        return result.dtype
    if all(isinstance(arg, View) and arg.dtype is args[0].dtype for arg in args):
        return args[0].dtype
    return compared_as(op)


def compared_as(op: Op) -> torch.dtype:
    """The type that eager converts the op's positional arguments to."""
    return common_dtype(*map_arg(op.node.args, lambda source: source.meta["val"]))
