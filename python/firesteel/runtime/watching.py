"""Running a program step by step for whoever watches: the profiler, a check or a report.

One program serves every layer that shares its block, so the watcher, which knows the layer, is
found at each call: from the block's caller, or in backward from the autograd node that is running.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from .._compat.tensors.autograd_nodes import next_node_number, nodes_since, running_node
from .program import Program, Step

Around = Callable[[Step], AbstractContextManager[Any]]
# Runs a program on its arguments, with each step inside the context that is made for it.
Stepper = Callable[[list[Any], Around], Sequence[Any]]
Watcher = Callable[[Program, Stepper, list[Any]], Sequence[Any]]
FindWatcher = Callable[[], Watcher]


class KernelMismatch(RuntimeError):
    """With `check_kernels`: a compiled kernel did not do what the IR's interpreter does."""


class _Thread(threading.local):
    watcher: Watcher | None = None


_thread = _Thread()
_KEY = "firesteel.watcher"


def current_watcher() -> Watcher | None:
    if _thread.watcher is not None:
        return _thread.watcher
    node: Any = running_node()
    return None if node is None else node.metadata.get(_KEY)


def call_watched(find_watcher: FindWatcher, call: Callable[..., Any], *args: Any) -> Any:
    """Call a block. Its programs go through the watcher, now and in backward."""
    outer, first = _thread.watcher, next_node_number()
    _thread.watcher = watcher = find_watcher()
    try:
        results = call(*args)
    finally:
        _thread.watcher = outer
    # An input that the block updates has a new history too.
    for node in nodes_since(first, [*results, *args]):
        node.metadata[_KEY] = watcher
    return results
