"""What the less ordinary nodes of a Dynamo graph mean."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch._library.fake_class_registry import FakeScriptObject
from torch._subclasses import FakeTensor
from torch.autograd import grad_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental._backward_state import BackwardState
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import attention

from ..internals import name_of
from ..tensors.examples import example_size

PlainExample = FakeTensor
Operator = torch._ops.OpOverload
OperatorPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator
# Much quicker than asking a fake tensor for its layout.
has_storage = torch._C._has_storage

SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
ENTER_INFERENCE = grad_mode._enter_inference_mode
EXIT_INFERENCE = grad_mode._exit_inference_mode
# It takes a list of kernels, each made from its name, and whether their order counts.
SET_ATTENTION_KERNELS = attention._sdpa_kernel
ATTENTION_KERNEL_NAMED = attention._backend_from_string
LOG_API_USAGE = torch._C._log_api_usage_once

# In the `meta` of an input: the marks that Dynamo's decorators have put on the tensor.
TENSOR_MARKS = "tensor_dict"

# The calls at both ends of one of Dynamo's context managers have one of these in their names.
# Few of them exist in every version, and any other unknown call is taken to last to the end.
PAIRED_STATE_CHANGES = (
    "crement_nesting",
    "dual_level",
    "dynamic_layer_stack",
    "fwd_grad_enabled",
    "inference_mode",
    "inplace_requires_grad_allowed",
    "saved_tensors_hooks",
    "sdpa_kernel",
)
STATELESS_CALLS = ("_assert", "_backend_from_string", "_check", "lazy_load_decompositions")
CHECKPOINT = name_of("torch._higher_order_ops.wrap:tag_activation_checkpoint")
# Its subgraphs are the forward and the backward of an `autograd.Function`.
CUSTOM_FUNCTION = name_of("torch._functorch.autograd_function:autograd_function_apply")
TRITON_CALL = "triton_kernel_wrapper"
# Higher-order ops whose arguments say all there is to say about them.
SELF_CONTAINED_OPS = frozenset(
    {
        "associative_scan",
        "autograd_function_apply",
        "cond",
        "flex_attention",
        "hints_wrapper",
        "invoke_quant",
        "invoke_subgraph",
        "map_impl",
        "out_dtype",
        "print",
        "scan",
        "switch",
        "tag_activation_checkpoint",
        "while_loop",
        "wrap",
        "wrap_with_autocast",
        "wrap_with_set_grad_enabled",
    }
)
# What a subgraph's `meta` may hold that changes how it compiles.
SUBGRAPH_SETTINGS = ("_checkpoint_context_fn", "nested_region_config")


def is_dynamo_input(node: Node) -> bool:
    """Then AOTAutograd can turn the real input into a fake one with Dynamo's symbols."""
    return "grapharg" in node.meta


def is_backward_state(value: Any) -> bool:
    return type(value) is BackwardState


def is_parameter(example: Any) -> bool:
    return getattr(example, "_is_param", False)


def has_symbolic_sizes(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides


def is_plainly_contiguous(image: torch.Tensor) -> bool:
    """Whether it is contiguous, and so not channels-last, whatever its symbols are. No guard."""
    _, channels, height, width = image.shape
    wanted = (channels * height * width, height * width, width, 1)
    facts = [*(a == b for a, b in zip(image.stride(), wanted)), channels > 1, height * width > 1]
    return all(map(statically_known_true, facts))


def real_object(example: object) -> object:
    """Give what the example of a mesh or a process group stands for, and any other as it is."""
    return example.real_obj if isinstance(example, FakeScriptObject) else example


def written_parameters(op: Any) -> Iterator[tuple[int, str]]:
    """The position and name of each parameter that an operator, or any overload, writes to."""
    for schema in [op._schema] if isinstance(op, Operator) else op._schemas.values():
        for position, parameter in enumerate(schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                yield (sys.maxsize if parameter.kwarg_only else position), parameter.name


def qualified_name(op: Any) -> tuple[str, str]:
    """An operator's namespace and its name without the overload."""
    packet = op.overloadpacket if isinstance(op, Operator) else op
    namespace, _, name = packet._qualified_op_name.partition("::")
    return namespace, name


def telling_arguments(node: Node) -> tuple[Any, ...]:
    """Less the message of one of Dynamo's own assertions, which names its symbols and nodes."""
    if node.target is torch.ops.aten._assert_scalar.default and str(node.args[-1]).startswith(
        "Runtime assertion failed for expression"
    ):
        return node.args[:-1]
    return node.args


def defining_parts(value: Any) -> tuple[Any, ...] | None:
    """Plain values that pin down one of torch's distributed objects, or None for anything else."""
    kind = type(value)
    if not kind.__module__.startswith("torch."):
        return None
    match kind.__name__:
        case "FakeScriptObject":
            return (value.real_obj,)
        case "TorchInGraphFunctionVariable":  # The closure around `from_local` may hold one.
            return (value.value,)
        case "Shard" | "Replicate" | "Partial" | "_StridedShard":
            return (repr(value),)
        case "DeviceMesh":
            # A trace holds this rank's place in the mesh and the names of its process groups.
            groups = getattr(value, "_dim_group_names", None)
            ranks = value.mesh.tolist()
            return (value.device_type, ranks, value.mesh_dim_names, value.get_coordinate(), groups)
    return None


def module_without_code(attributes: dict[str, Any], graph: Graph) -> GraphModule:
    """Its Python source is generated only if something runs it, which AOTAutograd does not."""
    return _LazyGraphModule(module_holding(attributes), graph)


def module_holding(attributes: dict[str, Any]) -> torch.nn.Module:
    root = torch.nn.Module()
    for name, value in attributes.items():
        setattr(root, name, value)
    return root


def copy_without_code(gm: GraphModule) -> GraphModule:
    """Copy a graph, which Dynamo goes on reading after its backend has returned."""
    graph = Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    return module_around(gm, graph)


def module_around(like: GraphModule, graph: Graph) -> GraphModule:
    """Make a module for a graph that reads the attributes of another."""
    return _LazyGraphModule(like, graph)


def has_other_size(example: torch.Tensor, given: torch.Tensor) -> bool:
    if example.is_nested:
        return False
    return list(map(example_size, example.shape)) != list(map(example_size, given.shape))
