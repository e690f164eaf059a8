"""Compiling for a GPU that is not there, and reading what comes out."""

import re

import pytest

from firesteel._compat.gpu.triton_compiler import compile_with_ptx
from firesteel.context.options import Options

triton = pytest.importorskip("triton")

from benches.gpu.estimate import machine_code  # noqa: E402
from firesteel.targets.triton import compile_kernels  # noqa: E402


def variants_of(case):
    """For a CPU kernel the target writes what it would for an H100, and compiles nothing."""
    (generated,) = compile_kernels([case.request()], Options())
    return generated.kernel.variants


def compiled(case, capability=90, variant=0):
    """The binary and its PTX."""
    return compile_with_ptx(variants_of(case)[variant].source, capability)


def cuobjdump(binary, option):
    return machine_code.cuobjdump(binary.cubin, option)


def spilled_bytes(binary):
    """Of a kernel with no trigonometry, which keeps a table on the stack."""
    usage = cuobjdump(binary, "-res-usage")
    return sum(int(re.search(rf"{place}:(\d+)", usage)[1]) for place in ("STACK", "LOCAL"))


def access_bits(ptx, kind):
    """The widths of the global loads (`ld`) or stores (`st`)."""
    found = re.findall(rf"\b{kind}\.global[\w.:]*?(?:\.v(\d))?\.[bfu](\d+)\s", ptx)
    return {int(count or 1) * int(bits) for count, bits in found}
