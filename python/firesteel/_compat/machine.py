"""What about this machine decides the code that is generated for it."""

import importlib.metadata
import platform
from collections.abc import Collection

import torch


def instruction_set() -> str:
    """The vector instructions that eager uses here, so `ATEN_CPU_CAPABILITY` holds for both."""
    machine = platform.machine()
    if machine == "x86_64":
        capability = torch.backends.cpu.get_cpu_capability().lower()
        return capability if capability in ("avx2", "avx512") else "sse2"
    return "neon" if machine in ("aarch64", "arm64") else machine


def fingerprint(device_types: Collection[str]) -> str:
    parts = [instruction_set()]
    if "cpu" in device_types:
        import llvmlite  # The package alone, which does not load LLVM.

        parts.append(f"llvmlite {llvmlite.__version__}")
    if "cuda" in device_types:
        parts.append(importlib.metadata.version("triton"))
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            parts.append(f"{gpu.name} sm_{gpu.major}{gpu.minor} {gpu.multi_processor_count}")
    return "\n".join(parts)
