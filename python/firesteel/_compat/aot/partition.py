"""torch's partitioner, and what its graphs say of their inputs and outputs."""

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch._functorch import partitioners
from torch._functorch._aot_autograd.descriptors import (
    InputMutationAOTOutput,
    PlainAOTInput,
    PlainAOTOutput,
    SubclassGetAttrAOTInput,
    SubclassGetAttrAOTOutput,
)
from torch._higher_order_ops.effects import with_effects
from torch._prims import rng_prims
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from ..patches import Patch
from ..tensors.examples import example_size

_TAG = "partitioner_tag"
# In the `meta` of a joint graph's node: what says whether it runs in forward, backward or both.
PLACEMENT_KEYS = (_TAG, "recompute", "ac_graph_id")
# With a budget of exactly 0 the partitioner saves the inputs alone, whatever is marked.
_LEAST_BUDGET = 1e-9
_SAVED = "firesteel_saved"


class Halves(NamedTuple):
    """Which nodes of a joint graph each half needs."""

    forward: frozenset[Node]
    backward: frozenset[Node]  # These can run only there.
    results: frozenset[Node]  # Backward has to compute or be given these, and all of the above.


def lasting_inputs(joint: Graph, keywords: Mapping[str, Any]) -> list[Node]:
    """List the inputs that outlive any call, such as parameters, from a partitioner's keywords."""
    static = keywords.get("static_lifetime_input_indices") or ()
    return [node for at, node in enumerate(forward_inputs(joint)) if at in static]


def forward_inputs(joint: Graph) -> list[Node]:
    return [*filter(partitioners._is_primal, joint.find_nodes(op="placeholder"))]


def min_cut(
    joint: GraphModule,
    joint_inputs: object,
    free_inputs: Collection[Node],
    revise: Callable[[Halves, list[Node]], list[Node]],
    **keywords: Any,
) -> tuple[GraphModule, GraphModule]:
    """Split into forward and backward, with a `val` on every node that has a result.

    Saving one of `free_inputs` takes no memory. `revise` may change the choice of what to save.
    """
    keywords.pop("static_lifetime_input_indices", None)
    free = [at for at, node in enumerate(forward_inputs(joint.graph)) if node in free_inputs]
    least = _LEAST_BUDGET if _forbid_drawing_again(joint.graph) else 0
    choose = partitioners.choose_saved_values_set

    def choose_within(graph: torch.fx.Graph, facts: Any, memory_budget: float) -> list[Node]:
        chosen = choose(graph, facts, memory_budget or least)
        chosen = [*chosen, *(x for x in graph.nodes if x.meta.get(_SAVED) and x not in chosen)]
        halves = facts.required_fw_nodes, facts.tangents_closure, facts.required_bw_nodes
        return revise(Halves(*map(frozenset, halves)), chosen)

    with Patch.SAVED_VALUES.to(choose_within):
        forward, backward = partitioners.min_cut_rematerialization_partition(
            joint, joint_inputs, static_lifetime_input_indices=free, **keywords
        )
    _describe_replayed_random_ops(forward.graph)
    _describe_replayed_random_ops(backward.graph)
    return forward, backward


def mark_saved(node: Node) -> None:
    """Have forward compute a node of the joint graph and save it, though only backward needs it."""
    node.meta[_SAVED] = True


def mark_recomputed(node: Node) -> None:
    """Forbid saving a node of the joint graph."""
    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def may_be_saved(node: Node) -> bool:
    is_overwritten = node.meta.get("aot_runtime_epilogue_input_mutation")
    has_value = node.op != "get_attr" and node.meta.get("val") is not None
    is_number = isinstance(node.meta.get("val"), torch.SymInt)
    return has_value and not is_overwritten and (is_number or not partitioners.must_recompute(node))


def may_run_again(node: Node) -> bool:
    """Tell whether backward may compute a node of the joint graph, once `min_cut` has marked it."""
    target = node.target
    if node.op != "call_function":
        return node.op == "get_attr"
    if target is operator.getitem or partitioners.must_recompute(node):
        return True
    if not is_from_forward(node):
        return True
    if node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE or node.meta.get(
        "unbacked_bindings"
    ):
        return False
    if not isinstance(target, torch._ops.OpOverload):
        return getattr(target, "__module__", None) in ("_operator", "math", "torch")
    is_pinned = node.meta.get(_TAG) == "must_be_in_forward" or target._schema.is_mutable
    return target.namespace in ("aten", "prims") and not is_pinned


def input_position(node: Node) -> int | None:
    """Find which of the traced function's arguments an input is, or is a part of."""
    return _position(node.meta.get("desc"), PlainAOTInput)


def output_positions(graph: Graph) -> list[tuple[Node, int]]:
    """Pair each tensor that the traced function returns with its place among the results."""
    output: Any = graph.output_node()
    found = [
        (node, _position(description, PlainAOTOutput))
        for node, description in zip(output.args[0], output.meta.get("desc") or ())
        if isinstance(node, Node) and isinstance(node.meta.get("val"), torch.Tensor)
    ]
    return [(node, position) for node, position in found if position is not None]


def saved_positions(forward: Graph) -> list[int]:
    """List the outputs that are saved for backward."""
    descriptions = forward.output_node().meta.get("desc") or ()
    return [at for at, x in enumerate(descriptions) if type(x).__name__.startswith("SavedForBack")]


