"""Every attribute of torch and Triton that firesteel replaces, and the only way to replace one."""

import enum
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

from .internals import internal


class Duration(enum.Enum):
    """How long a patch lasts. Dynamo's lock keeps other threads from compiling meanwhile."""

    PROCESS = "from its first use on; for all but firesteel it only passes the call on"
    FRAME = "while Dynamo compiles a frame for firesteel"
    LAYER = "while Dynamo traces a layer for all like it"
    BLOCK = "while AOTAutograd traces a block"
    OP = "while one op is run on fake tensors or in Triton's interpreter"


class Row(NamedTuple):
    owner: str  # As `pkgutil.resolve_name` takes it.
    attribute: str
    duration: Duration
    reason: str


_DYNAMO, _VARIABLES = "torch._dynamo", "torch._dynamo.variables"
_TRANSLATOR = f"{_DYNAMO}.symbolic_convert:InstructionTranslatorBase"
_AOT = "torch._functorch._aot_autograd"
_AOT_CACHE = f"{_AOT}.autograd_cache:AOTAutogradCache"
_INTERPRETER = "triton.runtime.interpreter"
_CATCHES_THE_RECORD = "torch's cache is the only way to the record of a traced block"
_AS_ON_A_GPU = "the interpreter has to give what a GPU gives"


