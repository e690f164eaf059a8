"""What about this machine decides the code that is generated for it."""

import functools
import hashlib
import importlib.util
import platform
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

# Each can also run those after it, down to the baseline of its architecture.
_X86 = ("avx512", "avx2", "sse2")
INSTRUCTION_SETS = (*_X86, "neon")
_DOT_PRODUCTS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16"),
    torch.float16: ("amx_fp16",),
    torch.int8: ("avx512_vnni",),
}

_chosen: ContextVar[str | None] = ContextVar("instruction_set", default=None)


def instruction_set() -> str:
    """Name the vector instructions that code is generated and loaded for."""
    return _chosen.get() or runnable_instruction_sets()[0]


def runnable_instruction_sets() -> tuple[str, ...]:
    """List this machine's, from the one that eager uses, as `ATEN_CPU_CAPABILITY` lets it."""
    machine = platform.machine()
    if machine == "x86_64":
        capability = torch.backends.cpu.get_cpu_capability().lower()
        return _X86[_X86.index(capability) if capability in _X86 else -1 :]
    return ("neon" if machine in ("aarch64", "arm64") else machine,)


def library_multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether ATen gives this type's matmul to oneDNN, and that has dot products to do it with.

    Otherwise it converts each term, or loops, and is slower than in float32.
    """
    features = torch.cpu.get_capabilities()
    return instruction_set() == "avx512" and any(map(features.get, _DOT_PRODUCTS.get(dtype, ())))


@contextmanager
def using_instruction_set(name: str) -> Iterator[None]:
    """Have this thread compile and load as on a machine that has this one."""
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def fingerprint(device_types: Collection[str]) -> dict[str, str]:
    """Name the processors and code generators that serve these devices."""
    parts = {"instruction_set": instruction_set()}
    if (eagers := runnable_instruction_sets()[0]) != instruction_set():
        parts["eager_instruction_set"] = eagers  # It decides how int4 weights are packed.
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
