__all__ = ["checksum"]

def checksum(memory: memoryview) -> int:
    """A 128-bit hash of contiguous bytes."""
