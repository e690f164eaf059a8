"""The ops that are rewritten into others while AOTAutograd traces.

Tracing a rewrite costs about a millisecond for each op in it, so what models use most has a
lowering of its own instead.
"""

from collections.abc import Callable

from .._compat.ops.operators import OpOverload, torch_decompositions

_TORCHS_REWRITES = frozenset(
    {
        *("im2col", "col2im", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
        *("rot90", "block_diag", "mvlgamma", "affine_grid_generator", "_euclidean_dist"),
        "_chunk_cat",
    }
)


def decompositions() -> dict[OpOverload, Callable[..., object]]:
    return torch_decompositions(_TORCHS_REWRITES)
