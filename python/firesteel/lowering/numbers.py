"""Python numbers that an op converts to a tensor's type."""

import math
from typing import Any

import torch

from .._core.index import Expr
from ..ir.dtypes import INTEGERS, compute_type
from ..ir.plan import View
from ..ir.value import Value
from .draft import Decline
from .loop import Loop
from .op import Op
from .shapes import require_ordered


def is_number(operand: Any) -> bool:
    """To ATen's products and quotients, a CPU tensor of one element is a number too."""
    return not isinstance(operand, View) or (operand.numel == 1 and operand.device.type == "cpu")


def read_factor(loop: Loop, operand: Any, dtype: torch.dtype) -> Value:
    """What a tensor is multiplied or divided by. A number is not rounded to a narrow float."""
    return loop.read(operand, compute_type(dtype) if is_number(operand) else dtype)


def require_fit(op: Op, number: Any, dtype: torch.dtype) -> None:
    """ATen raises on most fill values, factors and limits that overflow, so it gets those."""
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        if isinstance(number, int | float) and not limits.min <= number <= limits.max:
            raise Decline
        if isinstance(number, Expr) and dtype is not torch.int64:
            # A negative integer wraps into an unsigned type.
            require_ordered(op, (limits.min or -limits.max, number, limits.max))
    is_finite = isinstance(number, int | float) and math.isfinite(number)
    if dtype.is_floating_point and is_finite and abs(number) > torch.finfo(dtype).max:
        raise Decline
