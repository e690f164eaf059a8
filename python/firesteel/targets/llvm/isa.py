"""A CPU as a value, so that code can be generated for one that is not the host."""

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str
    features: str  # As LLVM lists them: "+avx2,-avx512f".

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @functools.cached_property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @functools.cached_property
    def lanes(self) -> int:
        """How many float32 a vector register holds."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def converts_half(self) -> bool:
        return self.is_arm or self.has("f16c")

    def masks(self, itemsize: int) -> bool:
        """Whether one instruction loads or stores only some lanes."""
        return self.lanes == 16 or (self.lanes == 8 and itemsize >= 4)


@functools.cache
def host() -> Cpu:
    features = llvm.get_host_cpu_features().flatten()
    return Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
