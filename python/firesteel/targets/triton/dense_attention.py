"""Flash attention over every score, whose NaN and infinities are those of a plain softmax."""

import contextlib
from collections.abc import Iterator

import torch

from ...ir.attention import MASK
from .attention import LOG2_E, AttentionWriter


class DenseAttentionWriter(AttentionWriter):
    """A row keeps its maximum apart from its sum, which a mask's huge number would swallow."""

    name = "attention"

    @contextlib.contextmanager
    def walk(self, masked: bool) -> Iterator[None]:
        line, step = self.code.line, self.tiles.walked
        with self.code.loop(f"for start in range(0, {self.size(self.walked_length)}, {step}):"):
            line(f"walked = start + tl.arange(0, {step})" + ".to(tl.int64)" * self.code.wide)
            if MASK in self.tensors:
                lanes = ["kept[:, None]", "walked[None, :]"]
                lengths = map(self.size, (self.kept_length, self.walked_length))
                inside = " & ".join(f"({at} < {length})" for at, length in zip(lanes, lengths))
                place = ["batch", "head", *(lanes[::-1] if self.by_column else lanes)]
                is_bool = self.tensors[MASK].dtype is torch.bool
                line(
                    f"masking = tl.load({self.pointer(MASK, place)}, {inside}, 0)"
                    + " != 0" * is_bool
                )
            yield

    def store_rows(self) -> None:
        # A row with no weight at all gives 0 times infinity.
        self.code.line("inverse = 1.0 / total")
        self.store("out", "mixed * inverse")
        inside = f"kept[:, None] < {self.size(self.kept_length)}"
        for name, text in (("peak", "high"), ("factor", "inverse")):
            pointer = self.pointer(name, ["batch", "head", "kept[:, None]"])
            self.code.line(f"tl.store({pointer}, {text}, {inside})")

    def load_row_statistics(self, axis: str, placed: str) -> None:
        inside = f"{axis} < {self.size(self.query.sizes[2])}"
        for name in ("peak", "factor", "delta"):
            pointer = self.pointer(name, ["batch", "head", axis])
            self.code.line(f"row_{name} = tl.load({pointer}, {inside}, 0.0){placed}")

    def score_gradients(self, kept: str, walked: str) -> None:
        assert self.attention.score_gradient is not None
        line = self.code.line
        line(f"p = tl.exp2((s - row_peak) * {LOG2_E}) * row_factor")
        # Rounded, it overflows where eager's does, which is what a gradient scaler looks for.
        through = self.narrow(self.dot(kept, f"tl.trans({walked})"))
        line(f"dp = p * ({through}.to(tl.float32) - row_delta)")
        line(f"ds = tl.where(counted, {self.formula(self.attention.score_gradient)}, 0.0)")
