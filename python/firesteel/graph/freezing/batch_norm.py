"""Folds batch norm into the convolution or the linear layer before it."""

import operator

import torch
from torch.fx import Graph, Node

from ..._compat.tensors.examples import storage_of
from ...runtime import folds
from ..editing import Inserter, arguments, erase_unused, example, only_user
from ..metadata import same_layout
from .constants import Constants

aten = torch.ops.aten

# Half types are rounded after every op, and a folded weight would be rounded once more.
_TYPES = (torch.float32, torch.float64)


def fold_batch_norms(graph: Graph, constants: Constants) -> None:
    target = aten._native_batch_norm_legit_no_training.default
    for norm in graph.find_nodes(op="call_function", target=target):
        layer, result = arguments(norm)[0], only_user(norm)
        if (
            result is not None
            and result.args == (norm, 0)
            and len(layer.users) == 1
            and layer not in constants
            and same_layout(example(layer), example(result))
            and _fold(layer, norm, constants)
        ):
            result.replace_all_uses_with(layer)
            erase_unused([result, norm])


def _fold(layer: Node, norm: Node, constants: Constants) -> bool:
    """Gives the layer new weights, if it can."""
    args = arguments(layer)
    if layer.target is aten.convolution.default and (not args[6] or args[8] == 1):
        (x, weight, bias), dim = args[:3], int(args[6])  # A transposed weight is [in, out, ...].
    elif layer.target is aten.mm.default:
        (x, weight), bias, dim = args, None, 1
    elif layer.target is aten.addmm.default and not layer.kwargs:
        (bias, x, weight), dim = args, 1
    else:
        return False
    _, *statistics, _, eps = arguments(norm)
    operands = [node for node in (weight, bias, *statistics) if node is not None]
    dtype, channels = example(layer).dtype, example(layer).shape[1]
    if not (
        dtype in _TYPES
        and storage_of(example(x)) not in constants.written
        and isinstance(eps, int | float)
        and all(node in constants and example(node).dtype is dtype for node in operands)
        and all(example(node).shape == (channels,) for node in operands[1:])
    ):
        return False

    insert = Inserter(norm)
    values = (
        insert.example(example(weight).shape, _dense_strides(example(weight)), dtype),
        insert.example((channels,), (1,), dtype),
    )
    both = insert.call_giving(values, folds.batch_norm, weight, bias, dim, *statistics, eps)
    constants.add(both)
    weight, bias = (
        constants.add(insert.call_giving(value, operator.getitem, both, position))
        for position, value in enumerate(values)
    )
    norm.prepend(layer)  # The statistics may be computed after it.
    if layer.target is aten.convolution.default:
        layer.args = (x, weight, bias, *args[3:])
    else:
        layer.target, layer.args = aten.addmm.default, (bias, x, weight)
    return True


def _dense_strides(tensor: torch.Tensor) -> list[int]:
    """Returns dense strides in the tensor's own order, which decides a convolution's layout."""
    strides, step = [0] * tensor.dim(), 1
    for dim in sorted(range(tensor.dim()), key=lambda d: (tensor.stride(d), tensor.size(d), -d)):
        strides[dim] = step
        step *= tensor.size(dim)
    return strides
