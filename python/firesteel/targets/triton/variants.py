"""What a kernel's code may assume of its arguments, and the launch-time tests that it may.

The first variant assumes all that is true of the hints, the second only what most sizes satisfy,
and the last nothing.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..._compat.gpu.triton_compiler import TritonSource
from ..._core.index import Expr, evaluate, proves_divisible, stride, substitute, variables
from ...ir.kernel import Index, Kernel, signature
from ...ir.plan import product
from ...ir.target import KernelRequest
from ...runtime.gpu import Variant
from .blocks import BlockShape, choose_block, neighbours
from .device import Gpu
from .indexing import NARROW_LIMIT, narrow_conditions
from .spelling import pointer_type
from .tiling import Tiling
from .writer import write_source

_ALIGNMENT = 16


class Choices(NamedTuple):
    tuned: list[Variant]  # Rivals for the first place; one, unless they are to be timed.
    likely: list[Variant]
    rare: list[Variant]  # Not worth compiling until a launch needs them.


class _Assumed(NamedTuple):
    block: BlockShape
    aligned: tuple[str, ...]  # Buffers.
    multiples: tuple[Expr, ...]  # Symbols that are a whole number of vectors.
    narrow: tuple[Index, ...] | None  # What must be small for 32-bit indices; None for 64-bit.


def choices_for(request: KernelRequest, tiling: Tiling, gpu: Gpu, tune: bool) -> Choices:
    kernel, hints = tiling.kernel, request.hints
    narrow = narrow_conditions(kernel, signature(request.kernel).symbols)
    if narrow and any(evaluate(size, hints) > NARROW_LIMIT for size in narrow):
        narrow = None
    streamed = {i.attr.buffer: None for i in kernel.accesses() if variables(i.attr.index)}
    multiples = _useful_multiples(request.kernel, hints, tiling.vector)
    tuned = _Assumed(choose_block(tiling, gpu), tuple(streamed), multiples, narrow)
    likely = tuned._replace(block=choose_block(tiling, gpu, any_row=True), multiples=())
    general = likely._replace(aligned=(), narrow=None if narrow else narrow)
    rivals = [tuned._replace(block=b) for b in neighbours(tiling, tuned.block)] if tune else []

    def variants(assumptions: Iterable[_Assumed]) -> list[Variant]:
        return [_variant(request, tiling, assumed) for assumed in assumptions]

    return Choices(
        variants([tuned, *rivals]),
        variants([likely] if likely != tuned else []),
        variants([general] if general != likely else []),
    )


def _useful_multiples(kernel: Kernel, hints: Mapping[str, int], vector: int) -> tuple[Expr, ...]:
    """Returns the symbols that let accesses be vectors by being multiples, as their hints are."""
    # An access is a vector if its run starts on one and is a whole number of them long.
    needs = {
        part
        for instr in kernel.accesses()
        for loop in kernel.loops
        if stride(instr.attr.index, loop) == 1
        for part in (loop.extent, instr.attr.index - loop)
    }

    def met(multiples: list[Expr]) -> int:
        scaled = {size: size * vector for size in multiples}
        return sum(proves_divisible(substitute(need, scaled), vector) for need in needs)

    useful = [size for size in signature(kernel).symbols if hints[size.name] % vector == 0]
    most = met(useful)
    for size in list(useful):
        if met(fewer := [other for other in useful if other != size]) == most:
            useful = fewer
    return tuple(useful)


def _variant(request: KernelRequest, tiling: Tiling, assumed: _Assumed) -> Variant:
    kernel, block = tiling.kernel, assumed.block
    buffers, sizes, scalars = arguments = signature(request.kernel)
    wide = assumed.narrow is None
    types = [*map(pointer_type, buffers.values())]
    types += ["i64" if wide else "i32"] * len(sizes) + ["fp64"] * len(scalars)
    multiples = [_ALIGNMENT if name in assumed.aligned else 1 for name in buffers]
    multiples += [tiling.vector if size in assumed.multiples else 1 for size in sizes]
    text = write_source(request.name, arguments, tiling, block, wide)
    source = TritonSource(text, request.name, tuple(types), tuple(multiples), block.warps)

    tests = [f"({' | '.join(assumed.aligned)}) % {_ALIGNMENT} == 0"] if assumed.aligned else []
    tests += [f"{size} % {tiling.vector} == 0" for size in assumed.multiples]
    tests += [f"{size} <= {NARROW_LIMIT}" for size in assumed.narrow or ()]
    if block.persistent and isinstance(length := kernel.inner[0].extent, Expr):
        tests.append(f"0 < {length} <= {block.sizes[-1]}")
    # The grid has one dimension, since CUDA's other two stop at 65,535.
    counts = [(axis.extent + size - 1) // size for axis, size in zip(kernel.outer, block.sizes)]
    return Variant(" and ".join(tests) or "True", str(product(counts)), source)
