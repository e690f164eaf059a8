"""Hearing of each frame that Dynamo is about to compile for one of firesteel's backends.

Dynamo has no hook for this, so one function of it is wrapped for good. Everything else is changed
only while such a frame compiles, and Dynamo compiles one frame at a time, whichever thread asks.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import CodeType
from typing import Any

from torch._dynamo.backends.registry import lookup_backend as lookup_backend
from torch._dynamo.convert_frame import compile_lock as compile_lock
from torch._dynamo.types import ConvertFrameReturn
from torch.fx import GraphModule

from .. import idle_work
from ..internals import signature_with
from ..patches import Patch
from ..tensors import fake_results
from .calls import CallHandler, guarding_global_hooks, guarding_strictly, handling_calls
from .grad_mode_uses import marking_grad_mode_uses
from .gradient_calls import gradient_calls_traced
from .picked_items import guarding_picked_items, picking_items
from .recurrent import recurrent_layers_traced
from .shortcuts import add_shortcut

_PARAMETERS = ("code", "globals", "locals", "builtins", "compiler_fn", "one_graph", "hooks")
_MORE_PARAMETERS = ("closure", "export", "cache_entry", "cache_size", "compile_id", "package")

# What tells Dynamo to run new code under these guards, or to leave the frame alone.
Verdict = ConvertFrameReturn


class PendingFrame:
    """A frame that has no compiled code which fits its arguments."""

    def __init__(self, compile_frame: Callable[..., Verdict], call: inspect.BoundArguments) -> None:
        self._compile_frame = compile_frame
        self._call = call
        self.arguments = call.arguments
        self.code: CodeType = call.arguments["code"]
        self.globals: dict[str, object] = call.arguments["globals"]
        self.locals: dict[str, object] = call.arguments["locals"]
        wrapper = _wrapper_in(call.arguments["compiler_fn"])
        # What `torch.compile` was given, and passes on to its backend.
        self.mode: str | None = wrapper.kwargs.get("mode")
        self.options: Mapping[str, object] | None = wrapper.kwargs.get("options")
        self.dynamic: bool | None = wrapper.dynamic
        self.is_split_for_ddp = _splitter_in(call.arguments["compiler_fn"]) is not None
        self.is_saved = call.arguments["package"] is not None or call.arguments["export"]

    def trace(self, handler: CallHandler | None) -> Verdict:
        """Have Dynamo compile it, with `handler` tracing its calls of modules."""
        with ExitStack() as stack:
            stack.enter_context(fake_results.as_in_eager())
            stack.enter_context(recurrent_layers_traced())
            if not self.is_split_for_ddp:
                before = None if handler is None else handler.needs_whole_graph
                stack.enter_context(gradient_calls_traced(before))
            if handler is not None:
                compiler = self.arguments["compiler_fn"]
                if self.is_split_for_ddp:
                    compiler = self.arguments["compiler_fn"] = _unless_cut(compiler, handler)
                picking = picking_items(compiler) if self._may_be_another_layer() else []
                for context in (*handling_calls(handler, compiler), *picking):
                    stack.enter_context(context)
            for context in (guarding_global_hooks(), *marking_grad_mode_uses()):
                stack.enter_context(context)
            return self._compile_frame(*self._call.args, **self._call.kwargs)

    def _may_be_another_layer(self) -> bool:
        """Whether this code has been compiled before, by a Dynamo that will not save its guards."""
        return not self.is_saved and self.arguments["cache_size"].num_cache_entries > 0


class FrameBackend(CallHandler):
    """A backend of this class decides how each of its frames gets its code."""

    # How often a frame may be compiled at least, or None to leave Dynamo's limits alone.
    recompiles: int | None = None

    def __init__(self) -> None:
        super().__init__()
        _notice_frames()

    def serve(self, frame: PendingFrame) -> Verdict:
        raise NotImplementedError


@functools.cache
def _notice_frames() -> None:
    compile_frame = Patch.COMPILE_FRAME.current()
    signature = signature_with(compile_frame, *_PARAMETERS, *_MORE_PARAMETERS)

    @functools.wraps(compile_frame)
    def compile_or_serve(*args: object, **kwargs: object) -> Verdict:
        call = signature.bind(*args, **kwargs)
        backend = getattr(_wrapper_in(call.arguments["compiler_fn"]), "compiler_fn", None)
        if not isinstance(backend, FrameBackend):
            return compile_frame(*args, **kwargs)
        backend.interrupts.raise_pending()
        call.apply_defaults()
        with guarding_strictly(backend.recompiles), ExitStack() as stack:
            for context in (*idle_work.in_a_frame(), guarding_picked_items()):
                stack.enter_context(context)
            verdict = backend.serve(frame := PendingFrame(compile_frame, call))
        if verdict.guarded_code is not None and not frame.is_saved:
            add_shortcut(verdict.guarded_code.guard_manager, backend.interrupts)
        return verdict

    Patch.COMPILE_FRAME.for_good(compile_or_serve)


def _wrapper_in(compiler: object) -> Any:
    """Find the object in which `torch.compile` keeps its arguments."""
    inner = _splitter_in(compiler) or compiler
    return getattr(inner, "_torchdynamo_orig_backend", None)


def _splitter_in(compiler: object) -> Any:
    """Find the backend to which DDP hands the parts of a graph, if this is DDP's."""
    return getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None)


def _unless_cut(splitter: Callable[..., object], handler: CallHandler) -> Callable[..., object]:
    """DDP splits a graph to overlap with its backward. A graph that is cut anyway needs none."""

    @functools.wraps(splitter)
    def compile_graph(gm: GraphModule, examples: Sequence[object]) -> object:
        return (_splitter_in(splitter) if handler.has_added_calls(gm) else splitter)(gm, examples)

    return compile_graph