class Patch(Row, enum.Enum):
    COMPILE_FRAME = (
        f"{_DYNAMO}.convert_frame",
        "_compile",
        Duration.PROCESS,
        "no hook tells a backend that one of its frames is about to be traced",
    )
    REDISTRIBUTION = (
        "torch.distributed.tensor._utils:ExplicitRedistributionContext",
        "observe_redistribution",
        Duration.PROCESS,
        "`explicit_redistribution` has to hear of each one, on any thread",
    )
    COMPILED_CALL = (
        "torch.nn:Module",
        "_compiled_call_impl",
        Duration.PROCESS,
        "a compiled model's methods reach its very submodules, and no hook can replace a call",
    )
    FAKE_DISPATCH = (
        "torch._subclasses.fake_tensor:FakeTensorMode",
        "dispatch",
        Duration.FRAME,
        "some fake results have another shape, type or layout than eager's",
    )
    WRAP_MODULE = (
        f"{_VARIABLES}.builder:VariableBuilder",
        "wrap_module",
        Duration.FRAME,
        "its switch for recurrent modules admits all of them or none",
    )
    MODULE_CALL = (
        f"{_VARIABLES}.nn_module:UnspecializedNNModuleVariable",
        "call_function",
        Duration.FRAME,
        "a call of a repeated layer becomes one node",
    )
    CHECKPOINT_CALL = (
        f"{_VARIABLES}.higher_order_ops:CheckpointHigherOrderVariable",
        "call_function",
        Duration.FRAME,
        "so does a call of one through `checkpoint`",
    )
    GRADIENT_HOOK = (
        f"{_VARIABLES}:TensorVariable",
        "_method_register_hook",
        Duration.FRAME,
        "a hook on a computed tensor only works in a graph that stays whole",
    )
    INLINE = (
        _TRANSLATOR,
        "inline_user_function_return",
        Duration.FRAME,
        "slicing a `ModuleList` is slow to trace",
    )
    FUNCTION_NAME = (
        f"{_DYNAMO}.symbolic_convert",
        "get_funcname",
        Duration.FRAME,
        "it tokenizes each source file for the sake of a log that is off",
    )
    LOCAL_MAP_TEST = (
        f"{_VARIABLES}.higher_order_ops:LocalMapWrappedHigherOrderVariable",
        "should_wrap_in_hop",
        Duration.FRAME,
        "it imports DTensor to compare each value with a function of DTensor's",
    )
    PARAMETER_NAMES = (
        f"{_DYNAMO}.output_graph:OutputGraph",
        "add_fqn_info_for_inlined_modules",
        Duration.FRAME,
        "it names all parameters below each module, for the sake of `torch.export`",
    )
    SHORT_FILE_NAME = (
        "torch.utils._traceback",
        "shorten_filename",
        Duration.FRAME,
        "each guard's comment has it take the same few paths apart",
    )
    SOURCE_VALUE = (
        "torch._guards:ChainedSource",
        "get_value",
        Duration.FRAME,
        "it has Python compile the same few expressions again for each guard",
    )
    NEW_VARIABLE = (
        f"{_VARIABLES}:VariableTracker",
        "__init__",
        Duration.FRAME,
        "a stored frame depends on all that was read, guarded or not",
    )
    TORCH_CALL = (
        f"{_VARIABLES}:TorchInGraphFunctionVariable",
        "call_function",
        Duration.FRAME,
        "Dynamo replaces some calls by their results, such as a rank, with no guard",
    )
    CONTEXT_CALL = (
        f"{_VARIABLES}.torch:TorchCtxManagerClassVariable",
        "call_function",
        Duration.FRAME,
        "`no_grad` in a custom backward leaves no node, and matters to a second derivative",
    )
    RESUME = (
        f"{_DYNAMO}.resume_execution:ContinueExecutionCache",
        "lookup",
        Duration.FRAME,
        "the code after a graph break is made again from these arguments",
    )
    AUTOMATIC_DYNAMIC = (
        f"{_DYNAMO}.pgo",
        "update_automatic_dynamic",
        Duration.FRAME,
        "a stored frame has to tell Dynamo which sizes it saw",
    )
    CALL_BACKEND = (
        f"{_DYNAMO}.output_graph:OutputGraph",
        "call_user_compiler",
        Duration.FRAME,
        "it shows which compiled graph belongs to the frame",
    )
    BUILD_GUARDS = (
        f"{_DYNAMO}.convert_frame:DynamoOutput",
        "build_guards",
        Duration.FRAME,
        "here the new bytecode and its guards are complete",
    )
    END_GRAPH = (
        f"{_DYNAMO}.output_graph:OutputGraph",
        "compile_subgraph",
        Duration.FRAME,
        "only now is it known whether a layer's number can be left open",
    )
    GUARD_MANAGER = (
        f"{_DYNAMO}.guards:GuardBuilder",
        "get_guard_manager_from_source",
        Duration.FRAME,
        "it has no way to an item whose index is read from the frame too",
    )
    PUSH = (_TRANSLATOR, "push", Duration.LAYER, "guards do not show all that a trace has read")
    CALL = (_TRANSLATOR, "call_function", Duration.LAYER, "a layer's index must reach no builtin")
    CATCH = (
        _TRANSLATOR,
        "exception_handler",
        Duration.LAYER,
        "a layer must not catch the error that its hidden index causes",
    )
    BUILTIN_CALL = (
        f"{_VARIABLES}:BuiltinVariable",
        "call_function",
        Duration.FRAME,
        "`id` and `hash` tell layers, and processes, apart",
    )
    CONSTANT_RESULT = (
        f"{_VARIABLES}.functions",
        "invoke_and_store_as_constant",
        Duration.LAYER,
        "the result of an `assume_constant_result` function may differ between layers",
    )
    AOT_LOAD = (_AOT_CACHE, "try_load", Duration.BLOCK, _CATCHES_THE_RECORD)
    AOT_SAVE = (_AOT_CACHE, "save", Duration.BLOCK, _CATCHES_THE_RECORD)
    AOT_GUARDS = (_AOT_CACHE, "generate_guards_expression", Duration.BLOCK, _CATCHES_THE_RECORD)
    AOT_LOCAL_CACHE = (
        "torch._functorch.aot_autograd",
        "should_use_local_autograd_cache",
        Duration.BLOCK,
        _CATCHES_THE_RECORD,
    )
    AOT_REMOTE_CACHE = (
        "torch._functorch.aot_autograd",
        "should_use_remote_autograd_cache",
        Duration.BLOCK,
        _CATCHES_THE_RECORD,
    )
    INFERENCE_GRAPH_TEXT = (
        f"{_AOT}.graph_compile",
        "_log_inference_graph",
        Duration.BLOCK,
        "it prints each graph for the sake of a log that is off",
    )
    RANDOM_STATE_TRACKER = (
        "torch._functorch.aot_autograd",
        "PhiloxStateTracker",
        Duration.BLOCK,
        "it makes a dozen fake tensors for the sake of a setting that is off",
    )
    SERIALIZE_BACKWARD = (
        f"{_AOT}.graph_compile",
        "serialize_graph_module",
        Duration.BLOCK,
        "not every graph can be serialised, and few need to be",
    )
    BACKWARD_ORIGINS = (
        f"{_AOT}.graph_capture",
        "copy_fwd_metadata_to_bw_nodes",
        Duration.BLOCK,
        "backward nodes are matched to forward ones in Rust",
    )
    SAVED_VALUES = (
        "torch._functorch.partitioners",
        "choose_saved_values_set",
        Duration.BLOCK,
        "the choice of what to save has no hook, and a budget is spent across blocks",
    )
    FAKE_ERRORS = (
        "torch._subclasses.fake_tensor:log",
        "disabled",
        Duration.OP,
        "fake tensors log each error that they raise",
    )
    TRITON_OPTIONS = (f"{_INTERPRETER}:interpreter_builder", "options", Duration.OP, _AS_ON_A_GPU)
    TRITON_ASSERT = (
        f"{_INTERPRETER}:interpreter_builder",
        "create_assert",
        Duration.OP,
        _AS_ON_A_GPU,
    )
    TRITON_DOT = (f"{_INTERPRETER}:interpreter_builder", "create_dot", Duration.OP, _AS_ON_A_GPU)
    TRITON_FMA = (f"{_INTERPRETER}:interpreter_builder", "create_fma", Duration.OP, _AS_ON_A_GPU)
    TRITON_SPLAT = (
        f"{_INTERPRETER}:interpreter_builder",
        "create_splat",
        Duration.OP,
        _AS_ON_A_GPU,
    )
    TRITON_CAST = (f"{_INTERPRETER}:interpreter_builder", "cast_impl", Duration.OP, _AS_ON_A_GPU)
    TRITON_ONES = (
        f"{_INTERPRETER}:interpreter_builder",
        "get_all_ones_value",
        Duration.OP,
        _AS_ON_A_GPU,
    )
    TRITON_ASSEMBLY = ("triton.language", "inline_asm_elementwise", Duration.OP, _AS_ON_A_GPU)
    TRITON_REDUCE = (f"{_INTERPRETER}:ReduceOps", "generic_reduce", Duration.OP, _AS_ON_A_GPU)
    TRITON_SCAN = (f"{_INTERPRETER}:ScanOps", "generic_scan", Duration.OP, _AS_ON_A_GPU)

    def place(self) -> tuple[object, str]:
        """Give the owner and the attribute's name, having checked that it is there."""
        self.current()
        return internal(self.owner), self.attribute

    def current(self) -> Any:
        """Look up what the attribute is now."""
        return internal(self.owner, self.attribute)

    def to(self, value: object) -> AbstractContextManager[object]:
        """Replace the attribute for the length of a `with`."""
        assert self.duration is not Duration.PROCESS
        return mock.patch.object(*self.place(), value)

    def around(self, wrapper: Callable[..., object]) -> AbstractContextManager[object]:
        """Have a function or method call `wrapper`, with the original as its first argument."""
        original = self.current()
        return self.to(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    def for_good(self, value: object) -> None:
        assert self.duration is Duration.PROCESS
        setattr(*self.place(), value)


def rewrites_restored(op: Any) -> list[AbstractContextManager[object]]:
    """Contexts within which what torch traces in place of an operator may be changed."""
    return [mock.patch.dict(op.py_kernels), mock.patch.dict(op._dispatch_cache, clear=True)]
