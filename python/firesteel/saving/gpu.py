"""A GPU kernel as a file holds it: every variant built, for no device in particular."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._compat.gpu.triton_compiler import Binary, TritonSource, compile_source

if TYPE_CHECKING:
    from ..runtime.gpu import CudaKernel


@dataclass(frozen=True, slots=True)
class GpuVariant:
    condition: str
    programs: str
    types: tuple[str, ...]
    cubin: bytes
    entry: str
    threads: int
    shared_bytes: int
    hidden_pointers: int


@dataclass(frozen=True, slots=True)
class GpuKernel:
    tensors: tuple[str, ...]
    numbers: tuple[str, ...]
    variants: tuple[GpuVariant, ...]

    @classmethod
    def of(cls, kernel: "CudaKernel") -> "GpuKernel":
        variants = []
        for condition, programs, source, binary in kernel.variants:
            binary = binary or compile_source(source, kernel.capability)
            variants.append(GpuVariant(condition, programs, source.types, *binary))
        return cls(kernel.tensors, kernel.numbers, tuple(variants))

    def on(self, device_index: int, capability: int) -> "CudaKernel":
        from ..runtime.gpu import CudaKernel, Variant

        variants = [
            Variant(
                x.condition,
                x.programs,
                TritonSource("", x.entry, x.types, (), 0),
                Binary(x.cubin, x.entry, x.threads, x.shared_bytes, x.hidden_pointers),
            )
            for x in self.variants
        ]
        return CudaKernel(self.tensors, self.numbers, tuple(variants), device_index, capability)
