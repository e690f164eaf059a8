"""Taking over the calls of modules while Dynamo traces a frame."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Literal

import torch
from torch import nn
from torch._dynamo import config, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.nn_module import UnspecializedNNModuleVariable

from ...context.collector import collection_postponed
from ..modules.tables import GLOBAL_HOOK_TABLES
from ..patches import Patch
from .attribute_memo import remembered
from .guards import Interrupts
from .variables import Args, Kwargs, Traces, Translator, Variable


@dataclass(frozen=True, slots=True)
class ModuleCall:
    module: Variable
    args: list[Variable]
    kwargs: Kwargs
    # A plain call, one through `checkpoint`, or one of `forward` alone, without the hooks.
    way: Literal["call", "checkpoint", "forward"]
    # Traces the call as Dynamo would have, given a module, args and kwargs.
    trace: Callable[[Variable, list[Variable], dict[str, Variable]], Variable]


class CallHandler:
    """Traces every call of a module in the frames that are compiled for it."""

    def __init__(self) -> None:
        # What struck during a guard, which then failed.
        self.interrupts = Interrupts()

    def handle(self, tx: object, call: ModuleCall) -> Variable:
        raise NotImplementedError

    def needs_whole_graph(self, tx: object, reason: str) -> None:
        """Hear that the graph is about to reach into autograd, and so cannot be cut."""
        raise NotImplementedError

    def has_added_calls(self, gm: torch.fx.GraphModule) -> bool:
        """Whether the graph has nodes of the handler's own, at which it will be cut."""
        raise NotImplementedError


@contextmanager
def guarding_strictly(recompiles: int | None) -> Iterator[None]:
    """Have guards see a hook that is added, or a weight that is cast, after the trace."""
    changes: dict[str, object] = {
        "skip_nnmodule_hook_guards": False,
        "skip_tensor_guards_with_matching_dict_tags": False,
        "use_recursive_dict_tags_for_guards": False,
    }
    if recompiles is not None:
        for limit in ("recompile_limit", "accumulated_recompile_limit"):
            changes[limit] = max(getattr(config, limit), recompiles)
    with collection_postponed(), config.patch(changes):
        yield


def guarding_global_hooks() -> AbstractContextManager[object]:
    """Have guards see a hook that is added to all modules. Dynamo counts them without a guard."""

    def module_call(original: Traces, self: Variable, tx: Translator, *args: object) -> Variable:
        home = tx.nn_modules_globals_vt.source
        for name in GLOBAL_HOOK_TABLES:
            install_guard(AttrSource(home, name).make_guard(GuardBuilder.SEQUENCE_LENGTH))
        return original(self, tx, *args)

    return Patch.MODULE_CALL.around(module_call)


def handling_calls(handler: CallHandler, compiler: object) -> list[AbstractContextManager[object]]:
    """Give the contexts in which `handler` traces the module calls of `compiler`'s frame."""

    def handle(tx: Translator, call: ModuleCall) -> Variable:
        if tx.output.compiler_fn is compiler:
            return handler.handle(tx, call)
        return call.trace(call.module, call.args, call.kwargs)  # A backend is compiling too.

    def module_call(
        original: Traces, self: Variable, tx: Translator, args: Args, kwargs: Kwargs
    ) -> Variable:
        def trace(module: Variable, args: Args, kwargs: Kwargs) -> Variable:
            return original(module, tx, args, kwargs)

        return handle(tx, ModuleCall(self, list(args), kwargs, "call", trace))

    def checkpoint_call(
        original: Traces, self: Variable, tx: Translator, args: Args, kwargs: Kwargs
    ) -> Variable:
        def trace(module: Variable, args: Args, kwargs: Kwargs) -> Variable:
            return original(self, tx, [module, *args], kwargs)

        if args and isinstance(module := args[0].realize(), UnspecializedNNModuleVariable):
            return handle(tx, ModuleCall(module, list(args[1:]), kwargs, "checkpoint", trace))
        return original(self, tx, args, kwargs)

    def inline(
        original: Traces, tx: Translator, fn: Variable, args: Args, kwargs: Kwargs, **more: object
    ) -> Variable:
        def trace(module: Variable, args: Args, kwargs: Kwargs) -> Variable:
            return original(tx, fn, [module, *args], kwargs, **more)

        code = fn.get_code()
        if args and _is_forward_of(args[0], code):
            return handle(
                tx, ModuleCall(args[0].unwrap(), list(args[1:]), kwargs, "forward", trace)
            )
        if code.co_name == "__getattribute__" and not kwargs:
            return remembered(tx, args, lambda: original(tx, fn, args, kwargs, **more))
        # `for layer in self.layers[:n]` needs no new ModuleList, which is slow to trace.
        if code is _GET_ITEM and _slices_a_module_list(tx, args):
            fn = variables.UserFunctionVariable(_modules_in)  # type: ignore[arg-type]
        return original(tx, fn, args, kwargs, **more)

    def register_hook(original: Traces, self: Variable, tx: Translator, *args: object) -> Variable:
        if self.source is None and tx.output.compiler_fn is compiler:
            handler.needs_whole_graph(tx, "the model puts a hook on a tensor that it computes")
        return original(self, tx, *args)

    return [
        Patch.MODULE_CALL.around(module_call),
        Patch.CHECKPOINT_CALL.around(checkpoint_call),
        Patch.INLINE.around(inline),
        Patch.GRADIENT_HOOK.around(register_hook),
    ]


def _is_forward_of(module: Variable, code: CodeType) -> bool:
    if issubclass(type(module), variables.LazyVariableTracker):
        module = module.unwrap()
    if not issubclass(type(module), UnspecializedNNModuleVariable):
        return False
    return getattr(type(module.value).forward, "__code__", None) is code


def _slices_a_module_list(tx: Translator, args: Args) -> bool:
    is_sliced = args[0].python_type() is nn.ModuleList and args[1].python_type() is slice
    return is_sliced and _is_only_iterated(tx)


_GET_ITEM = nn.ModuleList.__getitem__.__code__


def _modules_in(modules: nn.ModuleList, part: slice) -> list[nn.Module]:
    return list(modules._modules.values())[part]


def _is_only_iterated(tx: Translator) -> bool:
    """Whether the result of the current instruction goes straight to `for` or `enumerate`."""
    if tx.current_instruction.opname not in ("BINARY_SUBSCR", "BINARY_SLICE", "BINARY_OP"):
        return False
    following = tx.instructions[tx.instruction_pointer]
    if following.opname in ("PRECALL", "CALL") and following.arg == 1:
        callees = [item.realize() for item in tx.stack[-2:]]
        return any(getattr(item, "fn", None) is enumerate for item in callees)
    return bool(following.opname == "GET_ITER")
