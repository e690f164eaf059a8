"""Where the pieces of a model's sharded parameters lie."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Any

from torch import nn

from .._compat.distributed.sharded import is_dtensor
from .findings import Sharding


def shardings(candidates: Iterable[object]) -> list[Sharding]:
    """Describe the DTensor parameters of those that are modules. Equal layouts are listed once."""
    found: dict[Hashable, Sharding] = {}
    parameter: Any
    for module in candidates:
        for name, parameter in module.named_parameters() if isinstance(module, nn.Module) else ():
            if is_dtensor(parameter):
                key = parameter.shape, parameter.placements, parameter.device_mesh
                if key not in found:
                    found[key] = _sharding(*key)
                found[key].parameters.append(name)
    return list(found.values())


def _sharding(shape: Any, placements: Any, mesh: Any) -> Sharding:
    from ..distributed import local_shape_and_offset

    coordinates = itertools.product(*map(range, mesh.shape))
    shards = {
        rank: local_shape_and_offset(shape, mesh.shape, coordinate, placements)
        for rank, coordinate in zip(mesh.mesh.flatten().tolist(), coordinates)
    }
    return Sharding([], tuple(shape), ", ".join(map(repr, placements)), shards)
