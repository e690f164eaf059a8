"""Integer index expressions, simplified as they are built.

An index is a plain `int` or an `Expr`; whatever simplifies to a constant comes back as an `int`.
Division and modulo floor, as Python's do. A constant past 64 bits raises `OverflowError`.
An expression nested more than 64 deep, with more than 1,024 terms in a sum or 64 factors in a term,
or with more than 2**20 nodes when written out, raises `ValueError`.

A result equals what was asked for wherever no divisor is zero and every var is within its range.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, final

__all__ = [
    "Expr",
    "bounds",
    "dot",
    "evaluate",
    "maximum",
    "merge_dims",
    "minimum",
    "node_count",
    "proves_divisible",
    "proves_le",
    "split_dims",
    "stride",
    "substitute",
    "symbol",
    "symbols",
    "var",
    "variables",
]

_Index: TypeAlias = int | Expr

@final
class Expr:
    """An index that is no constant. It is immutable, hash-consed and picklable.

    `==` compares structure, and `str` is Python syntax.
    """

    @property
    def kind(self) -> Literal["var", "symbol", "add", "mul", "floordiv", "mod", "min", "max"]: ...
    @property
    def args(self) -> tuple[_Index, ...]:
        """The operands: two or more for add and mul, none for a var or a symbol, else two."""
    @property
    def name(self) -> str:
        """The name of a var or a symbol."""
    @property
    def extent(self) -> _Index:
        """The number of values that a var takes."""
    def __add__(self, other: _Index, /) -> _Index: ...
    def __radd__(self, other: _Index, /) -> _Index: ...
    def __sub__(self, other: _Index, /) -> _Index: ...
    def __rsub__(self, other: _Index, /) -> _Index: ...
    def __mul__(self, other: _Index, /) -> _Index: ...
    def __rmul__(self, other: _Index, /) -> _Index: ...
    def __floordiv__(self, other: _Index, /) -> _Index: ...
    def __rfloordiv__(self, other: _Index, /) -> _Index: ...
    def __mod__(self, other: _Index, /) -> _Index: ...
    def __rmod__(self, other: _Index, /) -> _Index: ...
    def __neg__(self) -> _Index: ...

def symbol(name: str, low: int | None = None, high: int | None = None) -> Expr:
    """Make a size that is known at launch, within inclusive bounds."""

def var(name: str, extent: _Index) -> Expr:
    """Make a variable in `range(extent)`. Name and extent identify it; the extent holds no var."""

def minimum(a: _Index, b: _Index) -> _Index: ...
def maximum(a: _Index, b: _Index) -> _Index: ...
def dot(coordinates: Sequence[_Index], strides: Sequence[_Index], offset: _Index = 0) -> _Index:
    """Add to `offset` the product of each coordinate and its stride."""

def substitute(index: _Index, mapping: Mapping[Expr, _Index]) -> _Index:
    """Replace vars and symbols, all at once, symbols inside extents too."""

def evaluate(index: _Index, values: Mapping[str, int]) -> int: ...
def variables(index: _Index) -> frozenset[Expr]: ...
def symbols(index: _Index) -> frozenset[Expr]:
    """Find the symbols needed to evaluate it, so not those that only bound a var."""

def bounds(index: _Index) -> tuple[int | None, int | None]:
    """Find inclusive bounds of its value, with `None` where there is none within 64 bits."""

def node_count(index: _Index) -> int:
    """Count its terms and factors when written out. Substitution into itself may multiply this."""

def proves_le(a: _Index, b: _Index) -> bool:
    """Whether `a <= b` is certain. Using a var implies that its extent is at least 1."""

def proves_divisible(index: _Index, divisor: _Index) -> bool: ...
def stride(index: _Index, var: Expr) -> _Index | None:
    """Find the var-free `s` with `index == s * var + (terms without var)`, or else `None`."""

def merge_dims(
    variables: Sequence[Expr], indices: Sequence[_Index]
) -> tuple[list[Expr], dict[Expr, _Index]]:
    """Join neighbouring loops (outermost first) wherever no index gains a division or modulo.

    Returns the new loops and the old vars in terms of them. Loops of extent 1 are dropped.
    """

def split_dims(
    variables: Sequence[Expr], indices: Sequence[_Index]
) -> tuple[list[Expr], dict[Expr, _Index]]:
    """Split loops at exact divisors of their extents wherever that removes a division or modulo.

    Returns the new loops, in the same order, and the old vars in terms of them.
    """
