"""What a call does, as far as cutting cares. This is worked out once for each distinct call."""

import enum
import operator
import types
from dataclasses import dataclass
from typing import Any

from torch.fx import Node
from torch.nn import functional

from .._compat.dynamo import nodes
from .._compat.gpu.user_kernels import kernel_and_constants
from .describe import Describer, is_torch_function, local
from .layers import call_layer, layer_call


class CallKind(enum.IntEnum):
    """Numbered as `Table.find_repeats` expects. A wrong kind costs speed and nothing else."""

    POINTWISE = 0
    VIEW = 1
    REDUCTION = 2
    LIBRARY = 3
    SUBGRAPH = 4


class Effect(enum.Enum):
    NONE = enum.auto()
    # To the arguments in `DescribedCall.written`.
    WRITES = enum.auto()
    WRITES_METADATA = enum.auto()
    READS_PAST_VIEW = enum.auto()
    # To whatever its subgraphs write to.
    CALLS_SUBGRAPHS = enum.auto()
    # A function of the user's, which may write to any argument.
    UNKNOWN = enum.auto()
    # Its result is not ready until a later node has waited for it.
    STARTS_COLLECTIVE = enum.auto()
    # It reaches into autograd, streams or storage, so the graph stays whole.
    FORBIDS_CUTS = enum.auto()


@dataclass(frozen=True, slots=True)
class DescribedCall:
    name: str
    text: str
    kind: CallKind
    effect: Effect
    # Positions and keywords.
    written: tuple[int | str, ...]
    # Whether, if it returns no tensor, it may be there to change global state.
    may_set_state: bool


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_VIEWS = _names(
    "alias chunk contiguous detach expand expand_as flatten getattr getitem movedim narrow permute "
    "reshape select slice split squeeze t transpose unbind unflatten unsqueeze view view_as "
    "_unsafe_view"
)
_LIBRARY = _names(
    "addbmm addmm addmv baddbmm bilinear bmm conv1d conv2d conv3d conv_transpose1d "
    "conv_transpose2d conv_transpose3d convolution einsum linear matmul mm mv tensordot "
    "_grouped_mm _int_mm _scaled_mm"
)
_LIBRARY_PARTS = ("attention", "_cell", "transformer")
_REDUCTIONS = _names("amax amin cumsum logsumexp max mean min norm normalize std sum var var_mean")
_REDUCTION_PARTS = ("_norm", "softmax", "pool")
_IN_PLACE = _names(
    "iadd iand ifloordiv ilshift imatmul imod imul ior ipow irshift isub itruediv ixor setitem"
)
# These update statistics or noise, as an embedding with `max_norm` does its table.
_WRITE_STATE = ("batch_norm", "instance_norm", "fused_moving_avg_obs", "rrelu_with_noise")
_METADATA_WRITES = _names(
    "as_strided_ detach_ rename_ requires_grad_ resize_ resize_as_ squeeze_ swapaxes_ swapdims_ "
    "t_ transpose_ unsqueeze_"
)
_RAW_READS = _names("as_strided as_strided_copy as_strided_scatter storage_offset")
_FORBID_CUTS = _names(
    "accumulate_grad_ backward data_ptr grad resize_storage_bytes_ retain_grad set_ setattr "
    "shallow_copy_data_ to_mkldnn tracable_create_parameter untyped_storage"
)
_NOT_IN_PLACE = (operator.and_, operator.is_, operator.not_, operator.or_)


def call_name(target: Any) -> str:
    if isinstance(target, str):
        return target
    if isinstance(target, (nodes.Operator, nodes.OperatorPacket)):
        return nodes.qualified_name(target)[1]
    return str(getattr(target, "__name__", ""))


