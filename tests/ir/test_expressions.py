"""An expression has the value of the index or the symbolic number that it was made from."""

import itertools

import pytest
import sympy
from torch.utils._sympy import functions as f

from firesteel._core.index import evaluate, maximum, symbol
from firesteel.ir.expressions import from_index, from_sympy
from firesteel.runtime.expressions import value_of

a, b = sympy.symbols("a b", integer=True, positive=True)
POINTS = list(itertools.product((1, 2, 7), (1, 3, 4)))


@pytest.mark.parametrize(
    "expr",
    [
        3 * a * b - a**2 + 1,
        f.FloorDiv(a - 5, b) + f.PythonMod(a - 5, b),
        f.Max(a, b, 2) - f.Min(a, b),
        f.ModularIndexing(a, b, 2),
        f.CeilToInt(f.IntTrueDiv(a, b)),
        f.TruncToInt(f.OpaqueUnaryFn_sqrt(f.ToFloat(a)) * 1.5),
        f.RoundToInt(f.FloatTrueDiv(f.ToFloat(a), 2.0)),
        f.PowByNatural(2, b) + f.BitwiseFn_bitwise_and(a, b),
        sympy.Piecewise((1, a < b), (a, sympy.Eq(a, b)), (b, True)),
        sympy.Or(sympy.And(a >= 2, sympy.Ne(b, 3)), a > 6),
        f.IsNonOverlappingAndDenseIndicator(a, b, 3, 1),
    ],
    ids=str,
)
def test_a_symbolic_number_keeps_its_value(expr):
    for x, y in POINTS:
        assert value_of(from_sympy(expr), {"a": x, "b": y}) == expr.subs({a: x, b: y})


def test_an_index_keeps_its_value():
    n, m = symbol("n", 1), symbol("m", 1)
    index = maximum(n - 3 * m, -2) // m + (n * m) % 5
    for x, y in POINTS:
        assert value_of(from_index(index), {"n": x, "m": y}) == evaluate(index, {"n": x, "m": y})


def test_an_unknown_function_is_refused():
    with pytest.raises(ValueError, match="cannot compute gamma"):
        from_sympy(sympy.gamma(a))
