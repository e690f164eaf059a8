from collections.abc import Sequence
from typing import Any, Self, final

__all__ = ["Launch"]

@final
class Launch:
    """Calls machine code with the data pointers of tensors, then integers, then floats."""

    def __new__(
        cls,
        code: bytes,
        arity: tuple[int, int, int],
        parts: int | None,
        failures: Sequence[tuple[type[BaseException], str]],
        pool: tuple[int, int, int, int] | None,
        direct: tuple[int, int, Sequence[type]] | None = None,
    ) -> Self: ...
    def __call__(self, *args: Any) -> None: ...
