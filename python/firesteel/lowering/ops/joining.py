"""Concatenation."""

import itertools
from collections.abc import Sequence

from ..._core.index import bounds, evaluate, symbol
from ...ir.expressions import from_index
from ...ir.kernel import Index
from ...ir.math import where
from ...ir.plan import Let, View
from ..op import Family, Op
from ..readers import feeds_only_kernels, follows_contraction
from ..shapes import typical, unsqueezed

lowers = Family()

# A masked map computes every piece at every point.
_MOST_MASKED_PIECES = 3
_MOST_JOINT_PIECES = 4
_SHORTEST_ROW = 16  # Shorter ones share their cache lines.
# Past this many, pieces of one shape share a kernel that is told where to write.
_MOST_DISTINCT_KERNELS = 8


@lowers("cat.default", "prims::cat")
def cat(op: Op, tensors: Sequence[View], dim: int = 0) -> View:
    result = op.output()
    dim %= result.rank
    pieces = [x for x in tensors if 0 not in x.sizes]
    if len(pieces) > _MOST_DISTINCT_KERNELS:
        return _with_shared_kernels(op, pieces, dim)
    starts = itertools.accumulate([x.sizes[dim] for x in pieces], initial=0)
    placed = list(zip(pieces, starts))
    if 1 < len(pieces) <= _MOST_MASKED_PIECES and feeds_only_kernels(op.node):
        return _as_masked_map(op, placed, dim)
    is_interleaved = result.sizes[dim] * result.strides[dim] != result.numel
    is_even = len(pieces) <= _MOST_JOINT_PIECES and len({x.sizes for x in pieces}) == 1
    if is_interleaved and is_even and not _takes_results(op, pieces[0].sizes[dim], dim):
        # One pass over the result. A pass for each piece would fetch its neighbours' memory too.
        loop = op.loop(pieces[0].sizes)
        for piece, start in placed:
            loop.store(result.narrowed(dim, start, piece.sizes[dim]), loop.read(piece))
        return result
    for piece, start in placed:
        op.copy(result.narrowed(dim, start, piece.sizes[dim]), piece)
    return result


@lowers("stack.default")
def stack(op: Op, tensors: Sequence[View], dim: int = 0) -> View:
    dim %= op.output().rank
    return cat(op, [unsqueezed(x, dim) for x in tensors], dim)


def _takes_results(op: Op, length: Index, dim: int) -> bool:
    """Whether contractions may write their rows straight into it, each with a kernel of its own."""
    is_by_rows = op.output().strides[dim] == 1 and typical(op, length) >= _SHORTEST_ROW
    is_cpu = op.device.type == "cpu"
    return is_by_rows and is_cpu and all(map(follows_contraction, op.node.all_input_nodes))


def _as_masked_map(op: Op, placed: list[tuple[View, Index]], dim: int) -> View:
    loop = op.loop()
    value = None
    for piece, start in reversed(placed):
        at, inside = loop.within(loop.index[dim] - start, piece.sizes[dim])
        element = loop.load(piece, loop.at({dim: at}), inside).rounded(op.output().dtype)
        value = element if value is None else where(inside, element, value)
    assert value is not None
    return loop.write(value)


def _with_shared_kernels(op: Op, pieces: list[View], dim: int) -> View:
    """Copies each piece with a kernel that is told where to write, as one number."""
    result = op.output()
    strides = [
        _as_launch_argument(op, step, *bounds(step)) if _is_sum(step) else step
        for step in result.strides
    ]
    whole, limit = result.restrided(result.sizes, strides), bounds(result.sizes[dim])[1]
    start: Index = 0
    for piece in pieces:
        named = _as_launch_argument(op, start, 0, limit)
        op.copy(whole.narrowed(dim, named, piece.sizes[dim]), piece)
        start = (start if isinstance(start, int) else named) + piece.sizes[dim]
    return result


def _is_sum(value: Index) -> bool:
    return not isinstance(value, int) and value.kind == "add"


def _as_launch_argument(op: Op, value: Index, low: int | None, high: int | None) -> Index:
    name, hints = op.draft.fresh_name("place"), op.draft.sizes.hints
    op.emit(Let(name, from_index(value)))
    hints[name] = evaluate(value, hints)
    return symbol(name, low, high)
