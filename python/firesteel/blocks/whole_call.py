"""One CUDA graph over all the blocks of an inference call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._compat.examples import storage_of
from ..aot import CompiledBlock
from ..runtime.replay import Capture, Replayer
from .flat import FlatGraph
from .plan import Piece


def replayed_whole(
    run: Callable[..., Any],
    flat: FlatGraph,
    pieces: Sequence[Piece],
    blocks: Sequence[CompiledBlock],
) -> Callable[..., Any]:
    """Where that cannot be, `run` is left as it is, and each block is a graph if it can be."""
    capture = _joint_capture(flat, pieces, blocks)
    if capture is None or _returns_views(flat):
        return run
    replayer = Replayer(lambda args: run(*args), capture)
    written = sorted(capture.written)

    def replay_blocks(*args: Any) -> Any:
        if written:
            torch.autograd.graph.increment_version([args[at] for at in written])
        return tuple(replayer(list(args)))

    return replay_blocks


def _joint_capture(
    flat: FlatGraph, pieces: Sequence[Piece], blocks: Sequence[CompiledBlock]
) -> Capture | None:
    devices, written, addressed = set(), set(), set()
    for piece, block in zip(pieces, blocks):
        capture = block.programs[0].capture
        if not block.only_launches or capture is None or capture.obstacle:
            return None
        devices.add(capture.device)
        storages: list[int | None] = [None] * len(piece.boundary.sizes)
        storages += [storage_of(flat.examples[value]) for value in piece.boundary.values]
        written |= {storages[at] for at in capture.written}
        addressed |= {storages[at] for at in capture.addressed}
    if len(devices) != 1 or None in written | addressed:
        return None
    inputs = [storage_of(example) for example in flat.examples[: flat.order.input_count]]
    return Capture(
        None,
        devices.pop(),
        frozenset(at for at, storage in enumerate(inputs) if storage in written),
        frozenset(at for at, storage in enumerate(inputs) if storage in addressed),
    )


def _returns_views(flat: FlatGraph) -> bool:
    """Of what it was given, or of each other. Autograd has to see those being made."""
    leaf_count = len(flat.order.leaves)
    given = {storage_of(example) for example in flat.examples[:leaf_count]}
    results = {value for value in flat.results if value >= flat.order.input_count}
    made = [storage for value in results if (storage := storage_of(flat.examples[value]))]
    return len(set(made)) < len(made) or not given.isdisjoint(made)
