"""What about this machine decides the code that is generated for it."""

import functools
import hashlib
import importlib.util
import platform
from collections.abc import Collection
from pathlib import Path

import torch


def instruction_set() -> str:
    """Name the vector instructions that eager uses, so `ATEN_CPU_CAPABILITY` holds for both."""
    machine = platform.machine()
    if machine == "x86_64":
        capability = torch.backends.cpu.get_cpu_capability().lower()
        return capability if capability in ("avx2", "avx512") else "sse2"
    return "neon" if machine in ("aarch64", "arm64") else machine


def fingerprint(device_types: Collection[str]) -> dict[str, str]:
    """Name the processors and code generators that serve these devices."""
    parts = {"instruction_set": instruction_set()}
    if "cpu" in device_types:
        import llvmlite  # The package alone, which does not load LLVM.

        parts["llvmlite"] = llvmlite.__version__
    if "cuda" in device_types:
        parts["triton"] = _triton_build()
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            model = f"{gpu.name} sm_{gpu.major}{gpu.minor}"
            parts[f"gpu{index}"] = f"{model} {gpu.multi_processor_count}"
    return parts


@functools.cache
def _triton_build() -> str:
    """Tell Tritons apart without importing one, whatever its distribution is called."""
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return "no triton"
    entry = Path(spec.origin)  # It holds the version, which nightly builds have in common.
    libraries = sorted(entry.parent.glob("_C/*.so"))
    sizes = [library.stat().st_size for library in libraries]
    return f"triton {hashlib.sha256(entry.read_bytes()).hexdigest()} {sizes}"
