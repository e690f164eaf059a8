"""Hearing of the redistributions that DTensor makes unasked, in eager and in compiled code.

torch reports each one to a class method, and only while the op runs in Python. Compiled code
skips that, so `announcing` reports on its behalf. Nothing is patched until someone listens.
"""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.fx import Graph
from torch.utils._pytree import tree_map_only

from ..patches import Patch

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement

    from .placements import DTensorSpec


@dataclass(frozen=True, slots=True)
class Redistribution:
    op: str
    source: tuple["Placement", ...]
    target: tuple["Placement", ...]
    communicates: bool


_Result = TypeVar("_Result")
Listener = Callable[[Redistribution], None]


class _ThreadState(threading.local):
    listener: Listener | None = None


_thread = _ThreadState()


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Make `listener` this thread's only one."""
    if listener is not None:
        _install_hook()
    outer, _thread.listener = _thread.listener, listener
    try:
        yield
    finally:
        _thread.listener = outer


def _install_hook() -> None:
    observe = Patch.REDISTRIBUTION.current()
    if not isinstance(observe, functools.partial):
        Patch.REDISTRIBUTION.for_good(staticmethod(functools.partial(_observe, observe)))


def _observe(
    original: Callable[..., None], source: "DTensorSpec", target: "DTensorSpec", message: Any
) -> None:
    original(source, target, message)
    if _thread.listener is None:
        return
    from torch.distributed.tensor._collective_utils import redistribute_cost
    from torch.distributed.tensor._op_schema import OpSchema

    from .placements import StridedShard

    # The message is lazy. It holds the op or its schema, except for `from_local`'s backward.
    op = message.args[0] if message.args else "The backward of from_local"
    op = op.op if isinstance(op, OpSchema) else op
    # torch's cost model takes gathering a strided shard to be free.
    moves = zip(source.placements, target.placements)
    communicates = any(isinstance(old, StridedShard) and old != new for old, new in moves)
    communicates = communicates or redistribute_cost(source, target) > 0
    _thread.listener(Redistribution(str(op), source.placements, target.placements, communicates))


def announcing(
    run_graph: Callable[..., object], compiled: Callable[..., _Result]
) -> Callable[..., _Result]:
    """Wrap `compiled` to tell a listener what its graph redistributes when it runs eagerly."""
    found: list[Redistribution] | None = None

    @functools.wraps(compiled)
    def call(*args: object) -> _Result:
        nonlocal found
        if (listener := _thread.listener) is not None:
            if found is None:
                found = _rehearse(run_graph, args)
            for redistribution in found:
                listener(redistribution)
        return compiled(*args)

    return call


def has_dtensors(graph: Graph) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    examples = (node.meta.get("example_value") for node in graph.nodes)
    return dtensor is not None and any(isinstance(x, dtensor) for x in examples)


def _rehearse(run_graph: Callable[..., object], args: tuple[object, ...]) -> list[Redistribution]:
    """Find the moves on fake tensors, since a cache hit or a reused block skips tracing."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    fakes = tree_map_only(torch.Tensor, mode.from_tensor, args)
    found: list[Redistribution] = []
    # A graph may end in another grad mode than it began in.
    with torch.set_grad_enabled(torch.is_grad_enabled()), listening(found.append), mode:
        run_graph(*fakes)
    return found
