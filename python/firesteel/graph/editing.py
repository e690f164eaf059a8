"""Adding nodes, with their metadata, for firesteel's own passes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from .._compat.ops.operators import is_operator, schema_of
from .._compat.tensors.examples import example_size
from .._compat.tensors.fake_ops import FakeTensorMode, fake_mode_of, faking
from ..pytree import tree_leaves
from .provenance import inherited_meta
from .strides import dense_order, same_strides

aten = torch.ops.aten

# Autograd puts these around what it saves. Each gives its argument as it is.
ALIASES = (aten.alias.default, aten.detach.default)


class Inserter:
    """Puts nodes ahead of `anchor`, as if they came from the same line as it, or as `like`.

    `meta` and `mode` take the place of `like` in a graph that has no node with a result yet.
    """

    def __init__(
        self,
        anchor: Node,
        like: Node | None = None,
        meta: Mapping[str, object] | None = None,
        mode: FakeTensorMode | None = None,
    ) -> None:
        self._anchor = anchor
        self._meta = inherited_meta(like or anchor) if meta is None else meta
        self._mode = mode or fake_mode_of(tree_leaves((like or anchor).meta["val"]))

    def call(self, target: Callable[..., object], *args: object, **kwargs: object) -> Node:
        values, keywords = map_arg((args, kwargs), example)  # type: ignore[type-var]
        with faking(self._mode):
            value = target(*values, **keywords)
        return self.call_giving(value, target, *args, **kwargs)

    def call_giving(
        self, value: object, target: Callable[..., object], *args: object, **kwargs: object
    ) -> Node:
        """Insert a call whose result is known. An op on fake tensors takes up to a millisecond."""
        anchor = self._anchor
        with anchor.graph.inserting_before(anchor):
            node = anchor.graph.call_function(target)
        # Set afterwards, since FX warns of symbolic sizes among the arguments. The last passes
        # write those where a lowering takes the sizes from the result.
        node.args, node.kwargs = args, kwargs  # type: ignore[assignment]
        node.meta = {**self._meta, "val": value}
        return node

    def contiguous_copy(self, node: Node) -> Node:
        return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        is_there = example(node).dtype is dtype
        return node if is_there else self.call(aten._to_copy.default, node, dtype=dtype)

    def size(self, node: Node, dim: int) -> Node | int:
        size = example(node).size(dim)
        return size if type(size) is int else self.call(aten.sym_size.int, node, dim)

    def laid_out_as(self, node: Node, wanted: torch.Tensor) -> Node:
        """Give the node, or a copy of it, with the strides that views of `wanted` rely on."""
        if same_strides(example(node), wanted):
            return node
        order = dense_order(wanted) or sorted(
            range(wanted.dim()), key=lambda dim: -example_size(wanted.stride()[dim])
        )
        copied = self.contiguous_copy(self.call(aten.permute.default, node, order))
        return self.call(aten.permute.default, copied, [*map(order.index, range(len(order)))])

    def zeros_like_example(self, node: Node) -> Node:
        """Insert zeros of a node's shape that do not depend on the node. Only for lowering."""
        value = example(node)
        return self.call(aten.zeros.default, [*value.shape], dtype=value.dtype, device=value.device)

    def empty(
        self, sizes: Iterable[int | torch.SymInt], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        """Make a contiguous fake tensor with a storage of its own."""
        with faking(self._mode):
            return torch.empty(tuple(sizes), dtype=dtype, device=device)

    def example(
        self,
        sizes: Iterable[int | torch.SymInt],
        strides: Iterable[int | torch.SymInt],
        dtype: torch.dtype,
    ) -> torch.Tensor:
        """Make a fake CPU tensor with a storage of its own."""
        with faking(self._mode):
            return torch.empty_strided(tuple(sizes), tuple(strides), dtype=dtype, device="cpu")


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erase each of these, given with users first, that nothing uses."""
    for node in nodes:
        if not node.users:
            node.graph.erase_node(node)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def arguments(node: Node) -> tuple[Any, ...]:
    return node.args


def argument(node: Node, name: str) -> Any:
    """Find an ATen node's argument by its name in the schema, or else its default."""
    assert is_operator(node.target)
    for position, parameter in enumerate(schema_of(node.target).arguments):
        if parameter.name == name:
            given = node.args[position:]
            return given[0] if given else node.kwargs.get(name, parameter.default_value)
    raise KeyError(name)


def example(node: Any) -> Any:
    """Give a node's result. Untyped, as `arguments` is: the op says what its arguments are."""
    return node.meta["val"]


def bypass_aliases(graph: Graph) -> None:
    """Reads past autograd's aliases of what it saves, which would pin the layout of an image."""
    for target in ALIASES:
        for node in graph.find_nodes(op="call_function", target=target):
            node.replace_all_uses_with(node.all_input_nodes[0], lambda user: user.op != "output")
            if not node.users:
                graph.erase_node(node)
