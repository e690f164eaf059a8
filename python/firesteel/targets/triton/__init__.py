"""Triton kernels: cubins for NVIDIA GPUs, or, for CPU tensors, source for Triton's interpreter."""

from collections.abc import Sequence

import torch

from ...context.options import Options
from ...ir.kernel import signature
from ...ir.target import Generated, KernelRequest
from ...runtime.gpu import CudaKernel, InterpretedKernel, Variant, require_interpreter
from . import autotune, device
from .building import IMPORTS, compile_all
from .spelling import assert_message
from .tiling import tile
from .variants import Choices, choices_for


def compile_kernels(requests: Sequence[KernelRequest], options: Options) -> list[Generated]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    gpus = {where: device.describe(where) for where in {r.kernel.device for r in requests}}
    if any(where.type == "cpu" for where in gpus):
        require_interpreter()
    planned: list[tuple[KernelRequest, device.Gpu, Choices]] = []
    for request in requests:
        gpu = gpus[request.kernel.device]
        tiling = tile(request.kernel, request.hints, deterministic)
        tune = options.mode.startswith("max-autotune") and autotune.suits(request, deterministic)
        planned.append((request, gpu, choices_for(request, tiling, gpu, tune)))

    binaries = compile_all(
        (variant.source, gpu.capability)
        for request, gpu, choices in planned
        if request.kernel.device.type == "cuda"
        for variant in choices.tuned + choices.likely
    )
    results = []
    for request, gpu, choices in planned:
        buffers, sizes, scalars = signature(request.kernel)
        parameters = tuple(buffers), (*[size.name for size in sizes], *scalars)
        best, *rivals = [
            variant._replace(binary=binaries.get((variant.source, gpu.capability)))
            for variant in choices.tuned
        ]
        if rivals:
            index = request.kernel.device.index
            alone = [CudaKernel(*parameters, (v,), index, gpu.capability) for v in (best, *rivals)]
            (best,) = autotune.fastest(request, alone).variants
        others = [
            variant._replace(binary=binaries.get((variant.source, gpu.capability)))
            for variant in choices.likely + choices.rare
        ]
        results.append(_generated(request, gpu, parameters, (best, *others)))
    return results


def _generated(
    request: KernelRequest,
    gpu: device.Gpu,
    parameters: tuple[tuple[str, ...], tuple[str, ...]],
    variants: tuple[Variant, ...],
) -> Generated:
    texts = [
        f"# If {v.condition}: {v.programs} programs of {v.source.warps} warps.\n{v.source.text}"
        for v in variants
    ]
    text = "\n\n".join([IMPORTS, *texts])
    where = request.kernel.device
    if where.type == "cuda":
        return Generated(CudaKernel(*parameters, variants, where.index, gpu.capability), text)
    asserts = [assert_message(instr.attr) for instr in request.kernel.body if instr.op == "check"]
    return Generated(InterpretedKernel(*parameters, variants, tuple(asserts)), text)
