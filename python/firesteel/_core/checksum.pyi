from collections.abc import Callable, Sequence
from typing import Self, final

from torch import Tensor

__all__ = ["Stamp", "checksum"]

def checksum(memory: memoryview) -> int:
    """Hash contiguous bytes to 128 bits."""

@final
class Stamp:
    """Tells whether a tensor is as it was. It does not keep the tensor alive."""

    def __new__(
        cls,
        tensor: Tensor,
        counter: str,
        spans: Sequence[memoryview],
        is_rest_clean: Callable[[], bool] | None,
    ) -> Self:
        """`counter` names the count of its writes. The spans are its memory, and none is empty."""

    def holds_for(self, tensor: Tensor) -> bool: ...
