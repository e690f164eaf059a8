"""Turns a formula on elements into a lowering, with eager's broadcasting and type promotion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from torch.fx.node import map_arg

from .._compat.ops.operators import common_dtype, schema_of
from ..ir.plan import Argument, View
from ..ir.value import Value
from .numbers import read_factor, require_fit
from .op import Family, Op

Formula = Callable[..., Value | tuple[Value, ...]]
_Formula = TypeVar("_Formula", bound=Formula)

# The type that operands are converted to before the formula sees them:
#   "result"   the result's. Bools arrive as uint8, where sum is "or" and product is "and".
#              Beside narrow floats, a Python number keeps the digits of a float32.
#   "rounded"  as "result", but numbers are rounded to the narrow float.
#   "sum"      "rounded" on the CPU, and "result" on a GPU.
#   "product"  as "result", with `other` read as a factor.
#   "bits"     the result's, bools too.
#   "common"   that of the operands together, for comparisons.
#   "truth"    bool.
Promotion = Literal["result", "rounded", "sum", "product", "bits", "common", "truth"]


def pointwise(
    family: Family, *names: str, promotion: Promotion = "result"
) -> Callable[[_Formula], _Formula]:
    """Files a formula as a lowering.

    Tensors and scalars reach it as values, the rest as they are.
    """

    def add(formula: _Formula) -> _Formula:
        family(*names)(PointwiseLowering(formula, promotion))
        return formula

    return add


@dataclass(frozen=True, slots=True)
class PointwiseLowering:
    """The lowering of a formula. It takes and gives tensors with any strides."""

    formula: Formula
    promotion: Promotion = "result"

    def __call__(self, op: Op, *args: Argument, **kwargs: Argument) -> Any:
        formula, promotion = self.formula, self.promotion
        result = op.output(0 if op.has_several else None)
        dtype = _operand_type(op, promotion, result, args)
        parameters = schema_of(op.target).arguments
        is_operand = {p.name: str(p.type) in _OPERAND_TYPES for p in parameters}
        for name, given in (*zip(is_operand, args), *kwargs.items()):
            if is_operand[name] and name not in _WRAPPING:
                require_fit(op, given, dtype)
        loop = op.loop(result.sizes)
        rounds = promotion in ("rounded", "common") or (promotion, op.device.type) == ("sum", "cpu")
        counts_bools = dtype is torch.bool and promotion not in ("bits", "common", "truth")

        def convert(name: str, given: Any) -> Value | Argument:
            if given is None or not is_operand[name]:
                return given
            is_factor = (promotion, name) == ("product", "other")
            value = read_factor(loop, given, dtype) if is_factor else loop.read(given, dtype)
            value = value.rounded(dtype) if rounds else value
            return value.to(torch.uint8) if counts_bools else value

        values = formula(
            *[convert(parameter.name, arg) for parameter, arg in zip(parameters, args)],
            **{name: convert(name, value) for name, value in kwargs.items()},
        )
        if isinstance(values, Value):
            return loop.write(values)
        return tuple([loop.write(value, position) for position, value in enumerate(values)])


_OPERAND_TYPES = frozenset({"Tensor", "Optional[Tensor]", "number", "Optional[number]"})
# A number in the place of one of these tensors wraps or rounds to fit.
_WRAPPING = frozenset({"self", "other"})


def _operand_type(
    op: Op, promotion: Promotion, result: View, args: tuple[Argument, ...]
) -> torch.dtype:
    if promotion == "truth":
        return torch.bool
    if promotion != "common":
        return result.dtype
    first, *others = (arg.dtype if isinstance(arg, View) else None for arg in args)
    return first if first and all(dtype is first for dtype in others) else compared_as(op)


def compared_as(op: Op) -> torch.dtype:
    """Returns the type that eager converts the op's positional arguments to."""
    return common_dtype(*map_arg(op.node.args, lambda source: source.meta["val"]))
