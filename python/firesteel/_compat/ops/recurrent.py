"""What is traced for `lstm` and `gru` on a CPU, where torch would trace every step of time.

A large LSTM layer is one call of oneDNN, as in eager, and a small one is a loop in Rust. A GRU
layer, which eager runs op by op, is a loop around one compiled step. The matmuls of a loop's input
and of its weights' gradients lie outside it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from . import lstm_steps

aten = torch.ops.aten

_ONEDNN_LSTM = 2
# Up to this batch times the squared width, one thread's loop trains quicker than oneDNN. That
# infers much faster than it trains, so inference has an eighth of this limit.
LARGEST_OWN_LSTM = 1 << 17

# Takes the input, the first states, the weights and whether time runs backwards. Gives the output
# and the last states.
_Layer = Callable[[Tensor, list[Tensor], Sequence[Tensor], bool], Sequence[Tensor]]


def lstm(x: Tensor, states: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    return _stacked(_lstm_layer, x, states, *settings)


def gru(x: Tensor, state: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    return _stacked(_gru_layer, x, [state], *settings)


def _stacked(
    layer: _Layer,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    train: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    x, count = x.transpose(0, 1) if is_batch_first else x, 4 if has_biases else 2
    lasts: list[list[Tensor]] = []
    for level in range(depth):
        outputs = []
        for reverse in (False, True)[: 1 + is_bidirectional]:
            at = len(lasts)
            own = weights[at * count : (at + 1) * count]
            output, *last = layer(x, [state[at].contiguous() for state in states], own, reverse)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, 2) if is_bidirectional else outputs[0]
        if train and dropout and level < depth - 1:
            x = torch.dropout(x, dropout, True)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*lasts))


def _is_trained(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _lstm_layer(
    x: Tensor, states: list[Tensor], weights: Sequence[Tensor], reverse: bool
) -> Sequence[Tensor]:
    largest = LARGEST_OWN_LSTM // (1 if _is_trained(x, *states, *weights) else 8)
    if guard_or_false(x.shape[1] * weights[1].shape[1] ** 2 <= largest):
        return _small_lstm_layer(x, states, weights, reverse)
    of_input, of_state, *biases = (weight.contiguous() for weight in weights)
    zeros = x.new_zeros(len(of_input))
    bias = biases[0] + biases[1] if biases else zeros
    operands = x.contiguous(), of_input, of_state, bias, zeros, *states
    return _OneDnnLayer.apply(reverse, _is_trained(*operands), *operands)


class _OneDnnLayer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, reverse: bool, train: bool, *operands: Tensor) -> tuple[Tensor, ...]:
        context.reverse, width = reverse, operands[-1].shape[1]
        *results, workspace = aten.mkldnn_rnn_layer(
            *operands, reverse, [], _ONEDNN_LSTM, width, 1, True, False, False, train
        )
        context.save_for_backward(*operands, *results, workspace)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        *saved, workspace = context.saved_tensors
        settings: tuple[object, ...] = (
            context.reverse,
            _ONEDNN_LSTM,
            saved[-1].shape[1],
            1,
            True,
            True,
            False,
            [],
            False,
        )
        x, of_input, of_state, bias, _, hidden, cell = aten.mkldnn_rnn_layer_backward(
            *saved, *(gradient.contiguous() for gradient in given), *settings, workspace
        )
        return None, None, x, of_input, of_state, bias, None, hidden, cell


def _small_lstm_layer(
    x: Tensor, states: list[Tensor], weights: Sequence[Tensor], reverse: bool
) -> Sequence[Tensor]:
    of_input, of_state, *biases = weights
    driven = torch.nn.functional.linear(x, of_input, biases[0] + biases[1] if biases else None)
    operands = driven, of_state, *states
    output, cell = _LstmLoop.apply(reverse, _is_trained(*operands), *operands)
    return output, output[0 if reverse else -1], cell


class _LstmLoop(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, reverse: bool, train: bool, *operands: Tensor) -> tuple[Tensor, ...]:
        (driven, weight, *first), (run, _) = operands, lstm_steps.operators()
        cell, output, *kept = run(driven, weight.t().contiguous(), *first, reverse, train)
        context.reverse = reverse
        context.save_for_backward(weight, *first, output, *kept)
        return output, cell

    @staticmethod
    def backward(context: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        weight, hidden, cell, output, *kept = context.saved_tensors
        (_, run), reverse = lstm_steps.operators(), context.reverse
        *of_first, of_driven = run(*given, weight, *kept, cell, reverse)
        before = torch.cat([output[1:], hidden[None]] if reverse else [hidden[None], output[:-1]])
        return None, None, of_driven, of_driven.flatten(0, 1).t() @ before.flatten(0, 1), *of_first


def _gru_layer(
    x: Tensor, states: list[Tensor], weights: Sequence[Tensor], reverse: bool
) -> Sequence[Tensor]:
    of_input, of_state, *biases = weights
    input_bias, state_bias = biases or (None, x.new_zeros(len(of_state)))
    driven = torch.nn.functional.linear(x.flip(0) if reverse else x, of_input, input_bias)
    operands = driven, states[0], of_state, state_bias
    output = _GruLoop.apply(_is_trained(*operands), *operands)
    return output.flip(0) if reverse else output, output[-1]


def _scan(*args: object) -> Sequence[Tensor]:
    """Loop over time, hidden from modes that have no rule for that, such as a checkpoint's."""
    with ExitStack() as stack:
        while (mode := _get_current_dispatch_mode()) and not mode.is_infra_mode():
            stack.enter_context(_pop_mode_temporarily())
        return scan_op(*args)


