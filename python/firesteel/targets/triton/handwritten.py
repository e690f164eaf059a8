"""From the text of a kernel whose loops are written by hand to something that can be launched."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._compat.gpu.cuda import matmul_may_use_tf32
from ..._compat.gpu.triton_compiler import TritonSource
from ...ir.kernel import Index, Kernel
from ...ir.target import Generated
from ...runtime.gpu import CudaKernel, InterpretedKernel, Variant, require_interpreter
from . import device
from .building import IMPORTS, compile_all
from .code import SourceLines
from .spelling import assert_message, pointer_type

_ALIGNMENT = 16
# The most shared memory that a program may ask for, by compute capability.
_SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 87: 163 << 10, 90: 227 << 10, 100: 227 << 10}
_SHARED_BYTES_OTHERWISE = 99 << 10


class Parameters(NamedTuple):
    name: str
    device: torch.device
    tensors: Mapping[str, torch.dtype]
    sizes: Sequence[str] = ()
    bodies: Sequence[Kernel] = ()  # The IR inside it, for its checks.


class Written(NamedTuple):
    code: SourceLines
    programs: Index
    warps: int
    stages: int = 1  # How many steps of a loop have their loads in flight at once.


def build(parameters: Parameters, rivals: Iterable[Written]) -> list[Generated]:
    """Compiles the rivals, and returns those that fit in the GPU's shared memory."""
    gpu, where = device.describe(parameters.device), parameters.device
    names = tuple(parameters.tensors), tuple(parameters.sizes)
    pairs = [_variants(parameters, written) for written in rivals]
    if where.type == "cpu":
        require_interpreter()
        checks = [i.attr for body in parameters.bodies for i in body.body if i.op == "check"]
        asserts = tuple(map(assert_message, checks))
        return [Generated(InterpretedKernel(*names, pair, asserts), _text(pair)) for pair in pairs]
    binaries = compile_all((aligned.source, gpu.capability) for aligned, _ in pairs)
    found = []
    for aligned, general in pairs:
        binary = binaries[aligned.source, gpu.capability]
        if binary.shared_bytes <= _SHARED_BYTES.get(gpu.capability, _SHARED_BYTES_OTHERWISE):
            pair = aligned._replace(binary=binary), general
            found.append(
                Generated(CudaKernel(*names, pair, where.index, gpu.capability), _text(pair))
            )
    return found


def dot_precision(dtype: torch.dtype) -> str:
    """Returns the keyword for `tl.dot`, which would otherwise use TF32 whatever torch allows."""
    if dtype is not torch.float32:
        return ""
    return f', input_precision="{"tf32" if matmul_may_use_tf32() else "ieee"}"'


def power_of_two_over(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _variants(parameters: Parameters, written: Written) -> tuple[Variant, Variant]:
    name, _, tensors, sizes, _ = parameters
    types = [*map(pointer_type, tensors.values()), *["i64"] * len(sizes)]
    text = written.code.text(name, [*tensors, *sizes])
    source = TritonSource(text, name, tuple(types), (), written.warps)
    aligned = source._replace(multiples=(_ALIGNMENT,) * len(tensors), stages=written.stages)
    condition = f"({' | '.join(tensors)}) % {_ALIGNMENT} == 0"
    programs = str(written.programs)
    return Variant(condition, programs, aligned), Variant("True", programs, source)


def _text(variants: Sequence[Variant]) -> str:
    _, programs, source, _ = variants[0]
    return f"{IMPORTS}\n\n# {programs} programs of {source.warps} warps.\n{source.text}"
