"""What a piece takes from outside, described so that equal texts can share compiled code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._compat.dynamo import nodes
from .._compat.dynamo.weights import is_weight
from .._compat.tensors import symbols
from .describe import Describer, UsersNames, local
from .flat import FlatGraph, storages_in
from .safety import Limits

_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter, nodes.PlainExample)


@dataclass(frozen=True, slots=True)
class Boundary:
    # One for each value read from outside.
    texts: tuple[str, ...]
    # What the piece is called with: first these sizes, each with its expression as the key...
    sizes: dict[Any, Any]
    # ...and then these values.
    values: list[int]
    # False if it has a symbol whose value no input of the graph gives.
    is_complete: bool
    # The positions, among the sizes and then the values, of the weights that are frozen.
    frozen: frozenset[int]
    # The values that come channels-last.
    turned: frozenset[int]


class Boundaries:
    """Describes the values of one graph."""

    def __init__(
        self,
        flat: FlatGraph,
        limits: Limits,
        example_inputs: Sequence[object],
        freeze: bool = False,
        turned: frozenset[int] = frozenset(),
    ) -> None:
        """The `turned` values lie channels-last if they cross a cut."""
        self.turned = turned
        inputs = flat.order.leaves[: flat.order.input_count] if freeze else []
        self.frozen = frozenset(at for at, node in enumerate(inputs) if is_weight(node))
        self._flat = flat
        self._limits = limits
        self._example_inputs = example_inputs
        self._static_texts: dict[int, str] = {}
        self._users_names = UsersNames()

    def tints(self) -> list[int]:
        """Parameters of different shapes tell one stack of layers from the next."""
        numbers: dict[Any, int] = {}
        tints = [0] * len(self._flat.order.leaves)
        for leaf, example in enumerate(self._flat.order.leaf_examples):
            if nodes.is_parameter(example):
                text = self._text(leaf, Describer(self._users_names))
                tints[leaf] = numbers.setdefault(text, len(numbers) + 1)
        for leaf, subgraph in self._flat.subgraphs.items():
            tints[leaf] = numbers.setdefault(subgraph.text, len(numbers) + 1)
        return tints

    def of(self, inputs: Iterable[int]) -> Boundary:
        flat, describe = self._flat, Describer(self._users_names)
        texts, values = [], []
        compound: dict[Any, Any] = {}
        owners: dict[Any, int] = {}
        for position, value in enumerate(inputs):
            example, text = flat.examples[value], self._text(value, describe)
            if isinstance(example, torch.Tensor):
                values.append(value)
                shared = storages_in(example)
                sharers = {owners.setdefault(storage, position) for storage in shared} - {position}
                if sharers:
                    same = owners.setdefault((id(example),), position)
                    text += f" sharing memory with {sorted(sharers)}, the same tensor as {same}"
                owners.setdefault((id(example),), position)
            elif is_size(flat, value):
                for size in example if isinstance(example, tuple) else (example,):
                    if type(size) is not int and not symbols.expression_of(size).is_number:
                        compound.setdefault(symbols.expression_of(size), size)
            elif value not in flat.attributes:
                values.append(value)
            texts.append(text)
        sources = flat.order.sources
        sizes = {
            symbol: sources[symbol].example for symbol in describe.symbols if symbol in sources
        }
        is_complete = len(sizes) == len(describe.symbols)
        sizes |= compound
        frozen = frozenset(at for at, x in enumerate(values, len(sizes)) if x in self.frozen)
        return Boundary(
            tuple(texts), sizes, values, is_complete, frozen, self.turned.intersection(values)
        )

    def _text(self, value: int, describe: Describer) -> str:
        if value in self._static_texts:
            return self._static_texts[value]
        flat, example = self._flat, self._flat.examples[value]
        if value in flat.attributes and not isinstance(example, torch.Tensor):
            return flat.attribute_text(value)
        text = describe.example(example) + " turned" * (value in self.turned)
        if value < flat.order.input_count:
            text += self._input_text(value)
        if "$" not in text:
            self._static_texts[value] = text
        return text

    def _input_text(self, position: int) -> str:
        """What the real input shows and its example does not."""
        given, example = self._example_inputs[position], self._flat.examples[position]
        if example is None or type(example) is int:
            return local(self._flat.order.leaves[position])
        if not isinstance(given, torch.Tensor):
            return ""
        text = " frozen" if position in self.frozen else ""
        if type(given) not in _ORDINARY_TYPES and type(given) is not type(example):
            text += f" as {Describer(self._users_names)(type(given))}"
        if position in self._limits.updated_inputs and given.requires_grad:
            text += f" updated, is_leaf={given.is_leaf}"
        if position in self._limits.reshaped_inputs:
            # Which of its sizes were symbolic before is no longer known.
            before = local(given) if self._flat.order.sources else Describer().example(given)
            text += f" but first {before}"
        return text


def is_size(flat: FlatGraph, value: int) -> bool:
    """Whether it is an integer, or a tuple of them, that follows from the graph's symbols."""
    if value < flat.order.input_count:
        return isinstance(flat.examples[value], torch.SymInt)
    return value < len(flat.order.leaves) and value not in flat.attributes
