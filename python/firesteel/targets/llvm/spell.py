"""Each row of `OPS`, and each cast, in LLVM instructions that neither trap nor give poison."""

from collections.abc import Callable
from functools import partial

import torch

from ...ir.ops import UNARY_FUNCTIONS
from . import library
from .writer import ELEMENTS, SIZES, Val, Writer, constant

Spelling = Callable[..., Val]  # Takes the writer, then the operands.


def _instruction(name: str) -> Spelling:
    return lambda w, a, b: w.binary(name, a, b)


def _intrinsic(name: str) -> Spelling:
    return lambda w, *args: w.intrinsic(name, *args)


def _library(name: str) -> Spelling:
    return lambda w, *args: library.call(w, name, *args)


def _shift(name: str) -> Spelling:
    return lambda w, a, b: w.binary(name, a, _count(w, b))


def _count(w: Writer, count: Val) -> Val:
    top = 8 * SIZES[count.element] - 1
    if count.is_constant and count.lanes == 1:
        return constant(int(count.ref) & top, count.element)
    return w.binary("and", count, top)


def _is_number(x: Val) -> bool:
    return x.is_constant and "0x7ff8" not in x.ref and "0xfff8" not in x.ref


def _extreme(name: str, w: Writer, a: Val, b: Val) -> Val:
    if w.cpu.is_arm:
        return w.intrinsic(name, a, b)
    if _is_number(b):
        a, b = b, a
    # One x86 instruction, which gives `b` if either is NaN.
    chosen = w.select(w.binary("fcmp ogt" if name == "maximum" else "fcmp olt", a, b), a, b)
    if _is_number(a):
        return chosen
    if chosen.lanes == 1:
        return w.select(w.binary("fcmp uno", a, a), a, chosen)
    # All ones is a NaN, and an `or` is quicker than a blend.
    bits = "i32" if a.element == "float" else "i64"
    ones = w.convert("sext", w.binary("fcmp uno", a, a), bits)
    return w.convert("bitcast", w.binary("or", w.convert("bitcast", chosen, bits), ones), a.element)


def _logaddexp(w: Writer, a: Val, b: Val) -> Val:
    # Equal infinities have no difference.
    gap = w.intrinsic("fabs", w.binary("fsub", a, b))
    gap = w.select(w.binary("fcmp une", a, b), gap, 0.0)
    rest = library.call(w, "log1p", library.call(w, "exp", w.unary("fneg", gap)))
    return w.binary("fadd", _extreme("maximum", w, a, b), rest)


def _quotient(signed: bool, w: Writer, a: Val, b: Val) -> Val:
    divide = "sdiv" if signed else "udiv"
    if b.is_constant and b.lanes == 1 and int(b.ref) > 0:
        return w.binary(divide, a, b)
    # For 0 and -1, the two divisors that trap, the product is the answer.
    traps = w.binary("icmp ult", w.binary("add", b, int(signed)), 1 + signed)
    quotient = w.binary(divide, a, w.select(traps, constant(1, b.element), b))
    return w.select(traps, w.binary("mul", a, b), quotient)


def _remainder(signed: bool, w: Writer, a: Val, b: Val) -> Val:
    return w.binary("sub", a, w.binary("mul", _quotient(signed, w, a, b), b))


def _high_product(w: Writer, a: Val, b: Val) -> Val:
    lanes = max(a.lanes, b.lanes)
    if lanes == 1 or w.cpu.is_arm:
        product = w.binary("mul", w.convert("zext", a, "i64"), w.convert("zext", b, "i64"))
        return w.convert("trunc", w.binary("lshr", product, 32), "i32")

    def products(half: Callable[[Val], Val]) -> Val:
        # x86 multiplies the low halves of 64-bit lanes: so the even lanes, then the odd ones.
        x, y = (
            w.convert("zext", v, "i64") if v.lanes == 1 else half(w.regrouped(v, "i64"))
            for v in (a, b)
        )
        return w.regrouped(w.binary("mul", x, y), "i32")

    even = products(lambda pairs: w.binary("and", pairs, 0xFFFFFFFF))
    odd = products(lambda pairs: w.binary("lshr", pairs, 32))
    return w.shuffle(even, odd, [(at | 1) + at % 2 * lanes for at in range(lanes)])


