"""Spares the library what nothing reads. Tracing asks for it in case a gradient needs it."""

import operator

import torch
from torch.fx import Graph, Node

from .editing import Inserter, argument, arguments, erase_unused, example, only_user

aten = torch.ops.aten

_TRANSFORMS = (aten._fft_c2c.default, aten._fft_c2r.default)


def spare_unread_work(graph: Graph) -> None:
    for target, values in ((aten._linalg_svd, 1), (aten._linalg_eigh, 0), (aten.linalg_eig, 0)):
        for node in graph.find_nodes(op="call_function", target=target.default):
            part = only_user(node)
            if part and part.target is operator.getitem and part.args[1] == values:
                part.replace_all_uses_with(_values_alone(node, part))
                erase_unused([part, node])
    for transform in _TRANSFORMS:
        for node in graph.find_nodes(op="call_function", target=transform):
            _crop_before_converting(node)


def _values_alone(node: Node, part: Node) -> Node:
    """Computes the singular values or eigenvalues without their vectors, as eager does."""
    insert, matrix = Inserter(node, like=part), arguments(node)[0]
    if node.target is aten.linalg_eig.default:
        return insert.call_giving(example(part), aten._linalg_eigvals.default, matrix)
    if node.target is aten._linalg_svd.default:
        call = insert.call(aten._linalg_svd.default, matrix, False, False, **node.kwargs)
    else:
        call = insert.call(aten._linalg_eigh.default, matrix, argument(node, "UPLO"), False)
    return insert.call_giving(example(part), operator.getitem, call, part.args[1])


def _crop_before_converting(transform: Node) -> None:
    """A transform of a real signal's start would otherwise make all of the signal complex."""
    crops, source = [], arguments(transform)[0]
    while source.target is aten.slice.Tensor and only_user(source):
        crops.append(source)
        source = arguments(source)[0]
    if not crops or source.target is not aten._to_copy.default or not only_user(source):
        return
    insert, signal = Inserter(transform, like=source), arguments(source)[0]
    for crop in reversed(crops):
        signal = insert.call(aten.slice.Tensor, signal, *crop.args[1:], **crop.kwargs)
    transform.update_arg(0, insert.call(aten._to_copy.default, signal, **source.kwargs))
    erase_unused([*crops, source])
