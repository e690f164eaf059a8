"""Matches attention's forward, from the first product to the second."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..editing import arguments, example
from ..metadata import same_sizes

aten = torch.ops.aten

# A fill above this is a score like any other, and on a CPU most rows would be done twice.
_HIGHEST_FILL = -1e4
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.clone.default, aten.expand.default)


@dataclass(frozen=True, slots=True)
class Forward:
    inside: list[Node]  # In order, from the first product to the second one's left operand.
    softmax: Node
    result: Node
    operands: list[Node]  # The query, the transposed key and the value, with their leading dims.
    # As `attention_ops` takes them.
    mask: Node | None
    scale: float
    fill: float
    fills_on: bool
    scaled: torch.dtype
    masked: torch.dtype


class Filling(NamedTuple):
    source: Node
    mask: Node
    fill: float
    fills_on: bool


def match_forward(softmax: Node) -> Forward | None:
    shape = example(softmax).shape
    if len(shape) not in (3, 4) or softmax.args[1] not in (-1, len(shape) - 1):
        return None
    chain = [softmax]
    masked = _behind_copies(chain, arguments(softmax)[0])
    masking = _masking(masked) if same_sizes(example(masked).shape, shape) else None
    scaled = _behind_copies(chain, masking.source) if masking else masked
    scale = scale_of(scaled)
    product = scaled if scale is None else _behind_copies(chain, arguments(scaled)[0])
    if not _is_product(product, shape) or not all(statically_known_true(n > 0) for n in shape):
        return None
    weights = _copies_of(softmax)
    products = [x for x in weights[-1].users if x.target is aten.bmm.default]
    if len(products) != 1 or (result := products[0]).args[0] is not weights[-1]:
        return None
    inside = [*chain[:0:-1], *weights]
    found = [operand(x, shape[:-2]) for x in (*arguments(product), arguments(result)[1])]
    operands = [x for x in found if x is not None and x not in inside]
    mask, fill, fills_on = masking[1:] if masking else (None, -math.inf, True)
    narrow = example(product).dtype
    if (
        len(operands) < len(found)
        or mask in inside
        or result.args[1] in inside
        or not same_sizes(example(weights[-1]).shape[1:], shape[-2:])
        or example(result).dtype is not narrow
        or any(example(x).dtype not in (narrow, torch.float32) for x in inside)
        or any(example(x).itemsize < narrow.itemsize for x in inside)
    ):
        return None
    types = example(scaled).dtype, example(masked).dtype
    return Forward(inside, softmax, result, operands, mask, scale or 1.0, fill, fills_on, *types)


def _behind_copies(chain: list[Node], node: Node) -> Node:
    """Adds a node to the chain, and its sources as long as those have the very same values."""
    chain.append(node)
    while keeps_elements(node) or (
        is_cast(node) and example(node).itemsize > example(node.args[0]).itemsize
    ):
        chain.append(node := arguments(node)[0])
    return node


def _copies_of(node: Node) -> list[Node]:
    """Lists it, and the reshapes and casts that follow it one by one."""
    found = [node]
    while len(users := [x for x in found[-1].users if keeps_elements(x) or is_cast(x)]) == 1:
        found += users
    return found


def _masking(node: Node) -> Filling | None:
    if node.target is not aten.add.Tensor:
        found = filling_of(node)
        is_mask = found is not None and found.fill <= _HIGHEST_FILL
    elif node.kwargs or not all(isinstance(x, Node) for x in node.args):
        return None
    else:
        scores, bias = arguments(node)[:: 1 if _comes_from_product(arguments(node)[0]) else -1]
        found = Filling(scores, bias, -math.inf, True)
        dtype = getattr(example(found.mask), "dtype", torch.bool)
        is_mask = dtype.is_floating_point and dtype.itemsize <= example(node).itemsize
    if found is None or not is_mask or not isinstance(example(found.source), torch.Tensor):
        return None
    is_whole = same_sizes(example(found.source).shape, example(node).shape)
    return found if is_whole and example(found.mask).device == example(node).device else None


def filling_of(node: Node) -> Filling | None:
    """Reads a node that puts a number where a mask says."""
    args = arguments(node)
    if node.target is aten.masked_fill.Scalar and isinstance(args[2], int | float):
        return Filling(args[0], args[1], float(args[2]), True)
    if node.target is aten.where.self and example(args[0]).dtype is torch.bool:
        for number, source, fills_on in ((args[1], args[2], True), (args[2], args[1], False)):
            fill = _number(number)
            if isinstance(fill, int | float) and example(number).itemsize >= example(node).itemsize:
                return Filling(source, args[0], float(fill), fills_on)
    return None


def scale_of(node: Node) -> float | None:
    """Reads a node that multiplies or divides by a positive number."""
    divides = node.target in (aten.div.Tensor, aten.div.Scalar)
    if not divides and node.target not in (aten.mul.Tensor, aten.mul.Scalar):
        return None
    factor = node.args[1]
    if not isinstance(factor, int | float) or not 1e-30 < factor < 1e30:
        return None
    return 1 / factor if divides else float(factor)


def _comes_from_product(node: Node) -> bool:
    node = _behind_copies([], node)
    node = node if scale_of(node) is None else _behind_copies([], arguments(node)[0])
    return node.target is aten.bmm.default


def _number(node: Node) -> object:
    """Finds the number that a tensor is known to be filled with."""
    if node.target is aten.scalar_tensor.default:
        return node.args[0]
    return node.args[1] if node.target is aten.full.default else None


def keeps_elements(node: Node) -> bool:
    """Whether it has the elements of its argument, in the same order."""
    return node.target in _RESHAPES and statically_known_true(
        example(node).numel() == example(node.args[0]).numel()
    )


def is_cast(node: Node) -> bool:
    if node.target is not aten._to_copy.default:
        return False
    source, result = example(node.args[0]), example(node)
    return (
        source.device == result.device and source.is_floating_point() and result.is_floating_point()
    )


def _is_product(node: Node, shape: torch.Size) -> bool:
    return node.target is aten.bmm.default and same_sizes(example(node).shape[1:], shape[-2:])


def operand(node: Node, leading: torch.Size) -> Node | None:
    """Finds an operand of `bmm` as it was before `matmul` merged its leading dims."""
    shape, found = (*leading, *example(node).shape[1:]), None
    while True:
        found = node if same_sizes(example(node).shape, shape) else found
        if not keeps_elements(node):
            return found
        node = arguments(node)[0]
