"""Convolution and its gradients."""

from typing import Any

from ..op import Family, Op

lowers = Family()


@lowers("convolution.default")
def convolution(op: Op, *args: Any) -> Any:
    return op.call("library", op.target, *args)


@lowers("convolution_backward.default")
def convolution_backward(op: Op, *args: Any) -> Any:
    return op.call("library", op.target, *args)
