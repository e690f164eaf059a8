"""A guard on how the inputs that a graph updates share memory with its other inputs.

The code is right only for the overlaps, and the offsets, that it was traced with. Dynamo guards
neither.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from .._compat.dynamo import nodes
from .._compat.dynamo.guards import Checks, Interrupts, guardable_input
from .._compat.tensors.examples import base_of, may_overlap, plain_storage, storage_of
from ..errors import CompileError
from ..runtime.linked_loading import Run
from .calls import Effect
from .flat import FlatGraph
from .foreign import hidden_overlaps


def guarding_overlaps(run: Run, flat: FlatGraph) -> Run:
    """Install the guard, if the graph needs it. Call the result, not `run`."""
    writes = (found for _, effect, found in flat.writes() if effect is not Effect.READS_PAST_VIEW)
    written = set[int]().union(*writes)
    updated, others = [], []
    for node, example in zip(flat.order.leaves[: flat.order.input_count], flat.examples):
        if written and storage_of(example) in written:
            updated.append(node)
        # Most inputs are weights, and checking each would slow every step of decoding.
        elif written and storage_of(example) is not None and not nodes.is_parameter(example):
            others.append(node)
    inputs = [[*filter(None, map(guardable_input, group))] for group in (updated, others)]
    count = len(inputs[0])
    if not count or count + len(inputs[1]) < 2:
        return run
    sources, tensors = zip(*inputs[0], *inputs[1])
    for first, second in hidden_overlaps(tensors, count):
        raise CompileError(
            f"firesteel cannot follow an update in place: {sources[first].name} and "
            f"{sources[second].name} share memory but no storage, as two tensors from one NumPy "
            "array do. Call torch.from_numpy or torch.from_dlpack once, and pass views of that."
        )
    # After an interrupt the guard passes, and the call raises it before anything runs.
    checks = Checks(Interrupts(), verdict_if_interrupted=True)
    groups = _sharers(tensors, count)
    checks.add(
        sources[0],
        functools.partial(_overlap_so, count, _places(tensors, groups), _overlap(tensors, groups)),
        [source.name for source in sources],
        "the inputs that are updated in place overlap the others as they did",
    )
    return checks.raising_first(run)


def _overlap_so(updated: int, places: Hashable, overlapped: bool, *tensors: torch.Tensor) -> bool:
    """Compare with the traced call. The first `updated` tensors are written to."""
    if any(hidden_overlaps(tensors, updated)):
        return False
    groups = _sharers(tensors, updated)
    if not groups:
        return not overlapped
    return _places(tensors, groups) == places or not (overlapped or _overlap(tensors, groups))


def _sharers(tensors: Sequence[torch.Tensor], updated: int) -> list[list[int]]:
    storages = [*map(plain_storage, tensors)]
    if len(set(storages)) == len(storages):
        return []
    groups: dict[int, list[int]] = defaultdict(list)
    for position, storage in enumerate(storages):
        groups[storage].append(position)
    return [group for group in groups.values() if len(group) > 1 and group[0] < updated]


def _places(tensors: Sequence[torch.Tensor], groups: list[list[int]]) -> Hashable:
    return tuple(tuple((at, _place(tensors[at])) for at in group) for group in groups)


def _overlap(tensors: Sequence[torch.Tensor], groups: list[list[int]]) -> bool:
    return any(may_overlap([tensors[at] for at in group]) for group in groups)


def _place(tensor: torch.Tensor) -> Hashable:
    """AOTAutograd passes the base of overlapping views, and takes them out of that again."""
    views = (tensor, base_of(tensor))
    size = tensor.untyped_storage().nbytes()
    return size, *((x.shape, x.stride(), x.storage_offset()) for x in views)
