"""The loop over time of a small LSTM layer, in Rust, and the operators that stand for it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..._core import lstm

_Results = tuple[Tensor, Tensor, Tensor, Tensor]
_Gradients = tuple[Tensor, Tensor, Tensor]


def lstm_steps(
    driven: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor, reverse: bool, train: bool
) -> _Results:
    """Give the last cell and the output and, in training, all gates and cells.

    `driven` is what the input adds to the gates, and `weight` is the state's, transposed.
    """
    results = _results(driven, weight, hidden, cell, reverse, train)
    (length, batch, width), last_cell = results[1].shape, results[0]
    read = _checked((driven, length, batch, 4 * width), (weight, width, 4 * width))
    read += _checked((hidden, batch, width))
    last_cell.copy_(cell)
    if length and batch:
        lstm.forward((length, batch, width), reverse, [x.data_ptr() for x in (*read, *results)])
    return results


def _results(
    driven: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor, reverse: bool, train: bool
) -> _Results:
    (length, batch, gates), new = driven.shape, driven.new_empty
    kept, width = length if train else 0, weight.shape[0]
    return (
        new(batch, width),
        new(length, batch, width),
        new(kept, batch, gates),
        new(kept, batch, width),
    )


def lstm_steps_backward(
    given: Tensor,
    of_last_cell: Tensor,
    weight: Tensor,
    gates: Tensor,
    cells: Tensor,
    first_cell: Tensor,
    reverse: bool,
) -> _Gradients:
    """Give the gradients of the first states and of `driven`. `weight` is not transposed."""
    of_hidden, of_cell, _ = results = _gradients(given, of_last_cell, weight, gates)
    length, batch, width = sizes = tuple(given.shape)
    read = _checked((given, *sizes), (weight, 4 * width, width), (gates, length, batch, 4 * width))
    read += _checked((cells, *sizes), (first_cell, batch, width))
    of_hidden.zero_()
    of_cell.copy_(of_last_cell)
    if length and batch:
        lstm.backward((length, batch, width), reverse, [x.data_ptr() for x in (*read, *results)])
    return results


def _gradients(
    given: Tensor, of_last_cell: Tensor, weight: Tensor, gates: Tensor, *_: object
) -> _Gradients:
    new = given.new_empty
    return new(given.shape[1:]), new(given.shape[1:]), new(gates.shape)


def _checked(*wanted: tuple[Tensor, *tuple[int, ...]]) -> list[Tensor]:
    """Rust trusts what it is given."""
    for x, *shape in wanted:
        if [*x.shape] != shape or x.dtype is not torch.float32 or not x.is_cpu:
            raise RuntimeError(f"an LSTM needs float32{shape} here, not {x.dtype}{[*x.shape]}")
    return [x.contiguous() for x, *_ in wanted]


@functools.cache
def operators() -> tuple[Callable[..., _Results], Callable[..., _Gradients]]:
    """Define the two functions as operators, for tracing."""
    forward = torch.library.custom_op("firesteel::lstm_steps", lstm_steps, mutates_args=())
    backward = torch.library.custom_op(
        "firesteel::lstm_steps_backward", lstm_steps_backward, mutates_args=()
    )
    forward.register_fake(_results)
    backward.register_fake(_gradients)
    return forward, backward
