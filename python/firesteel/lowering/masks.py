"""Reading and writing at the places that a mask picks."""

from collections.abc import Sequence

import torch

from ..ir.kernel import Failure, Index
from ..ir.math import minimum, where
from ..ir.plan import Call, View
from .draft import Decline
from .op import Op
from .shapes import contiguous, require_broadcast, require_sizes, unravel

aten = torch.ops.aten

_MISMATCH = Failure(
    "RuntimeError", "the values are not as many as the elements that the mask picks"
)


def only_mask(indices: Sequence[View | None]) -> tuple[int, View] | None:
    """Returns the first dim that a mask spans, and the mask, if there is no other index."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 and given[0][1].dtype is torch.bool else None


def picked(op: Op, x: View, first: int, mask: View) -> View:
    """Gathers, once ATen has listed the places. Only that call keeps neighbours from fusing."""
    _require_fit(op, x, first, mask)
    places = _places(op, mask, op.example.shape[first])
    loop = op.loop()
    place = loop.bind(loop.load(places, [loop.index[first], 0]), mask.numel)
    at = [*loop.index[:first], *unravel(place, mask.sizes), *loop.index[first + 1 :]]
    return loop.write(loop.load(x, at))


def _places(op: Op, mask: View, count: int | torch.SymInt) -> View:
    flat = contiguous(op, mask).restrided([mask.numel], [1])
    if op.draft.sizes.is_defined(count):
        for call in (step for step in op.draft.steps if isinstance(step, Call)):
            if call.target is aten.nonzero.default and call.args == (flat,):
                return op.draft.buffers[str(call.results)].view()
    with op.example.fake_mode:
        example = op.example.new_empty((count, 1), dtype=torch.int64)
    places: View = op.part(aten.nonzero.default, example).call(
        "library", aten.nonzero.default, flat
    )
    return places


def put(op: Op, x: View, first: int, mask: View, values: View, accumulate: bool) -> View:
    """Gives each picked place the next of the values, with no need to list the places."""
    _require_fit(op, x, first, mask)
    stop, rank = first + mask.rank, x.rank - mask.rank + 1
    if values.numel == 1:
        values = values.restrided([], [])
    if values.rank > rank:
        raise Decline
    lacking = rank - values.rank
    sizes, strides = [*[1] * lacking, *values.sizes], [*[0] * lacking, *values.strides]
    values, count = values.restrided(sizes, strides), sizes[first]
    require_broadcast(op, [*sizes[:first], *sizes[first + 1 :]], x.sizes[:first] + x.sizes[stop:])
    taken = None
    if count != 1:
        taken = op.temporary(mask.sizes, torch.int64)
        loop = op.loop(mask.sizes, inner=range(mask.rank))
        loop.store(taken, loop.scan("add", loop.read(mask).to(torch.int64)))
        loop = op.loop(mask.sizes, inner=range(mask.rank))
        total, given = loop.sum(loop.read(mask).to(torch.int64)), loop.value(count)
        loop.check((total == given) | (given == 1), _MISMATCH)
    loop = op.loop()
    chosen = loop.read_along(mask, *range(first, stop))
    row: Index = 0
    if taken is not None:
        number = minimum(loop.read_along(taken, *range(first, stop)), loop.value(count))
        row, readable = loop.bind(number - 1, count), chosen & (number > 0)
    at = [*loop.index[:first], row, *loop.index[stop:]]
    at = [0 if size == 1 else point for size, point in zip(sizes, at)]
    old, new = loop.read(x), loop.load(values, at, None if taken is None else readable)
    if accumulate:
        new = old | new if x.dtype is torch.bool else old + new
    return loop.write(where(chosen, new, old))


def _require_fit(op: Op, x: View, first: int, mask: View) -> None:
    if mask.device != x.device or 0 in mask.sizes:
        raise Decline
    require_sizes(op, mask.sizes, x.sizes[first : first + mask.rank], "IndexError")
