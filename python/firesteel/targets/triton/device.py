"""All that code generation knows about a GPU."""

from typing import NamedTuple

import torch

from ...errors import CompileError


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90.
    multiprocessors: int


H100 = Gpu(90, 132)


def describe(device: torch.device) -> Gpu:
    if device.type == "cpu":
        return H100  # The interpreter runs the code that this GPU would.
    if device.type != "cuda" or torch.version.hip:
        raise CompileError(f"firesteel generates code for CPUs and NVIDIA GPUs, not for {device}.")
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)
