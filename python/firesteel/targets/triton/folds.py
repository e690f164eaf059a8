"""Reductions and scans along the last axis of a block, whole or a step of the row at a time."""

import torch

from ..._core.index import proves_le
from ...ir.dtypes import convert
from ...ir.kernel import Index, Instr
from ...ir.moments import SHIFTED_EXP_SUM, SQUARED_DEVIATIONS
from ...ir.ops import IDENTITIES
from .code import Shape, SourceLines, Term
from .spelling import spell_cast, spell_number, spell_op, spell_quickly

_STATE_OPS = {SHIFTED_EXP_SUM: "maximum", SQUARED_DEVIATIONS: "add"}


class Fold:
    """A reduction or a scan: `begin` before the loop over a row, `step` inside, `end` after."""

    def __init__(self, code: SourceLines, instr: Instr, name: str, block: Shape) -> None:
        self.code, self.instr, self.name, self.block = code, instr, name, block
        self.per_row = (*block[:-1], 1)
        # Threads exchange 32 bits at a time. The low bits of the result come out the same.
        self.dtype = instr.dtype if instr.dtype.itemsize >= 4 else torch.int32
        self.op = _STATE_OPS.get(instr.attr, instr.attr)
        self.state = f"{name}_so_far"

    def identity(self, shape: Shape = ()) -> str:
        dtype = self.instr.dtype
        number = convert(convert(IDENTITIES[self.op](dtype), dtype), self.dtype)
        return spell_number(number, self.dtype, shape)

    def padded(self, operand: Term) -> str:
        """Returns the operand over the whole block, with the identity past the end of the row."""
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
        """Folds without a loop, when the block holds the row."""
        if self.instr.op == "scan":
            return self.result(self.scanned(self.padded(operand)), self.block)
        return self.result(self.reduced(self.padded(operand)), self.per_row)

    def begin(self) -> None:
        self.code.line(f"{self.state} = {self.identity(self.block)}")

    def step(self, operand: Term, *masks: Term) -> Term | None:
        """Returns a scan's value at this step."""
        combined = spell_op(self.op, self.dtype, [self.state, self.padded(operand)])
        self.code.line(f"{self.state} = {combined}")
        return None

    def step_by_product(self, a: Term, b: Term) -> None:
        total = f"tl.fma({a.spread(self.block).text}, {b.spread(self.block).text}, {self.state})"
        if mask := self.code.masks.get(len(self.block) - 1):
            total = f"tl.where({mask.text}, {total}, {self.state})"
        self.code.line(f"{self.state} = {total}")

    def end(self, length: Index) -> Term | None:
        """Returns a reduction's value."""
        return self.result(self.reduced(self.state), self.per_row)


class Scan(Fold):
    def begin(self) -> None:
        self.code.line(f"{self.state} = {self.identity(self.per_row)}")

    def step(self, operand: Term, *masks: Term) -> Term:
        code, size = self.code, self.block[-1]
        within = code.let(self.scanned(self.padded(operand)), self.block)
        running = code.let(spell_op(self.op, self.dtype, [self.state, within.text]), self.block)
        last = f"tl.where(lanes == {size - 1}, {running.text}, {self.identity()})"
        code.line(f"{self.state} = {self.reduced(last)}")
        return self.result(running.text, self.block)

    def end(self, length: Index) -> None:
        return None


class ShiftedExpSum(Fold):
    """A softmax's sum. Each lane keeps it relative to its own maximum: one `exp` an element."""

    def begin(self) -> None:
        super().begin()
        self.code.line(f"{self.name}_sum = {spell_number(0.0, self.dtype, self.block)}")

    def step(self, operand: Term, *masks: Term) -> None:
        x, peak, total = self.padded(operand), self.state, f"{self.name}_sum"
        # The quick form is least exact where a term is smallest.
        ratio = spell_quickly("exp", self.dtype, f"tl.abs({x} - {peak}) * -1.0")
        ratio = f'tl.where({x} == float("-inf"), 0.0, {ratio})'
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


class SquaredDeviations(Fold):
    """A variance's sum: Welford's update in each lane, and Chan's merge of the lanes.

    A lane measures from its first element, since a running mean that is large would be too coarse.
    """

    def __init__(self, code: SourceLines, instr: Instr, name: str, block: Shape) -> None:
        super().__init__(code, instr, name, block)
        self.count, self.first, self.mean = f"{name}_count", f"{name}_first", f"{name}_mean"

    def begin(self) -> None:
        for variable in (self.count, self.first, self.mean, self.state):
            self.code.line(f"{variable} = {self.identity(self.block)}")

    def step(self, operand: Term, *masks: Term) -> None:
        code, count, first, mean = self.code, self.count, self.first, self.mean
        tests = [mask.text for mask in (*masks, code.masks.get(len(self.block) - 1)) if mask]

        def if_present(text: str) -> str:
            text = f"tl.where({' & '.join(tests)}, {text}, 0.0)" if tests else text
            return code.let(text, self.block).text

        x, one = operand.spread(self.block).text, spell_number(1.0, self.dtype, self.block)
        code.line(f"{first} = tl.where({count} == 0, {x}, {first})")
        code.line(f"{count} = {count} + {if_present(one)}")
        gap = if_present(f"{x} - {first} - {mean}")
        move = if_present(f"{gap} * ({spell_quickly('reciprocal', self.dtype, count)})")
        code.line(f"{mean} = {mean} + {move}")
        code.line(f"{self.state} = {self.state} + {gap} * ({gap} - {move})")

    def end(self, length: Index) -> Term:
        count, first = self.count, self.first

        def if_seen(text: str, otherwise: str = "0.0") -> str:
            return self.code.let(f"tl.where({count} > 0, {text}, {otherwise})", self.block).text

        origin = self.reduced(if_seen(first, 'float("-inf")'), "maximum")
        offset = if_seen(f"{first} - {origin} + {self.mean}")
        sums = [self.reduced(f"({count} * {offset})"), self.reduced(count)]
        gap = if_seen(f"{offset} - {spell_op('div', self.dtype, sums)}")
        return self.result(self.reduced(f"{self.state} + {count} * {gap} * {gap}"), self.per_row)


_FOLDS = {SHIFTED_EXP_SUM: ShiftedExpSum, SQUARED_DEVIATIONS: SquaredDeviations}


def fold_for(code: SourceLines, instr: Instr, name: str, block: Shape) -> Fold:
    kind = Scan if instr.op == "scan" else _FOLDS.get(instr.attr, Fold)
    return kind(code, instr, name, block)
