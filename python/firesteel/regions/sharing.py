"""The backend that `firesteel.compile` gives Dynamo for a model, around the one that compiles."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from .._compat.dynamo_calls import CallHandler, ModuleCall, Variable
from .._compat.dynamo_trace import Trace
from .pieces import compile_in_pieces
from .plan import find_layers
from .tracer import Frame, Tracer


class SharingBackend(CallHandler):
    def __init__(self, model: nn.Module, backend: Callable[..., Any]) -> None:
        self.__name__ = getattr(backend, "__name__", "firesteel")
        # Dynamo keeps a backend for as long as it keeps code, which can outlive the model.
        self._model = weakref.ref(model)
        self._backend = backend

    def handle(self, tx: Any, call: ModuleCall) -> Variable | None:
        model = self._model()
        if model is None:
            return None
        trace = Trace(tx)
        frame = trace.kept_for_frame(lambda: Frame(find_layers(model), trace.attempts))
        return trace.kept_for_attempt(lambda: Tracer(frame)).handle(trace, call)

    def __call__(self, gm: fx.GraphModule, examples: list[Any], **options: Any) -> Any:
        return compile_in_pieces(gm, examples, functools.partial(self._backend, **options))

    def reset(self) -> None:
        if hasattr(self._backend, "reset"):
            self._backend.reset()
