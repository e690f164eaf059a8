"""What about this machine decides the code that is generated for it."""

import importlib.metadata
from collections.abc import Iterable

import torch


def fingerprint(device_types: Iterable[str]) -> str:
    import llvmlite.binding as llvm

    parts = [llvm.get_process_triple(), llvm.get_host_cpu_name(), str(llvm.llvm_version_info)]
    parts.append(llvm.get_host_cpu_features().flatten())
    if "cuda" in device_types:
        parts.append(importlib.metadata.version("triton"))
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            parts.append(f"{gpu.name} sm_{gpu.major}{gpu.minor} {gpu.multi_processor_count}")
    return "\n".join(parts)
