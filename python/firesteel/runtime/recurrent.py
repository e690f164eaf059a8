"""The call of oneDNN's LSTM layer that leaves what its backward needs."""

import torch


def lstm_layer_with_workspace(*args: object) -> tuple[torch.Tensor, ...]:
    """Run the layer. ATen fills the workspace only with gradients on, whatever it is told."""
    detached = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
    with torch.enable_grad():
        return torch.ops.aten.mkldnn_rnn_layer.default(*detached)
