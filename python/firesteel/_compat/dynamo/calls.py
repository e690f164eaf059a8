"""Taking over module calls while Dynamo traces, for the backends that ask to.

Dynamo has no hook for this. One function of it is wrapped for good, to notice the frames that are
compiled for such a backend. Everything else is changed only while one of those compiles, and
Dynamo compiles one frame at a time, whichever thread asks.
"""

import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._dynamo import config, symbolic_convert, variables
from torch._dynamo.backends.registry import lookup_backend as lookup_backend
from torch._dynamo.convert_frame import compile_lock as compile_lock
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from ...context.collector import collection_postponed
from ..internals import signature_with
from ..patches import Patch
from ..tensors import fake_results
from .guards import Interrupts
from .recurrent import recurrent_layers_traced

# A Dynamo VariableTracker: what stands for a Python value during a trace.
Variable = Any

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


@dataclass(frozen=True, slots=True)
class ModuleCall:
    module: Variable
    args: list[Variable]
    kwargs: dict[str, Variable]
    checkpointed: bool
    # Traces the call as Dynamo would have, given a module, args and kwargs.
    trace: Callable[[Variable, list[Variable], dict[str, Variable]], Variable]


class OwnBackend:
    """In the frames compiled for a backend of this class, fake tensors are as eager's would be."""


class CallHandler(OwnBackend):
    """A backend of this class traces every module call in the frames compiled for it."""

    # How often a frame may be compiled at least, or None to leave Dynamo's limits alone.
    recompiles: int | None = None

    def __init__(self) -> None:
        # What struck during a guard, which then failed.
        self.interrupts = Interrupts()

    def handle(self, tx: Any, call: ModuleCall) -> Variable:
        raise NotImplementedError

    def before_gradient_hook(self, tx: Any) -> None:
        """A hook is about to be put on an intermediate, which only works within one graph."""
        raise NotImplementedError


@functools.cache
def serve_call_handlers() -> None:
    compile_frame = Patch.COMPILE_FRAME.current()
    signature = signature_with(compile_frame, "compiler_fn")

    @functools.wraps(compile_frame)
    def compile_with_handler(*args: Any, **kwargs: Any) -> Any:
        backend = _backend_in(signature.bind(*args, **kwargs).arguments["compiler_fn"])
        with ExitStack() as stack:
            if isinstance(backend, OwnBackend):
                stack.enter_context(fake_results.as_in_eager())
                stack.enter_context(recurrent_layers_traced())
            if isinstance(backend, CallHandler):
                backend.interrupts.raise_pending()
                for context in _serving(backend):
                    stack.enter_context(context)
            return compile_frame(*args, **kwargs)

    Patch.COMPILE_FRAME.for_good(compile_with_handler)


def _backend_in(compiler: object) -> object:
    """What was given to `torch.compile`, inside the two wrappers that this adds."""
    return getattr(getattr(compiler, "_torchdynamo_orig_backend", None), "compiler_fn", None)


def _serving(handler: CallHandler) -> list[AbstractContextManager[object]]:
    def handle(tx: Any, call: ModuleCall) -> Variable:
        if _backend_in(tx.output.compiler_fn) is handler:
            return handler.handle(tx, call)
        return call.trace(call.module, call.args, call.kwargs)  # A backend is compiling too.

    def module_call(original: Any, self: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        def trace(module: Variable, args: Any, kwargs: Any) -> Variable:
            return original(module, tx, args, kwargs)

        return handle(tx, ModuleCall(self, list(args), kwargs, False, trace))

    def checkpoint_call(original: Any, self: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        def trace(module: Variable, args: Any, kwargs: Any) -> Variable:
            return original(self, tx, [module, *args], kwargs)

        if args and isinstance(module := args[0].realize(), UnspecializedNNModuleVariable):
            return handle(tx, ModuleCall(module, list(args[1:]), kwargs, True, trace))
        return original(self, tx, args, kwargs)

    def register_hook(original: Any, self: Variable, tx: Any, *args: Any) -> Variable:
        if self.source is None and _backend_in(tx.output.compiler_fn) is handler:
            handler.before_gradient_hook(tx)
        return original(self, tx, *args)

    # Dynamo's defaults overlook a hook that is added, or a weight that is cast, after the trace.
    changes: dict[str, Any] = {
        "skip_nnmodule_hook_guards": False,
        "skip_tensor_guards_with_matching_dict_tags": False,
        "use_recursive_dict_tags_for_guards": False,
    }
    if handler.recompiles is not None:
        for limit in ("recompile_limit", "accumulated_recompile_limit"):
            changes[limit] = max(getattr(config, limit), handler.recompiles)
    contexts = [
        collection_postponed(),
        config.patch(changes),
        Patch.MODULE_CALL.around(module_call),
        Patch.CHECKPOINT_CALL.around(checkpoint_call),
        Patch.INLINE.around(_inline),
        Patch.GRADIENT_HOOK.around(register_hook),
    ]
    logs = (symbolic_convert.trace_call_log, symbolic_convert.trace_source_log)
    if not any(log.isEnabledFor(logging.DEBUG) for log in logs):
        # For the sake of these logs, Dynamo tokenizes each source file that it passes through.
        contexts.append(Patch.FUNCTION_NAME.to(lambda *_: None))
    return contexts


def _inline(original: Any, tx: Any, fn: Variable, args: Any, *rest: Any, **options: Any) -> Any:
    """`for layer in self.layers[:n]` needs no new ModuleList, which is slow to trace."""
    if (
        fn.get_code() is _GET_ITEM
        and args[0].python_type() is nn.ModuleList
        and args[1].python_type() is slice
        and _is_only_iterated(tx)
    ):
        fn = variables.UserFunctionVariable(_modules_in)  # type: ignore[arg-type]
    return original(tx, fn, args, *rest, **options)


_GET_ITEM = nn.ModuleList.__getitem__.__code__


def _modules_in(modules: nn.ModuleList, part: slice) -> list[nn.Module]:
    return list(modules._modules.values())[part]


def _is_only_iterated(tx: Any) -> bool:
    """Whether the result of the current instruction goes straight to `for` or `enumerate`."""
    if tx.current_instruction.opname not in ("BINARY_SUBSCR", "BINARY_SLICE", "BINARY_OP"):
        return False
    following = tx.instructions[tx.instruction_pointer]
    if following.opname in ("PRECALL", "CALL") and following.arg == 1:
        callees = [item.realize() for item in tx.stack[-2:]]
        return any(getattr(item, "fn", None) is enumerate for item in callees)
    return bool(following.opname == "GET_ITER")


def without_ddp_split() -> AbstractContextManager[Any]:
    """Dynamo cuts a graph so that DDP can overlap, and cannot do so at a layer's node."""
    if nn.parallel.DistributedDataParallel._get_active_ddp_module() is None:
        return nullcontext()
    return config.patch(optimize_ddp=False)


def has_hooks(module: nn.Module) -> bool:
    return any(vars(module)[name] for name in HOOK_TABLES)


def has_global_hooks() -> bool:
    return any(getattr(torch.nn.modules.module, "_global" + name) for name in HOOK_TABLES)