def _position(description: object, plain: type[PlainAOTInput | PlainAOTOutput]) -> int | None:
    while isinstance(description, SubclassGetAttrAOTInput | SubclassGetAttrAOTOutput):
        description = description.base
    return description.idx if isinstance(description, plain) else None


def is_gradient_input(node: Node) -> bool:
    return bool(partitioners._is_tangent(node)) and isinstance(node.meta.get("val"), torch.Tensor)


def runs_in_eagers_backward(node: Node) -> bool:
    """Tell whether eager's backward runs a node of the joint graph, as it does a checkpoint's."""
    return not is_from_forward(node) or partitioners.must_recompute(node)


def is_from_forward(node: Node) -> bool:
    return node.meta.get(_TAG) in ("is_forward", "must_be_in_forward")


def is_token(node: Node) -> bool:
    """Tell whether an input only orders the ops that have effects."""
    return type(node.meta.get("desc")).__name__ == "ForwardTokenAOTInput"


def has_side_effects(graph: Graph) -> bool:
    """Tell whether an op has an effect, other than raising for a singular matrix."""
    calls = graph.find_nodes(op="call_function", target=with_effects)
    return any(x.args[1] is not torch.ops.aten._linalg_check_errors.default for x in calls)


def is_from_backward(node: Node) -> bool:
    return node.meta.get(_TAG) in ("is_backward", "must_be_in_backward")


def draw_before(saved: Node) -> Node | None:
    """If a saved value is a generator's state, find the draw that backward replays from it."""
    source = saved.args[0] if saved.target is operator.getitem and saved.args[1] == 0 else None
    is_state = isinstance(source, Node) and source.target is rng_prims.run_and_save_rng_state
    return saved.all_input_nodes[0] if is_state else None


def replay_draw(draw: Any, state_input: Callable[[torch.Tensor], Node], mode: Any) -> None:
    """Have a draw start from a saved state, for which `state_input` makes a node of an example."""
    result = draw.meta["val"]
    device = (result[0] if isinstance(result, tuple | list) else result).device
    size = len(torch.Generator(device).get_state())
    with mode:
        state = state_input(torch.empty(size, dtype=torch.uint8, device="cpu"))
    draw.target, draw.args = rng_prims.run_with_rng_state, (state, draw.target, *draw.args)


def _forbid_drawing_again(joint: torch.fx.Graph) -> bool:
    """Mark the ops that no budget may recompute, and tell whether there is any.

    Checkpointed draws are left alone: those are replayed from the generator's saved state.
    """
    keeps_unused = torch._inductor.config.fallback_random
    found = False
    for node in joint.nodes:
        if not isinstance(node.target, torch._ops.OpOverload) or partitioners.must_recompute(node):
            continue
        is_seeded = torch.Tag.nondeterministic_seeded in node.target.tags
        # A custom op need not say that it draws.
        is_custom = node.target.namespace not in ("aten", "prims", "_c10d_functional")
        may_draw = is_custom or draws(node)
        if is_seeded and keeps_unused:
            # Nothing would remove it from the half that does not need it.
            node.meta[_TAG] = (
                "must_be_in_forward" if is_from_forward(node) else "must_be_in_backward"
            )
            may_draw = True
        if may_draw and is_from_forward(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            found = True
    return found


def draws(node: Any) -> bool:
    """Tell whether an op draws. Attention is tagged as one that does, with or without dropout."""
    if torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    for position, parameter in enumerate(node.target._schema.arguments):
        if parameter.name == "dropout_p":
            given = node.args[position:] or [node.kwargs.get("dropout_p", parameter.default_value)]
            return given[0] != 0
    return True


def inputs_written_afterwards(forward: torch.fx.Graph) -> list[torch.fx.Node]:
    """List the inputs whose new values the graph returns, for AOTAutograd's wrapper to copy in."""
    written = [
        output.mutated_input
        for output in forward.output_node().meta.get("desc") or ()
        if isinstance(output, InputMutationAOTOutput)
    ]
    return [n for n in forward.find_nodes(op="placeholder") if n.meta.get("desc") in written]


def _describe_replayed_random_ops(graph: torch.fx.Graph) -> None:
    """Give `meta` to the wrappers that the partitioner puts around recomputed random ops."""
    for node in graph.nodes:
        if "val" in node.meta:
            continue
        if node.target is rng_prims.run_and_save_rng_state:
            state, result = sorted(node.users, key=lambda getitem: getitem.args[1])
            _fix_size(state)
            node.meta = {**result.meta, "val": (state.meta["val"], result.meta["val"])}
        elif node.target in (rng_prims.run_with_rng_state, rng_prims.graphsafe_run_with_rng_state):
            if node.target is rng_prims.run_with_rng_state:
                _fix_size(node.args[0])
            args, kwargs = map_arg((node.args, node.kwargs), lambda input: input.meta["val"])
            # The state comes before the op, or else by name.
            op, *operands = args[1:] if node.target is rng_prims.run_with_rng_state else args
            options = {name: value for name, value in kwargs.items() if name != "rng_state"}
            node.meta["val"] = op(*operands, **options)


def _fix_size(state: Any) -> None:
    """Fix the size of a generator's state, which is traced as a symbol that no input defines."""
    example = state.meta["val"]
    state.meta["val"] = example.new_empty([example_size(size) for size in example.shape])
