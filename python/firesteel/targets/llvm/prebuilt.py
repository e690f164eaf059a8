"""The extension's kernels that call no generated code, as `rust/src/matmul/` reads them."""

from collections.abc import Sequence

import torch

from ..._compat.machine import runnable_instruction_sets
from ...runtime.program import CompiledKernel
from .extension import ExtensionJob, extension_kernel, has_extension_kernel
from .matrices import FEWEST_FILTERS, convolves

# ATen packs blocks of this many outputs. That follows eager's instruction set, not the kernel's.
_BLOCK_WIDTHS = {"avx2": 32, "avx512": 64}
_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def int4_kernel(scale_type: torch.dtype) -> CompiledKernel | None:
    width = _BLOCK_WIDTHS.get(runnable_instruction_sets()[0])
    if width is None or scale_type not in _SCALE_TYPES or not has_extension_kernel():
        return None
    description = ExtensionJob.INT4, width, _SCALE_TYPES.index(scale_type)
    return extension_kernel("int4_matmul", description, (4, 7, 0)).kernel


def int8_kernel() -> CompiledKernel | None:
    if not has_extension_kernel():
        return None
    return extension_kernel("int8_matmul", [ExtensionJob.INT8], (3, 4, 0)).kernel


def weight_gradient_kernel(weight: Sequence[int]) -> CompiledKernel | None:
    """Gives the kernel for the gradient of such a weight in one group, unless it is too narrow."""
    if min(weight[:2]) < FEWEST_FILTERS or not convolves(weight, 1):
        return None
    return extension_kernel("weight_gradient", [ExtensionJob.WEIGHT_GRADIENT], (3, 25, 0)).kernel


def sort_kernel() -> CompiledKernel | None:
    if not has_extension_kernel():
        return None
    failures = (("MemoryError", "a sort could not allocate room for a row"),)
    return extension_kernel("sort", [ExtensionJob.SORT], (3, 4, 0), failures).kernel
