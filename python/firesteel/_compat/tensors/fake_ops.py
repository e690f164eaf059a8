"""Running single ops on fake tensors, and reading what they give."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import cast

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.exc import RestartAnalysis
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, compute_unbacked_bindings
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import KeyPath

__all__ = ["FakeTensorMode", "RestartAnalysis", "TorchDispatchMode"]

# Where in a node's result each size that depends on data is found.
_Bindings = dict[sympy.Symbol, KeyPath]


def fake_mode_of(values: Iterable[object]) -> FakeTensorMode:
    """Find the first fake tensor's mode, else the one that torch traces with, else make one."""
    shape_env = None
    for value in values:
        if isinstance(value, torch.Tensor) and hasattr(value, "fake_mode"):
            return value.fake_mode
        if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            shape_env = value.node.shape_env
    tracing = cast(FakeTensorMode | None, torch._guards.detect_fake_mode())
    return tracing or FakeTensorMode(shape_env=shape_env or ShapeEnv())


@contextmanager
def faking(mode: FakeTensorMode, *, cached: bool = True) -> Iterator[None]:
    """Run ops as the graph spells them. Data-dependent sizes that nobody binds are forgotten."""
    env = mode.shape_env
    settings = mode.allow_non_fake_inputs, mode.cache_enabled
    waiting = list(env.pending_fresh_unbacked_symbols) if env else []
    mode.allow_non_fake_inputs, mode.cache_enabled = True, mode.cache_enabled and cached
    # A tensor remembers the size that `nonzero` or `item` gave for it, until the epoch changes.
    mode.epoch += 1
    try:
        if env:
            env.pending_fresh_unbacked_symbols.clear()
        dispatcher = enable_python_dispatcher() if env else nullcontext()
        with torch.no_grad(), torch._C._DisableAutocast(), dispatcher, mode:
            yield
    finally:
        mode.allow_non_fake_inputs, mode.cache_enabled = settings
        if env:
            env.pending_fresh_unbacked_symbols[:] = waiting


def bind_fresh_sizes(mode: FakeTensorMode, value: object, former: _Bindings) -> _Bindings:
    """Work out the `unbacked_bindings` of a value just computed inside `faking`.

    A fresh symbol is renamed to the one that `former` has in its place, since the rest of the graph
    and its run-time checks speak of that one.
    """
    env = mode.shape_env
    if env is None:
        return {}
    bindings = {}
    for symbol, path in (compute_unbacked_bindings(env, value, peek=True) or {}).items():
        for old, old_path in former.items():
            if old_path == path and old.is_integer == symbol.is_integer:
                old = env.unbacked_renamings.get(old, old)
                env._rename_unbacked_to(symbol, old)
                symbol = old
                break
        bindings[symbol] = path
    return bindings


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased
