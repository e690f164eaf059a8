"""Flash attention with a user's score and mask functions inside, and its two backward kernels.

A program keeps one tile of rows, or for the gradients of keys and values one of columns, and walks
the blocks that the mask lists for it. Nothing is added atomically, so results are repeatable.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..._core.index import maximum, minimum
from ...errors import CompileError
from ...ir.attention import GRADIENT, MASK, POSITIONS, SCORE, Attention
from ...ir.kernel import Index, Kernel
from ...ir.target import Generated
from .code import SourceLines, Term
from .handwritten import Parameters, Written, build, dot_precision, power_of_two_over
from .indexing import NARROW_LIMIT
from .spelling import TYPES
from .writer import write_inside

LOG2_E = math.log2(math.e)
NOTHING = 'float("-inf")'


class _Tiles(NamedTuple):
    kept: int  # Along the axis that a program keeps.
    walked: int
    warps: int
    stages: int


def compile_attention(attention: Attention, writer: type["AttentionWriter"]) -> Generated:
    formulas = [f for f in (attention.score, attention.mask, attention.score_gradient) if f]
    parameters = Parameters(
        f"{writer.name}_{attention.part}",
        attention.tensors[0].device,
        {x.buffer: x.dtype for x in attention.tensors},
        [size.name for size in attention.sizes],
        formulas,
    )
    for tiles in _tile_choices(attention):
        for generated in build(parameters, [writer(attention, tiles).written()]):
            return generated
    raise CompileError(f"{writer.name} needs more shared memory than this GPU has.")


def _tile_choices(attention: Attention) -> list[_Tiles]:
    """Lists the tiles, from the likely fastest to the smallest."""
    query, key, value = attention.tensors[:3]
    widest = maximum(query.sizes[3], value.sizes[3])
    assert isinstance(widest, int)
    if query.dtype is torch.float32 or widest > 128:
        choices = [_Tiles(32, 32, 8 if widest > 64 else 4, 2)]
    elif attention.part == "forward":
        choices = [_Tiles(128, 64, 8, 3), _Tiles(64, 32, 4, 2)]
    else:
        choices = [_Tiles(128, 32, 8, 2) if widest > 64 else _Tiles(64, 64, 4, 2)]
    # A tile lies within one block of the mask.
    limits = [
        min(
            block & -block, max(16, power_of_two_over(length) if isinstance(length, int) else block)
        )
        for block, length in zip(attention.block, (query.sizes[2], key.sizes[2]))
    ]
    kept, walked = limits[::-1] if attention.part == "key" else limits
    return [
        _Tiles(
            size := min(t.kept, kept),
            min(t.walked, walked),
            t.warps if size == t.kept else 4,
            t.stages,
        )
        for t in (*choices, _Tiles(32, 16, 4, 1), _Tiles(16, 16, 4, 1))
    ]


class AttentionWriter:
    """Writes one attention kernel.

    In the text, a tile of scores has the `kept` axis first and the `walked` axis second.
    """

    name = "flex_attention"

    def __init__(self, attention: Attention, tiles: _Tiles) -> None:
        self.attention, self.tiles = attention, tiles
        self.tensors = {x.buffer: x for x in attention.tensors}
        self.query, self.key = self.tensors["query"], self.tensors["key"]
        reach = [x.address(x.sizes) for x in attention.tensors]
        self.code = SourceLines(any(not isinstance(n, int) or n > NARROW_LIMIT for n in reach))
        self.by_column = attention.part == "key"
        order = -1 if self.by_column else 1
        self.kept_length, self.walked_length = (self.query.sizes[2], self.key.sizes[2])[::order]
        self.kept_block, self.walked_block = attention.block[::order]
        self.group = self.query.sizes[1] // self.key.sizes[1]
        self.tile = (tiles.kept, tiles.walked)

    def written(self) -> Written:
        line, size = self.code.line, self.size
        batches, heads = (self.key if self.by_column else self.query).sizes[:2]
        count = (self.kept_length + self.tiles.kept - 1) // self.tiles.kept
        line("program = tl.program_id(0)" + ".to(tl.int64)" * self.code.wide)
        line(f"first = program % {size(count)} * {self.tiles.kept}")
        line(f"own_head = program // {size(count)} % {heads}")
        line(f"own_batch = program // {size(count * heads)}")
        line(f"kept = first + tl.arange(0, {self.tiles.kept})")
        {"forward": self.forward, "query": self.grad_query, "key": self.grad_key}[
            self.attention.part
        ]()
        return Written(self.code, count * heads * batches, self.tiles.warps, self.tiles.stages)

    def forward(self) -> None:
        line, rows = self.code.line, (self.tiles.kept, 1)
        self.keep_rows()
        larger = self.code.combiner("maximum", torch.float32)
        add = self.code.combiner("add", torch.float32)
        line(f"high = tl.full({rows}, {NOTHING}, tl.float32)")
        line(f"total = tl.full({rows}, 0.0, tl.float32)")
        line(f"mixed = {self.zeros('value')}")
        for masked in self.lists():
            with self.walk(masked):
                self.scores("q", self.load("key", "walked"), masked)
                line(f"higher = {larger}(high, tl.reduce(s, 1, {larger}, keep_dims=True))")
                line(f"shift = tl.where(higher == {NOTHING}, 0.0, higher)")
                line(f"decay = tl.exp2((high - shift) * {LOG2_E})")
                line(f"p = tl.exp2((s - shift) * {LOG2_E})")
                line(f"total = total * decay + tl.reduce(p, 1, {add}, keep_dims=True)")
                line(f"v = {self.load('value', 'walked')}")
                line(f"mixed = {self.dot(self.narrow('p'), 'v', 'mixed * decay')}")
                line("high = higher")
        self.store_rows()

    def store_rows(self) -> None:
        self.store("out", "mixed / tl.where(total == 0.0, 1.0, total)")
        inside = f"kept[:, None] < {self.size(self.kept_length)}"
        for name, text in (("peak", ""), ("lse", " + tl.log2(total)")):
            pointer = self.pointer(name, ["batch", "head", "kept[:, None]"])
            self.code.line(f"tl.store({pointer}, high * {LOG2_E}{text}, {inside})")

    def grad_query(self) -> None:
        line = self.code.line
        self.keep_rows()
        line(f"upstream = {self.load('grad_out', 'kept')}")
        self.load_row_statistics("kept", "[:, None]")
        line(f"dq = {self.zeros('query')}")
        for masked in self.lists():
            with self.walk(masked):
                line(f"k = {self.load('key', 'walked')}")
                self.scores("q", "k", masked)
                self.score_gradients("upstream", self.load("value", "walked"))
                line(f"dq = {self.dot(self.narrow('ds'), 'k', 'dq')}")
        self.store("grad_query", f"dq * {self.attention.scale!r}")

    def grad_key(self) -> None:
        line = self.code.line
        line("shared_batch, shared_head = own_batch, own_head")
        line(f"k = {self.load('key', 'kept')}")
        line(f"v = {self.load('value', 'kept')}")
        line(f"dk = {self.zeros('key')}")
        line(f"dv = {self.zeros('value')}")
        # Every head of the group reads these keys, and so does every batch if they are broadcast.
        batches = self.query.sizes[0] if self.key.sizes[0] == 1 else 1
        with self.code.loop(f"for reader in range(0, {self.size(batches * self.group)}):"):
            line(f"batch = own_batch + reader // {self.group}")
            line(f"head = own_head * {self.group} + reader % {self.group}")
            for masked in self.lists():
                with self.walk(masked):
                    line(f"q = {self.load('query', 'walked')}")
                    line(f"upstream = {self.load('grad_out', 'walked')}")
                    self.load_row_statistics("walked", "[None, :]")
                    self.scores("k", "q", masked)
                    self.score_gradients("v", "upstream")
                    line(f"dv = {self.dot(self.narrow('p'), 'upstream', 'dv')}")
                    line(f"dk = {self.dot(self.narrow('ds'), 'q', 'dk')}")
        self.store("grad_key", f"dk * {self.attention.scale!r}")
        self.store("grad_value", "dv")

    def keep_rows(self) -> None:
        self.code.line("batch, head = own_batch, own_head")
        self.code.line(f"shared_batch, shared_head = batch, head // {self.group}")
        self.code.line(f"q = {self.load('query', 'kept')}")

    def lists(self) -> list[bool]:
        """Names each list of blocks, and says whether its blocks need the mask."""
        return [True, False] if "full_counts" in self.tensors else [True]

    @contextlib.contextmanager
    def walk(self, masked: bool) -> Iterator[None]:
        """Writes one flat loop over the tiles of all listed blocks, which Triton can pipeline."""
        kind, step = "some" if masked else "full", self.tiles.walked
        counts, blocks = f"{kind}_counts", f"{kind}_blocks"
        per_block = self.size((minimum(self.walked_block, self.walked_length) + step - 1) // step)

        def entry(name: str, *rest: str) -> str:
            place = ["batch", "head", f"first // {self.kept_block}"]
            sizes = self.tensors[name].sizes
            wrapped = [f"({at}) % {self.size(n)}" for at, n in zip(place, sizes)]
            return f"tl.load({self.pointer(name, [*wrapped, *rest])}).to({self.code.integer})"

        listed = f"tl.minimum({entry(counts)}, {self.size(self.tensors[blocks].sizes[3])})"
        with self.code.loop(f"for step in range(0, {listed} * {per_block}):"):
            block = entry(blocks, f"step // {per_block}")
            start = f"tl.maximum({block}, 0) * {self.walked_block} + step % {per_block} * {step}"
            self.code.line(f"walked = {start} + tl.arange(0, {step})")
            yield

    def scores(self, kept: str, walked: str, masked: bool) -> None:
        """Defines `raw`, and `s`, which is minus infinity wherever `counted` is false."""
        line = self.code.line
        line(f"raw = {self.dot(kept, f'tl.trans({walked})')} * {self.attention.scale!r}")
        counted = f"(walked[None, :] < {self.size(self.walked_length)})"
        if masked and self.attention.mask is not None:
            counted += f" & {self.formula(self.attention.mask)}"
        line(f"counted = tl.broadcast_to({counted}, {self.tile})")
        line(f"s = tl.where(counted, {self.formula(self.attention.score)}, {NOTHING})")

    def score_gradients(self, kept: str, walked: str) -> None:
        assert self.attention.score_gradient is not None
        line = self.code.line
        line(f"p = tl.exp2(s * {LOG2_E} - row_lse)")
        line(f"dp = p * ({self.dot(kept, f'tl.trans({walked})')} - row_delta)")
        line(f"ds = tl.where(counted, {self.formula(self.attention.score_gradient)}, 0.0)")

    def load_row_statistics(self, axis: str, placed: str) -> None:
        inside = f"{axis} < {self.size(self.query.sizes[2])}"
        for name in ("lse", "delta"):
            pointer = self.pointer(name, ["batch", "head", axis])
            self.code.line(f"row_{name} = tl.load({pointer}, {inside}, 0.0){placed}")
        # A row that is wholly masked has no weights.
        self.code.line(f"row_lse = tl.where(row_lse == {NOTHING}, 0.0, row_lse)")

    def formula(self, kernel: Kernel) -> str:
        # Lanes past the end repeat the last position, so the user's indexing stays in range.
        lanes = [
            f"tl.minimum(kept, {self.size(self.kept_length - 1)})[:, None]",
            f"tl.minimum(walked, {self.size(self.walked_length - 1)})[None, :]",
        ]
        places = ["batch", "head", *(lanes[::-1] if self.by_column else lanes)]
        used = {instr.attr.buffer for instr in kernel.accesses()}
        given = {SCORE: Term("raw"), GRADIENT: Term("dp"), MASK: Term("masking")}
        for name, text in zip(POSITIONS, places):
            if name in used:
                given[name] = self.code.let(f"{text}.to(tl.int32)", ())
        result = write_inside(self.code, kernel, (), given)
        assert result is not None
        return self.code.let(result.text, ()).text

    def size(self, index: Index) -> str:
        text = self.code.index(index).text
        return text if text.isalnum() else f"({text})"

    def pointer(self, name: str, coordinates: Sequence[str]) -> str:
        """Spells a tensor's pointers.

        A dimension of size 1 is broadcast, except along a tile, whose shape it must keep.
        """
        tensor = self.tensors[name]
        terms = [
            f"({at}) * {self.size(stride)}"
            for at, size, stride in zip(coordinates, tensor.sizes, tensor.strides, strict=True)
            if size != 1 or any(word in at for word in ("kept", "walked", "arange"))
        ]
        return " + ".join([name, *terms])

    def width(self, name: str) -> int:
        size = self.tensors[name].sizes[3]
        assert isinstance(size, int)
        return max(power_of_two_over(size), 16)

    def access(self, name: str, axis: str) -> tuple[str, str]:
        """Returns the pointers to a tile of a tensor, and their mask."""
        _, _, length, width = self.tensors[name].sizes
        prefix = "shared_" if name.removeprefix("grad_") in ("key", "value") else ""
        lanes = f"tl.arange(0, {self.width(name)})[None, :]" + ".to(tl.int64)" * self.code.wide
        pointer = self.pointer(name, [f"{prefix}batch", f"{prefix}head", f"{axis}[:, None]", lanes])
        mask = f"({axis}[:, None] < {self.size(length)})"
        return pointer, mask if width == self.width(name) else f"{mask} & ({lanes} < {width})"

    def load(self, name: str, axis: str) -> str:
        return f"tl.load({', '.join(self.access(name, axis))}, 0.0)"

    def store(self, name: str, value: str) -> None:
        pointer, mask = self.access(name, "kept")
        self.code.line(f"tl.store({pointer}, {self.narrow(f'({value})')}, {mask})")

    def zeros(self, like: str) -> str:
        return f"tl.full({(self.tiles.kept, self.width(like))}, 0.0, tl.float32)"

    def narrow(self, value: str) -> str:
        return f"{value}.to({TYPES[self.query.dtype]})"

    def dot(self, *operands: str) -> str:
        return f"tl.dot({', '.join(operands)}{dot_precision(self.query.dtype)})"
