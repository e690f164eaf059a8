"""Compiling and running the user's call in a session of its own."""

import operator
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge

from .._compat.dynamo import visit as dynamo_visit
from .._compat.dynamo.given_options import options_of
from .._compat.modules.calls import uncompiled
from .._compat.tensors.autograd_nodes import next_node_number, nodes_since
from ..backend import Backend
from ..blocks.layers import layer_call, layer_nodes
from ..context.session import Session
from ..pytree import tree_leaves
from ..regions.model import original_of
from .gather import gather
from .recording import Observations
from .report import Report
from .shards import shardings
from .state import Snapshot

# Those of a compiled model's options that decide what it holds in memory.
_KEPT_OPTIONS = ("memory_budget", "drop_logits")


def explain(f: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Compile `f` afresh, call it once on these arguments, and undo what it changed.

    If it returns tensors that require a gradient, their backward is run too.
    """
    if not callable(f):
        raise TypeError(f"firesteel.explain takes a module or a function, not {type(f).__name__}.")
    options, f = _kept_options(f), original_of(uncompiled(f))
    snapshot, recording = Snapshot(f, args, kwargs), Observations()
    backend = _Backend(recording, snapshot, options)
    entry, leading = _entry(f)

    try:
        given = [*map(_expendable, args)]
        named = {name: _expendable(value) for name, value in kwargs.items()}
        with dynamo_visit.visiting(), dynamo_visit.graph_breaks() as breaks:
            compiled = dynamo_visit.compile_apart(entry, backend)
            start, first = time.perf_counter(), next_node_number()
            try:
                results = compiled(*leading, *given, **named)
                if recording.awaits_backward():
                    _run_backward(results, first)
                elapsed = time.perf_counter() - start
            finally:
                snapshot.restore()
        seconds = backend.session.recorder.snapshot().seconds
        rest = elapsed - sum(seconds.values()) - recording.seconds
        name = getattr(f, "__qualname__", type(f).__name__)
        report = gather(name, recording, {"dynamo": max(rest, 0), **seconds}, breaks)
        report.shardings = shardings([*leading, *args, *kwargs.values()])
        return report
    finally:
        backend.forget()


def _kept_options(f: object) -> dict[str, object]:
    given = options_of(f)
    if original_of(f) is not f:
        given = operator.attrgetter("_compiled.options")(f).get("options") or {}
    return {name: given[name] for name in _KEPT_OPTIONS if name in given}


class _Backend(Backend):
    def __init__(
        self, recording: Observations, snapshot: Snapshot, options: dict[str, object]
    ) -> None:
        super().__init__()
        self.session = Session(observer=recording)
        self._snapshot, self._options = snapshot, options

    def __call__(self, gm: Any, example_inputs: Sequence[object], **settings: Any) -> Any:
        # A parameter may be reached in a way that the snapshot does not follow.
        held = [x for node in layer_nodes(gm.graph) for x in layer_call(node).tensors()]
        self._snapshot.add([x for x in (*example_inputs, *held) if isinstance(x, nn.Parameter)])
        return super().__call__(gm, example_inputs, **{**settings, "options": self._options})

    def forget(self) -> None:
        """Let go of all state, since Dynamo keeps every backend that it has been given."""
        self.session, self._snapshot = Session(), Snapshot()


def _call(self: Any, /, *args: object, **kwargs: object) -> Any:
    return self(*args, **kwargs)  # The paths of modules under `self` are the model's own.


def _entry(f: Callable[..., object]) -> tuple[Callable[..., object], tuple[object, ...]]:
    """Give a function with a code object of its own, and what to pass ahead of the arguments."""
    leading: tuple[object, ...] = ()
    if isinstance(f, types.MethodType):
        leading, f = (f.__self__,), f.__func__
    if not isinstance(f, types.FunctionType) or hasattr(f, "__wrapped__"):
        f, leading = _call, (f, *leading)
    copy = types.FunctionType(
        f.__code__.replace(), f.__globals__, f.__name__, f.__defaults__, f.__closure__
    )
    copy.__kwdefaults__ = f.__kwdefaults__
    return copy, leading


def _expendable(value: object) -> object:
    """Copy a computed tensor, since an update in place would add to its history for good."""
    return value.clone() if isinstance(value, torch.Tensor) and not value.is_leaf else value


def _run_backward(results: object, first: int) -> None:
    """Run backward to where the call began, leaving `.grad` and older graphs alone."""
    tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
    nodes = nodes_since(first, tensors)
    outputs = [x for x in tensors if x.grad_fn in nodes]
    # Beside a loss, other results such as logits get no gradient.
    outputs = [x for x in outputs if not x.dim()] or outputs
    edges = {edge for node in nodes for edge in node.next_functions if edge[0] is not None}
    inputs: Any = [GradientEdge(node, number) for node, number in edges if node not in nodes]
    if outputs and inputs:
        torch.autograd.grad(outputs, inputs, [*map(torch.ones_like, outputs)], allow_unused=True)
