"""Sees arguments and results as tuples, lists and dicts, whatever their classes."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace

import torch

Parts = tuple[object, ...] | list[object] | dict[object, object]

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def is_constant(value: object) -> bool:
    return type(value) in _CONSTANTS


def plain_parts(value: object) -> Parts | None:
    """Copies a container into a plain one. A dataclass gives a dict. None for all else."""
    if isinstance(value, tuple | list):
        return tuple(value) if isinstance(value, tuple) else list(value)
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, SimpleNamespace):
        return dict(vars(value).items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def places(tree: object, place: str) -> Iterator[tuple[str, object]]:
    """Yields each leaf of plain containers, after the Python that leads to it from `place`."""
    if isinstance(tree, tuple | list | dict):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from places(item, f"{place}[{key!r}]")
    else:
        yield place, tree
