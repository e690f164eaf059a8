"""A kernel's instructions at one point of its loops, or at one vector of points."""

from collections.abc import Callable, Container, Iterable
from functools import partial

import torch

from ..._core.index import Expr
from ...ir.kernel import EFFECTS, Failure, Instr, Kernel, const_value, mask_of, operands
from . import library, spell
from .indices import Indices, Lanes
from .memory import LaneAccess, in_memory, live_mask
from .switches import switches_of
from .writer import ELEMENTS, Val, Writer, constant

_LARGEST_ON_STACK = 1 << 15  # In bytes.


class KernelScope:
    """What all the points of a kernel share."""

    def __init__(self, w: Writer, kernel: Kernel) -> None:
        self.w = w
        self.body = kernel.body
        self.operands = [operands(instr) for instr in kernel.body]
        self.loaded = {instr.attr.buffer for instr in kernel.body if instr.op == "load"}
        self.switches = switches_of(kernel)
        checks = [instr.attr for instr in kernel.body if instr.op == "check"]
        self.failures: list[Failure] = list(dict.fromkeys(checks))
        # Holds one less than the result, so that success is the largest unsigned number.
        self.first_failure = w.alloca("i32")
        self._allocated: list[Val] = []

    def array(self, length: Val, dtype: torch.dtype) -> Val:
        """Allocates memory for one call. Ask at the outermost level, after other early returns."""
        w = self.w
        if length.is_constant and int(length.ref) * dtype.itemsize <= _LARGEST_ON_STACK:
            return w.alloca(f"[{length.ref} x {in_memory(dtype)}]")
        size = w.binary("add", w.binary("or", w.binary("mul", length, dtype.itemsize), 63), 1)
        memory = w.here(
            f"{w.declare('aligned_alloc', 'ptr', ['i64', 'i64'])}(i64 64, {size})", "ptr"
        )
        self.failures.append(Failure("MemoryError", "a kernel could not allocate room for a row"))

        def fail() -> Val:
            self.free()
            return constant(len(self.failures), "i32")

        w.return_if(w.binary("icmp eq", memory, Val("null", "ptr")), fail)
        self._allocated.append(memory)
        return memory

    def free(self) -> None:
        for memory in self._allocated:
            self.w.line(f"  {self.w.declare('free', 'void', ['ptr'])}({memory})")

    def needed(self, roots: Iterable[int], known: Container[int]) -> list[int]:
        """Returns the roots and what they need, in order. It does not look behind what is known."""
        found = set(roots)
        pending = [at for at in found if at not in known]
        while pending:
            for operand in self.operands[pending.pop()]:
                if operand not in found:
                    found.add(operand)
                    if operand not in known:
                        pending.append(operand)
        return sorted(found)


class Point:
    def __init__(
        self, frame: KernelScope, named: dict[str, Val], values: dict[int, Val], lanes: Lanes
    ) -> None:
        self.frame, self.w = frame, frame.w
        self.named = named  # Buffers, symbols, scalars and vars.
        self.values = values  # By position in the body.
        self.lanes = lanes
        self.indices = Indices(frame.w, named, lanes)
        # The loops around supply these: values read from an array, and scans of their operands.
        self.given: dict[int, Callable[[Point], Val]] = {}
        self.running: dict[int, Callable[[Point], Val]] = {}
        self.spans: dict[Expr, tuple[Val, Val]] = {}  # At a tile, the steps that it covers.

    def at(self, var: Expr, value: Val, lanes: Lanes | None = None) -> "Point":
        """Returns a point inside this one, in the loop of `var`."""
        named = {**self.named, var.name: value}
        return Point(self.frame, named, dict(self.values), lanes or self.lanes)

    def copy(self) -> "Point":
        return Point(self.frame, dict(self.named), dict(self.values), self.lanes)

    def run(self, roots: Iterable[int]) -> None:
        """Writes the roots and all that they need. The effects come last, after every load."""
        frame, values = self.frame, self.values
        order = frame.needed(roots, values.keys() | self.given.keys())
        for at in order:
            if at in values:
                continue
            if (write := self.given.get(at) or self.running.get(at)) is not None:
                values[at] = write(self)
            elif frame.body[at].op not in EFFECTS:
                values[at] = self._value(at, frame.body[at])
        for at in order:
            if frame.body[at].op in EFFECTS:
                self._effect(frame.body[at])

    def place(self, access: Instr) -> LaneAccess:
        mask = mask_of(access)
        base, index = self.named[access.attr.buffer], access.attr.index
        return LaneAccess(
            self.indices, base, access.dtype, index, None if mask is None else self.values[mask]
        )

    def _value(self, at: int, instr: Instr) -> Val:
        w, (op, dtype, args, attr) = self.w, instr
        inputs = [self.values[arg] for arg in args]
        switch, lanes = self.frame.switches.get(at), self.lanes
        if switch and switch.var == lanes.var and lanes.is_aligned and switch.at % lanes.width == 0:
            test = "icmp slt" if switch.holds_below else "icmp sge"
            return w.binary(test, self.named[switch.var.name], switch.at)
        match op:
            case "const":
                return constant(const_value(instr), ELEMENTS[dtype])
            case "index":
                return self.indices.each(attr, ELEMENTS[dtype])
            case "scalar":
                return self.named[attr]
            case "bind":
                self.named[f"v{at}"] = inputs[0]
                return inputs[0]
            case "load":
                return self.place(instr).load()
            case "cast":
                return spell.cast(w, inputs[0], self.frame.body[args[0]].dtype, dtype)
            case "bitcast":
                return self._bitcast(inputs[0], dtype)
            case "where":
                return w.select(*inputs)
            case "rescue":
                return self._rescued(attr, *inputs)
        return spell.operation(w, op, self.frame.body[args[0]].dtype, *inputs)

    def _bitcast(self, x: Val, dtype: torch.dtype) -> Val:
        if dtype is torch.bool:
            return self.w.binary("icmp ne", x, 0)
        return self.w.convert("zext" if x.element == "i1" else "bitcast", x, ELEMENTS[dtype])

    def _rescued(self, function: str, hard: Val, usual: Val, *args: Val) -> Val:
        w = self.w

        def exact() -> Val:
            return w.select(hard, library.call(w, function, *map(w.pinned, args)), usual)

        return w.unless(w.some(hard), usual, exact)

    def _effect(self, instr: Instr) -> None:
        w, value = self.w, self.values[instr.args[0]]
        if instr.op == "check":
            if value.lanes > 1 and (live := live_mask(self.indices)) is not None:
                value = w.select(live, value, True)
            slot, number = self.frame.first_failure, self.frame.failures.index(instr.attr)
            failure = w.select(w.every(value), constant(-1, "i32"), number)
            w.store(slot, w.intrinsic("umin", w.load(slot, "i32"), failure))
        elif instr.attr.combine is None:
            self.place(instr).store(value, instr.attr.buffer in self.frame.loaded)
        else:
            self.place(instr).combine(value, partial(self._combined, instr))

    def _combined(self, scatter: Instr, old: Val, new: Val) -> Val:
        return spell.operation(self.w, scatter.attr.combine, scatter.dtype, old, new)
