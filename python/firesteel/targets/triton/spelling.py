"""Triton's words for the IR's types, constants and scalar ops.

Only Triton's builtins are used. Its library functions, such as `tl.sum`, are fixed at import to
run either compiled or interpreted, and `tl.max` drops NaN.
"""

import math
import re
from collections.abc import Sequence

import torch

from ...ir.dtypes import FLOATS, Number
from ...ir.kernel import Failure

TYPES = {
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    torch.int8: "tl.int8",
    torch.int16: "tl.int16",
    torch.int32: "tl.int32",
    torch.int64: "tl.int64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.bfloat16",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
}

# In a template, {0} to {2} are the operands, and {top} is the number of the highest bit.
_ANY = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "abs": "tl.abs({0})",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
}
_WHOLE = _ANY | {
    "neg": "-{0}",
    "minimum": "tl.minimum({0}, {1})",
    "maximum": "tl.maximum({0}, {1})",
    "quot": "_quot({0}, {1})",
    "rem": "{0} - _quot({0}, {1}) * {1}",
    "bit_and": "{0} & {1}",
    "bit_or": "{0} | {1}",
    "bit_xor": "{0} ^ {1}",
    "bit_not": "~{0}",
    "shl": "{0} << ({1} & {top})",
    "shr": "{0} >> ({1} & {top})",
    "mulhi": "tl.umulhi({0}.to(tl.uint32), {1}.to(tl.uint32)).to(tl.int32)",
}
# These are the functions that eager's CUDA kernels call. `tl.exp` and its kin are approximate.
_UNARY_IN_LIBDEVICE = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "rsqrt", "floor", "ceil", "trunc"),
)
_BINARY_IN_LIBDEVICE = ("pow", "atan2", "hypot", "nextafter", "copysign")
_DOUBLE = _ANY | {
    "neg": "{0} * -1.0",  # Triton 3.6 negates by subtracting from zero, which loses -0.
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "rem": "libdevice.fmod({0}, {1})",
    "round": "libdevice.rint({0})",
    "logaddexp": "_logaddexp({0}, {1})",
    **{name: f"libdevice.{name}({{0}})" for name in _UNARY_IN_LIBDEVICE},
    **{name: f"libdevice.{name}({{0}}, {{1}})" for name in _BINARY_IN_LIBDEVICE},
}


def _approximate(instruction: str, operand: str) -> str:
    text = f"{instruction}.approx.ftz.f32 $0, $1;"
    return f'tl.inline_asm_elementwise("{text}", "=f,f", [{operand}], tl.float32, True, 1)'


# In float32, `/` and `tl.sqrt` are approximate too.
_SINGLE = _DOUBLE | {
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    # These never leave this target. They are off by an ulp or two. All but one flush denormals.
    "quick_div": "{0} / {1}",
    "quick_exp": _approximate("ex2", "{0} * 1.4426950408889634"),
    "quick_exp2": _approximate("ex2", "{0}"),
    "quick_reciprocal": _approximate("rcp", "{0}"),
}

# Each comes after those that it calls.
_HELPERS = {
    # By magnitudes: the lowest value over -1 is then defined, and Triton's analysis of `//`,
    # which takes a run of consecutive dividends to be positive, is given no run to look at.
    "_quot(a, b)": """
    unsigned: tl.constexpr = tl.uint64 if a.dtype == tl.int64 else tl.uint32
    signed: tl.constexpr = tl.int64 if a.dtype == tl.int64 else tl.int32
    divisor = tl.where(b == 0, 1, tl.abs(b.to(signed))).to(unsigned)
    size = (tl.abs(a.to(signed)).to(unsigned) // divisor).to(signed)
    return tl.where(b == 0, 0, tl.where((a < 0) != (b < 0), -size, size)).to(a.dtype)""",
    "_floordiv(a, b)": """
    truncated = _quot(a, b)
    return truncated - ((truncated * b != a) & ((a < 0) != (b < 0))).to(a.dtype)""",
    "_logaddexp(a, b)": """
    gap = tl.where(a == b, 0.0, tl.abs(a - b))
    return tl.maximum(a, b, tl.PropagateNan.ALL) + libdevice.log1p(libdevice.exp(-gap))""",
}


def pointer_type(dtype: torch.dtype) -> str:
    """Spells the type of a pointer. Bools are bytes in memory."""
    name = TYPES[torch.uint8 if dtype is torch.bool else dtype].removeprefix("tl.")
    for long, short in (("uint", "u"), ("int", "i"), ("bfloat", "bf"), ("float", "fp")):
        name = name.replace(long, short)
    return f"*{name}"


def spell_op(op: str, dtype: torch.dtype, operands: Sequence[str]) -> str:
    """Spells a row of `OPS`. `dtype` is that of the operands, which are names."""
    table = {torch.float32: _SINGLE, torch.float64: _DOUBLE}.get(dtype, _WHOLE)
    return table[op].format(*operands, top=8 * dtype.itemsize - 1)


def spell_quickly(op: str, dtype: torch.dtype, operand: str) -> str:
    """Spells `exp` or `reciprocal`, where the last bits of a float32 cannot show."""
    if dtype is torch.float32:
        return spell_op(f"quick_{op}", dtype, [f"({operand})"])
    return spell_op("exp", dtype, [operand]) if op == "exp" else f"1 / ({operand})"


def spell_number(number: Number, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> str:
    if dtype in FLOATS and number == 0 and math.copysign(1, number) < 0:
        # Triton 3.6 makes every zero positive.
        bits = 8 * dtype.itemsize
        return (
            f"tl.full({shape}, {-(1 << bits - 1)}, tl.int{bits}).to({TYPES[dtype]}, bitcast=True)"
        )
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({shape}, {text}, {TYPES[dtype]})"


def spell_cast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if source is target:
        return value
    if target is torch.bool:
        return f"{value} != 0"
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        value += ".to(tl.int32)"  # So that, as in eager, it wraps rather than saturates.
    return f"{value}.to({TYPES[target]})"


def spell_bitcast(value: str, source: torch.dtype, target: torch.dtype) -> str:
    if torch.bool in (source, target):
        return spell_cast(value, source, target)
    return f"{value}.to({TYPES[target]}, bitcast=True)"


def assert_message(failure: Failure) -> str:
    return f"{failure.error}: {failure.message}"


def combiner(op: str, dtype: torch.dtype) -> tuple[str, str]:
    """Names and defines the function that a reduction or a scan combines with."""
    name = f"_{op}_{TYPES[dtype].removeprefix('tl.')}"
    return name, f"@triton.jit\ndef {name}(a, b):\n    return {spell_op(op, dtype, 'ab')}\n"


def helpers_for(text: str) -> list[str]:
    """Returns the definitions that a piece of code needs."""
    needed: list[str] = []
    for head, body in reversed(_HELPERS.items()):
        if re.search(rf"\b{head.partition('(')[0]}\(", text):
            needed.insert(0, f"@triton.jit\ndef {head}:{body}\n")
            text += body
    return needed
