"""Where each use of a block stands in the user's model. Compiled code holds none of this."""

import difflib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from ..aot import CompiledBlock
from ..profiling.scope import within_layer
from .describe import LOCAL
from .partition import Partition


@dataclass(frozen=True, slots=True)
class Operation:
    # The op, its constants and its modes, with a blank for each operand.
    text: str
    # The innermost module, as Dynamo names it.
    module: str
    stack_trace: str


@dataclass(frozen=True, slots=True)
class Instance:
    # Instances with the same number run the same code.
    block: int
    # The innermost module that holds all of its operations.
    module: str
    operations: tuple[Operation, ...]
    # The name and the description of each value that it reads from outside.
    inputs: tuple[tuple[str, str], ...]
    # Which of the operations it returns.
    outputs: tuple[int, ...]
    wiring: bytes


def instances_of(
    partition: Partition, blocks: Sequence[CompiledBlock]
) -> list[tuple[Instance, CompiledBlock]]:
    """Describe each use, for a report."""
    numbers: dict[int, int] = {}
    found = []
    for use, layer in zip(partition.call.uses, partition.layers):
        block, compiled = partition.blocks[use.block], blocks[use.block]
        flat, piece = block.flat, block.piece
        rows, every_node = slice(piece.start, piece.end), flat.order.leaves + flat.order.rows
        texts = [flat.texts[label] for label in flat.labels[rows]]
        module, operations = _operations(flat.order.rows[rows], texts, layer)
        inputs = tuple(zip([every_node[x].name for x in piece.inputs], piece.boundary.texts))
        number = numbers.setdefault(id(compiled), len(numbers))
        instance = Instance(number, module, operations, inputs, piece.outputs, piece.wiring)
        found.append((instance, compiled))
    return found


def _operations(
    rows: Sequence[Node], texts: Sequence[str], layer: str | None
) -> tuple[str, tuple[Operation, ...]]:
    """Give the module that holds all of these nodes, and the nodes as plain values."""
    modules = (within_layer(node.meta.get("nn_module_stack"), layer) or {} for node in rows)
    stacks = [[path for path, _ in stack.values()] for stack in modules]
    levels = itertools.takewhile(lambda paths: len(set(paths)) == 1, zip(*stacks))
    shared = [paths[0] for paths in levels]
    operations = tuple(
        Operation(text, stack[-1] if stack else "", node.meta.get("stack_trace") or "")
        for node, text, stack in zip(rows, texts, stacks)
    )
    return shared[-1] if shared else "", operations


def difference(first: Instance, second: Instance) -> str | None:
    """The first thing that keeps two instances from sharing a block, or None if they share one."""
    if first.block == second.block:
        return None
    return (
        _operation_difference(first.operations, second.operations)
        or _boundary_difference(first, second)
    ).replace(LOCAL, "")


def _operation_difference(first: Sequence[Operation], second: Sequence[Operation]) -> str | None:
    matcher = difflib.SequenceMatcher(
        None, [x.text for x in first], [x.text for x in second], False
    )
    for change, start, end, other_start, other_end in matcher.get_opcodes():
        if change != "equal":
            ours, theirs = first[start:end], second[other_start:other_end]
            return f"the first has {_mention(ours)} where the second has {_mention(theirs)}"
    return None


def _mention(operations: Sequence[Operation]) -> str:
    if not operations:
        return "nothing"
    frames = [line.strip() for line in operations[0].stack_trace.splitlines() if 'File "' in line]
    return f"{operations[0].text} ({frames[-1]})" if frames else operations[0].text


def _boundary_difference(first: Instance, second: Instance) -> str:
    if first.wiring != second.wiring:
        return "they have the same operations, with other operands"
    for (name, text), (other_name, other_text) in zip(first.inputs, second.inputs):
        if text != other_text:
            return f"{name} is {text}, but {other_name} is {other_text}"
    for which, one, other in (("first", first, second), ("second", second, first)):
        if extra := [one.operations[row] for row in one.outputs if row not in other.outputs]:
            return f"only the {which} returns {_mention(extra)}"
    return "the code for one is not right for the sizes of the other"
