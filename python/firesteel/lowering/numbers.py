"""Python numbers that an op converts to a tensor's type."""

import math
from typing import Any

import torch

from .._core.index import Expr, proves_le
from ..ir.dtypes import INTEGERS, NARROW_FLOATS, compute_type
from ..ir.kernel import Failure
from ..ir.plan import Call, View
from ..ir.value import Value
from ..runtime.checks import require_range
from .draft import Decline, RuntimeScalar
from .loop import Loop
from .op import Op
from .shapes import require_ordered

# These take the number out of a 0-d tensor, where other ops would convert the tensor.
_UNWRAPPING = (torch.ops.aten.masked_fill.Tensor, torch.ops.aten.index_fill.int_Tensor)


def is_number(operand: Any) -> bool:
    """To ATen's products and quotients, a CPU tensor of one element is a number too."""
    return not isinstance(operand, View) or (operand.numel == 1 and operand.device.type == "cpu")


def read_factor(loop: Loop, operand: Any, dtype: torch.dtype) -> Value:
    """What a tensor is multiplied or divided by. A number is not rounded to a narrow float."""
    return loop.read(operand, compute_type(dtype) if is_number(operand) else dtype)


def require_fill(op: Op, number: Any, tensor: View) -> None:
    """On the CPU one narrow float overflows to infinity, as `where(mask, x, -1e9)` relies on."""
    if not (tensor.dtype in NARROW_FLOATS and is_number(tensor)):
        require_fit(op, number, tensor.dtype)


def require_fit(op: Op, number: Any, dtype: torch.dtype) -> None:
    """ATen raises on most fill values, factors and limits that overflow, so it gets those."""
    if isinstance(number, RuntimeScalar) or (isinstance(number, View) and op.target in _UNWRAPPING):
        _check_fit(op, number, dtype)
    if dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        if isinstance(number, int | float) and not limits.min <= number <= limits.max:
            raise Decline
        if isinstance(number, Expr) and dtype is not torch.int64:
            if limits.min == 0 and not proves_le(0, number):
                raise Decline  # Some ops wrap a negative integer into an unsigned type.
            require_ordered(op, (limits.min, number, limits.max))
    is_finite = isinstance(number, int | float) and math.isfinite(number)
    if dtype.is_floating_point and is_finite and abs(number) > torch.finfo(dtype).max:
        raise Decline


def _check_fit(op: Op, number: RuntimeScalar | View, dtype: torch.dtype) -> None:
    """For a number that is known only at run time."""
    given = number.dtype if isinstance(number, View) else torch.float64
    if torch.bool in (given, dtype):
        return
    (low, high), (lowest, highest) = _range(dtype), _range(given)
    if low <= lowest and highest <= high:
        return
    if isinstance(number, View) and number.device == op.device:
        loop = op.loop(())
        if low == 0 and not given.is_floating_point:
            low = -high  # A negative integer wraps into an unsigned type.
        x = loop.read(number, torch.float64 if given.is_floating_point else torch.int64)
        outside = (x < max(low, lowest)) | (x > min(high, highest))
        fits = ~outside | (abs(x) == math.inf) if dtype.is_floating_point else ~outside & (x == x)
        message = f"value cannot be converted to type {dtype} without overflow"
        loop.check(fits, Failure("RuntimeError", message))
        return
    value = op.item(number) if isinstance(number, View) else number
    if (value, dtype) not in op.draft.fitted:
        op.draft.fitted.add((value, dtype))
        op.emit(Call(require_range, (value, low, high, dtype), {}, None, "glue", "", pure=False))


def _range(dtype: torch.dtype) -> tuple[float, float]:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min, limits.max
