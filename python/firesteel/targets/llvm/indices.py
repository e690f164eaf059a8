"""Index expressions at one point of the loops, where one var may run across a vector's lanes."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from ..._core.index import Expr, bounds, stride, variables
from ...ir.kernel import Index
from .writer import Val, Writer, constant, sequence


class Lanes(NamedTuple):
    """The consecutive values of one loop's var that a vector holds."""

    var: Expr | None = None
    width: int = 1
    live: int | Val | None = None  # In a tail, how many lanes are real. A `Val` may exceed them.
    is_aligned: bool = True  # The first lane's value is a multiple of the width.


def fits_32_bits(index: Index) -> bool:
    """Whether it can be computed in 32 bits. Sums and products may wrap on the way."""
    low, high = bounds(index)
    if low is None or high is None or low < -(1 << 31) or high >= 1 << 31:
        return False
    return isinstance(index, int) or all(map(fits_32_bits, index.args))


def is_at_least(index: Index, least: int) -> bool:
    low = bounds(index)[0]
    return low is not None and low >= least


def terms_of(index: Index) -> tuple[Index, ...]:
    return index.args if isinstance(index, Expr) and index.kind == "add" else (index,)


class Indices:
    def __init__(self, w: Writer, named: dict[str, Val], lanes: Lanes) -> None:
        self.w = w
        self.named = named  # Symbols and vars. The vector's var has its first lane's value.
        self.lanes = lanes

    def varies(self, index: Index) -> bool:
        """Whether lanes differ in it."""
        return self.lanes.width > 1 and any(
            v == self.lanes.var or self.named[v.name].lanes > 1 for v in variables(index)
        )

    def step(self, index: Index) -> Index | None:
        """Returns the difference between neighbouring lanes, if that is the same for all."""
        if self.lanes.var is None or self.lanes.width == 1:
            return 0
        if any(self.named[v.name].lanes > 1 for v in variables(index)):
            return None
        return stride(index, self.lanes.var)

    def first(self, index: Index) -> Val:
        """Returns its value in the first lane."""
        return self._value(index, "i64", spread=False)

    def each(self, index: Index, element: str) -> Val:
        """Returns its value in every lane: a scalar if they agree."""
        if not self.varies(index):
            return self.w.convert("trunc", self.first(index), element)
        if element == "i64" and fits_32_bits(index):
            return self.w.convert("sext", self.each(index, "i32"), element)
        return self._value(index, element, spread=True)

    def pointer(self, base: Val, element: str, terms: Iterable[Index]) -> Val:
        """Adds the terms from the outermost loop in, so that each sum is hoisted."""
        terms = list(terms)
        offsets = [self.first(term) for term in terms if not isinstance(term, int)]
        for offset in sorted(offsets, key=lambda offset: offset.depth):
            base = self.w.offset(base, element, offset)
        return self.w.offset(base, element, sum(term for term in terms if isinstance(term, int)))

    def _value(self, index: Index, element: str, spread: bool) -> Val:
        w = self.w
        if isinstance(index, int):
            return constant(index, element)
        kind = index.kind
        if kind == "var" or kind == "symbol":
            value = w.convert("trunc", self.named[index.name], element)
            if spread and index == self.lanes.var:
                return w.binary("add", value, sequence(range(self.lanes.width), element))
            return value
        args = [self._value(arg, element, spread) for arg in index.args]
        if kind == "add" or kind == "mul":
            args.sort(key=lambda arg: (arg.lanes, arg.depth))
            return reduce(lambda a, b: w.binary(kind, b, a), args)
        if kind == "min" or kind == "max":
            return w.intrinsic(f"s{kind}", *args)
        return self._divided(index, *args)

    def _divided(self, index: Expr, a: Val, b: Val) -> Val:
        w, (top, bottom) = self.w, index.args
        is_quotient = index.kind == "floordiv"
        if isinstance(bottom, int) and bottom > 0 and bottom.bit_count() == 1:
            if is_quotient:
                return w.binary("ashr", a, bottom.bit_length() - 1)
            return w.binary("and", a, bottom - 1)
        # Bounds hold only in live lanes of loops that run, and division must not trap in others.
        if is_at_least(top, 0) and is_at_least(bottom, 0):
            if not isinstance(bottom, int):
                b = w.intrinsic("umax", b, constant(1, b.element))
            return w.binary("udiv" if is_quotient else "urem", a, b)
        traps = w.binary("icmp ult", w.binary("add", b, 1), 2)
        safe = b if isinstance(bottom, int) else w.select(traps, constant(1, b.element), b)
        quotient = w.binary("sdiv", a, safe)
        if not isinstance(bottom, int):
            quotient = w.select(traps, w.binary("mul", a, b), quotient)
        rest = w.binary("sub", a, w.binary("mul", quotient, b))
        opposed = w.binary("icmp slt", w.binary("xor", rest, b), 0)
        rounded_up = w.binary("and", opposed, w.binary("icmp ne", rest, 0))
        if is_quotient:
            return w.binary("add", quotient, w.convert("sext", rounded_up, a.element))
        return w.binary("add", rest, w.select(rounded_up, b, 0))
