__all__ = ["checksum"]

def checksum(memory: memoryview) -> int:
    """Hash contiguous bytes to 128 bits."""
