"""Turns indices and torch's symbolic numbers into the expressions that programs hold."""

import functools
import math
from typing import TYPE_CHECKING

from ..runtime.expressions import FUNCTIONS, Apply, Expression, Variable, apply
from .kernel import Index

if TYPE_CHECKING:
    import sympy

# By class name, since torch has its own Min, Max and Mod beside sympy's.
_CLASSES = {
    "add": "Add",
    "mul": "Mul",
    "floordiv": "FloorDiv CleanDiv",
    "mod": "Mod PythonMod",
    "truediv": "FloatTrueDiv IntTrueDiv",
    "pow": "Pow FloatPow PowByNatural",
    "min": "Min",
    "max": "Max",
    "abs": "Abs",
    "floor": "floor FloorToInt",
    "ceil": "ceiling CeilToInt",
    "trunc": "TruncToInt",
    "round": "RoundToInt RoundDecimal",
    "float": "ToFloat",
    "eq": "Equality",
    "ne": "Unequality",
    "lt": "StrictLessThan",
    "le": "LessThan",
    "gt": "StrictGreaterThan",
    "ge": "GreaterThan",
    "all": "And",
    "any": "Or",
    "negation": "Not",
    "where": "Where",
    "is_dense": "IsNonOverlappingAndDenseIndicator",
}
_FUNCTION_OF = {name: function for function, names in _CLASSES.items() for name in names.split()}
_CONSTANTS = {
    "BooleanTrue": True,
    "BooleanFalse": False,
    "IntInfinity": math.inf,
    "NegativeIntInfinity": -math.inf,
}


def from_index(index: Index) -> Expression:
    """Converts an index that holds no loop."""
    if isinstance(index, int):
        return index
    if index.kind == "symbol":
        return Variable(index.name)
    return Apply(index.kind, tuple(map(from_index, index.args)))


def from_sympy(expr: "sympy.Basic") -> Expression:
    """Converts what a symbolic number of torch's holds. Each symbol becomes a variable."""
    kind = type(expr).__name__
    if kind in _CONSTANTS:
        return _CONSTANTS[kind]
    if expr.is_Symbol:
        return Variable(expr.name)
    if expr.is_Atom:
        return int(expr) if expr.is_Integer else float(expr)
    if kind == "Piecewise":
        *cases, (_, otherwise) = [(from_sympy(test), from_sympy(x)) for x, test in expr.args]
        return functools.reduce(lambda rest, x: apply("where", *x, rest), cases[::-1], otherwise)
    operands = tuple(map(from_sympy, expr.args))
    match kind:
        case "Identity":
            return operands[0]
        case "ModularIndexing":
            return apply("mod", apply("floordiv", *operands[:2]), operands[2])
        case "TruncToFloat":
            return apply("float", apply("trunc", *operands))
    function = _FUNCTION_OF.get(kind) or kind.partition("Fn_")[2]
    if function not in FUNCTIONS:
        raise ValueError(f"firesteel cannot compute {expr} at run time")
    return Apply(function, operands)
