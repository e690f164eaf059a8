"""Writes a tiled kernel as a Triton function."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager

import torch

from ..._core.index import Expr, proves_divisible
from ...ir.attention import RESULT
from ...ir.kernel import (
    EFFECTS,
    Index,
    Instr,
    Kernel,
    Signature,
    bound_var,
    const,
    const_value,
    is_total,
    mask_of,
)
from ...ir.moments import find_variances, with_one_sweep, with_online_softmax
from ...ir.rows import Sweep, dependencies, split_rows
from .blocks import BlockShape
from .code import Shape, SourceLines, Term, joint
from .folds import Fold, fold_for
from .peeling import Peeling, peeling_of, whole_programs
from .spelling import TYPES, assert_message, spell_bitcast, spell_cast, spell_number, spell_op
from .tiling import Tiling

_ATOMICS = {"add": "tl.atomic_add", "minimum": "tl.atomic_min", "maximum": "tl.atomic_max"}


def write_source(
    name: str, arguments: Signature, tiling: Tiling, block: BlockShape, wide: bool
) -> str:
    writer = _Writer(tiling, block, wide)
    writer.program()
    buffers, sizes, scalars = arguments
    return writer.code.text(name, [*buffers, *[size.name for size in sizes], *scalars])


def write_inside(
    code: SourceLines, kernel: Kernel, block: Shape, given: Mapping[str, Term]
) -> Term | None:
    """Writes a pointwise body into other code, which has defined its loops and their masks.

    Loads from the buffers in `given` are those terms. What it stores to `RESULT` is returned.
    """
    writer = _Writer(Tiling(kernel, (), 1, False, False), BlockShape(block, 1), code.wide)
    writer.code, results, rest = code, [], []
    for position, instr in enumerate(kernel.body):
        if instr.op == "load" and instr.attr.buffer in given:
            writer.values[position] = given[instr.attr.buffer]
        elif instr.op == "store" and instr.attr.buffer == RESULT:
            results.append(instr.args[0])
        else:
            rest.append(position)
    writer.emit(sorted(rest, key=lambda at: kernel.body[at].op in EFFECTS))
    return writer.values[results[0]] if results else None


class _Writer:
    def __init__(self, tiling: Tiling, block: BlockShape, wide: bool) -> None:
        self.loops_over_row = bool(tiling.kernel.inner) and not block.persistent
        self.kernel = kernel = tiling.kernel
        if self.loops_over_row:
            self.kernel = with_online_softmax(with_one_sweep(kernel, find_variances(kernel)))
        self.tiling, self.chosen = tiling, block
        self.ordered, self.contiguous_rows = tiling.ordered, tiling.contiguous_rows
        self.block = block.sizes
        self.offsets: dict[Index, Term] = {}  # Spelt so that Triton sees that they are aligned.
        self.code = SourceLines(wide)
        self.values: dict[int, Term] = {}
        self.folds: dict[int, Fold] = {}
        self.dependencies = dependencies(self.kernel)
        self.loaded = {instr.attr.buffer for instr in self.kernel.body if instr.op == "load"}

    def program(self) -> None:
        kernel, code = self.kernel, self.code
        program = "tl.program_id(0)" + ".to(tl.int64)" * code.wide
        starts = [program]
        if len(kernel.outer) == 2:
            count = code.index((kernel.outer[1].extent + self.block[1] - 1) // self.block[1])
            starts = [f"{program} {divide} ({count.text})" for divide in ("//", "%")]
        in_order = sorted(range(len(kernel.body)), key=lambda at: kernel.body[at].op in EFFECTS)
        if whole := whole_programs(self.tiling, self.chosen):
            for head in (f"if {program} < {whole}:", "else:"):
                with code.loop(head):
                    self.axis(0, f"{program} * {self.block[0]} + {self.lanes(0)}", head != "else:")
                    self.emit(in_order)
            return
        for at, start in zip(range(len(kernel.outer)), starts):
            self.axis(at, f"{start} * {self.block[at]} + {self.lanes(at)}")
        if self.loops_over_row:
            code.line(f"lanes = {self.lanes(len(kernel.outer))}")
            rows = split_rows(kernel)
            for sweep in rows.sweeps:
                self.sweep(sweep)
            self.emit(rows.after)
        else:
            if kernel.inner:
                self.axis(len(kernel.outer), self.lanes(len(kernel.outer)))
            if self.tiling.member is None:
                self.emit(in_order)
            else:
                self.walk_group(self.tiling.member, in_order)

    def walk_group(self, member: Expr, positions: list[int]) -> None:
        """Takes a group's rows in turn, and stores the totals at the end."""
        code, body = self.code, self.kernel.body
        totals = {at: f"total{at}" for at in positions if is_total(body[at])}
        for at, name in totals.items():
            code.line(f"{name} = {spell_number(0.0, body[at].dtype, self.block)}")
        with code.loop(f"for {member.name} in range(0, {self.limit(member.extent)}):"):
            code.indices[member] = Term(member.name)
            self.emit(at for at in positions if at not in totals)
            for at, name in totals.items():
                code.line(f"{name} = {name} + {self.values[body[at].args[0]].text}")
        for at, name in totals.items():
            pointer, mask = self.access(body[at], self.block)
            code.line(_call("tl.store", pointer.text, name, mask))

    def varies_along_row(self, position: int) -> bool:
        return not self.dependencies[position].isdisjoint(self.kernel.inner)

    def lanes(self, at: int) -> str:
        placed = ("[:, None]", "[None, :]")[at] if len(self.block) == 2 else ""
        return f"tl.arange(0, {self.block[at]}){placed}" + ".to(tl.int64)" * self.code.wide

    def axis(self, at: int, text: str, is_inside: bool = False) -> None:
        code, axis = self.code, self.kernel.loops[at]
        shape = tuple([size if other == at else 1 for other, size in enumerate(self.block)])
        code.indices[axis] = code.let(text, shape, axis.name)
        exact = proves_divisible(axis.extent, self.block[at])
        if axis in self.kernel.inner and not self.loops_over_row:
            exact = axis.extent == self.block[at]
        if not (exact or is_inside):
            inside = f"{axis.name} < {code.index(axis.extent).text}"
            code.masks[at] = code.let(inside, shape, f"{axis.name}_inside")

    def sweep(self, sweep: Sweep) -> None:
        code, body, length = self.code, self.kernel.body, self.kernel.inner[0].extent
        self.emit(sweep.before)
        self.folds = {
            at: fold_for(code, body[at], f"v{at}", self.block)
            for at in sweep.inside
            if body[at].op in ("reduce", "scan")
        }
        for fold in self.folds.values():
            fold.begin()
        if peeling := peeling_of(self.tiling, self.kernel, self.chosen, sweep.inside):
            self.peeled_steps(sweep.inside, peeling)
        else:
            with self.steps(0, length):
                self.axis(len(self.block) - 1, "start + lanes")
                self.emit(sweep.inside)
        for at, fold in self.folds.items():
            if total := fold.end(length):
                self.values[at] = total

    def steps(self, first: int, end: Index) -> AbstractContextManager[None]:
        return self.code.loop(f"for start in range({first}, {self.limit(end)}, {self.block[-1]}):")

    def limit(self, end: Index) -> str:
        return (self.integer(end) if self.code.wide else self.code.index(end)).text

    def peeled_steps(self, positions: list[int], peeling: Peeling) -> None:
        """Writes the steps that need no mask, then the rest, which wraps to the row's start."""
        code, (row,), last = self.code, self.kernel.inner, len(self.block) - 1
        middle = ends = "start + lanes"
        if peeling.start is not None:
            start, vector = code.index(peeling.start), self.tiling.vector
            aligned = code.let(f"({start.text} + {vector - 1}) // {vector} * {vector}", start.shape)
            shift = code.let(f"{aligned.text} - ({start.text})", start.shape).text
            self.offsets = {
                peeling.start + row: Term(f"{aligned.text} + start + lanes", self.block)
            }
            middle = f"start + lanes + {shift}"
            ends = (
                f"tl.where(start + lanes < {row.extent}, ({middle}) % {row.extent}, {row.extent})"
            )
        with self.steps(0, peeling.whole):
            self.axis(last, middle, is_inside=True)
            self.emit(positions)
        self.offsets = {}
        with self.steps(peeling.whole, row.extent):
            self.axis(last, ends)
            self.emit(positions)

    def integer(self, index: int | Expr) -> Term:
        if isinstance(index, int):
            return Term(spell_number(index, torch.int64))
        text, shape = self.code.index(index)
        if self.code.wide:
            return Term(text, shape)
        return Term(f"{text if text.isidentifier() else f'({text})'}.to(tl.int64)", shape)

    def emit(self, positions: Iterable[int]) -> None:
        """Writes these instructions. The effects come last."""
        fenced = False
        for position in positions:
            instr = self.kernel.body[position]
            if instr.op == "store" and instr.attr.buffer in self.loaded and not fenced:
                # Triton may have several threads load one element, which one of them overwrites.
                self.code.line("tl.debug_barrier()")
                fenced = True
            if instr.op in EFFECTS:
                self.effect(position, instr)
            elif value := self.value(position, instr):
                self.values[position] = value

    def value(self, position: int, instr: Instr) -> Term | None:
        op, dtype, _, attr = instr
        code, name = self.code, f"v{position}"
        args = [self.values[arg] for arg in instr.args]
        names = [arg.text for arg in args]
        shape = joint(*[arg.shape for arg in args])
        given = self.kernel.body[instr.args[0]].dtype if args else dtype
        match op:
            case "const":
                text = spell_number(const_value(instr), dtype)
            case "scalar":
                return Term(attr)
            case "index":
                text, shape = self.integer(attr)
            case "bind":
                text = names[0] if code.wide else f"{names[0]}.to(tl.int32)"
                code.indices[bound_var(position, attr)] = code.let(text, shape, name)
                return args[0]
            case "load":
                if self.contiguous_rows and self.varies_along_row(position):
                    # Each row loads a weight for itself, or it would go through shared memory.
                    shape = self.block
                pointer, mask = self.access(instr, shape)
                text = self.load(pointer, mask, dtype, zeroed=bool(args))
                shape = pointer.shape
            case "cast":
                text = spell_cast(names[0], given, dtype)
            case "bitcast":
                text = spell_bitcast(names[0], given, dtype)
            case "where":
                text = f"tl.where({', '.join(names)})"
            case "reduce" | "scan":
                if not self.kernel.inner:
                    return args[0]
                if self.loops_over_row and (factors := self.factors(instr)):
                    self.folds[position].step_by_product(*factors)
                    return None
                if self.loops_over_row:
                    return self.folds[position].step(*args)
                return fold_for(code, instr, name, self.block).whole(args[0])
            case _:
                text = spell_op(op, given, names)
        return code.let(text, shape, name)

    def factors(self, reduce: Instr) -> list[Term]:
        """Returns the two factors of a dot product's term, which need not be rounded."""
        body = self.kernel.body
        term = body[reduce.args[0]]
        is_sum = (reduce.op, reduce.attr, term.op) == ("reduce", "add", "fma")
        is_product = is_sum and body[term.args[2]] == const(-0.0, term.dtype)
        return [self.values[at] for at in term.args[:2]] if is_product else []

    def access(self, instr: Instr, shape: Shape) -> tuple[Term, str | None]:
        """Returns the pointers, in at least that shape, and their mask."""
        offset = self.offsets.get(instr.attr.index) or self.code.index(instr.attr.index)
        text = offset.text if offset.text.isidentifier() else f"({offset.text})"
        text = instr.attr.buffer if instr.attr.index == 0 else f"{instr.attr.buffer} + {text}"
        pointer = Term(text, offset.shape).spread(joint(offset.shape, shape))
        condition = None if (mask := mask_of(instr)) is None else self.values[mask]
        return pointer, self.code.mask(pointer.shape, condition)

    def load(self, pointer: Term, mask: str | None, dtype: torch.dtype, zeroed: bool) -> str:
        other = ("0.0" if dtype.is_floating_point else "0") if zeroed else None
        text = _call("tl.load", pointer.text, mask, other)
        return f"{text} != 0" if dtype is torch.bool else text

    def effect(self, position: int, instr: Instr) -> None:
        code, value = self.code, self.values[instr.args[0]]
        if instr.op == "check":
            mask = code.mask(value.shape)
            holds = f"{value.text} | ~({mask})" if mask else value.text
            code.line(f"tl.device_assert({holds}, {assert_message(instr.attr)!r})")
            return
        shape = self.block
        if self.kernel.inner and not self.varies_along_row(position):
            shape = (*shape[:-1], 1)
        pointer, mask = self.access(instr, shape)
        combine = instr.attr.combine
        if combine and not self.ordered:
            self.atomic(combine, pointer, value, mask, instr.dtype)
            return
        if combine:
            pointer = code.let(*pointer)
            old = code.let(self.load(pointer, mask, instr.dtype, zeroed=False), shape)
            value = code.let(spell_op(combine, instr.dtype, [old.text, value.text]), shape)
        stored = f"{value.text}.to(tl.uint8)" if instr.dtype is torch.bool else value.text
        code.line(_call("tl.store", pointer.text, stored, mask))
        if instr.op == "scatter" and self.ordered:
            code.line("tl.debug_barrier()")  # Another thread may be the next to touch it.

    def atomic(
        self, combine: str, pointer: Term, value: Term, mask: str | None, dtype: torch.dtype
    ) -> None:
        def update(operand: Term, mask: str | None) -> str:
            spread = operand.spread(pointer.shape).text
            return _call(_ATOMICS[combine], pointer.text, spread, mask, 'sem="relaxed"')

        code = self.code
        if combine == "add" or not dtype.is_floating_point:
            code.line(update(value, mask))
            return
        # Triton orders floats by their bits, so only a NaN of the right sign beats every number.
        # A lane that displaces a NaN of the other sign puts this one in its place.
        bits = 8 * dtype.itemsize
        pattern = -1 if combine == "minimum" else (1 << bits - 1) - 1
        nan = code.let(f"tl.full((), {pattern}, tl.int{bits}).to({TYPES[dtype]}, bitcast=True)", ())
        chosen = f"tl.where({value.text} != {value.text}, {nan.text}, {value.text})"
        old = code.let(update(Term(chosen, value.shape), mask), pointer.shape).text
        code.line(update(nan, " & ".join(filter(None, [mask, f"({old} != {old})"]))))


def _call(function: str, *args: str | None) -> str:
    return f"{function}({', '.join(filter(None, args))})"
