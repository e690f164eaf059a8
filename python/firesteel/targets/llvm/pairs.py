"""One launch for a matmul and the depthwise convolution that alone reads its result.

It is laid out as `rust/src/matmul/pair.rs` reads it.
"""

from dataclasses import replace

from ...ir.kernel import Index
from ...ir.layout import row_major
from ...ir.plan import Call, Contraction, Plan, View, names_in, reads, writes
from ...ir.target import Generated, KernelTable
from .contraction import own_call
from .extension import ExtensionJob, extension_kernel
from .matrices import as_matrices

# Fewer elements stay in the threads' caches anyway.
_FEWEST_ELEMENTS = 1 << 17
# How many windows high an image is at least. Two threads both compute the lines where they meet.
_FEWEST_WINDOWS = 5
_FAILURES = (("MemoryError", "a convolution could not allocate room for some lines"),)


def paired_call(
    plan: Plan, first: Contraction, second: Contraction, compiled: KernelTable
) -> Call | None:
    image = second.left
    if first.window or not second.window or image.rank != 4:
        return None
    matrices, pixels = as_matrices(plan, second), image.permuted((0, 2, 3, 1))
    if not matrices or matrices.kind is not ExtensionJob.DEPTHWISE:
        return None
    size, lines, taps = map(plan.hint, (image.numel, image.sizes[2], second.right.sizes[2]))
    if size < _FEWEST_ELEMENTS or lines < _FEWEST_WINDOWS * taps:
        return None
    # The convolution must not overwrite what the matmul has yet to read.
    is_apart = {*map(plan.storage, writes(second))}.isdisjoint(map(plan.storage, reads(first)))
    if not is_apart or not _is_private(plan, first, second):
        return None
    matmul, convolution = own_call(plan, first, compiled), own_call(plan, second, compiled)
    if not matmul or not convolution or not _fills(matmul, pixels):
        return None
    return _joined(matmul, convolution, image.buffer, compiled)


def _is_private(plan: Plan, first: Contraction, second: Contraction) -> bool:
    """Whether the second's image is all that the first gives, and nothing else looks at it."""
    name = second.left.buffer
    unused = set() if first.keeps_result else {first.result.buffer}
    if writes(first) - unused != {name} or plan.buffers[name].source != "temporary":
        return False
    others = [step for step in plan.steps if step is not first and step is not second]
    rest = [*second.kernels, *others]
    seen = names_in([plan.outputs, second.operands[1:]]).union(
        *map(reads, rest), *map(writes, rest)
    )
    return plan.storage(name) not in map(plan.storage, seen)


def _fills(matmul: Call, pixels: View) -> bool:
    """Whether its sums lie in the image, as one matrix with a row for each pixel."""
    count = matmul.target.arity[0]
    batches, rows, columns, _, _, offset, _, pitch = matmul.args[count : count + 8]
    channels = pixels.sizes[-1]
    return (
        (matmul.args[0].buffer, batches, offset, pixels.offset) == (pixels.buffer, 1, 0, 0)
        and (rows * columns, columns, pitch) == (pixels.numel, channels, channels)
        and pixels.has_strides(row_major(pixels.sizes))
    )


def _joined(matmul: Call, convolution: Call, between: str, compiled: KernelTable) -> Call:
    description: list[int | Generated] = [ExtensionJob.PAIR]
    buffers, numbers = list[View](), list[Index]()
    for call in (matmul, convolution):
        count, integers, _ = call.target.arity
        is_between = [view.buffer == between for view in call.args[:count]]
        marks = sum(1 << at for at, is_so in enumerate(is_between) if is_so)
        description += [Generated(call.target, call.code), count, integers, marks]
        # The image has no memory, so another buffer holds its places.
        buffers += [convolution.args[0] if is_so else x for x, is_so in zip(call.args, is_between)]
        numbers += call.args[count:]
    key = tuple(description)
    if (generated := compiled.get(key)) is None:
        arity = len(buffers), len(numbers), 0
        generated = compiled[key] = extension_kernel("pair", description, arity, _FAILURES)
    origins = *matmul.origins, *convolution.origins
    args = *buffers, *numbers
    return replace(
        convolution, target=generated.kernel, args=args, origins=origins, code=generated.text
    )
