"""How to make a layer's stand-in and its check again, in a process that has not traced it."""

from typing import NamedTuple

import torch
from torch import nn

from .._compat.dynamo.loading import Source
from . import kv_cache
from .footprint import Footprint
from .likeness import Likeness, likeness_to
from .stand_in import StandIn


class LayerRecipe(NamedTuple):
    """Names the parts of a stand-in by their positions. Compare the check that it gives."""

    # The layer that was copied.
    source: Source
    answers: list[bool]
    with_hooks: bool
    # The bound of the index that hid its `layer_idx`, in a tuple, if one did.
    own_index: tuple[int | None] | None
    names: frozenset[object]
    words: frozenset[str]
    listed: list[int]
    handled: list[int]
    tensors: list[int]
    mutates: bool

    @classmethod
    def of(
        cls,
        source: Source,
        stand_in: StandIn,
        index: kv_cache.OwnIndex | None,
        footprint: Footprint,
        tensors: list[torch.Tensor],
        mutates: bool,
    ) -> "LayerRecipe":
        position = {id(part): at for at, part in enumerate(stand_in.parts)}
        return cls(
            source,
            stand_in.answers,
            stand_in.with_hooks,
            None if index is None else (index.bound,),
            frozenset(name for name in footprint.names if isinstance(name, str)),
            footprint.words,
            sorted(map(position.__getitem__, footprint.listed)),
            sorted(map(position.__getitem__, footprint.handled)),
            [position[id(tensor)] for tensor in tensors],
            mutates,
        )

    def follow(self, layer: nn.Module) -> tuple[nn.Module, Likeness]:
        """Make the stand-in and the check. A layer that is built otherwise may raise anything."""
        answers = iter(self.answers)
        stand_in = StandIn(layer, lambda value, path: next(answers, False), self.with_hooks)
        parts = stand_in.parts
        try:
            if self.own_index is not None:
                kv_cache.hide_index(stand_in.module, kv_cache.OwnIndex(*self.own_index))
            listed, handled = (
                frozenset(id(parts[at]) for at in x) for x in (self.listed, self.handled)
            )
            footprint = Footprint(self.names, listed, self.words, handled, [], {})
            tensors = [parts[at] for at in self.tensors]
            return stand_in.module, likeness_to(stand_in, footprint, tensors, self.mutates)
        finally:
            stand_in.release()
