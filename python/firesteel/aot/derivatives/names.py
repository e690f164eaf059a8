"""Names for the values of an ATen graph, which any other trace of the same block gives them too."""

import hashlib
import operator
from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch.fx import Graph, Node, map_arg

from ..._compat.aot.partition import draws, is_from_backward
from ..._compat.ops.operators import is_operator
from ..._compat.tensors.examples import example_size, follows_from_input_sizes
from ...context.job import SITE

aten = torch.ops.aten

Name = bytes
# In a node's `meta["custom"]`: the name of the gradient that it stands for.
STANDS_FOR = "firesteel_stands_for"

_ALIASES = (aten.alias.default, aten.detach.default)


def name_of(*parts: object) -> Name:
    return hashlib.blake2b(repr(parts).encode(errors="surrogatepass"), digest_size=12).digest()


def input_name(position: int) -> Name:
    return name_of("input", position)


def gradient_name(order: int, position: int) -> Name:
    return name_of("gradient", order, position)


def shrunk_name(name: Name) -> Name:
    return name_of("shrunk", name)


def state_name(draw: Name) -> Name:
    """Name the state that the generator had before a draw."""
    return name_of("state", draw)


def name_values(
    graph: Graph, inputs: Mapping[int, Node], spell: Callable[[torch.SymInt], object] = example_size
) -> dict[Node, Name]:
    """Name what follows from these inputs of the block, by its op and its arguments' names.

    A draw or a constant is named by the operation of the block that it comes from.
    """
    names = {node: input_name(at) for at, node in inputs.items()}
    seen: Counter[tuple[object, ...]] = Counter()

    def spelled(node: Node) -> object:
        value = node.meta.get("val")
        return spell(value) if follows_from_input_sizes(value) else names[node]

    for node in graph.nodes:
        if node.op != "call_function":
            continue
        notes = node.meta.get("custom") or {}
        if STANDS_FOR in notes:
            names[node] = notes[STANDS_FOR]
        elif _is_unlike_any_other(node):
            if SITE in notes and not is_from_backward(node):
                place = notes[SITE], str(node.target), *_shape(node, spell)
                seen[place] += 1
                names[node] = name_of(place, seen[place])
        elif _is_alias(node):
            if node.args[0] in names:
                names[node] = names[node.args[0]]
        elif node.target is operator.getitem or is_operator(node.target):
            try:
                arguments = map_arg((node.args, sorted(node.kwargs.items())), spelled)  # type: ignore[arg-type]
            except KeyError:
                continue
            names[node] = name_of(str(node.target), arguments)
    return names


def _is_unlike_any_other(node: Node) -> bool:
    if not is_operator(node.target):
        return False
    # A custom op need not say that it draws.
    is_custom = node.target.namespace not in ("aten", "prims")
    return is_custom or draws(node) or node.target is aten.lift_fresh_copy.default


def _shape(node: Node, spell: Callable[[torch.SymInt], object]) -> list[object]:
    value = node.meta.get("val")
    first = value[0] if isinstance(value, tuple | list) and value else value
    sizes = first.shape if isinstance(first, torch.Tensor) and not first.is_nested else ()
    return [spell(x) if follows_from_input_sizes(x) else type(x) is int and x for x in sizes]


def _is_alias(node: Node) -> bool:
    if node.target is not aten.clone.default:
        return node.target in _ALIASES
    copy, original = (x.meta["val"] for x in (node, *node.all_input_nodes))
    is_strided = copy.layout is torch.strided and not copy.is_nested
    return is_strided and repr(copy.stride()) == repr(original.stride())
