"""The cuts that could change a result."""

import sys
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from .._compat.dynamo import nodes
from .calls import Effect
from .flat import FlatGraph, storages_in
from .gradients import Gradients

_FOREVER = sys.maxsize


@dataclass(slots=True)
class Limits:
    """Says where a graph may not be cut."""

    # Values that no cut may part from a row that reads them.
    pinned: list[int] = field(default_factory=list)
    # Pairs of rows that stay together, with all between them.
    together: list[tuple[int, int]] = field(default_factory=list)
    # Values that require a gradient and get none. They cross a cut only if it has to be made.
    gradientless: set[int] = field(default_factory=set)
    may_cut: bool = True
    # Inputs that the graph updates. Their examples show them as they are afterwards.
    updated_inputs: set[int] = field(default_factory=set)
    # Those of them whose sizes or strides may have changed.
    reshaped_inputs: set[int] = field(default_factory=set)


def find_limits(
    flat: FlatGraph, example_inputs: Sequence[Any], crossing: Container[int] = ()
) -> Limits:
    """Find the unsafe cuts. `crossing` values may pass, though they are no plain tensors."""
    order = flat.order
    limits = Limits(
        may_cut=order.modes[0][1] == order.modes[-1][1]
        and all(call.effect is not Effect.FORBIDS_CUTS for call in flat.calls)
        and all(map(_can_be_handed_on, order.leaf_examples[: order.input_count]))
        and all(
            isinstance(flat.examples[leaf], torch.Tensor)
            for leaf, value in flat.attributes.items()
            if isinstance(value, torch.Tensor)
        )
    )
    _limit_values(flat, limits, crossing)
    _limit_state_changes(flat, limits)
    _limit_gradients(flat, limits)
    _limit_writes(flat, limits, example_inputs)
    return limits


def forbidden_cuts(flat: FlatGraph, limits: Limits) -> list[int | None]:
    """For the cut ahead of each row, and for the last: a row that forbids it, if any does."""
    first, read_until = len(flat.order.leaves), flat.table.read_until()
    spans = [*limits.together, *((v - first, read_until[v] - 1) for v in limits.pinned)]
    forbidden: list[int | None] = [None] * (len(flat.labels) + 1)
    reached = 0
    for start, last in sorted(spans):
        for cut in range(max(start, reached) + 1, last + 1):
            forbidden[cut] = start
        reached = max(reached, last)
    return forbidden


def _can_be_handed_on(example: Any) -> bool:
    if isinstance(example, torch.Tensor):
        return not (example.is_nested or example.is_mkldnn)
    unknown = example is None or isinstance(example, (int, float, list, tuple, dict))
    return not (unknown or nodes.is_backward_state(example))


def _limit_values(flat: FlatGraph, limits: Limits, crossing: Container[int]) -> None:
    """Only a plain tensor, of a size that follows from the inputs, passes between pieces."""
    order, first = flat.order, len(flat.order.leaves)
    plain, has_storage = nodes.PlainExample, nodes.has_storage
    for value, example in enumerate(order.row_examples, first):
        if type(example) is not plain and value not in crossing:
            limits.pinned.append(value)
            continue
        if value in crossing:
            continue
        if not has_storage(example) or example.is_conj() or example.is_neg():
            limits.pinned.append(value)
    if order.has_data_dependent_sizes:
        limits.pinned += [
            value
            for value, example in enumerate(order.row_examples, first)
            if type(example) is plain
            and nodes.has_symbolic_sizes(example)
            and not all(symbol in order.sources for symbol in free_symbols(example))
        ]
    collectives = {
        i for i, call in enumerate(flat.calls) if call.effect is Effect.STARTS_COLLECTIVE
    }
    if collectives:
        limits.pinned += [v for v, label in enumerate(flat.labels, first) if label in collectives]
    # A view taken without grad mode says that it requires a gradient, yet passes none on.
    for (start, modes), (end, _) in zip(order.modes, [*order.modes[1:], (len(order.rows), None)]):
        if not modes.grad:
            examples = enumerate(order.row_examples[start:end], first + start)
            limits.pinned += [v for v, x in examples if type(x) is plain and x.requires_grad]


