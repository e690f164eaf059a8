"""The state outside a graph that decides what the graph compiles to."""

from collections.abc import Iterable

from ..cache.key import Keyed, memory_key
from ..options import Options


def ambient_key(options: Options, device_types: Iterable[str]) -> str:
    return memory_key(Keyed.BLOCK_IN_MEMORY, device_types, options)
