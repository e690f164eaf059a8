"""Reductions and scans along the last axis of a block, whole or a step of the row at a time."""

import torch

from ..._core.index import proves_le
from ...ir.dtypes import convert
from ...ir.kernel import Index, Instr
from ...ir.ops import IDENTITIES
from .code import Code, Shape, Term
from .rewrites import SHIFTED_EXP_SUM
from .spelling import spell_cast, spell_number, spell_op


class Fold:
    """In a loop over the row: `begin` before it, `step` inside it, and `end` after it."""

    def __init__(self, code: Code, instr: Instr, name: str, block: Shape) -> None:
        self.code, self.instr, self.name, self.block = code, instr, name, block
        self.per_row = (*block[:-1], 1)
        # Threads exchange 32 bits at a time. The low bits of the result come out the same.
        self.dtype = instr.dtype if instr.dtype.itemsize >= 4 else torch.int32
        self.op = "maximum" if instr.attr == SHIFTED_EXP_SUM else instr.attr
        self.state = f"{name}_so_far"

    def identity(self, shape: Shape = ()) -> str:
        dtype = self.instr.dtype
        number = convert(convert(IDENTITIES[self.op](dtype), dtype), self.dtype)
        return spell_number(number, self.dtype, shape)

    def padded(self, operand: Term) -> str:
        """The operand over the whole block, with the identity past the end of the row."""
        text = spell_cast(operand.spread(self.block).text, self.instr.dtype, self.dtype)
        if mask := self.code.masks.get(len(self.block) - 1):
            text = f"tl.where({mask.text}, {text}, {self.identity()})"
        return text if text.isidentifier() else self.code.let(text, self.block).text

    def reduced(self, text: str, op: str | None = None) -> str:
        if self.block[-1] == 1:
            return text
        function = self.code.combiner(op or self.op, self.dtype)
        return f"tl.reduce({text}, {len(self.block) - 1}, {function}, keep_dims=True)"

    def scanned(self, text: str) -> str:
        if self.block[-1] == 1:
            return text
        function = self.code.combiner(self.op, self.dtype)
        return f"tl.associative_scan({text}, {len(self.block) - 1}, {function})"

    def result(self, text: str, shape: Shape) -> Term:
        return self.code.let(spell_cast(text, self.dtype, self.instr.dtype), shape, self.name)

    def whole(self, operand: Term) -> Term:
        """Without a loop, when the block holds the row."""
        if self.instr.op == "scan":
            return self.result(self.scanned(self.padded(operand)), self.block)
        return self.result(self.reduced(self.padded(operand)), self.per_row)

    def begin(self) -> None:
        self.code.line(f"{self.state} = {self.identity(self.block)}")

    def step(self, operand: Term) -> Term | None:
        """A scan's value at this step."""
        combined = spell_op(self.op, self.dtype, [self.state, self.padded(operand)])
        self.code.line(f"{self.state} = {combined}")
        return None

    def end(self, length: Index) -> Term | None:
        """A reduction's value."""
        return self.result(self.reduced(self.state), self.per_row)


class Scan(Fold):
    def begin(self) -> None:
        self.code.line(f"{self.state} = {self.identity(self.per_row)}")

    def step(self, operand: Term) -> Term:
        code, size = self.code, self.block[-1]
        within = code.let(self.scanned(self.padded(operand)), self.block)
        running = code.let(spell_op(self.op, self.dtype, [self.state, within.text]), self.block)
        last = f"tl.where(lanes == {size - 1}, {running.text}, {self.identity()})"
        code.line(f"{self.state} = {self.reduced(last)}")
        return self.result(running.text, self.block)

    def end(self, length: Index) -> None:
        return None


class ShiftedExpSum(Fold):
    """Each lane keeps its maximum, and its sum relative to that: one `exp` an element."""

    def begin(self) -> None:
        super().begin()
        self.code.line(f"{self.name}_sum = {spell_number(0.0, self.dtype, self.block)}")

    def step(self, operand: Term) -> None:
        x, peak, total = self.padded(operand), self.state, f"{self.name}_sum"
        ratio = f'tl.where({x} == float("-inf"), 0.0, libdevice.exp(-tl.abs({x} - {peak})))'
        ratio = self.code.let(ratio, self.block).text
        self.code.line(
            f"{total} = tl.where({x} > {peak}, {total} * {ratio} + 1, {total} + {ratio})"
        )
        self.code.line(f"{peak} = {spell_op('maximum', self.dtype, [peak, x])}")

    def end(self, length: Index) -> Term:
        scale = f"libdevice.exp({self.state} - {self.reduced(self.state)})"
        total = self.reduced(f"{self.name}_sum * {scale}", "add")
        if not proves_le(1, length):
            total = f"tl.where({self.code.index(length).text} > 0, {total}, 0.0)"
        return self.result(total, self.per_row)


def fold_for(code: Code, instr: Instr, name: str, block: Shape) -> Fold:
    kind = Scan if instr.op == "scan" else ShiftedExpSum if instr.attr == SHIFTED_EXP_SUM else Fold
    return kind(code, instr, name, block)
