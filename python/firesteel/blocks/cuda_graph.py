"""One CUDA graph over all the blocks of a call, and in training another over their backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._compat.tensors.examples import storage_of
from ..aot import CompiledBlock
from ..runtime.replay import Capture, Replayer
from ..runtime.training import TrainingReplayer
from .flat import FlatGraph
from .pieces import Piece


def replayed_whole(
    run: Callable[..., Any],
    flat: FlatGraph,
    pieces: Sequence[Piece],
    blocks: Sequence[CompiledBlock],
) -> Callable[..., Any]:
    """Where that cannot be, `run` is left as it is, and each program is a graph if it can be."""
    trains = any(len(block.programs) > 1 for block in blocks)
    if len(blocks) == 1 and not trains:
        return run
    capture = _joint_capture(flat, pieces, blocks)
    returns_inputs = any(value < flat.order.input_count for value in flat.results)
    if capture is None or _returns_views(flat) or (trains and returns_inputs):
        return run
    replayer = (TrainingReplayer if trains else Replayer)(lambda args: run(*args), capture)
    written = sorted(capture.written)

    def replay_blocks(*args: Any) -> Any:
        if written:
            torch.autograd.graph.increment_version([args[at] for at in written])
        return tuple(replayer(list(args)))

    return replay_blocks


def _joint_capture(
    flat: FlatGraph, pieces: Sequence[Piece], blocks: Sequence[CompiledBlock]
) -> Capture | None:
    examples = flat.examples[: flat.order.input_count]
    inputs = [storage_of(example) for example in examples]
    devices: set[torch.device | None] = set()
    written, addressed = set(), set()
    for piece, block in zip(pieces, blocks):
        captures = [program.capture for program in block.programs]
        sound = [capture for capture in captures if capture and not capture.obstacle]
        if not block.only_launches or len(sound) < len(captures):
            return None
        forward, *backward = sound
        if any(capture.written or capture.addressed for capture in backward):
            return None
        devices.update(capture.device for capture in sound)
        storages: list[int | None] = [None] * len(piece.boundary.sizes)
        storages += [storage_of(flat.examples[value]) for value in piece.boundary.values]
        # A graph that is left whole takes its inputs as they come.
        storages = storages if len(pieces) > 1 else inputs
        written |= {storages[at] for at in forward.written}
        addressed |= {storages[at] for at in forward.addressed}
    if len(devices) != 1 or None in written | addressed:
        return None
    return Capture(
        None,
        devices.pop(),
        frozenset(at for at, storage in enumerate(inputs) if storage in written),
        frozenset(at for at, storage in enumerate(inputs) if storage in addressed),
        fixed=frozenset(at for at, example in enumerate(examples) if _has_fixed_layout(example)),
    )


def _has_fixed_layout(example: Any) -> bool:
    if storage_of(example) is None:
        return False
    return all(type(number) is int for number in (*example.shape, *example.stride()))


def _returns_views(flat: FlatGraph) -> bool:
    """Of what it was given, or of each other. Autograd has to see those being made."""
    leaf_count = len(flat.order.leaves)
    given = {storage_of(example) for example in flat.examples[:leaf_count]}
    results = {value for value in flat.results if value >= flat.order.input_count}
    made = [storage for value in results if (storage := storage_of(flat.examples[value]))]
    return len(set(made)) < len(made) or not given.isdisjoint(made)