def _gru_gates(driven: Tensor, fed_back: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the reset gate, the update gate and the candidate from the two matmuls' results."""
    (a, b, c), (d, e, f) = driven.chunk(3, -1), fed_back.chunk(3, -1)
    reset = (a + d).sigmoid()
    return reset, (b + e).sigmoid(), (c + reset * f).tanh()


class _GruLoop(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, train: bool, driven: Tensor, first: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        def step(state: Tensor, driven: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
            fed_back = torch.addmm(bias, state, weight.t())
            _, update, candidate = _gru_gates(driven, fed_back)
            state = (state - candidate) * update + candidate
            # No two results of a step may share memory.
            return [state, state.clone(), *[fed_back] * train]

        _, output, *fed_back = _scan(step, [first], [driven], (weight, bias))
        context.save_for_backward(driven, first, weight, output, *fed_back)
        return output

    @staticmethod
    def backward(context: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        def step(later: Tensor, given: Tensor, slopes: Tensor, weight: Tensor) -> list[Tensor]:
            total = later + given
            spread = total[:, None] * slopes
            return [torch.addmm(spread[:, 3], spread[:, :3].flatten(1), weight), total]

        driven, first, weight, output, fed_back = context.saved_tensors
        before = torch.cat([first[None], output[:-1]])
        reset, update, candidate = _gru_gates(driven, fed_back)
        # How the state changes with what goes into each gate, and with the state before.
        by_candidate = (1 - update) * (1 - candidate * candidate)
        by_reset = by_candidate * fed_back.chunk(3, -1)[2] * reset * (1 - reset)
        by_update = (before - candidate) * update * (1 - update)
        slopes = torch.stack([by_reset, by_update, by_candidate * reset, update], 2)
        sequences = [given.flip(0).contiguous(), slopes.flip(0)]
        of_first, totals = _scan(step, [torch.zeros_like(first)], sequences, (weight,))
        totals = totals.flip(0)[:, :, None]
        of_driven = (totals * torch.stack([by_reset, by_update, by_candidate], 2)).flatten(2)
        of_fed_back = (totals * slopes[:, :, :3]).flatten(2).flatten(0, 1)
        of_weight = of_fed_back.t() @ before.flatten(0, 1)
        return None, of_driven, of_first, of_weight, of_fed_back.sum(0)
