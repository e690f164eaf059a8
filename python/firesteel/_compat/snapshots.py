"""Snapshots, which spare a check that has passed as long as nothing that it reads has changed."""

import gc
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import TensorGuards
from torch._guards import CompileContext

from .._core.snapshot import Snapshot as Snapshot
from .native import direct_data_pointers

# Checks compare these by value, so one that is freed must not leave its address to another.
VALUE_TYPES = (int, float, complex, str, range, torch.device, torch.dtype)
_NO_SETTING = (type, types.ModuleType, types.FunctionType, nn.Module)
_MOST_SETTINGS = 256


class Patience:
    """Says when to take a snapshot: soon, and ever later for objects that keep changing."""

    def __init__(self) -> None:
        self._passes, self._wanted = 0, 1

    def is_over(self) -> bool:
        """Counts one pass of the full check. Those of a compile are left out, to keep it short."""
        if CompileContext.try_get() is not None:
            return False
        self._passes += 1
        if self._passes < self._wanted:
            return False
        self._passes, self._wanted = 0, 16 * self._wanted
        return True


def snapshot_of(
    root: object, parts: Iterable[object], more_values: Iterable[type] = ()
) -> Snapshot | None:
    """Records what these objects hold, and all but the elements of those that are tensors.

    None if the root does not lead to them all, or they cannot be recorded.
    """
    wanted: dict[int, object] = {}
    for part in parts:
        wanted[id(part)] = part
        if issubclass(type(part), torch.Tensor):
            if (settings := _settings_of(part)) is None:
                return None
            wanted |= settings
        elif type(part) is OrderedDict and gc.get_referents(part):
            wanted[id(vars(part))] = vars(part)
    if not all(map(_can_be_checked, wanted.values())):
        return None
    kept = (*VALUE_TYPES, *more_values)
    try:
        snapshot = Snapshot(
            root, set(wanted), kept, torch.Tensor, _check_of, direct_data_pointers()
        )
    except ValueError:  # A container is huge.
        return None
    return None if any(map(snapshot.lacks, wanted.values())) else snapshot


def _can_be_checked(part: Any) -> bool:
    """`TensorGuards` ends the process if a tensor has no sizes or strides."""
    if not issubclass(type(part), torch.Tensor):
        return True
    with torch._C.DisableTorchFunction():
        return part.layout is torch.strided and not part.is_nested


def _settings_of(tensor: object) -> dict[int, object] | None:
    """Finds a tensor's attributes: Dynamo's marks on a plain one, and all that a subclass has."""
    attributes = vars(tensor)
    found: dict[int, object] = {id(attributes): attributes}
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return found | {id(x): x for x in attributes.values() if type(x) is set}
    todo = [*attributes.values()]
    while todo and len(found) <= _MOST_SETTINGS:
        value = todo.pop()
        is_composite = gc.is_tracked(value) or type(value) is dict
        if is_composite and id(value) not in found and not issubclass(type(value), _NO_SETTING):
            found[id(value)] = value
            todo += gc.get_referents(value)
    return None if todo else found


def _check_of(*tensors: torch.Tensor) -> Callable[..., bool]:
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
