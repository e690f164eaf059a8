"""The backends for which Dynamo traces each repeated layer once."""

import functools
import logging
from collections.abc import Callable, Collection
from typing import Any

from torch import fx

from .._compat.dynamo.calls import ModuleCall
from .._compat.dynamo.frames import FrameBackend, PendingFrame, Verdict
from .._compat.dynamo.guards import Checks
from .._compat.dynamo.trace import GraphBreak, Trace
from .._compat.dynamo.variables import Variable
from .frame import Frame

log = logging.getLogger(__name__)


class LayerSharing(FrameBackend):
    """Turns each call of a repeated layer into one node. What that takes is imported when met."""

    def handle(self, tx: object, call: ModuleCall) -> Variable:
        trace = Trace(tx)
        frame = _frame_of(trace)
        group = frame.group_of(trace, call.module)
        if group is None:
            return call.trace(call.module, call.args, call.kwargs)
        from .tracer import Tracer

        tracer = trace.kept_for_attempt(lambda: Tracer(frame, Checks(self.interrupts)))
        return tracer.handle(trace, call, group)

    def needs_whole_graph(self, tx: object, reason: str) -> None:
        frame = _frame_of(Trace(tx))
        frame.shares = False
        if shared := frame.plan.groups.keys() - frame.unshared:
            frame.give_up(shared, reason)

    def has_added_calls(self, gm: fx.GraphModule) -> bool:
        from ..blocks.layers import layer_nodes

        return bool(layer_nodes(gm.graph))


def _frame_of(trace: Trace) -> Frame:
    return trace.kept_for_frame(lambda: Frame(trace.attempts))


class ModelBackend(LayerSharing):
    """What `firesteel.compile` gives Dynamo for a model, around the backend that compiles."""

    def __init__(
        self, backend: Callable[..., Any], layers: Collection[int], recompiles: int | None
    ) -> None:
        """`layers` has the `id` of each of the model's."""
        super().__init__()
        self.recompiles = recompiles
        self.__name__ = getattr(backend, "__name__", "firesteel")
        self._backend = backend
        self._layers = layers
        self._announced: set[type] = set()

    def serve(self, frame: PendingFrame) -> Verdict:
        if isinstance(self._backend, OwnBackend):
            return self._backend.serve_for(self, frame)
        return frame.trace(self)

    def handle(self, tx: object, call: ModuleCall) -> Variable:
        trace = Trace(tx)
        self._announce_break(trace.frame_self())
        try:
            return super().handle(tx, call)
        except GraphBreak:
            if trace.may_break:
                self._announce_break(call.module.value)
            raise

    def _announce_break(self, module: object) -> None:
        if id(module) in self._layers and type(module) not in self._announced:
            self._announced.add(type(module))
            log.warning(
                "firesteel: there is a graph break in %s or in the loop that calls it, so the code "
                "around these layers may run eagerly. Pass fullgraph=True to see where it is.",
                type(module).__name__,
            )

    def __call__(self, gm: fx.GraphModule, examples: list[object], **options: object) -> object:
        backend = functools.partial(self._backend, **options)
        if isinstance(self._backend, OwnBackend) or not self.has_added_calls(gm):
            return backend(gm, examples)
        from ..driver import compile_with_backend

        return compile_with_backend(gm, examples, backend)

    def reset(self) -> None:
        if hasattr(self._backend, "reset"):
            self._backend.reset()


class OwnBackend(LayerSharing):
    """A backend that compiles graphs with calls of layers in them as they are."""

    def serve(self, frame: PendingFrame) -> Verdict:
        return self.serve_for(self, frame)

    def serve_for(self, handler: LayerSharing, frame: PendingFrame) -> Verdict:
        """Serve a frame whose guards report to `handler`, which also traces its layers."""
        return frame.trace(handler)
