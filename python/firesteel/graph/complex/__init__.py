"""Computing with complex tensors as pairs of real ones, so that their ops fuse like any other."""

from .rewrite import split_complex

__all__ = ["split_complex"]
