"""The adapter to Hugging Face's `Cache`, in which a layer finds its slot by `layer_idx`.

A trace that depends on that number fits one layer only. So the traced layer gets an index that is
no number, and a cache in which only that index finds anything. Any other use of the index breaks
the graph, and the layers are then traced one by one. Dynamo traces the classes here.
"""

import sys
from typing import Any

from torch import nn

from .._compat.dynamo.trace import break_graph

INDEX_NAME = "layer_idx"
# The attributes of a cache that hold an entry for each layer.
SLOT_LIST = "layers"
SLOT_FLAGS = "is_updated"
# If set, the cache makes a missing slot by calling this.
SLOT_MAKER = "layer_class_to_replicate"


def is_cache(cls: type | None) -> bool:
    library = sys.modules.get("transformers.cache_utils")
    return library is not None and cls is not None and issubclass(cls, library.Cache)


def slot_index(layer: nn.Module) -> int | None:
    """The slot that the layer's parts agree on."""
    found = [x for module in layer.modules() if (x := vars(module).get(INDEX_NAME)) is not None]
    agree = all(type(index) is int and index == found[0] >= 0 for index in found)
    return found[0] if found and agree else None


def hide_index(stand_in: nn.Module, index: "OwnIndex") -> None:
    for module in stand_in.modules():
        if vars(module).get(INDEX_NAME) is not None:
            vars(module)[INDEX_NAME] = index


def _untraceable(*_: object) -> Any:
    break_graph()


class OwnIndex:
    """Some number from 0 up to, and not including, `bound`."""

    def __init__(self, bound: int | None) -> None:
        self.bound = bound

    def __lt__(self, other: int) -> bool:
        if self.bound is None or other < self.bound:
            break_graph()
        return True

    def __ge__(self, other: int) -> bool:
        return not self.__lt__(other)

    # Arithmetic fails by itself. These would succeed, with another result than a number gives.
    __eq__ = __ne__ = __bool__ = __hash__ = __str__ = __repr__ = __format__ = _untraceable


class OwnSlot:
    """A list or dict with an entry for each layer, of which one can be reached."""

    value: Any
    present: bool
    length: int | None

    def __contains__(self, index: object) -> bool:
        if not hasattr(index, "bound"):
            break_graph()
        return self.present

    def __getitem__(self, index: object) -> Any:
        if not self.__contains__(index):
            break_graph()
        return self.value

    def get(self, index: object, default: Any = None) -> Any:
        return self.value if self.__contains__(index) else default

    def __setitem__(self, index: object, value: Any) -> None:
        self.__contains__(index)
        self.value = value
        self.present = True

    def __len__(self) -> int | None:
        if self.length is None:
            break_graph()
        return self.length

    __iter__ = __eq__ = __ne__ = _untraceable


def make_object(cls: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(cls)
    for name, value in attributes.items():
        setattr(made, name, value)
    return made