def _negated(w: Writer, x: Val) -> Val:
    return w.binary("sub", constant(0, x.element), x)


_FLOAT: dict[str, Spelling] = {
    **{name: _library(name) for name in (*UNARY_FUNCTIONS, "pow", "atan2", "hypot", "nextafter")},
    **{name: _instruction(f"f{name}") for name in ("add", "sub", "mul", "div")},
    **{name: _intrinsic(name) for name in ("fma", "sqrt", "floor", "ceil", "trunc", "copysign")},
    "neg": lambda w, x: w.unary("fneg", x),
    "abs": _intrinsic("fabs"),
    "round": _intrinsic("nearbyint"),
    "rsqrt": lambda w, x: w.binary("fdiv", constant(1.0, x.element), w.intrinsic("sqrt", x)),
    "rem": _library("fmod"),
    "minimum": partial(_extreme, "minimum"),
    "maximum": partial(_extreme, "maximum"),
    "logaddexp": _logaddexp,
    "eq": _instruction("fcmp oeq"),
    "ne": _instruction("fcmp une"),
    "lt": _instruction("fcmp olt"),
    "le": _instruction("fcmp ole"),
}
_INTEGER: dict[str, Spelling] = {
    **{name: _instruction(name) for name in ("add", "sub", "mul")},
    **{f"bit_{name}": _instruction(name) for name in ("and", "or", "xor")},
    "bit_not": lambda w, x: w.binary("xor", x, -1),
    "neg": _negated,
    "shl": _shift("shl"),
    "eq": _instruction("icmp eq"),
    "ne": _instruction("icmp ne"),
}
_SIGNED: dict[str, Spelling] = {
    **_INTEGER,
    "abs": lambda w, x: w.call(f"llvm.abs.{x.mangled}", x, constant(False, "i1")),
    "minimum": _intrinsic("smin"),
    "maximum": _intrinsic("smax"),
    "quot": partial(_quotient, True),
    "rem": partial(_remainder, True),
    "shr": _shift("ashr"),
    "mulhi": _high_product,
    "lt": _instruction("icmp slt"),
    "le": _instruction("icmp sle"),
}
_UNSIGNED: dict[str, Spelling] = {
    **_INTEGER,
    "abs": lambda w, x: x,
    "minimum": _intrinsic("umin"),
    "maximum": _intrinsic("umax"),
    "quot": partial(_quotient, False),
    "rem": partial(_remainder, False),
    "shr": _shift("lshr"),
    "lt": _instruction("icmp ult"),
    "le": _instruction("icmp ule"),
}


def operation(w: Writer, op: str, dtype: torch.dtype, *operands: Val) -> Val:
    """Writes a row of `OPS`. `dtype` is that of the operands."""
    table = _FLOAT if dtype.is_floating_point else _SIGNED if dtype.is_signed else _UNSIGNED
    return table[op](w, *operands)


def cast(w: Writer, x: Val, source: torch.dtype, target: torch.dtype) -> Val:
    """Writes a conversion. The only narrow float here is float16, where the CPU converts it."""
    element = ELEMENTS[target]
    if source is target:
        return x
    if source is torch.float16:
        return w.convert("fpext", w.convert("bitcast", x, "half"), element)
    if target is torch.float16:
        # Frozen, or LLVM may join two roundings into one that needs a helper function.
        return w.convert("bitcast", w.convert("fptrunc", w.unary("freeze", x), "half"), element)
    if target is torch.bool:
        return w.binary("fcmp une" if source.is_floating_point else "icmp ne", x, 0)
    if source.is_floating_point and target.is_floating_point:
        return w.convert("fpext" if target is torch.float64 else "fptrunc", x, element)
    if source.is_floating_point:
        # Small integers wrap from a wider one, as in eager.
        whole = w.unary("freeze", w.convert("fptosi", x, "i64" if element == "i64" else "i32"))
        return w.convert("trunc", whole, element)
    if target.is_floating_point:
        return w.convert("sitofp" if source.is_signed else "uitofp", x, element)
    if target.itemsize < source.itemsize:
        return w.convert("trunc", x, element)
    return w.convert("sext" if source.is_signed else "zext", x, element)
