from collections.abc import Sequence
from typing import Self, final

from torch import Tensor

__all__ = ["Checksums", "checksum"]

def checksum(memory: memoryview) -> int:
    """Hash contiguous bytes to 128 bits."""

@final
class Checksums:
    """Tells whether some tensors lie where they did, with some of their memory as it was.

    It does not keep them alive.
    """

    def __new__(
        cls,
        tensors: Sequence[Tensor],
        spans: Sequence[memoryview],
        direct: tuple[int, int, list[type]] | None,
    ) -> Self:
        """The spans are the tensors' memory, and none is empty."""

    @staticmethod
    def joined(parts: Sequence[Checksums]) -> Checksums: ...
    def hold_for(self, tensors: list[Tensor]) -> bool: ...
