"""A front end without Dynamo: ops on lazy tensors are recorded, then compiled and run together."""

import copy
from dataclasses import fields

from . import state
from .convert import materialize, to_lazy
from .errors import ManifestError
from .routing import describe_nodes, force_fallback, load_manifest
from .run import sync

__all__ = [
    "ManifestError",
    "describe_nodes",
    "force_fallback",
    "load_manifest",
    "materialize",
    "metrics",
    "sync",
    "to_lazy",
]


def metrics(reset: bool = False) -> state.Metrics:
    """Count what all threads have recorded, run eagerly, compiled and executed. It runs nothing."""
    with state.lock:
        found, zero = copy.deepcopy(state.counts), state.Metrics()
        for field in fields(zero) if reset else ():
            setattr(state.counts, field.name, getattr(zero, field.name))
    return found
