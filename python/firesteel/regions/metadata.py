"""The metadata of graph values, and the modes that they are computed in."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from .._compat.dynamo.fakes import Size, canonical, fake_view, hint_of, known_contents, make_fake
from .._compat.tensors.examples import storage_of
from ..cache.key import Keyed, memory_key

Example = torch.Tensor | torch.SymInt


class Metadata(NamedTuple):
    """A tensor's or a symbolic integer's metadata at one moment. In-place ops can change it."""

    example: Example
    # Sizes and then strides, or the integer itself.
    numbers: tuple[Size, ...]
    requires_grad: bool
    is_leaf: bool

    @classmethod
    def of(cls, example: Example) -> "Metadata":
        if isinstance(example, torch.SymInt):
            return cls(example, (example,), False, True)
        numbers = (*example.shape, *example.stride())
        return cls(example, numbers, example.requires_grad, example.is_leaf)

    def key(self) -> Hashable:
        """Equal for values that are alike on this call, whichever symbols their sizes have."""
        hints = tuple(map(hint_of, self.numbers))
        example = self.example
        if isinstance(example, torch.SymInt):
            return hints[0]
        kind = (isinstance(example, torch.nn.Parameter), example.dtype, example.device)
        bits = example.is_conj(), example.is_neg()
        return hints, kind, bits, self.requires_grad, known_contents(example)

    def is_current(self) -> bool:
        now = Metadata.of(self.example)
        return now.requires_grad == self.requires_grad and (
            [*map(canonical, now.numbers)] == [*map(canonical, self.numbers)]
        )


def fresh_results(traced: Sequence[Metadata]) -> list[Example]:
    """Make examples like these in new memory, which they share as these do."""
    owners = Counter(storage_of(x.example) for x in traced)
    bases: dict[int | None, torch.Tensor] = {}
    results: list[Example] = []
    for example, numbers, requires_grad, _ in traced:
        if isinstance(example, torch.SymInt):
            results.append(example)
            continue
        rank, storage = len(numbers) // 2, storage_of(example)
        sizes, strides = numbers[:rank], numbers[rank:]
        if owners[storage] == 1:
            results.append(make_fake(example, sizes, strides, requires_grad))
            continue
        if storage not in bases:
            count = example.untyped_storage().size() // example.element_size()
            bases[storage] = make_fake(example, (count,), (1,), requires_grad)
        results.append(fake_view(bases[storage], sizes, strides, example.storage_offset()))
    return results


def unify(traced: Sequence[Metadata], given: Sequence[Metadata], compares_leaves: bool) -> bool:
    """Guard that sizes which are equal on this call stay equal, unless that would fix one.

    In decoding, each layer's cache has a length symbol of its own.
    """
    if compares_leaves and [x.is_leaf for x in traced] != [x.is_leaf for x in given]:
        return False
    pairs = [
        (ours, theirs)
        for one, other in zip(traced, given)
        for ours, theirs in zip(one.numbers, other.numbers)
        if canonical(ours) != canonical(theirs)
    ]
    if any(isinstance(a, int) or isinstance(canonical(b), int) for a, b in pairs):
        return False
    return all(canonical(a) == canonical(b) or bool(a == b) for a, b in pairs)


def sharing_of(examples: Sequence[object]) -> tuple[int, ...]:
    """For each tensor, the first one with the same storage."""
    first: dict[int | None, int] = {}
    tensors = [example for example in examples if isinstance(example, torch.Tensor)]
    return tuple(first.setdefault(storage_of(tensor), i) for i, tensor in enumerate(tensors))


def current_modes() -> Hashable:
    """The global switches that traced code can flip."""
    accelerator = torch.accelerator.current_accelerator()
    return memory_key(Keyed.LAYER, [accelerator.type] if accelerator else [])
