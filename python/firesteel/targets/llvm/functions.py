"""float32 functions as polynomials, inline in the vector loop."""

from collections.abc import Callable

from ...ir.value import Value

FLOAT32: dict[str, Callable[..., Value]] = {}
