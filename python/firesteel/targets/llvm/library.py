"""Functions that kernels call: Sleef's vector ones, which torch carries, or libm's on each lane."""

from ..._compat.native import address_of
from .writer import SIZES, Val, Writer

# The error bound in each name is in tenths of an ulp. Sleef's sinh, cosh, asinh, acosh, log1p and
# fmod overflow on large arguments whose results are finite, so those stay with libm.
_SLEEF = {
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "pow"), "u10"),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "atan2"), "u10"),
    **dict.fromkeys(("tanh", "atanh", "erf", "lgamma"), "u10"),
    "erfc": "u15",
    "hypot": "u05",
}


def call(w: Writer, function: str, *args: Val) -> Val:
    """Emits a call of a function from C's math.h on each lane."""
    lanes = max(arg.lanes for arg in args)
    single = args[0].element == "float"
    native = w.cpu.lanes * 4 // SIZES[args[0].element]
    name = f"Sleef_{function}{'f' if single else 'd'}{native}_{_SLEEF.get(function)}"
    if function not in _SLEEF or address_of(name) is None:
        name, native = function + "f" * single, 1
    # A scalar takes the vector function too, so that a value does not depend on its place.
    wide = [w.padded(w.splat(arg, lanes), max(lanes, native), 1.0) for arg in args]
    starts = range(0, wide[0].lanes, native)
    parts = [w.call(name, *[w.part(arg, start, native) for arg in wide]) for start in starts]
    return w.part(w.joined(parts), 0, lanes)
