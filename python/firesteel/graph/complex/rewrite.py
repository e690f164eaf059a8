"""The pass: split each complex op that has a rule, and join the parts where the whole is read."""

import torch
from torch.fx import Graph, Node

from ..._compat.ops.operators import is_operator, schema_of
from ..._compat.ops.registrations import has_replaced_kernel
from ..._compat.runtime import is_unallocated_zeros
from ...pytree import tree_leaves
from ..editing import Inserter, arguments, erase_unused, example, only_user
from ..metadata import same_sizes
from ..strides import dense_order, same_strides
from .formulas import FORMULAS
from .parts import COMPLEX, RESHAPES, Parts, Splitter, is_complex, is_view
from .terms import Pair, RealTerm

aten = torch.ops.aten

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Their results hold all of the first operand's storage, which `as_strided` may read.
_KEEP_STORAGE = (aten.copy.default, aten.slice_scatter.default, aten.select_scatter.default)


def split_complex(graph: Graph) -> None:
    """Rewrite the graph in place. A tensor that is still needed keeps its strides and aliases.

    The node that replaces one takes over its example, and so its strides, which only a lowering
    heeds. So no pass may run the graph's ops after this one.
    """
    if not any(map(is_complex, graph.nodes)):
        return
    _conjugate_numbers(graph)
    original = list(graph.nodes)
    known: Parts = {}
    loaded: Parts = {}
    replaced: set[Node] = set()
    is_addressed = any("as_strided" in str(node.target) for node in original)
    for node in original:
        if node.target is aten.sym_size.int and (source := arguments(node)[0]) in known:
            node.update_arg(0, known[source][0])
        elif _can_split(node, known) and not (is_addressed and node.target in _KEEP_STORAGE):
            match Splitter(node, known, loaded).result():
                case Pair(real, imag):
                    known[node] = _whole(real, imag, node), _whole(imag, real, node)
                    replaced.add(node)
                case RealTerm(insert=insert) as term:
                    copy = insert.call_giving(example(node), aten.clone.default, term.node())
                    node.replace_all_uses_with(copy)
                    replaced.add(node)
        if node.target is aten.view_as_real.default:
            replaced.update(_read_parts_directly(node, known))
    kept = set(original) - replaced
    for node in reversed(list(graph.nodes)):
        if node in replaced and node.users and _is_worth_joining(node, known):
            _join(node, *known[node])
        if node not in kept and not node.users:
            graph.erase_node(node)


def _conjugate_numbers(graph: Graph) -> None:
    """The gradient of `z * 1j` is traced with a view of the number, as if that were a tensor."""
    for node in graph.find_nodes(op="call_function", target=aten._conj.default):
        if not isinstance(number := node.args[0], complex):
            continue
        for user in [x for x in node.users if x.target in (aten.mul.Tensor, aten.div.Tensor)]:
            if user.args[1] is node:
                user.update_arg(1, number.conjugate())
        if node.users:
            options = {"dtype": example(node).dtype, "device": example(node).device}
            made = Inserter(node).call(aten.scalar_tensor.default, number.conjugate(), **options)
            node.replace_all_uses_with(made)
        graph.erase_node(node)


def _can_split(node: Node, known: Parts) -> bool:
    operands = node.all_input_nodes
    if node.op != "call_function" or not any(
        is_complex(x) or x in known for x in (node, *operands)
    ):
        return False
    if node.meta.get("unbacked_bindings") or has_replaced_kernel(node.target):
        return False
    results = _tensors([node])
    if not results or (results[0].is_conj() and not is_view(node)):
        return False
    return all(
        (x.dtype in COMPLEX or not x.is_complex())
        and x.layout is torch.strided
        and x.device.type in ("cpu", "cuda")
        and not (x.is_nested or x.is_neg() or is_unallocated_zeros(x))
        for x in (*results, *_tensors(operands))
    )


def _tensors(nodes: list[Node]) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("val") for node in nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]


def _whole(part: RealTerm, other: RealTerm, node: Node) -> Node:
    """Broadcast a part to the node's shape, which the two parts have between them."""
    found = part.node()
    if not is_complex(node) or same_sizes(example(found).shape, example(node).shape):
        return found
    return (part + other).call(aten.copy.default, part).node()


def _read_parts_directly(pairs: Node, known: Parts) -> list[Node]:
    """Give pointwise readers of `.real` and `.imag` the part. Returns what may then be unused."""
    if (parts := known.get(arguments(pairs)[0])) is None:
        return []
    columns = [
        user
        for user in pairs.users
        if user.target is aten.select.int
        and user.args[1] in (-1, example(pairs).dim() - 1)
        and isinstance(user.args[2], int)
    ]
    for column in columns:
        column.replace_all_uses_with(parts[arguments(column)[2]], _is_pointwise)
    return [pairs, *columns]


def _is_pointwise(node: Node) -> bool:
    op = node.target
    return is_operator(op) and torch.Tag.pointwise in op.tags and not schema_of(op).is_mutable


def _is_worth_joining(node: Node, known: Parts) -> bool:
    """Whether to store its parts. A view costs nothing, and ATen moves whole tensors sooner."""
    computes = node.target in FORMULAS or node.target in (aten._to_copy.default, aten.where.self)
    return not is_view(node) and (computes or any(x in known for x in node.all_input_nodes))


def _join(node: Node, real: Node, imag: Node) -> None:
    """Replace a node by the tensor that has these parts."""
    insert, (reader, *others) = Inserter(node), node.users

    if reader.target is aten.view_as_real.default and not others:
        _interleave(reader, real, imag, insert)
    else:
        node.replace_all_uses_with(
            insert.call_giving(example(node), aten.complex.default, real, imag)
        )


def _interleave(pairs: Node, real: Node, imag: Node, insert: Inserter) -> None:
    """Replace a `view_as_real` by its two columns. A cast that follows is done on each of them.

    A kernel that read the columns in turn would compute both at every point.
    """
    chain = [pairs]
    while (user := only_user(chain[-1])) and user.target in RESHAPES:
        chain.append(user)
    parts, value = [real, imag], example(pairs)
    if user and _is_cast(user) and dense_order(value) == dense_order(value.new_empty(value.shape)):
        result = example(user)
        parts = [insert.call(aten._to_copy.default, part, dtype=result.dtype) for part in parts]
        for node in chain:
            node.meta["val"] = result.view(example(node).shape)
        user.replace_all_uses_with(chain[-1])
        erase_unused([user])
    columns = [insert.call(aten.unsqueeze.default, part, -1) for part in parts]
    pairs.replace_all_uses_with(insert.call_giving(example(pairs), aten.cat.default, columns, -1))
    erase_unused([pairs])


def _is_cast(node: Node) -> bool:
    if node.target is not aten._to_copy.default or node.kwargs.get("pin_memory"):
        return False
    source, result = example(node.args[0]), example(node)
    return (
        result.device == source.device and result.dtype in _FLOATS and same_strides(source, result)
    )
