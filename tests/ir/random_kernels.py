"""A hypothesis strategy of well-formed kernels with arguments.

Floats hold small whole numbers and halves, and only ops that keep them exact are drawn, so that no
order of summation can flip a comparison: every target must give the interpreter's very bits.
"""

import math

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from firesteel._core.index import dot, symbol, var
from firesteel.ir.body import Body, pruned
from firesteel.ir.kernel import Access, Instr, Kernel, bound_var
from firesteel.ir.ops import IDENTITIES, OPS
from firesteel.ir.value import Value, apply, lift, where
from tests.ir.kernels import Case

TYPES = [torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool]
STORED = [*TYPES, torch.float16, torch.bfloat16, torch.int16]
_EXACT = {"add", "sub", "mul", "neg", "abs", "minimum", "maximum", "floor", "eq", "ne", "lt", "le"}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


class _Writer:
    def __init__(self, draw):
        self.draw = draw
        self.launch = {}
        self.outer = self.loops("i", draw(st.integers(0, 3)))
        self.inner = self.loops("j", draw(st.integers(0, 2)))
        self.body = Body()
        self.buffers = 0
        self.values = []  # Each with whether it may change along a row.

    def pick(self, choices):
        return self.draw(st.sampled_from(choices))

    def loops(self, prefix, count):
        extents = [self.pick([2, 3, 5]) for _ in range(count - 1)]
        extents += [self.pick([2, 4, 7, 16, 33])] if count else []
        if count and self.pick([False, False, True]):
            at, name = self.pick(range(count)), f"n{len(self.launch)}"
            self.launch[name] = self.pick([extents[at], extents[at], 1, 0])
            extents[at] = symbol(name, 0, None)
        return tuple(var(f"{prefix}{at}", extent) for at, extent in enumerate(extents))

    def access(self, loops):
        """A new buffer in which each point of the loops has an element to itself."""
        order = loops if self.pick([True, False]) else self.draw(st.permutations(loops))
        step = self.pick([1, 1, 1, 2])
        extents = [loop.extent for loop in order]
        strides = [step * math.prod(extents[at + 1 :]) for at in range(len(order))]
        self.buffers += 1
        return Access(f"p{self.buffers - 1}", dot(order, strides, self.pick([0, 0, 3])))

    def operand(self, dtype):
        value, varies = self.pick(self.values[::-1])
        if value.dtype.is_floating_point and not dtype.is_floating_point:
            value = value.to(torch.int32)
        return _small(value.to(dtype)), varies

    def load(self):
        loops = [loop for loop in self.outer + self.inner if self.pick([True, True, False])]
        access, dtype = self.access(loops), self.pick(STORED)
        varies = any(loop in self.inner for loop in loops)
        mask = ()
        if self.values and self.pick([False, False, True]):
            chooser, changes = self.operand(torch.bool)
            mask, varies = (chooser.position,), varies or changes
        if self.values and self.pick([False, False, True]):
            raw, changes = self.operand(torch.int64)
            bind = Value(self.body, Instr("bind", torch.int64, ((raw & 3).position,), 4))
            access = access._replace(index=access.index + bound_var(bind.position, 4))
            varies = varies or changes
        value = Value(self.body, Instr("load", dtype, mask, access))
        if dtype.is_floating_point:
            value = apply("floor", value.to(self.pick(TYPES[:2])) * 4) * 0.5
        return value, varies

    def index(self):
        loops = self.outer + self.inner
        index = dot(loops, [self.pick([0, 1, 3, -2]) for _ in loops], self.pick([0, -5]))
        index = self.pick([index, index // 3, index % 5])
        return lift(self.body, index, torch.int64), bool(self.inner)

    def arithmetic(self):
        dtype = self.pick(TYPES)
        ops = [op for op, row in OPS.items() if dtype in row.accepts]
        op = self.pick([op for op in ops if op in _EXACT or not dtype.is_floating_point])
        operands, varies = zip(*[self.operand(dtype) for _ in range(OPS[op].arity)])
        return apply(op, *operands), any(varies)

    def select(self):
        dtype = self.pick(TYPES)
        operands, varies = zip(*map(self.operand, [torch.bool, dtype, dtype]))
        return where(*operands), any(varies)

    def fold(self):
        dtype = self.pick(TYPES)
        ops = [op for op in IDENTITIES if dtype in OPS[op].accepts]
        combine = self.pick(["add", "maximum"] if dtype.is_floating_point else ops)
        op = self.pick(["reduce", "reduce", "scan"])
        folded = Value(self.body, Instr(op, dtype, (self.operand(dtype)[0].position,), combine))
        # The maximum of an empty row is infinite, and could not become an integer.
        return _small(folded), op == "scan"

    def write(self):
        value, varies = self.operand(self.pick(TYPES))
        loops = self.outer + self.inner if varies or self.pick([False, True]) else self.outer
        if varies and value.dtype is not torch.bool and self.pick([False, False, True]):
            access = self.access(self.outer)
            combine = self.pick([None, "maximum"] + ["add"] * (not value.dtype.is_floating_point))
            index = 3 * access.index + sum(self.inner) % 3
            instr = Instr("scatter", value.dtype, (), Access(access.buffer, index, combine))
        else:
            value = value.to(self.pick([value.dtype, torch.bfloat16]))
            instr = Instr("store", value.dtype, (), self.access(loops))
        self.body.add(instr._replace(args=(value.position,)))


def _small(value):
    """Within ±64, in steps of a half."""
    if not value.dtype.is_floating_point:
        return value
    return apply("floor", apply("maximum", apply("minimum", value, 64), -64) * 2) * 0.5


@st.composite
def random_cases(draw):
    writer = _Writer(draw)
    writer.values.append(writer.load())
    steps = [writer.load, writer.arithmetic, writer.arithmetic, writer.select, writer.index]
    steps += [writer.fold] * 2 * bool(writer.inner)
    for _ in range(draw(st.integers(1, 8))):
        writer.values.append(steps[writer.pick(range(len(steps)))]())
    for _ in range(draw(st.integers(1, 3))):
        writer.write()
    kernel = Kernel(writer.outer, writer.inner, pruned(writer.body.instrs), torch.device("cpu"))
    return Case("random", kernel, (writer.launch,), closeness="exact")
