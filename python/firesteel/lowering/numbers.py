"""Python numbers that an op converts to a tensor's type."""

import math

import torch

from .._core.index import Expr, proves_le
from ..ir.dtypes import INTEGERS, NARROW_FLOATS, compute_type
from ..ir.kernel import Failure
from ..ir.plan import Argument, Call, View
from ..ir.value import Value
from ..runtime.checks import require_range
from .draft import Decline, RuntimeScalar, TensorOrScalar
from .loop import Loop
from .op import Op
from .shapes import require_ordered

# These take the number out of a 0-d tensor, where other ops would convert the tensor.
_UNWRAPPING = (torch.ops.aten.masked_fill.Tensor, torch.ops.aten.index_fill.int_Tensor)


def is_number(operand: TensorOrScalar) -> bool:
    """Whether ATen's products take it for a number, as they do a CPU tensor of one element."""
    return not isinstance(operand, View) or (operand.numel == 1 and operand.device.type == "cpu")


def read_factor(loop: Loop, operand: TensorOrScalar, dtype: torch.dtype) -> Value:
    """Reads what a tensor is multiplied or divided by.

    A number is not rounded to a narrow float.
    """
    return loop.read(operand, compute_type(dtype) if is_number(operand) else dtype)


def require_fill(op: Op, number: Argument, tensor: View) -> None:
    """Checks that a fill value fits.

    On the CPU one narrow float overflows to infinity, as `where(mask, x, -1e9)` relies on.
    """
    if not (tensor.dtype in NARROW_FLOATS and is_number(tensor)):
        require_fit(op, number, tensor.dtype)


def require_fit(op: Op, number: Argument, dtype: torch.dtype) -> None:
    """Leaves a fill value, a factor or a limit that overflows to ATen, which raises on most."""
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
    size = abs(number) if isinstance(number, int | float) else 0
    if dtype.is_floating_point and torch.finfo(dtype).max < size < math.inf:
        raise Decline


def _check_fit(op: Op, number: RuntimeScalar | View, dtype: torch.dtype) -> None:
    """Checks a number that is known only at run time."""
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