def study(node: Node) -> DescribedCall:
    """Describe a call, and work out what it may do to its operands."""
    target, name = node.target, call_name(node.target)
    if target is call_layer:
        template = layer_call(node).template
        updated = template.operands_among(template.updated)
        effect = Effect.WRITES if updated else Effect.NONE
        return DescribedCall(name, local(node), CallKind.SUBGRAPH, effect, updated, False)
    is_operator = isinstance(target, (nodes.Operator, nodes.OperatorPacket))
    is_higher_order = isinstance(target, nodes.HigherOrderOperator)
    is_known = node.op == "call_method" or is_torch_function(target)
    keywords: dict[str, Any] = dict(node.kwargs)
    if name.startswith(nodes.TRITON_CALL) and "constant_args_idx" in keywords:
        numbers = keywords["kernel_idx"], keywords["constant_args_idx"]
        keywords["kernel_idx"], keywords["constant_args_idx"] = kernel_and_constants(*numbers)
    describe = Describer()
    arguments = [describe(argument) for argument in nodes.telling_arguments(node)]
    arguments += [f"{keyword!r}={describe(argument)}" for keyword, argument in keywords.items()]
    callee = describe(node.graph if node.op == "call_module" else target)
    if is_higher_order and name.startswith(nodes.TRITON_CALL):
        callee = name
    if node.op == "call_module":
        callee += repr(target)

    written = _written(node, name) if is_known or is_operator or is_higher_order else ()
    namespace = nodes.qualified_name(target)[0] if is_operator else ""
    is_hook = "_hook" in name and "saved_tensors" not in name
    if node.op == "call_module" or name in _FORBID_CUTS or namespace == "streams" or is_hook:
        effect = Effect.FORBIDS_CUTS
    elif name in _RAW_READS:
        effect, written = Effect.READS_PAST_VIEW, _all_arguments(node)
    elif written:
        effect = Effect.WRITES_METADATA if name in _METADATA_WRITES else Effect.WRITES
    elif "c10d" in namespace and name != "wait_tensor":
        effect = Effect.STARTS_COLLECTIVE
    elif is_higher_order and is_known:
        effect = Effect.CALLS_SUBGRAPHS
    else:
        effect = Effect.NONE if is_known or is_operator else Effect.UNKNOWN

    kind = _kind(name) if is_known and not is_higher_order else CallKind.LIBRARY
    if is_higher_order and any(operand.op == "get_attr" for operand in node.all_input_nodes):
        kind = CallKind.SUBGRAPH
    is_plain = is_operator or is_higher_order or node.op == "call_method" or bool(written)
    return DescribedCall(
        name=name,
        text=f"{callee}({', '.join(arguments)})",
        kind=kind,
        effect=effect,
        written=written,
        may_set_state=not is_plain and not name.startswith(nodes.STATELESS_CALLS),
    )


def _kind(name: str) -> CallKind:
    if name in _VIEWS:
        return CallKind.VIEW
    if name in _LIBRARY or any(part in name for part in _LIBRARY_PARTS):
        return CallKind.LIBRARY
    if name in _REDUCTIONS or any(part in name for part in _REDUCTION_PARTS):
        return CallKind.REDUCTION
    return CallKind.POINTWISE


def _all_arguments(node: Node) -> tuple[int | str, ...]:
    return (*range(len(node.args)), *node.kwargs)


def _written(node: Node, name: str) -> tuple[int | str, ...]:
    """The arguments that a call may write to."""
    target, given = node.target, _all_arguments(node)
    if name.startswith(nodes.TRITON_CALL):
        return given
    if target is functional.batch_norm and _argument(node, "training") is False:
        return ()
    if any(part in name for part in _WRITE_STATE) or _argument(node, "max_norm") is not None:
        return given[1:] if node.args else given
    if isinstance(target, (nodes.Operator, nodes.OperatorPacket)):
        parameters = nodes.written_parameters(target)
        return tuple({place for places in parameters for place in places if place in given})
    if node.kwargs.get("out") is not None:
        return ("out",)
    if name.endswith("_") and not name.endswith("__") and target not in _NOT_IN_PLACE:
        # Fused optimisers update several lists of tensors.
        writes_many = name.startswith("_") and not name.startswith("_foreach")
        return given if writes_many or not node.args else (0,)
    if name.strip("_") in _IN_PLACE or _argument(node, "inplace"):
        return (0,) if node.args else given
    return ()


def _argument(node: Node, name: str) -> Any:
    """What a Python function is given for this parameter, if anything."""
    if not isinstance(node.target, types.FunctionType):
        return None
    by_position = dict(zip(node.target.__code__.co_varnames, node.args))
    return {**by_position, **node.kwargs}.get(name)
