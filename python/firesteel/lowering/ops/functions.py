"""Exponential, trigonometric and special functions."""

import functools

from ...ir.math import apply
from ...ir.ops import DIVISION, OPS
from ..op import Family
from ..pointwise import pointwise

lowers = Family()
elementwise = functools.partial(pointwise, lowers)

# Each of these is the ATen op of the same name.
for _name, _row in OPS.items():
    if _row.cost >= DIVISION and _name not in ("div", "quot", "rem", "mulhi", "pow"):
        elementwise(_name)(functools.partial(apply, _name))

elementwise("copysign")(functools.partial(apply, "copysign"))
