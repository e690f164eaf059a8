"""Whether a whole call can be one CUDA graph, and in training its backward another."""

from collections.abc import Hashable, Sequence

import torch
from torch.fx import Node

from .._compat.tensors.examples import example_of, storage_of
from ..aot import CompiledBlock
from ..runtime.linked import Given, Made, Operand
from ..runtime.replay import Capture
from .partition import Block, Partition


def joint_capture(partition: Partition, compiled: Sequence[CompiledBlock]) -> Capture | None:
    """None where that cannot be, and then each program is a graph if it can be."""
    call, trains = partition.call, is_training(compiled)
    if len(call.uses) == 1 and not trains:
        return None
    memory = _Memory(partition)
    devices: set[torch.device | None] = set()
    written: set[Hashable] = set()
    addressed: set[Hashable] = set()
    for use in call.uses:
        block = compiled[use.block]
        captures = [program.capture for program in block.programs]
        sound = [capture for capture in captures if capture and not capture.obstacle]
        if not block.only_launches or len(sound) < len(captures):
            return None
        forward, *backward = sound
        if any(capture.written or capture.addressed for capture in backward):
            return None
        devices.update(capture.device for capture in sound)
        written |= {memory.of(use.inputs[at]) for at in forward.written}
        addressed |= {memory.of(use.inputs[at]) for at in forward.addressed}
    returns_inputs = any(isinstance(x, Given) for x in call.results)
    if len(devices) != 1 or None in written | addressed:
        return None
    if memory.returns_views() or (trains and returns_inputs):
        return None
    examples, count = partition.flat.examples, call.argument_count
    return Capture(
        None,
        devices.pop(),
        frozenset(at for at, storage in enumerate(memory.inputs) if storage in written),
        frozenset(at for at, storage in enumerate(memory.inputs) if storage in addressed),
        # A layer's check has seen to the layouts of its tensors.
        fixed=frozenset(
            at for at in range(len(memory.inputs)) if at >= count or _has_fixed_layout(examples[at])
        ),
    )


def is_training(compiled: Sequence[CompiledBlock]) -> bool:
    return any(len(block.programs) > 1 for block in compiled)


class _Memory:
    """Names the storage of each value of a call. A template's examples serve all its layers."""

    def __init__(self, partition: Partition) -> None:
        call = self._call = partition.call
        arguments = partition.flat.examples[: call.argument_count]
        self.inputs: list[Hashable] = [
            *map(storage_of, arguments),
            *map(str, range(len(call.held))),
        ]
        self._made: dict[Made, Hashable] = {}
        for number, use in enumerate(call.uses):
            taken, given = _examples_of(partition.blocks[use.block])
            outside = {storage_of(x): self.of(operand) for x, operand in zip(taken, use.inputs)}
            for value, storage in zip(use.outputs, map(storage_of, given)):
                self._made[value] = storage and outside.get(storage, (number, storage))

    def of(self, operand: Operand) -> Hashable:
        if isinstance(operand, Given):
            return self.inputs[operand.position]
        return self._made[operand] if isinstance(operand, Made) else None

    def returns_views(self) -> bool:
        """Whether results are views of inputs or of each other. Autograd has to see those made."""
        results = {x for x in self._call.results if isinstance(x, Made)}
        made = [storage for x in results if (storage := self.of(x))]
        return len(set(made)) < len(made) or not set(self.inputs).isdisjoint(made)


def _examples_of(block: Block) -> tuple[Sequence[object], Sequence[object]]:
    """Give the examples of what a block takes and of what it returns."""
    flat, piece = block.flat, block.piece
    if block.is_whole:
        outputs: Sequence[object] = block.graph().graph.output_node().args[0]  # type: ignore[assignment]
        results = [example_of(x) if isinstance(x, Node) else None for x in outputs]
        return flat.examples[: flat.order.input_count], results
    taken = [*piece.boundary.sizes, *(flat.examples[value] for value in piece.boundary.values)]
    return taken, [flat.order.row_examples[piece.start + row] for row in piece.outputs]


def _has_fixed_layout(example: object) -> bool:
    if not isinstance(example, torch.Tensor) or storage_of(example) is None:
        return False
    return all(type(number) is int for number in (*example.shape, *example.stride()))
