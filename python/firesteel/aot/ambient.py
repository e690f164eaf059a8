"""The state outside a graph that decides what the graph compiles to."""

from collections.abc import Iterable

import torch

from ..options import Options


def ambient_key(options: Options, device_types: Iterable[str]) -> bytes:
    autocast = [
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in sorted({"cpu", *device_types})
        if torch.amp.is_autocast_available(device)
    ]
    state = (
        options,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocast,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
    )
    return repr(state).encode()
