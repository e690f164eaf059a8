"""Python numbers that an op converts to a tensor's type."""

import math
from typing import Any

import torch

from .._core.index import Expr
from ..ir.dtypes import INTEGERS
from .draft import Decline
from .op import Op
from .shapes import require_ordered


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
