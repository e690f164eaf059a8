"""The backend that `firesteel.compile` gives Dynamo for a model, around the one that compiles."""

import functools
import logging
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from .._compat.dynamo.calls import CallHandler, ModuleCall, OwnBackend, Variable
from .._compat.dynamo.guards import Checks
from .._compat.dynamo.trace import GraphBreak, Trace
from ..blocks.layers import layer_nodes
from ..driver import compile_with_backend
from .groups import find_layers
from .tracer import Frame, Tracer

log = logging.getLogger(__name__)


class SharingBackend(CallHandler):
    def __init__(
        self, model: nn.Module, backend: Callable[..., Any], recompiles: int | None
    ) -> None:
        super().__init__()
        self.recompiles = recompiles
        self.__name__ = getattr(backend, "__name__", "firesteel")
        # Dynamo keeps a backend for as long as it keeps code, which can outlive the model.
        self._model = weakref.ref(model)
        self._backend = backend
        self._announced: set[type] = set()

    def handle(self, tx: Any, call: ModuleCall) -> Variable:
        trace = Trace(tx)
        frame = self._frame_of(trace)
        if id(trace.frame_self()) in frame.plan.group_of:
            self._announce_break(trace.frame_self())
        try:
            tracer = trace.kept_for_attempt(lambda: Tracer(frame, Checks(self.interrupts)))
            return tracer.handle(trace, call)
        except GraphBreak:
            if trace.may_break and id(call.module.value) in frame.plan.group_of:
                self._announce_break(call.module.value)
            raise

    def before_gradient_hook(self, tx: Any) -> None:
        frame = self._frame_of(Trace(tx))
        if shared := frame.plan.groups.keys() - frame.unshared:
            frame.give_up(shared, "the model puts a hook on a tensor that it computes")

    def _frame_of(self, trace: Trace) -> Frame:
        model = self._model()
        assert model is not None  # A call of it is under way.
        return trace.kept_for_frame(lambda: Frame(find_layers(model), trace.attempts))

    def _announce_break(self, layer: object) -> None:
        if type(layer) not in self._announced:
            self._announced.add(type(layer))
            log.warning(
                "firesteel: there is a graph break in %s or in the loop that calls it, so the code "
                "around these layers may run eagerly. Pass fullgraph=True to see where it is.",
                type(layer).__name__,
            )

    def __call__(self, gm: fx.GraphModule, examples: list[Any], **options: Any) -> Any:
        backend = functools.partial(self._backend, **options)
        if isinstance(self._backend, OwnBackend) or not layer_nodes(gm.graph):
            return backend(gm, examples)
        return compile_with_backend(gm, examples, backend)

    def reset(self) -> None:
        if hasattr(self._backend, "reset"):
            self._backend.reset()
