"""A matmul with its epilogue, as one Triton kernel."""

from typing import NamedTuple

import torch

from ..._core.index import var
from ...ir.body import Body, pruned
from ...ir.contraction import over_elements
from ...ir.kernel import Access, Instr, Kernel, signature
from ...ir.plan import Contraction, View
from ...ir.rename import rename_buffers
from ...ir.target import Generated
from .code import SourceLines, Term
from .handwritten import Parameters, Written, build, dot_precision, power_of_two_over
from .writer import write_inside

_PRODUCT = "product"
# Programs take this many tiles down before moving across, so that they share operands in cache.
_BAND = 8


class _Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int  # For 16-bit types.
    warps: int
    stages: int


_TILES = (
    _Tiles(128, 256, 64, 8, 3),
    _Tiles(128, 128, 64, 8, 4),
    _Tiles(64, 128, 64, 4, 4),
    _Tiles(64, 64, 64, 4, 4),
    _Tiles(32, 32, 128, 2, 4),
)


def ending_of(step: Contraction) -> Kernel:
    """Builds what happens to each float32 sum: the bias, the rounding, and the step's epilogue."""
    result, body = step.result, Body()
    loops = var("y", result.sizes[0]), var("x", result.sizes[1])

    def cast(value: int, dtype: torch.dtype) -> int:
        same = body.instrs[value].dtype is dtype
        return value if same else body.add(Instr("cast", dtype, (value,)))

    total = body.add(Instr("load", torch.float32, (), Access(_PRODUCT, 0)))
    if (bias := step.bias) is not None:
        at = [0 if size == 1 else v for size, v in zip(bias.sizes, loops[2 - bias.rank :])]
        term = body.add(Instr("load", bias.dtype, (), Access(bias.buffer, bias.address(at))))
        total = body.add(Instr("add", torch.float32, (total, cast(term, torch.float32))))
    rounded = cast(total, result.dtype)
    if step.keeps_result:
        place = Access(result.buffer, result.address(loops))
        body.add(Instr("store", result.dtype, (rounded,), place))
    if epilogue := step.epilogue and over_elements(step.epilogue, result, "load"):

        def emit(instr: Instr) -> int:
            is_sum = instr.op == "load" and instr.attr.buffer == result.buffer
            return rounded if is_sum else body.add(instr)

        body.splice(epilogue.body, dict(zip(epilogue.outer, loops)), emit)
    return Kernel(loops, (), pruned(body.instrs), result.device)


def buffers_of(epilogue: Kernel) -> dict[str, torch.dtype]:
    """Lists what a launch takes after the two operands."""
    return {name: dtype for name, dtype in signature(epilogue).buffers.items() if name != _PRODUCT}


def compile_rivals(product: Contraction, epilogue: Kernel) -> list[Generated]:
    buffers = buffers_of(epilogue)
    names = {name: f"p{at}" for at, name in enumerate(buffers)}
    tensors = dict.fromkeys(("left", "right"), product.left.dtype)
    tensors |= {names[name]: dtype for name, dtype in buffers.items()}
    epilogue = rename_buffers(epilogue, names)
    sizes = _sizes(product)
    limits = [max(power_of_two_over(size), 16) for size in sizes]
    shrink = product.left.dtype.itemsize // 2
    choices = dict.fromkeys(
        _fitted(tiles._replace(depth=tiles.depth // shrink), limits) for tiles in _TILES
    )
    rivals = [_written(product, epilogue, tiles) for tiles in choices]
    return build(Parameters("matmul", epilogue.device, tensors), rivals)


def _fitted(tiles: _Tiles, limits: list[int]) -> _Tiles:
    rows, columns, depth = map(min, tiles[:3], limits)
    return _Tiles(
        rows, columns, depth, min(tiles.warps, max(rows * columns // 1024, 2)), tiles.stages
    )


def _sizes(product: Contraction) -> list[int]:
    sizes = (*product.result.sizes, product.left.sizes[1])
    return [size for size in sizes if isinstance(size, int)]


def _written(product: Contraction, epilogue: Kernel, tiles: _Tiles) -> Written:
    rows, columns, depth = _sizes(product)
    down, across = -(-rows // tiles.rows), -(-columns // tiles.columns)
    code = SourceLines(wide=False)
    code.line(f"band = tl.program_id(0) // {_BAND * across} * {_BAND}")
    code.line(f"within = tl.program_id(0) % {_BAND * across}")
    code.line(f"height = tl.minimum({down} - band, {_BAND})")
    starts = "(band + within % height)", "(within // height)"
    for at, (loop, start, size) in enumerate(zip(epilogue.outer, starts, tiles)):
        shape, placed = (((size, 1), "[:, None]"), ((1, size), "[None, :]"))[at]
        lanes = f"{start} * {size} + tl.arange(0, {size}){placed}"
        code.indices[loop] = code.let(lanes, shape, loop.name)
        if loop.extent % size != 0:
            code.masks[at] = code.let(f"{loop.name} < {loop.extent}", shape, f"{loop.name}_inside")

    def load(name: str, tensor: View, coordinates: tuple[str, str], axis: int) -> str:
        offsets = [f"{at} * {stride}" for at, stride in zip(coordinates, tensor.strides)]
        masks = [code.masks[axis].text] if axis in code.masks else []
        masks += [f"({coordinates[1 - axis]} < {depth})"] if depth % tiles.depth else []
        rest = f", {' & '.join(masks)}, 0.0" if masks else ""
        return f"tl.load({name} + {' + '.join(offsets)}{rest})"

    tile = (tiles.rows, tiles.columns)
    code.line(f"total = tl.full({tile}, 0.0, tl.float32)")
    with code.loop(f"for start in range(0, {depth}, {tiles.depth}):"):
        code.line(f"k = start + tl.arange(0, {tiles.depth})")
        code.line(f"a = {load('left', product.left, ('y', 'k[None, :]'), 0)}")
        code.line(f"b = {load('right', product.right, ('k[:, None]', 'x'), 1)}")
        code.line(f"total = tl.dot(a, b, total{dot_precision(product.left.dtype)})")
    write_inside(code, epilogue, tile, {_PRODUCT: Term("total", tile)})
    return Written(code, down * across, tiles.warps, tiles.stages)