def _limit_state_changes(flat: FlatGraph, limits: Limits) -> None:
    """Rows that run under some global state stay with the rows that set and restore it."""
    order, first = flat.order, len(flat.order.leaves)
    paired: dict[str, list[int]] = defaultdict(list)
    for row in (value - first for value in limits.pinned):
        call = flat.calls[flat.labels[row]]
        if not call.may_set_state:
            continue
        family = next((part for part in nodes.PAIRED_STATE_CHANGES if part in call.name), None)
        if family is not None:
            paired[family].append(row)
        elif order.row_examples[row] is None:
            limits.together.append((row, len(order.rows) - 1))
    limits.together += [(min(rows), max(rows)) for rows in paired.values()]


def _limit_gradients(flat: FlatGraph, limits: Limits) -> None:
    """Find the values that no gradient comes back for."""
    examples = flat.order.row_examples
    if limits.may_cut and any(getattr(x, "requires_grad", False) for x in examples):
        misses = Gradients(flat).misses
        limits.gradientless = {
            v for v, x in enumerate(examples, len(flat.order.leaves)) if misses(x)
        }


def _limit_writes(flat: FlatGraph, limits: Limits, example_inputs: Sequence[Any]) -> None:
    writes: dict[int, list[int]] = defaultdict(list)
    effects: dict[int, set[Effect]] = defaultdict(set)
    for row, effect, storages in flat.writes():
        for storage in storages:
            writes[storage].append(row)
            effects[storage].add(effect)
    if not writes:
        return
    leaf_count = len(flat.order.leaves)
    is_training = any(getattr(x, "requires_grad", False) for x in flat.order.row_examples)
    first_reads = flat.table.first_reads()
    last_reads = [until - 1 for until in flat.table.read_until()]
    last_needs = [_FOREVER] * leaf_count + last_reads[leaf_count:]
    for value in flat.results:
        last_needs[value] = _FOREVER

    for storage, values in _aliases(flat, writes).items():
        last = writes[storage][-1]
        leaves = [value for value in values if value < leaf_count]
        stays_together = is_training or effects[storage] != {Effect.WRITES}
        if leaves and effects[storage] != {Effect.READS_PAST_VIEW}:
            # AOTAutograd can guard on how inputs overlap only in the graph as Dynamo made it.
            limits.may_cut &= len(leaves) == 1
            for leaf in (leaf for leaf in leaves if leaf < flat.order.input_count):
                limits.updated_inputs.add(leaf)
                has_changed = _has_changed(flat.examples[leaf], example_inputs[leaf])
                if has_changed or Effect.WRITES_METADATA in effects[storage]:
                    limits.reshaped_inputs.add(leaf)
                    stays_together, last = True, max(last, last_reads[leaf])
        if stays_together:
            # An earlier piece may have saved the old contents for its backward.
            touched = [first_reads[v] if v < leaf_count else v - leaf_count for v in values]
            limits.together.append((min([last, *touched]), last))
            continue
        # A piece can update its input, but only if no other of its inputs shares that memory.
        other_need = -1
        for value in values:
            until = min(last_needs[value], other_need, last)
            if 0 <= value - leaf_count < until:
                limits.together.append((value - leaf_count, until))
            other_need = max(other_need, last_needs[value])
    if limits.reshaped_inputs and flat.order.sources:
        limits.may_cut = False


def _aliases(flat: FlatGraph, storages: Iterable[int]) -> dict[int, list[int]]:
    """The values that live in each of these storages, in order."""
    aliases: dict[int, list[int]] = {storage: [] for storage in storages}
    for value, example in enumerate(flat.examples):
        for storage in storages_in(example):
            if storage in aliases:
                aliases[storage].append(value)
    return aliases


def _has_changed(example: Any, given: Any) -> bool:
    """An update can make an input require a gradient, and `out=` can resize it."""
    if not isinstance(example, torch.Tensor) or not isinstance(given, torch.Tensor):
        return False
    return example.requires_grad != given.requires_grad or nodes.has_other_size(example, given)
